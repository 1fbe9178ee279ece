"""Moved to `recall_rl.runs.request`."""

from recall_rl.runs.request import RunRequest as Order

__all__ = ["Order"]
