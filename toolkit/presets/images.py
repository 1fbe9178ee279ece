"""What `make` decides for images and grids: their encoder, and sizes that keep a run's memory bounded."""

import contextlib
import warnings
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from recall_rl.agents.acting.collector import Collector
from recall_rl.agents.checkpoints.manifest import read_manifest
from recall_rl.base.arrays import Arrays, named, unnamed
from recall_rl.base.footprint import FEWEST_STEPS, MINIBATCH_BYTES, ROLLOUT_BYTES, SAC_COPIES, step_bytes
from recall_rl.base.spaces.images import SMALLEST_FRAME, UNDECLARED_CODES, Tiling, has_patches, may_hold_codes
from recall_rl.base.spaces.layout import guess_channels_first, is_unclear, stated_layout, with_layout
from recall_rl.base.spaces.observations import ObservationSpec, Sensor
from recall_rl.wrappers.vector.feed import Feed
from recall_rl.wrappers.vector.fitting import byte_texts, fit_spaces

REPLAY_BYTES, FLAT_REPLAY_BYTES = 600_000_000, 1_500_000_000
LARGEST_BUFFER = 1_000_000  # SAC's own default
LOOKS_FOR_CODES = 64
_ENCODER = "features_extractor_kwargs"


def decide_layouts(venv: VecEnv, seed: int | None) -> None:
    """Write on each image's Box in `venv.observation_space` where its channels are, unless it says so already."""
    sensors = ObservationSpec(venv.observation_space).sensors
    parts, first = {key: sensor.space for key, sensor in sensors.items()}, None
    for key, sensor in sensors.items():
        if sensor.counts is None and len(sensor.shape) in (3, 4) and sensor.width:
            if stated_layout(sensor.space) is not None:
                continue
            if first is None and is_unclear(sensor.shape):
                first = named(next(_random_observations(venv, seed)))
            parts[key] = with_layout(sensor.space, guess_channels_first(sensor.shape, first[key] if first else None))
    if any(parts[key] is not sensor.space for key, sensor in sensors.items()):
        space = unnamed(parts)
        venv.observation_space = spaces.Dict(list(space.items())) if isinstance(space, dict) else space


def as_decided(venv: VecEnv, lone: VecEnv, overrides: dict[str, Any]) -> VecEnv:
    """The env to train in, with the layouts of the one that `make` looked at, and without text in bytes."""
    space = lone.observation_space
    texts = byte_texts(space) if overrides.get("init_path") is None else []  # stored weights may have read it
    return fit_spaces(venv, ObservationSpec(space, texts).space, venv.action_space)


def choose_encoder(policy_kwargs: dict[str, Any], venv: VecEnv, overrides: dict[str, Any]) -> dict[str, Any]:
    """MemoryPolicy's arguments, with the patch encoder unless the user, or the weights to start from, have another."""
    stored = None
    if overrides.get("init_path") is not None:  # weights mean nothing without the scaling that they were learned with
        manifest = read_manifest(overrides["init_path"]) or {}
        stored = manifest.get("settings", {}).get("policy_kwargs") or {}
        if manifest:
            policy_kwargs = {"normalize_observations": stored.get("normalize_observations", False)} | policy_kwargs
        if (stored.get(_ENCODER) or {}).get("patches"):  # only the other parts can change over as they are loaded
            policy_kwargs = {"adapt_units": stored.get("adapt_units", False)} | policy_kwargs
    sensors = ObservationSpec(venv.observation_space).sensors
    images = {key: sensor for key, sensor in sensors.items() if has_patches(sensor) or may_hold_codes(sensor)}
    own = policy_kwargs.get(_ENCODER) or {}
    if not images or "features_extractor_class" in policy_kwargs or overrides.get("framework") == "tensorflow":
        return policy_kwargs
    if stored is not None:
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
            height, width = sensor.sides
            values = "quantities" if Tiling(sensor, holds_codes).codes is None else "codes, made one-hot"
            channels = sensor.width // (height * width)
            lines.append(f"Image{f' {key!r}' * bool(key)}: {height} x {width}, {channels} channel(s) of {values}.")
    return lines


def bound_memory(settings: dict[str, Any], overrides: dict[str, Any], venv: VecEnv, n_envs: int, algo: str) -> None:
    """Lower the sizes that the user has not set, so that the length of an episode does not decide the memory."""
    step, window = step_bytes(venv.observation_space, settings["policy_kwargs"]), settings.get("sequence_length")
    batch = max(FEWEST_STEPS, MINIBATCH_BYTES // (step.trained * (SAC_COPIES if algo == "sac" else 1)))
    limits = {"batch_size": batch, "sequence_length": batch}
    if type(overrides.get("sequence_length")) is int:  # it still has to fit
        batch = limits["batch_size"] = max(batch, overrides["sequence_length"])
    if algo == "sac":
        settings.setdefault("buffer_size", LARGEST_BUFFER)
        room = REPLAY_BYTES if _images(venv) else FLAT_REPLAY_BYTES
        limits |= {"buffer_size": max(room // step.stored, 4 * batch), "burn_in": batch}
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
            f"To bound the memory that these observations take, a gradient reaches back "
            f"{settings['sequence_length']:,} steps and not {window:,}. Set sequence_length to reach further.",
            stacklevel=4,
        )


def sees_frames(venv: VecEnv) -> bool:
    return any(min(sensor.sides) >= SMALLEST_FRAME for sensor in _images(venv).values())


def _images(venv: VecEnv) -> dict[str, Sensor]:
    return {key: one for key, one in ObservationSpec(venv.observation_space).sensors.items() if has_patches(one)}


def _grids_of_codes(venv: VecEnv, images: dict[str, Sensor], seed: int | None) -> list[str]:
    """MiniGrid, and many a grid of a user's own, declares bytes up to 255. Only its values tell it from a picture."""
    largest = {key: 0 for key, sensor in images.items() if may_hold_codes(sensor)}
    if not largest:
        return []
    for obs in islice(_random_observations(venv, seed), -(-LOOKS_FOR_CODES // venv.num_envs)):
        largest = {key: max(value, int(named(obs)[key].max())) for key, value in largest.items()}
        if min(largest.values()) >= UNDECLARED_CODES:
            break
    return [key for key, value in largest.items() if 1 < value < UNDECLARED_CODES]


def _random_observations(venv: VecEnv, seed: int | None) -> Iterator[Arrays]:
    with contextlib.suppress(NotImplementedError, AttributeError):
        if seed is not None:
            venv.seed(int(seed))
    collector, rng = Collector.started(Feed(venv)), np.random.default_rng(seed)
    for step in count():
        yield collector.obs
        collector.random_step(rng, step)
