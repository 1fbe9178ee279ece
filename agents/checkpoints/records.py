"""The objects that a checkpoint can hold besides plain data, each as a fixed set of fields."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from types import FunctionType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from gymnasium import spaces

from recall_rl.agents.checkpoints.generators import generators_kept
from recall_rl.base.arrays import map_arrays, named, unnamed
from recall_rl.episodes.buffer import SETTINGS, EpisodeBuffer

TABLE_SIZE = 1001
_PER_EPISODE = "obs", "actions", "rewards", "terminated", "truncated", "action_masks", "extras"


@dataclass(eq=False)
class TableSchedule:
    """Stands in for a schedule function: its values at evenly spaced progress from 0 to 1, joined by lines."""

    values: np.ndarray

    @classmethod
    def of(cls, schedule: object) -> "TableSchedule | None":
        """None if it is no schedule. One that keeps a state is not advanced, and stays at its next value."""
        twin, points = _twin(schedule), np.arange(TABLE_SIZE) / (TABLE_SIZE - 1)
        with generators_kept():  # so that a random one gives the same value twice
            first = _value_at(twin, 1.0)
        keeps_state = abs(_value_at(twin, 1.0) - first) > 0
        values = np.array([first if keeps_state else _value_at(twin, point) for point in points.tolist()])
        known = np.isfinite(values)  # a schedule need not be defined where training never asks, as at exactly 0
        return cls(np.interp(points, points[known], values[known])) if known.any() else None

    def __call__(self, progress_remaining: float) -> float:
        return float(np.interp(progress_remaining, np.arange(len(self.values)) / (len(self.values) - 1), self.values))


def _twin(schedule: object) -> object:
    """A copy with closures and globals of its own, which `deepcopy` would share."""
    if isinstance(schedule, FunctionType):  # cloudpickle would only name one that can be imported
        code, defaults, keywords = schedule.__code__, schedule.__defaults__, schedule.__kwdefaults__
        schedule = FunctionType(code, dict(schedule.__globals__), None, defaults, schedule.__closure__)
        schedule.__kwdefaults__ = keywords
    try:
        return cloudpickle.loads(cloudpickle.dumps(schedule))
    except Exception:  # it holds a lock, a file or the like
        return copy.copy(schedule)


def _value_at(schedule: Any, progress: float) -> float:
    try:
        return float(schedule(progress))
    except Exception:
        return np.nan


class Record(NamedTuple):
    cls: type
    fields: tuple[str, ...]  # attributes, under the names that SB3's pickles give them too
    build: Callable[..., Any] | None = None  # from the fields in order; by default they are set on a blank object
    optional: tuple[str, ...] = ()  # further attributes, which most instances lack

    def rebuilt(self, fields: dict[str, Any]) -> Any:
        value: object = self.build(*map(fields.__getitem__, self.fields)) if self.build else object.__new__(self.cls)
        for name in [*(() if self.build else self.fields), *fields.keys() & self.optional]:
            vars(value)[name] = fields[name]
        return value

    def fields_of(self, value: object) -> dict[str, Any]:
        present = [name for name in self.optional if getattr(value, name, None) is not None]
        return {name: getattr(value, name) for name in (*self.fields, *present)}


def _discrete(n: Any, start: Any, dtype: np.dtype) -> spaces.Space:
    options: dict[str, Any] = {} if dtype == np.int64 else {"dtype": dtype}  # older Gymnasiums' Discrete takes none
    return (spaces.MultiDiscrete if np.ndim(n) else spaces.Discrete)(n, start=start, **options)


# By the name of the class, which files use.
RECORDS = {
    "Box": Record(spaces.Box, ("low", "high", "dtype"), lambda a, b, t: spaces.Box(a, b, dtype=t), ("channels_first",)),
    "Discrete": Record(spaces.Discrete, ("n", "start", "dtype"), _discrete),
    "MultiDiscrete": Record(spaces.MultiDiscrete, ("nvec", "start", "dtype"), _discrete),
    "MultiBinary": Record(spaces.MultiBinary, ("n",), spaces.MultiBinary),
    "Tuple": Record(spaces.Tuple, ("spaces",), spaces.Tuple),
    "Dict": Record(spaces.Dict, ("spaces",), lambda parts: spaces.Dict(list(parts.items()))),  # pairs keep the order
    "TableSchedule": Record(TableSchedule, ("values",)),
}


def record_name(value: object) -> str | None:
    """A subclass of a space describes the same values. A subclass of anything else has behaviour of its own."""
    kinds = type(value).__mro__ if isinstance(value, spaces.Space) else [type(value)]
    return next((one.__name__ for one in kinds if one.__name__ in RECORDS and RECORDS[one.__name__].cls is one), None)


def pack_episodes(buffer: EpisodeBuffer) -> dict[str, Any]:
    """Each field of all its episodes, end to end."""
    episodes, columns = list(buffer.episodes.values()), {}
    for name in _PER_EPISODE if episodes else ():
        parts = [getattr(episode, name) for episode in episodes]
        if parts[0] is not None:
            columns[name] = unnamed({key: np.concatenate([named(p)[key] for p in parts]) for key in named(parts[0])})
    settings = {name: getattr(buffer, name) for name in SETTINGS}
    lengths = np.array([episode.length for episode in episodes], np.int64)
    splits = {name: buffer.episode_ids(name) for name in ("train", "val", "test")}
    return {"settings": settings, "ids": buffer.episode_ids(), "lengths": lengths, "columns": columns, "splits": splits}


def unpack_episodes(packed: dict[str, Any]) -> EpisodeBuffer:
    buffer, start = EpisodeBuffer(**packed["settings"]), 0
    splits = {episode_id: name for name, ids in packed.get("splits", {}).items() for episode_id in ids}
    for index, (episode_id, length) in enumerate(zip(packed["ids"], packed["lengths"].tolist(), strict=True)):
        steps, states = slice(start, start + length), slice(start + index, start + index + length + 1)
        rows = dict.fromkeys(_PER_EPISODE, steps) | {"obs": states, "action_masks": states}
        fields = {name: map_arrays(itemgetter(rows[name]), column) for name, column in packed["columns"].items()}
        buffer.add_episode(**fields, episode_id=episode_id, split=splits.get(episode_id))
        start += length
    return buffer
