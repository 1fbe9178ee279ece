"""Checks of RecurrentSAC's arguments."""

import math
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from recall_rl.agents.sb3.replay_buffer import EpisodeReplayBuffer
from recall_rl.base.arguments import check_flag, check_integer, check_number, check_window
from recall_rl.base.arrays import named
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.observations import ObservationSpec


def check_settings(model: Any) -> None:
    for name in "buffer_size", "batch_size", "n_steps", "target_update_interval":
        check_integer(name, getattr(model, name), 1)
    for name, minimum in ("sequence_length", 1), ("burn_in", 0), ("seed", 0):
        if getattr(model, name) is not None:
            check_integer(name, getattr(model, name), minimum)
    check_integer("gradient_steps", model.gradient_steps, -1)
    check_integer("train_freq", model.train_freq.frequency, 1)
    check_number("learning_starts", model.learning_starts, 0)
    check_number("gamma", model.gamma, 0, 1)
    check_number("tau", model.tau, 0, 1)
    for name in "use_masking", "use_kernels":
        check_flag(name, getattr(model, name))
    for name in "learning_rate", "core_learning_rate":
        value = getattr(model, name)
        if not callable(value) and (value is not None or name == "learning_rate"):
            check_number(name, value, 0)
    check_window(model.sequence_length, model.batch_size)
    if not issubclass(model.replay_buffer_class or EpisodeReplayBuffer, EpisodeReplayBuffer):
        raise TypeError(f"RecurrentSAC needs an EpisodeReplayBuffer, not a {model.replay_buffer_class.__name__}")
    _check_against_spaces(model)


def _check_against_spaces(model: Any) -> None:
    spec = ActionSpec(model.action_space)
    if model.action_noise is not None and spec.branches:
        raise ValueError("action_noise can only be used with continuous actions")
    if model.target_entropy != "auto":
        greatest = sum(map(math.log, spec.branches))
        check_number("target_entropy", model.target_entropy, *((-math.inf,) if spec.continuous else (0, greatest)))
    normalizer = model._vec_normalize_env
    if normalizer is not None and normalizer.norm_obs:
        sensors = ObservationSpec(model.observation_space).sensors
        for key, moments in named(normalizer.obs_rms).items():
            if key not in sensors or sensors[key].shape != moments.mean.shape:
                raise ValueError(
                    "A wrapper outside VecNormalize changes the observations. SAC stores those that VecNormalize "
                    "was given, so put that wrapper inside VecNormalize."
                )


def check_rewards_pass_through(normalizer: VecNormalize, rewards: np.ndarray) -> None:
    if not np.allclose(rewards, normalizer.normalize_reward(normalizer.old_reward), rtol=1e-4):
        raise ValueError(
            "A wrapper outside VecNormalize changes the reward. SAC stores the reward that VecNormalize was given, "
            "so the change would be lost: put that wrapper inside VecNormalize."
        )
