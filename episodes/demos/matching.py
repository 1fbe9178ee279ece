"""Which array of a demonstration belongs to which part of a space. Arrays are [n, ...], in dicts by key."""

import math
import re
from collections.abc import Mapping

import numpy as np
from gymnasium import spaces

from recall_rl.base.arrays import SINGLE
from recall_rl.base.spaces.observations import SEPARATOR, Sensor
from recall_rl.episodes.demos.ml_agents_records import CONTINUOUS, DISCRETE

Parts = dict[str, np.ndarray]
# A part of a Tuple, or a sensor of a Unity game whose names cannot serve as keys.
_NUMBERED = re.compile("(obs_)?[0-9]+")


class MismatchError(ValueError):
    """The arrays do not fit the space. The message, if there is one, adds to what their shapes show."""


def match_observations(parts: Parts, sensors: Mapping[str, Sensor]) -> Parts:
    """By name, then by position if the space has no names, then by shape; a lone vector takes all end to end."""
    rows = len(next(iter(parts.values())))
    # Recordings leave out a sensor that has no values.
    parts = parts | {key: np.zeros((rows, *one.shape)) for key, one in sensors.items() if not one.width}
    if SINGLE in sensors and len(parts) > 1:
        if not isinstance(sensors[SINGLE].space, spaces.Box) or any(part.ndim > 2 for part in parts.values()):
            raise MismatchError
        parts = {SINGLE: _side_by_side(list(parts.values()))}
    sources = {key: key for key in sensors if key in parts}
    wanted, spare = [key for key in sensors if key not in parts], [key for key in parts if key not in sensors]
    if wanted:
        if len(wanted) != len(spare):
            raise MismatchError
        fits = {key: [name for name in spare if _shaped(parts[name][:1], sensors[key]) is not None] for key in wanted}
        in_order = dict(zip(_by_number(wanted), _by_number(spare), strict=True))
        if _is_positional(sensors) and all(name in fits[key] for key, name in in_order.items()):
            sources |= in_order
        elif not all(fits.values()) or len({name for names in fits.values() for name in names}) < len(spare):
            raise MismatchError
        elif any(len(names) > 1 for names in fits.values()):
            raise MismatchError("Several parts have one shape: give them the demonstrations' names, or use a Tuple")
        else:
            sources |= {key: names[0] for key, names in fits.items()}
    matched = {}
    for key, sensor in sensors.items():
        if (array := _shaped(parts[sources[key]], sensor)) is None:
            raise MismatchError
        matched[key] = array
    return matched


def match_columns(parts: Parts, sensors: Mapping[str, Sensor]) -> Parts:
    """As `match_observations`, for a table. That has a matrix row by row."""
    shapes = {key: one.shape for key, one in sensors.items() if key in parts and parts[key].shape[1:] == (one.width,)}
    shapes = {key: shape for key, shape in shapes.items() if sensors[key].counts is None}
    return match_observations(parts | {key: parts[key].reshape(-1, *shapes[key]) for key in shapes}, sensors)


def match_actions(parts: Parts, leaves: Mapping[str, Sensor]) -> Parts:
    """By name, or else dealt out in the space's order: continuous and discrete values apart, if they come so."""
    if parts.keys() == leaves.keys():
        groups = [([parts[key]], [key]) for key in leaves]
    elif SINGLE in parts:
        groups = [([parts[SINGLE]], list(leaves))]
    else:
        groups = [
            (
                [part for part in parts.values() if (part.dtype.kind == "f") == is_float],
                [key for key, leaf in leaves.items() if (leaf.dtype.kind == "f") == is_float],
            )
            for is_float in (True, False)
        ]
        is_unnamed = parts.keys() == {CONTINUOUS, DISCRETE} or _is_positional(leaves)
        if not is_unnamed and any(len(arrays) > 1 or len(keys) > 1 for arrays, keys in groups):
            raise MismatchError("Their parts have other names")
    matched: Parts = {}
    for arrays, keys in groups:
        sizes = [math.prod(leaves[key].shape) for key in keys]
        if sum(math.prod(array.shape[1:]) for array in arrays) != sum(sizes):
            raise MismatchError
        if any(array.ndim > 2 for array in arrays) and [a.shape[1:] for a in arrays] != [leaves[k].shape for k in keys]:
            raise MismatchError
        if keys:
            pieces = np.split(_side_by_side(arrays), np.cumsum(sizes)[:-1], axis=1)
            matched |= {
                key: piece.reshape(len(piece), *leaves[key].shape) for key, piece in zip(keys, pieces, strict=True)
            }
    return {key: matched[key] for key in leaves}


def _shaped(array: np.ndarray, sensor: Sensor) -> np.ndarray | None:
    """`array` as [n, *sensor.shape], if at most an image's channels have to move."""
    if array.shape[1:] == sensor.shape or {array.shape[1:], sensor.shape} == {(), (1,)}:
        return array.reshape(len(array), *sensor.shape)
    if array.ndim == 4:
        for moved in (np.moveaxis(array, 3, 1), np.moveaxis(array, 1, 3)):
            if moved.shape[1:] == sensor.shape:
                return moved
    return None


def _side_by_side(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([array.reshape(len(array), -1) for array in arrays], axis=1)


def _is_positional(leaves: Mapping[str, Sensor]) -> bool:
    """Whether the space has an order and no names: a lone one, Tuples, or a game's numbered sensors."""
    return all(name == SINGLE or _NUMBERED.fullmatch(name) for key in leaves for name in key.split(SEPARATOR))


def _by_number(keys: list[str]) -> list[str]:
    """Numbered parts in the order of their numbers, however a Dict lists them. Named ones stay as they are."""
    if not all(map(_NUMBERED.fullmatch, keys)):
        return keys
    return sorted(keys, key=lambda key: int(key.removeprefix("obs_")))
