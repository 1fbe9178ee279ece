"""Who is using an env.

SB3 tells a wrapper neither which model it serves nor whether it is being evaluated. Only the call stack does.
"""

import inspect
from typing import NamedTuple

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

STOCK = "stable_baselines3.", "sb3_contrib."
LEARNING = frozenset({"learn", "_setup_learn", "collect_rollouts"})


class Caller(NamedTuple):
    model: BaseAlgorithm | None = None  # the innermost one that is in one of the methods asked for
    callback: object = None  # which that method was given
    is_evaluating: bool = False  # in SB3's `evaluate_policy`, as its EvalCallback is
    is_frozen: bool = False  # the step comes through a VecNormalize that is not training


def find_caller(methods: frozenset[str] = LEARNING) -> Caller:
    frame, is_frozen = inspect.currentframe(), False
    while frame is not None:
        name = frame.f_code.co_name
        if name in methods and isinstance(model := frame.f_locals.get("self"), BaseAlgorithm):
            return Caller(model, frame.f_locals.get("callback"), False, is_frozen)
        # A user's function of that name may well train, as the objective of a search does.
        if name == "evaluate_policy" and frame.f_globals.get("__name__", "").startswith(STOCK):
            return Caller(is_evaluating=True)
        if name == "step_async" and VecNormalize in type(layer := frame.f_locals.get("self")).__mro__:
            is_frozen = is_frozen or not layer.training  # type: ignore[union-attr]
        frame = frame.f_back
    return Caller(is_frozen=is_frozen)


def is_from_recall(thing: object) -> bool:
    """Whether it is one of Recall's own models or callbacks, or of a subclass of one."""
    return any(cls.__module__.startswith("recall_rl.") for cls in type(thing).__mro__)
