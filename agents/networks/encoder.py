"""Raw observations of any space as one row of features."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from recall_rl.agents.networks.patches import Patches
from recall_rl.agents.networks.standardizer import LIMIT, Standardizer, exact_type, standardize, typical_values
from recall_rl.base.arrays import Arrays, Rows, count_rows, named
from recall_rl.base.moments import deviation_of, merge_moments
from recall_rl.base.peers import ALONE, Peers
from recall_rl.base.spaces.images import has_convolutions, has_patches
from recall_rl.base.spaces.observations import ObservationSpec, Sensor
from recall_rl.base.spaces.one_hot import OneHot
from recall_rl.base.spaces.slots import Match

SMALLEST_NATURE_IMAGE = 36


class Encoder(BaseFeaturesExtractor):
    """Flat sensors side by side, categories as one-hot, and then the features of each image.

    :param cnn_output_dim: Features per image; with 0, images are flattened too.
    :param normalize_observations: Standardise the flat Box values by running statistics, which `observe` updates.
    :param patches: Read images and grids with `Patches`, which runs on kernels, and not with convolutions.
    :param codes: With `patches`, the keys of grids that hold codes below 16 though their space allows more.
    :param adapt_units: Statistics ignore an outlier, follow a lasting change and keep float64's precision. Values
        beyond the `codes` are read as quantities.
    :param slots: What lines up with these is flat even if it is an image too, and its rows share their statistics.
    """

    mean: torch.Tensor
    variance: torch.Tensor
    count: torch.Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        cnn_output_dim: int = 128,
        normalize_images: bool = True,
        normalize_observations: bool = False,
        patches: bool = False,
        codes: Sequence[str] = (),
        adapt_units: bool = False,
        slots: Match | None = None,
    ) -> None:
        sensors = ObservationSpec(observation_space).sensors
        for key in codes:
            if key not in sensors:
                raise ValueError(f"codes names {key!r}, but the observation's keys are {list(sensors)}")
        self.patches, self.normalize_images = patches, normalize_images
        self._codes, self._image_size = codes, cnn_output_dim
        self.images = {key: sensors[key] for key in self.image_features(sensors)}
        parts = slots.parts if slots else []
        pictures = self.images.keys() - {key for part in parts for key in part.keys}
        self.flat = {key: sensor for key, sensor in sensors.items() if key not in pictures and sensor.width}
        dtypes = [_box_type(sensor) for sensor in self.flat.values() for _ in range(sensor.width)]
        super().__init__(observation_space, len(dtypes) + cnn_output_dim * len(self.images))
        self._boxes = np.flatnonzero([dtype is not None for dtype in dtypes])  # the columns that have statistics
        self.normalize_observations = normalize_observations and bool(dtypes)
        self._has_moments = self.normalize_observations and not adapt_units  # plain ones, in this module's buffers
        is_adaptive = normalize_observations and adapt_units and len(self._boxes)
        self.standardizer = Standardizer(dtypes) if is_adaptive else None
        if self.standardizer:
            boxes = [part for part in parts if _box_type(sensors[part.keys[0]])]
            self.standardizer.alike = [self.columns_of(part.keys)[part.table] for part in boxes]
        is_wide = any(dtype and exact_type(dtype) is np.float64 for dtype in {*dtypes})
        self._dtype = np.float64 if is_adaptive and is_wide else np.float32
        self.cnns = nn.ModuleList(
            Patches(sensor, cnn_output_dim, key in codes, normalize_images, adapt_units)
            if patches
            else _convolutions(sensor, cnn_output_dim)
            for key, sensor in self.images.items()
        )
        if self._has_moments:
            self.register_buffer("mean", torch.zeros(len(dtypes)))
            self.register_buffer("variance", torch.ones(len(dtypes)))
            self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def forward(self, observations: Rows) -> torch.Tensor:
        observations = named(observations)
        parts = [self._values(sensor, observations[key]) for key, sensor in self.flat.items()]
        if self.standardizer:
            is_double = any(part.dtype == torch.float64 for part in parts)
            parts = [self.standardizer(torch.cat([part.double() if is_double else part for part in parts], dim=1))]
        elif self._has_moments:
            standard = (torch.cat(parts, dim=1) - self.mean) / deviation_of(self.mean, self.variance)
            parts = [standard.clamp(-LIMIT, LIMIT)]
        for cnn, (key, sensor) in zip(self.cnns, self.images.items(), strict=True):
            image = observations[key]
            if not self.patches:
                image = self._values(sensor, image).float().unflatten(1, sensor.shape)
                image = image if sensor.channels_first else image.movedim(3, 1)
            parts.append(cnn(image))
        return torch.cat(parts, dim=1)

    def columns_of(self, keys: Sequence[str]) -> np.ndarray:
        """Where these flat sensors' features lie."""
        owners = np.repeat(list(self.flat), [sensor.width for sensor in self.flat.values()])
        return np.concatenate([np.flatnonzero(owners == key) for key in keys])

    def image_features(self, sensors: Mapping[str, Sensor]) -> dict[str, int]:
        """How many it makes of each of these sensors that it would read as an image."""
        return {
            key: self._image_size
            for key, sensor in sensors.items()
            if self._image_size and sensor.width
            if (has_patches(sensor, key in self._codes) if self.patches else has_convolutions(sensor))
        }

    def flat_features(self, observations: Arrays) -> np.ndarray:
        """`forward` in NumPy on the CPU, for the flat sensors."""
        rows, units = self._flat_values(observations), self._units()
        return rows if units is None else standardize(rows, units)

    def observe(self, observations: Arrays, peers: Peers = ALONE, starts: int = 0) -> None:
        """Add a batch, in which `starts` episodes begin, to the statistics. They cover the Box sensors alone."""
        for key, patches in self._patches():
            patches.observe(named(observations)[key], peers, starts)
        if self.standardizer:
            self.standardizer.observe(self._flat_values(observations), starts, peers)
        elif self._has_moments:
            rows = np.zeros((count_rows(observations), 0))  # categories alone are not made one-hot for this
            rows = self._flat_values(observations)[:, self._boxes] if len(self._boxes) else rows
            mean, variance = (moment.cpu().double().numpy()[self._boxes] for moment in (self.mean, self.variance))
            *moments, count = merge_moments(mean, variance, int(self.count), rows, peers)
            self.mean[self._boxes], self.variance[self._boxes] = torch.tensor(np.array(moments)).to(self.mean)
            self.count.fill_(count)

    def is_fresh(self) -> bool:
        """Whether it keeps statistics, and they have seen nothing."""
        parts: list[Any] = [self, *(patches for _, patches in self._patches())]
        return any(one.standardizer.is_fresh() if one.standardizer else getattr(one, "count", 1) == 0 for one in parts)

    def typical(self, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Made-up float64 [count, *shape] rows like those that it has seen, for each Box that it has statistics of."""
        rows = {key: one.typical_frames(count, rng) for key, one in self._patches()}
        if (units := self._units()) is not None:
            rest = typical_values(units, count, rng)
            for key, sensor in self.flat.items():
                values, rest = np.split(rest, [sensor.width], axis=1)
                if isinstance(sensor.space, spaces.Box):
                    rows[key] = values * (255 if self.normalize_images and sensor.is_pixels else 1)
        sensors = self.flat | self.images
        return {key: one.reshape(count, *sensors[key].shape) for key, one in rows.items() if one is not None}

    def _load_from_state_dict(self, state: dict[str, torch.Tensor], prefix: str, *others: object) -> None:
        if f"{prefix}variance" in state and self.normalize_observations and not self._has_moments:  # plain statistics
            mean, variance, count = (state.pop(prefix + name).cpu().numpy() for name in ("mean", "variance", "count"))
            if self.standardizer:
                own = self.standardizer.state_from(_plain_units(mean, variance), variance, count)
                state.update({f"{prefix}standardizer.{name}": tensor for name, tensor in own.items()})
        super()._load_from_state_dict(state, prefix, *others)

    def _patches(self) -> list[tuple[str, Patches]]:
        return [(key, cnn) for key, cnn in zip(self.images, self.cnns, strict=True) if isinstance(cnn, Patches)]

    def _units(self) -> np.ndarray | None:
        if self._has_moments and len(self._boxes):
            return _plain_units(self.mean.cpu().numpy(), self.variance.cpu().numpy())
        return self.standardizer.units.cpu().numpy() if self.standardizer else None

    def _flat_values(self, observations: Arrays) -> np.ndarray:
        arrays = named(observations)
        parts = [sensor.features(arrays[key], self.normalize_images, self._dtype) for key, sensor in self.flat.items()]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)

    def _values(self, sensor: Sensor, rows: torch.Tensor) -> torch.Tensor:
        flat = rows.reshape(-1, int(np.prod(sensor.shape)))
        if sensor.one_hot is not None:
            return one_hot(flat, sensor.one_hot)
        if self.standardizer and flat.dtype in (torch.float64, torch.int64, torch.int32) and not sensor.is_pixels:
            return flat.float() if flat.is_mps else flat.double()
        return flat.float() / 255 if self.normalize_images and sensor.is_pixels else flat.float()


def observe(extractors: Iterable[nn.Module], observations: Arrays, peers: Peers = ALONE, starts: int = 0) -> None:
    """Add every worker's batch to the statistics of each that is an `Encoder`, once."""
    for extractor in dict.fromkeys(extractors):
        if isinstance(extractor, Encoder):
            extractor.observe(observations, peers, starts)


def one_hot(categories: torch.Tensor, table: OneHot) -> torch.Tensor:
    """`OneHot.__call__` in torch, as float32."""
    columns, values = (torch.as_tensor(array, device=categories.device) for array in (table.columns, table.values))
    return (categories.long().index_select(1, columns) == values).float()


def _plain_units(mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """As `Standardizer.units`."""
    return np.array([mean, 0 * mean, deviation_of(mean, variance)], np.float32)


def _box_type(sensor: Sensor) -> np.dtype | None:
    return sensor.dtype if isinstance(sensor.space, spaces.Box) else None


def _convolutions(sensor: Sensor, output_size: int) -> nn.Module:
    channels, sides = sensor.shape[0 if sensor.channels_first else 2], sensor.sides
    if min(sides) >= SMALLEST_NATURE_IMAGE:
        plan = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]  # (channels, kernel, stride), as in SB3's NatureCNN
    else:
        plan = [(16, 4, 2), (32, 3, 2)] if min(sides) >= 16 else [(16, 3, 1), (32, 3, 1)]
    layers: list[nn.Module] = []
    for next_channels, kernel, stride in plan:
        layers += [nn.Conv2d(channels, next_channels, kernel, stride), nn.ReLU()]
        channels, sides = next_channels, tuple((side - kernel) // stride + 1 for side in sides)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * sides[0] * sides[1], output_size), nn.ReLU())
