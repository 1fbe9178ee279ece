"""Who is stepping an env.

SB3 tells a wrapper neither that it is being evaluated nor where to log. Only the call stack does.
"""

import inspect
from types import FrameType
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm


def is_evaluating() -> bool:
    """Whether the caller runs inside `evaluate_policy`, as every EvalCallback and `recall_rl.evaluate` do."""
    return _find_frame("evaluate_policy") is not None


def learning_model() -> Any:
    """The model inside whose `learn` the caller runs, or None."""
    frame = _find_frame("learn")
    model = None if frame is None else frame.f_locals.get("self")
    return model if isinstance(model, BaseAlgorithm) else None


def _find_frame(function: str) -> FrameType | None:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != function:
        frame = frame.f_back
    return frame
