"""Demonstrations laid out as a model sees its own env's data."""

import os
import warnings
from collections.abc import Callable, Mapping

import numpy as np
from gymnasium import spaces

from recall_rl.base.arrays import Arrays, named, unnamed
from recall_rl.base.spaces.actions import MASK_KEYS, ActionSpec
from recall_rl.base.spaces.matching import mask_columns
from recall_rl.base.spaces.observations import ObservationSpec, Sensor
from recall_rl.episodes.buffer import EpisodeBuffer
from recall_rl.episodes.columns import combine
from recall_rl.episodes.demos.matching import MismatchError, Parts, match_actions, match_columns, match_observations
from recall_rl.episodes.demos.read import Demos, Log, as_buffer
from recall_rl.episodes.episode import finished_episode


def fit_demos(demos: Demos, observation_space: spaces.Space, action_space: spaces.Space) -> EpisodeBuffer:
    """A new buffer of the same episodes and ids, or a ValueError that names the shapes on both sides.

    Observations get the keys, shapes and dtypes of `ObservationSpec(observation_space)`. Actions are members of
    `action_space`; those of a Tuple or Dict are a flat dict, keyed like observations. Every episode ends as terminated
    or truncated. Masks allow the action that was taken, and some action in every branch.
    """
    source = as_buffer(demos)
    subject = f"The demonstrations in {demos}" if isinstance(demos, str | os.PathLike) else "The demonstrations"
    episodes = list(source.episodes.values())
    if not episodes:
        raise ValueError(f"{subject} are empty: they hold no steps")
    # Whole columns at once, so that all episodes are scaled alike.
    sensors, leaves = ObservationSpec(observation_space).sensors, ObservationSpec(action_space).sensors
    match = match_columns if isinstance(source, Log) else match_observations
    obs = _fit(subject, "observation", [episode.obs for episode in episodes], sensors, match, _observed)
    actions = _fit(subject, "action", [episode.actions for episode in episodes], leaves, match_actions, _acted)
    specs = {key: ActionSpec(leaf.space) for key, leaf in leaves.items() if not isinstance(leaf.space, spaces.Box)}
    choices = sum(spec.mask_size for spec in specs.values())
    if choices and (masks := episodes[0].action_masks) is not None and masks.shape[1] != choices:
        raise ValueError(
            f"{subject} have action masks of shape {masks.shape[1:]}, but {action_space} needs shape ({choices},)"
        )
    # A flat mask has no names: its columns follow the order of the action's parts.
    recorded = list(named(episodes[0].actions))
    is_named = len(leaves) > 1 and {*recorded} == {*leaves}
    order = spaces.Dict([(key, leaves[key].space) for key in recorded]) if is_named else action_space
    columns = mask_columns(ActionSpec(order), ActionSpec(action_space)) if choices else np.zeros(0, np.int64)
    obs |= {key: obs[key][:, columns] for key in MASK_KEYS if key in obs and obs[key].shape[1:] == (choices,)}

    fitted = EpisodeBuffer(None, source.sequence_length, source.batch_size, split_fractions=source.split_fractions)
    start = 0
    for index, (episode_id, episode) in enumerate(zip(source.episodes, episodes, strict=True)):
        stop = start + episode.length
        taken = {key: part[start:stop] for key, part in actions.items()}
        seen = {key: part[start + index : stop + index + 1] for key, part in obs.items()}
        masks = episode.action_masks
        masks = _usable_masks(masks[:, columns], taken, specs) if choices and masks is not None else None
        ending = episode.terminated[-1], episode.truncated[-1]
        result = finished_episode(unnamed(seen), unnamed(taken), episode.rewards, *ending, masks)
        fitted.add_episode(**vars(result), episode_id=episode_id)
        start = stop
    return fitted


def _fit(
    subject: str,
    field: str,
    values: list[Arrays],
    leaves: Mapping[str, Sensor],
    match: Callable[[Parts, Mapping[str, Sensor]], Parts],
    convert: Callable[[np.ndarray, Sensor], np.ndarray],
) -> Parts:
    parts = named(combine(np.concatenate, values))
    try:
        return {key: convert(part, leaves[key]) for key, part in match(parts, leaves).items()}
    except MismatchError as error:
        held = unnamed({key: part.shape[1:] for key, part in parts.items()})
        wanted = unnamed({key: leaf.shape for key, leaf in leaves.items()})
        fault = f"their {field}s have shape {held}, and its {field} space has shape {wanted}"
        raise ValueError(f"{subject} do not fit the env: {fault}. {error}".rstrip()) from None


def _observed(array: np.ndarray, sensor: Sensor) -> np.ndarray:
    if sensor.dtype.kind == "f":
        # Unity hands its policy a PNG's bytes divided by 255.
        if array.dtype == np.uint8 and array.ndim == 4 and not 1 < sensor.high.max() < np.inf:
            return np.divide(array, 255, dtype=sensor.dtype)
        if array.size and np.abs(array).max() > np.float64(np.finfo(sensor.dtype.name).max):
            raise MismatchError(f"They hold values too large for {sensor.dtype}")
        if array.size and (share := np.mean((array < sensor.low - 1e-6) | (array > sensor.high + 1e-6))) > 0.05:
            problem = f"{share:.0%} of the demonstrations' values for the {sensor.label} lie outside {sensor.space}."
            warnings.warn(f"{problem} Check their units and their order.", stacklevel=2)
        return array.astype(sensor.dtype, copy=False)
    if sensor.is_pixels and array.dtype.kind == "f" and 0 <= array.min() <= array.max() <= 1:
        array = np.rint(array * 255)
    if isinstance(sensor.space, spaces.Box) and sensor.dtype.kind != "b":
        # Envs stray beyond their stated bounds, so only the dtype limits a Box.
        return _whole(array, sensor, np.iinfo(sensor.dtype).min, np.iinfo(sensor.dtype).max)
    return _whole(array, sensor, sensor.low, sensor.high)


def _acted(array: np.ndarray, leaf: Sensor) -> np.ndarray:
    if leaf.dtype.kind != "f":
        return _whole(array, leaf, leaf.low, leaf.high)
    if array.dtype.kind != "f":
        raise MismatchError(f"They are discrete, but {leaf.space} is continuous")
    clipped = np.clip(array, leaf.low, leaf.high)
    if outside := np.count_nonzero(~np.isclose(array, clipped)):
        warnings.warn(
            f"{outside} of the {array.size} action values in the demonstrations lie outside {leaf.space} and were "
            f"clipped; they run from {array.min():g} to {array.max():g}",
            stacklevel=2,
        )
    return clipped.astype(leaf.dtype)


def _whole(array: np.ndarray, leaf: Sensor, low: np.ndarray | int, high: np.ndarray | int) -> np.ndarray:
    wrong = (array < low) | (array > high)
    if array.dtype.kind == "f":
        wrong |= array % 1 != 0
    if wrong.any():
        raise MismatchError(f"They hold the value {array[wrong][0]:g}, which is not in {leaf.space}")
    return array.astype(leaf.dtype, copy=False)


def _usable_masks(masks: np.ndarray, actions: Parts, specs: Mapping[str, ActionSpec]) -> np.ndarray:
    """A person at the keyboard can take a masked action, whose log-probability would be minus infinity."""
    steps, offset = np.arange(len(masks) - 1), 0
    for key, spec in specs.items():
        for size, taken in zip(spec.branches, spec.from_env(actions[key]).astype(np.int64).T, strict=True):
            masks[steps, offset + taken] = True
            final = masks[-1, offset : offset + size]
            final |= not final.any()
            offset += size
    return masks
