"""Moved to agents/sb3/checkpoints."""

# ruff: noqa: F401
from recall_rl.agents.sb3.checkpoints.attributes import counters_of, setting_names, settings_of
