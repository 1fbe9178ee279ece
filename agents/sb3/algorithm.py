"""Moved."""

from recall_rl.agents.sb3.front import Front as Algorithm

__all__ = ["Algorithm"]
