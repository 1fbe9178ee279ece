"""Raw observations of any space as one row of features."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from torch import nn

from recall_rl.agents.kernels.standardize import LIMIT, standardize
from recall_rl.agents.networks.patches import Patches
from recall_rl.agents.networks.standardizer import Standardizer, exact_type
from recall_rl.base.arrays import Arrays, Rows, count_rows, named
from recall_rl.base.moments import ROUNDING, SMALLEST_VARIANCE, deviation_of, merge_moments
from recall_rl.base.peers import ALONE, Peers
from recall_rl.base.spaces.images import has_convolutions, has_patches
from recall_rl.base.spaces.observations import ObservationSpec, Sensor
from recall_rl.base.spaces.one_hot import OneHot

SMALLEST_NATURE_IMAGE = 36


class Encoder(BaseFeaturesExtractor):
    """Flat sensors side by side, categories as one-hot, and then the features of each image.

    :param cnn_output_dim: Features per image; with 0, images are flattened too.
    :param normalize_observations: Standardise the flat Box values by running statistics, which `observe` updates.
    :param patches: Read images and grids with `Patches`, which runs on kernels, and not with convolutions.
    :param codes: With `patches`, the keys of grids that hold codes below 16 though their space allows more.
    :param adapt_units: Statistics ignore an outlier, follow a lasting change and keep float64's precision. Values
        beyond the `codes` are read as quantities.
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
    ) -> None:
        sensors = ObservationSpec(observation_space).sensors
        for key in codes:
            if key not in sensors:
                raise ValueError(f"codes names {key!r}, but the observation's keys are {list(sensors)}")
        self.patches, self.adapt_units = patches, adapt_units
        self.images = {
            key: sensor
            for key, sensor in sensors.items()
            if cnn_output_dim and (has_patches(sensor, key in codes) if patches else has_convolutions(sensor))
        }
        self.flat = {key: sensor for key, sensor in sensors.items() if key not in self.images and sensor.width}
        width = sum(sensor.width for sensor in self.flat.values())
        super().__init__(observation_space, width + cnn_output_dim * len(self.images))
        self.normalize_images = normalize_images
        dtypes = [_box_type(sensor) for sensor in self.flat.values() for _ in range(sensor.width)]
        boxes = {dtype for dtype in dtypes if dtype is not None}
        self.normalize_observations, self._has_boxes = normalize_observations and width > 0, bool(boxes)
        self.standardizer = Standardizer(dtypes) if normalize_observations and adapt_units and boxes else None
        self._has_moments = self.normalize_observations and not adapt_units  # plain ones, in this module's buffers
        self._dtype = np.float64 if self.standardizer and np.float64 in map(exact_type, boxes) else np.float32
        self.cnns = nn.ModuleList(
            Patches(sensor, cnn_output_dim, key in codes, normalize_images, adapt_units)
            if patches
            else _convolutions(sensor, cnn_output_dim)
            for key, sensor in self.images.items()
        )
        if self._has_moments:
            self.register_buffer("mean", torch.zeros(width))
            self.register_buffer("variance", torch.ones(width))
            self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def forward(self, observations: Rows) -> torch.Tensor:
        observations = named(observations)
        parts = [self._values(sensor, observations[key]) for key, sensor in self.flat.items()]
        if self.standardizer:
            dtype = torch.float64 if any(part.dtype == torch.float64 for part in parts) else torch.float32
            parts = [self.standardizer(torch.cat([part.to(dtype) for part in parts], dim=1))]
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

    def flat_features(self, observations: Arrays) -> np.ndarray:
        """`forward` in NumPy on the CPU, for the flat sensors."""
        rows = self._flat_values(observations)
        if self.standardizer:
            return self.standardizer.of_array(rows)
        if not self._has_moments or not self._has_boxes:
            return rows
        standard = np.empty_like(rows)
        mean, variance = self.mean.numpy(), self.variance.numpy()
        if not mean.shape == variance.shape == rows.shape[1:]:
            raise ValueError(f"The encoder's statistics have the shape {mean.shape}, and not {rows.shape[1:]}")
        standardize(rows, mean, variance, SMALLEST_VARIANCE, ROUNDING, np.empty(len(mean), np.float32), standard)
        return standard

    def observe(self, observations: Arrays, peers: Peers = ALONE, starts: int = 0) -> None:
        """Add a batch, in which `starts` episodes begin, to the statistics. They cover the Box sensors alone."""
        for cnn, key in zip(self.cnns, self.images, strict=True):
            if isinstance(cnn, Patches):
                cnn.observe(named(observations)[key], peers, starts)
        if self.standardizer:
            self.standardizer.observe(self._flat_values(observations), starts, peers)
        if not self._has_moments:
            return
        arrays, first, count = named(observations), 0, int(self.count)
        for key, sensor in self.flat.items():
            columns, first = slice(first, first + sensor.width), first + sensor.width
            if isinstance(sensor.space, spaces.Box):
                mean, variance = (moment[columns].cpu().double().numpy() for moment in (self.mean, self.variance))
                rows = sensor.features(arrays[key], self.normalize_images)
                mean, variance, _ = merge_moments(mean, variance, count, rows, peers)
                self.mean[columns], self.variance[columns] = torch.from_numpy(mean), torch.from_numpy(variance)
        self.count += int(peers.sum(np.array(count_rows(observations))))

    def is_fresh(self) -> bool:
        """Whether it keeps statistics, and they have seen nothing."""
        is_empty = any(not count for name, count in self.named_buffers() if name.endswith("count"))
        return is_empty or any(isinstance(part, Standardizer) and part.is_fresh() for part in self.modules())

    def typical(self, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Made-up float64 [count, *shape] rows like those that it has seen, for each Box that it has statistics of."""
        rows, first = {}, 0
        if self.standardizer or self._has_moments:
            if self.standardizer:
                values = self.standardizer.typical(count, rng)
            else:
                mean, deviation = self.mean.cpu().numpy(), self.variance.sqrt().cpu().numpy()
                values = mean + deviation * rng.uniform(-2, 2, (count, len(mean)))
            for key, sensor in self.flat.items():
                columns, first = slice(first, first + sensor.width), first + sensor.width
                if isinstance(sensor.space, spaces.Box):
                    rows[key] = values[:, columns] * (255 if self.normalize_images and sensor.is_pixels else 1)
        for cnn, key in zip(self.cnns, self.images, strict=True):
            if isinstance(cnn, Patches) and (cnn.span or cnn.standardizer) and cnn.tiling.codes is None:
                rows[key] = cnn.typical_frames(count, rng)
        sensors = self.flat | self.images
        return {key: one.reshape(count, *sensors[key].shape) for key, one in rows.items()}

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        if (
            f"{prefix}variance" in state and self.adapt_units and self.normalize_observations
        ):  # from an encoder without it
            moments = [state.pop(prefix + name).cpu().numpy() for name in ("mean", "variance", "count")]
            for name, tensor in self.standardizer.state_from(*moments).items() if self.standardizer else ():
                state[f"{prefix}standardizer.{name}"] = tensor
        super()._load_from_state_dict(state, prefix, *others)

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


def stand_in(space: spaces.Space, extractor_class: type, options: dict[str, Any], normalize_images: bool) -> Any:
    """Arguments for an `Encoder` if one of SB3's extractors was chosen and cannot take `space`; otherwise None."""
    spec = ObservationSpec(space)
    sensors = spec.sensors.values()
    fits = all(map(_sb3_can_flatten, sensors))
    if extractor_class is FlattenExtractor:
        fits, size = fits and not spec.is_dict, 0
    elif extractor_class in (NatureCNN, CombinedExtractor):
        lone = extractor_class is NatureCNN
        takes_floats = options.get("normalized_image", not normalize_images)
        images = [sensor for sensor in sensors if sensor.is_pixels or (takes_floats and len(sensor.shape) == 3)]
        fits &= all(min(image.shape[1:]) >= SMALLEST_NATURE_IMAGE for image in images)
        fits &= not spec.is_dict and bool(images) if lone else spec.is_dict
        size = options.get("features_dim", 512) if lone else options.get("cnn_output_dim", 256)
    else:
        return None
    return None if fits else {"cnn_output_dim": size, "normalize_images": normalize_images}


def _box_type(sensor: Sensor) -> np.dtype | None:
    return sensor.dtype if isinstance(sensor.space, spaces.Box) else None


def _sb3_can_flatten(sensor: Sensor) -> bool:
    if sensor.counts is None:
        return bool(sensor.shape and sensor.width)
    return len(sensor.shape) <= 1 and sensor.width > 0 and not sensor.low.any()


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
