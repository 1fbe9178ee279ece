"""Moved to agents/sb3/checkpoints."""

# ruff: noqa: F401
from recall_rl.agents.sb3.checkpoints.policy_file import SavablePolicy
