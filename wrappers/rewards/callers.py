"""Who is stepping an env.

SB3 tells a wrapper neither that it is being evaluated nor where to log. Only the call stack does.
"""

import inspect
from types import FrameType
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

STOCK = "stable_baselines3.", "sb3_contrib."


def is_evaluating() -> bool:
    """Whether the caller runs inside SB3's `evaluate_policy`, as every EvalCallback and `recall_rl.evaluate` do."""
    # A user's function of that name may well train, as the objective of a search does.
    return any(frame.f_globals.get("__name__", "").startswith(STOCK) for frame in _frames_of("evaluate_policy"))


def learning_model() -> Any:
    """The model inside whose `learn` the caller runs, or None."""
    owners = (frame.f_locals.get("self") for frame in _frames_of("learn"))
    return next((owner for owner in owners if isinstance(owner, BaseAlgorithm)), None)


def _frames_of(function: str) -> list[FrameType]:
    """Innermost first."""
    frame, found = inspect.currentframe(), []
    while frame is not None:
        if frame.f_code.co_name == function:
            found.append(frame)
        frame = frame.f_back
    return found
