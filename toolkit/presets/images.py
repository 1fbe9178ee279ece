"""What `make` decides for images and grids: their encoder, and sizes that keep a run's memory bounded."""

import contextlib
import warnings
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from recall_rl.agents.checkpoints.manifest import read_manifest
from recall_rl.base.arrays import named
from recall_rl.base.footprint import SAC_COPIES, step_bytes
from recall_rl.base.spaces.images import SMALLEST_FRAME, UNDECLARED_CODES, Tiling, has_patches, may_hold_codes, sides_of
from recall_rl.base.spaces.observations import ObservationSpec, Sensor
from recall_rl.wrappers.vector.feed import Feed

ROLLOUT_BYTES, MINIBATCH_BYTES = 500_000_000, 250_000_000
REPLAY_BYTES = 600_000_000  # saving a buffer takes as much again
LARGEST_BUFFER = 1_000_000  # SAC's own default
FEWEST_STEPS = 16  # of a rollout or window, however large the frames
LOOKS_FOR_CODES = 64
_ENCODER = "features_extractor_kwargs"


def choose_encoder(policy_kwargs: dict[str, Any], venv: VecEnv, overrides: dict[str, Any]) -> dict[str, Any]:
    """MemoryPolicy's arguments, with the patch encoder unless the user, or the weights to start from, have another."""
    sensors = ObservationSpec(venv.observation_space).sensors
    images = {key: sensor for key, sensor in sensors.items() if has_patches(sensor) or may_hold_codes(sensor)}
    own = policy_kwargs.get(_ENCODER) or {}
    if not images or "features_extractor_class" in policy_kwargs or overrides.get("framework") == "tensorflow":
        return policy_kwargs
    if overrides.get("init_path") is not None:
        stored = (read_manifest(overrides["init_path"]) or {}).get("settings", {}).get("policy_kwargs") or {}
        own = {"patches": False, "codes": []} | (stored.get(_ENCODER) or {}) | own
    if own.get("patches", True) and "codes" not in own:
        own = own | {"codes": _grids_of_codes(venv, images, overrides.get("seed"))}
    if not _images(venv) and not own.get("codes"):  # they were tables of counts
        return policy_kwargs
    return policy_kwargs | {_ENCODER: {"patches": True} | own}


def explain_images(policy_kwargs: dict[str, Any], venv: VecEnv) -> list[str]:
    """How the patch encoder reads each image, since its layout and the meaning of its values are guessed."""
    own, lines = policy_kwargs.get(_ENCODER) or {}, []
    for key, sensor in ObservationSpec(venv.observation_space).sensors.items():
        holds_codes = key in own.get("codes", ())
        if own.get("patches") and own.get("cnn_output_dim", 1) and has_patches(sensor, holds_codes):
            height, width = sides_of(sensor.shape)
            values = "quantities" if Tiling(sensor, holds_codes).codes is None else "codes, made one-hot"
            channels = sensor.width // (height * width)
            lines.append(f"Image{f' {key!r}' * bool(key)}: {height} x {width}, {channels} channel(s) of {values}.")
    return lines


def bound_memory(settings: dict[str, Any], overrides: dict[str, Any], venv: VecEnv, n_envs: int, algo: str) -> None:
    """Lower the sizes that the user has not set, so that the length of an episode does not decide the memory."""
    step, window = step_bytes(venv.observation_space, settings["policy_kwargs"]), settings.get("sequence_length")
    if "rollout_growth" in settings.keys() - overrides.keys():
        sizes = step.stored * settings["n_steps"] * n_envs, step.trained * settings["batch_size"]
        room = min(limit // max(size, 1) for limit, size in zip((ROLLOUT_BYTES, MINIBATCH_BYTES), sizes, strict=True))
        settings["rollout_growth"] = max(1, min(settings["rollout_growth"], room))
    if not _images(venv):
        return
    batch = max(FEWEST_STEPS, MINIBATCH_BYTES // (step.trained * (SAC_COPIES if algo == "sac" else 1)))
    limits = {"batch_size": batch, "sequence_length": batch}
    if type(overrides.get("sequence_length")) is int:  # it still has to fit
        batch = limits["batch_size"] = max(batch, overrides["sequence_length"])
    if algo == "sac":
        settings.setdefault("buffer_size", LARGEST_BUFFER)
        limits |= {"buffer_size": max(REPLAY_BYTES // step.stored, 4 * batch), "burn_in": batch}
    else:
        n_steps = max(FEWEST_STEPS, ROLLOUT_BYTES // (step.stored * n_envs))
        limits["n_steps"] = max(n_steps, batch if "sequence_length" in overrides else 0)
        if "n_steps" not in overrides:
            limits["sequence_length"] = min(batch, n_steps)
    for name, limit in limits.items():
        if name not in overrides and type(settings.get(name)) is int:
            settings[name] = min(settings[name], limit)
    if "memory_horizon" in overrides and settings.get("sequence_length") != window:
        warnings.warn(
            f"To bound the memory that these frames take, a gradient reaches back {settings['sequence_length']:,} "
            f"steps and not {window:,}. Set sequence_length to reach further.",
            stacklevel=4,
        )


def sees_frames(venv: VecEnv) -> bool:
    return any(min(sides_of(sensor.shape)) >= SMALLEST_FRAME for sensor in _images(venv).values())


def _images(venv: VecEnv) -> dict[str, Sensor]:
    return {key: one for key, one in ObservationSpec(venv.observation_space).sensors.items() if has_patches(one)}


def _grids_of_codes(venv: VecEnv, images: dict[str, Sensor], seed: int | None) -> list[str]:
    """MiniGrid, and many a grid of a user's own, declares bytes up to 255. Only its values tell it from a picture."""
    largest = {key: 0 for key, sensor in images.items() if may_hold_codes(sensor)}
    if not largest:
        return []
    with contextlib.suppress(NotImplementedError, AttributeError):
        if seed is not None:
            venv.seed(int(seed))
    feed, rng = Feed(venv), np.random.default_rng(seed)
    sight = feed.reset(0)
    for step in range(-(-LOOKS_FOR_CODES // venv.num_envs)):
        largest = {key: max(value, int(named(sight.obs)[key].max())) for key, value in largest.items()}
        if min(largest.values()) >= UNDECLARED_CODES:
            break
        actions = feed.actions.to_env(feed.actions.random(venv.num_envs, sight.masks, rng))
        sight = feed.step(actions, step, sight.obs, sight.raw_obs).following
    return [key for key, value in largest.items() if 1 < value < UNDECLARED_CODES]
