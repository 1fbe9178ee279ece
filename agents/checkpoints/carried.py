"""Moved to agents/sb3/checkpoints."""

# ruff: noqa: F401
from recall_rl.agents.sb3.checkpoints.carried import (
    ATTRIBUTE,
    CHANNELS_LAST,
    Carried,
    carried_by,
    channels_last,
    current_statistics,
    forget_run,
    hand_over,
    move,
    normalizer_of,
    wrapped,
)
