"""Moved to agents/sb3/checkpoints."""

# ruff: noqa: F401
from recall_rl.agents.sb3.checkpoints.loading import initialize, load_model
from recall_rl.agents.sb3.checkpoints.opening import load, load_agent
