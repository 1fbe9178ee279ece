"""Moved to `recall_rl.wrappers.families`."""

from recall_rl.wrappers.families import family_of, make_registered, register

__all__ = ["family_of", "make_registered", "register"]
