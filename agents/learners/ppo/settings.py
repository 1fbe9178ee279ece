"""Checks of RecurrentPPO's arguments."""

import math
from typing import Any

from recall_rl.base.arguments import check_finite, check_flag, check_integer, check_number, check_window, unknown_name

FRAMEWORKS = ("torch", "tensorflow")


def check_settings(model: Any) -> None:
    for name in "n_steps", "n_epochs", "rollout_growth":
        check_integer(name, getattr(model, name), 1)
    for name, minimum in ("batch_size", 1), ("sequence_length", 1), ("seed", 0):
        if getattr(model, name) is not None:
            check_integer(name, getattr(model, name), minimum)
    for name in "gamma", "gae_lambda":
        check_number(name, getattr(model, name), 0, 1)
    for name in "normalize_reward", "adaptive_credit", "center_values", "use_masking", "use_kernels":
        check_flag(name, getattr(model, name))
    if model.framework not in FRAMEWORKS:
        raise ValueError(unknown_name("framework", model.framework, FRAMEWORKS))
    if model.framework != "torch" and (model.reward_providers or model.cloning):
        raise ValueError('reward_providers and cloning need framework="torch"')
    if model.framework != "torch" and (model.adaptive_credit or model.barrier_ratio or model.center_values):
        raise ValueError('adaptive_credit, barrier_ratio and center_values need framework="torch"')
    for name in "novelty_bonus", "barrier_ratio":
        check_finite(name, getattr(model, name), 0)
    if not callable(model.ent_coef):
        check_number("ent_coef", model.ent_coef, -math.inf)
    for name in "learning_rate", "clip_range", "clip_range_vf", "vf_coef", "max_grad_norm", "target_kl":
        value, is_optional = getattr(model, name), name in ("clip_range_vf", "target_kl")
        if not callable(value) and not (value is None and is_optional):
            check_number(name, value, 0, above=name == "clip_range_vf")
    check_window(model.sequence_length, model.batch_size)
