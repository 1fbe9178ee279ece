"""Any observation space as one array or a flat dict of arrays."""

import math
import warnings
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property

import numpy as np
from gymnasium import spaces

from recall_rl.base.arrays import SINGLE, Arrays, EnvValue, named, unnamed
from recall_rl.base.spaces.layout import looks_channels_first, stated_layout
from recall_rl.base.spaces.one_hot import OneHot

# Joins the keys of nested spaces. Torch forbids "." in the names of modules, which SB3 makes of these keys.
SEPARATOR = "/"


class Sensor:
    """One array of an observation. A categorical one takes `counts` values upwards of `low`, per element."""

    def __init__(self, key: str, space: spaces.Space) -> None:
        self.space = space
        self.label = "observation" if key == SINGLE else f"observation[{key!r}]"
        self.counts: np.ndarray | None = None
        self.low: np.ndarray
        self.high: np.ndarray
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
            self.counts = np.asarray(counts, np.int64).reshape(-1)
            self.low = np.asarray(space.start, np.int64)
            self.high = self.low + np.asarray(counts, np.int64) - 1
        elif isinstance(space, spaces.MultiBinary):
            self.low, self.high = np.zeros(space.shape), np.ones(space.shape)
        elif isinstance(space, spaces.Box):
            self.low, self.high = space.low, space.high
        else:
            raise ValueError(
                f"The space of the {self.label} is {space}, which is not supported. Use Box, Discrete, MultiDiscrete "
                "or MultiBinary, alone or in Tuple and Dict, or drop it with gymnasium.wrappers.FilterObservation."
            )
        self.shape: tuple[int, ...] = tuple(space.shape or ())
        self.dtype = np.dtype(space.dtype)
        # Its width as network input: categories become one-hot.
        self.width = int(np.prod(self.shape) if self.counts is None else self.counts.sum())
        self.one_hot = None if self.counts is None else OneHot(self.counts, self.low.reshape(-1))

    @cached_property
    def is_pixels(self) -> bool:
        """Whether it is what SB3 calls an image: three axes of bytes from 0 to 255."""
        are_bytes = self.dtype == np.uint8 and (self.low == 0).all() and (self.high == 255).all()
        return len(self.shape) == 3 and bool(are_bytes)

    @cached_property
    def channels_first(self) -> bool:
        """If it is an image: as its Box states, or else by its shape."""
        stated = stated_layout(self.space)
        return looks_channels_first(self.shape) if stated is None else stated

    @property
    def sides(self) -> tuple[int, ...]:
        """If it is an image, its height and width. Two axes are one channel, and four are a stack of frames."""
        return self.shape[-2:] if self.channels_first else self.shape[-3:-1]

    def rows(self, value: object) -> tuple[np.ndarray, bool]:
        """`value` as [n, *shape], and whether it had that first axis already."""
        array = np.asarray(value)
        if array.dtype.kind not in "fiub":
            raise ValueError(f"The {self.label} must hold numbers, not {value!r:.80}")
        if self.shape not in (array.shape, array.shape[1:]) and array.ndim in (3, 4) and self.is_pixels:
            # SB3 moves the channels of a training env to the front; the user's own env still has them last.
            array = np.moveaxis(array, -1, -3)
        if array.shape == self.shape:
            return array[None], False
        if array.shape[1:] == self.shape:
            return array, True
        if self.shape == () and array.shape[1:] == (1,):
            return array[:, 0], True
        raise ValueError(
            f"Unexpected observation shape {np.asarray(value).shape} for the {self.label}: "
            f"expected {self.shape}, or that with a batch axis in front"
        )

    def features(self, rows: np.ndarray, scale_pixels: bool, dtype: type[np.floating] = np.float32) -> np.ndarray:
        """[n, *shape] as floats [n, width]."""
        flat = rows.reshape(len(rows), -1 if len(rows) else math.prod(self.shape))
        flat = np.ascontiguousarray(flat if self.one_hot is None else self.one_hot(flat), dtype)
        return flat / np.float32(255) if scale_pixels and self.is_pixels else flat

    def find_fault(self, rows: np.ndarray) -> tuple[int, str] | None:
        """The first of [n, *shape] rows that no network can take, and why."""
        if self.counts is not None:
            good = (rows >= self.low) & (rows <= self.high)
        elif rows.dtype.kind == "f":
            # A float64 beyond float32's range would become infinite in the network.
            good = np.isfinite(rows) if rows.itemsize <= 4 else np.abs(rows) <= np.finfo(np.float32).max
        else:
            return None
        if np.count_nonzero(good) == good.size:
            return None
        fault = f"a NaN or infinite {self.label}" if self.counts is None else f"an {self.label} outside {self.space}"
        return int(np.argmin(good.reshape(len(rows), -1).all(axis=1))), fault


