"""The objects that a checkpoint can hold besides plain data, each as a fixed set of fields."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common import noise, utils
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.her.goal_selection_strategy import GoalSelectionStrategy

from recall_rl.base.arrays import map_arrays
from recall_rl.episodes.buffer import SETTINGS, EpisodeBuffer

TABLE_SIZE = 1001


class TableSchedule:
    """Stands in for a schedule function: its values at evenly spaced progress from 0 to 1, joined by lines."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    @classmethod
    def of(cls, schedule: Callable[[float], float]) -> "TableSchedule":
        points = np.arange(TABLE_SIZE) / (TABLE_SIZE - 1)
        values = np.array([_value_at(schedule, point) for point in points.tolist()])
        known = np.isfinite(values)  # a schedule need not be defined where training never asks, as at exactly 0
        return cls(np.interp(points, points[known], values[known]))

    def __call__(self, progress_remaining: float) -> float:
        return float(np.interp(progress_remaining, np.arange(len(self.values)) / (len(self.values) - 1), self.values))


def _value_at(schedule: Callable[[float], float], progress: float) -> float:
    try:
        return float(schedule(progress))
    except (ArithmeticError, ValueError, LookupError, AssertionError):
        return np.nan


class Record(NamedTuple):
    cls: Any
    fields: tuple[str, ...]  # attributes, under the names that SB3's pickles give them too
    build: Callable[..., Any] | None = None  # from the fields in order; by default they are set on a blank object

    def rebuilt(self, fields: dict[str, Any]) -> Any:
        values = [fields[name] for name in self.fields]
        if self.build is not None:
            return self.build(*values)
        blank = object.__new__(self.cls)
        vars(blank).update(zip(self.fields, values, strict=True))
        return blank


def _discrete(n: int, start: int, dtype: np.dtype) -> spaces.Space:
    options: dict[str, Any] = {} if dtype == np.int64 else {"dtype": dtype}  # older Gymnasiums take no dtype
    return spaces.Discrete(n, start=start, **options)


# By the name that files use.
RECORDS = {
    "Box": Record(spaces.Box, ("low", "high", "dtype"), lambda low, high, t: spaces.Box(low, high, low.shape, t)),
    "Discrete": Record(spaces.Discrete, ("n", "start", "dtype"), _discrete),
    "MultiDiscrete": Record(
        spaces.MultiDiscrete, ("nvec", "start", "dtype"), lambda n, start, t: spaces.MultiDiscrete(n, t, start=start)
    ),
    "MultiBinary": Record(spaces.MultiBinary, ("n",), spaces.MultiBinary),
    "Tuple": Record(spaces.Tuple, ("spaces",), spaces.Tuple),
    "Dict": Record(spaces.Dict, ("spaces",), lambda parts: spaces.Dict(list(parts.items()))),  # pairs keep the order
    "FloatSchedule": Record(utils.FloatSchedule, ("value_schedule",), utils.FloatSchedule),
    "ConstantSchedule": Record(utils.ConstantSchedule, ("val",)),
    "LinearSchedule": Record(utils.LinearSchedule, ("start", "end", "end_fraction")),
    "TableSchedule": Record(TableSchedule, ("values",)),
    "TrainFreq": Record(TrainFreq, TrainFreq._fields, TrainFreq),
    "TrainFrequencyUnit": Record(TrainFrequencyUnit, ("value",), TrainFrequencyUnit),
    "GoalSelectionStrategy": Record(GoalSelectionStrategy, ("value",), GoalSelectionStrategy),
    "RNNStates": Record(RNNStates, RNNStates._fields, RNNStates),
    "NormalActionNoise": Record(noise.NormalActionNoise, ("_mu", "_sigma", "_dtype")),
    "OrnsteinUhlenbeckActionNoise": Record(
        noise.OrnsteinUhlenbeckActionNoise, ("_mu", "_sigma", "_theta", "_dt", "_dtype", "initial_noise", "noise_prev")
    ),
    "VectorizedActionNoise": Record(noise.VectorizedActionNoise, ("n_envs", "_base_noise", "_noises")),
}
_NAMES = {record.cls: name for name, record in RECORDS.items()}


def record_name(value: Any) -> str | None:
    """A subclass of a space describes the same values. A subclass of anything else has behaviour of its own."""
    candidates = type(value).__mro__ if isinstance(value, spaces.Space) else [type(value)]
    return next((_NAMES[cls] for cls in candidates if cls in _NAMES), None)


_PER_EPISODE = "obs", "actions", "rewards", "terminated", "truncated", "action_masks"


def pack_episodes(buffer: EpisodeBuffer) -> dict[str, Any]:
    """Each field of all its episodes, end to end."""
    episodes = list(buffer.episodes.values())
    columns: dict[str, Any] = {}
    for name in _PER_EPISODE if episodes else ():
        parts = [getattr(episode, name) for episode in episodes]
        if isinstance(parts[0], dict):
            columns[name] = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
        elif parts[0] is not None:
            columns[name] = np.concatenate(parts)
    settings = {name: getattr(buffer, name) for name in SETTINGS}
    lengths = np.array([episode.length for episode in episodes], np.int64)
    return {"settings": settings, "ids": buffer.episode_ids(), "lengths": lengths, "columns": columns}


def unpack_episodes(packed: dict[str, Any]) -> EpisodeBuffer:
    buffer, start = EpisodeBuffer(**packed["settings"]), 0
    for index, (episode_id, length) in enumerate(zip(packed["ids"], packed["lengths"].tolist(), strict=True)):
        steps, states = slice(start, start + length), slice(start + index, start + index + length + 1)
        fields = {
            name: _rows(column, states if name in ("obs", "action_masks") else steps)
            for name, column in packed["columns"].items()
        }
        buffer.add_episode(**fields, episode_id=episode_id)
        start += length
    return buffer


def _rows(column: Any, rows: slice) -> Any:
    return map_arrays(lambda array: array[rows], column)
