"""Moved."""

from recall_rl.agents.imitation.cloner import check_normalizer

__all__ = ["check_normalizer"]