class ObservationSpec:
    """An observation space, with Tuple and nested Dict flattened to a Dict whose keys are paths such as "arm/0".

    Text is left out, and so are `texts`, the keys of parts that hold it as numbers.
    """

    def __init__(self, space: spaces.Space, texts: Collection[str] = ()) -> None:
        leaves = list(leaf_spaces(space))
        self.texts = [key for key, leaf in leaves if key in texts or (key != SINGLE and _is_text(leaf))]
        leaves = [(key, leaf) for key, leaf in leaves if key not in self.texts]
        self.sensors = {key: Sensor(key, leaf) for key, leaf in leaves}
        if len(self.sensors) < len(leaves):
            raise ValueError(f"Two parts of the observation space get one name when joined with {SEPARATOR!r}: {space}")
        if not any(sensor.width for sensor in self.sensors.values()):
            raise ValueError(f"The observation space holds no values: {space}")
        self.is_dict = isinstance(space, spaces.Dict | spaces.Tuple)
        if self.is_dict and SINGLE in self.sensors:
            raise ValueError("The keys of a Dict observation space must not be empty")
        is_flat = not self.is_dict or (isinstance(space, spaces.Dict) and list(space.spaces) == list(self.sensors))
        self.space = space if is_flat else spaces.Dict(leaves)

    def warn_of_text(self) -> None:
        for key in self.texts:
            warnings.warn(f"The observation's part {key!r} is text, so the agent does not see it.", stacklevel=1)

    def flatten(self, observation: object) -> dict[str, EnvValue]:
        """The parts of a nested or already flat observation by sensor key, unconverted."""
        if not self.is_dict:
            return {SINGLE: observation}
        parts = dict(self._leaf_values(observation, SINGLE))
        if len(parts) < len(self.sensors):
            missing = [key for key in self.sensors if key not in parts]
            raise ValueError(f"The observation lacks {missing}; its space has the parts {list(self.sensors)}")
        return {key: parts[key] for key in self.sensors}

    def batch(self, observation: object) -> tuple[Arrays, bool]:
        """A user's observation, single or batched, as checked [n, ...] arrays; and whether it was batched."""
        is_pair = isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict)
        if is_pair and not any(key.startswith(f"1{SEPARATOR}") for key in self.sensors):
            raise ValueError("Got the (observation, info) pair that env.reset() returns; pass the observation alone")
        arrays, sizes = {}, set()
        for key, value in self.flatten(observation).items():
            arrays[key], is_batched = self.sensors[key].rows(value)
            sizes.add(len(arrays[key]) if is_batched else 0)
        if len(sizes) > 1 and sizes != {0, 1}:
            lengths = {key: len(array) for key, array in arrays.items()}
            raise ValueError(f"The parts of the observation have different batch sizes: {lengths}")
        if fault := self.find_fault(unnamed(arrays)):
            raise ValueError(f"Got {fault[1]} in row {fault[0]}")
        return unnamed(arrays), sizes != {0}

    def find_fault(self, batch: Arrays) -> tuple[int, str] | None:
        """The first row of a flat batch that no network can take, and why."""
        for key, rows in named(batch).items():
            if fault := self.sensors[key].find_fault(rows):
                return fault
        return None

    def features(self, batch: Arrays, scale_pixels: bool = True) -> np.ndarray:
        """All sensors side by side, as float32 [n, total width]."""
        if not isinstance(batch, dict):
            return self.sensors[SINGLE].features(batch, scale_pixels)
        return np.concatenate([sensor.features(batch[key], scale_pixels) for key, sensor in self.sensors.items()], 1)

    def every_nth_feature(self, batch: Arrays, stride: int) -> np.ndarray:
        """`features(batch)[:, ::stride]`, without turning whole frames into floats."""
        parts, first = [], 0
        for key, sensor in self.sensors.items():
            rows, columns = named(batch)[key], slice(-first % stride, None, stride)
            if sensor.one_hot is None:
                parts.append(sensor.features(rows.reshape(len(rows), -1)[:, columns], True))
            else:
                parts.append(sensor.features(rows, True)[:, columns])
            first += sensor.width
        return np.concatenate(parts, axis=1)

    def zeros(self, *leading: int) -> Arrays:
        return unnamed({key: np.zeros((*leading, *sensor.shape), sensor.dtype) for key, sensor in self.sensors.items()})

    def _leaf_values(self, value: object, path: str) -> Iterator[tuple[str, EnvValue]]:
        if path in self.sensors:
            yield path, value
        elif isinstance(value, Mapping | tuple | list):
            for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from self._leaf_values(part, _join(path, key))


def _is_text(space: spaces.Space) -> bool:
    """Gymnasium's Text, or a space of strings such as MiniGrid's mission."""
    return space.dtype is not None and space.dtype.kind == "U"


def _join(path: str, key: object) -> str:
    return f"{path}{SEPARATOR}{key}" if path else str(key)


def leaf_spaces(space: spaces.Space, path: str = SINGLE) -> Iterator[tuple[str, spaces.Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            yield from leaf_spaces(part, _join(path, key))
    else:
        yield path, space
