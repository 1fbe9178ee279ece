"""Moved to agents/sb3/checkpoints."""

# ruff: noqa: F401
from recall_rl.agents.sb3.checkpoints.modules import env_modules, get_modules, own_modules, state_of
