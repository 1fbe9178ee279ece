"""The parts that the built-in providers share: their inputs, their layers and their optimiser."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn
from torch.optim.adam import adam

from recall_rl.base.arrays import Arrays, map_arrays, named, unnamed
from recall_rl.base.moments import deviation_of, merge_moments
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.observations import ObservationSpec, Sensor
from recall_rl.wrappers.rewards.provider import Batch, RewardProvider, Traits

SMALLEST_IMAGE = 16  # a smaller grid is flattened
IMAGE_FEATURES = 64
STANDARD_LIMIT = 5.0


def channels_first(space: spaces.Space, floats: bool = True) -> spaces.Space:
    """The flat space with its images as SB3 turns them, so that a wrapper and its model mean the same networks.

    :param floats: Also turn the images of floats that VecNormalize makes of pixels, which SB3 leaves as they are.
    """
    parts: dict[str, spaces.Space] = {}
    for key, sensor in ObservationSpec(space).sensors.items():
        smallest = np.argmin(sensor.shape) if len(sensor.shape) == 3 else 0
        if (sensor.is_pixels and smallest) or (floats and sensor.dtype.kind == "f" and smallest == 2):
            low, high = (np.moveaxis(bound, 2, 0) for bound in (sensor.low, sensor.high))
            parts[key] = spaces.Box(low, high, dtype=sensor.dtype.type)
        else:
            parts[key] = sensor.space
    flat = unnamed(parts)
    return spaces.Dict(list(flat.items())) if isinstance(flat, dict) else flat


def turned(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A batch of images with their channels where `shape` has them. Anything else is left as it is."""
    if len(shape) != 3 or array.ndim < 3 or array.shape[-3:] == shape:
        return array
    moves = np.moveaxis(array, -1, -3), np.moveaxis(array, -3, -1)
    return next((moved for moved in moves if moved.shape[-3:] == shape), array)


class Steps:
    """A batch without its padding. Step k leads from `obs[before[k]]` to `obs[before[k] + 1]`."""

    def __init__(self, batch: Batch, observations: ObservationSpec, actions: ActionSpec) -> None:
        self.mask = as_numpy(batch["mask"]).astype(np.bool_)  # [B, L]
        self.seen = np.concatenate([self.mask[:, :1], self.mask], axis=1)  # [B, L+1]
        if not self.mask.any():
            raise ValueError("The batch holds no steps: its mask is False throughout")
        parts = observations.flatten(batch["obs"])
        for key, sensor in observations.sensors.items():
            parts[key] = sensor.rows(turned(as_numpy(parts[key])[self.seen], sensor.shape))[0]
        self.obs: Arrays = unnamed(parts)
        self.before = (self.seen.cumsum() - 1).reshape(self.seen.shape)[:, :-1][self.mask]
        self.actions = actions.from_env(map_arrays(lambda part: as_numpy(part)[self.mask], batch["actions"]))

    def spread(self, values: torch.Tensor) -> np.ndarray:
        """A value for each step as [B, L], with zeros on the padding."""
        rewards = np.zeros(self.mask.shape, np.float32)
        rewards[self.mask] = as_numpy(values)
        return rewards


class Standardizer(nn.Module):
    """Observations as flat rows: categories one-hot, and the rest in units of their running spread."""

    moments: torch.Tensor  # [3, width]: mean, variance, count
    # For each sensor. It is saved, as a model under VecNormalize states a space of floats for the same bytes.
    is_pixels: torch.Tensor

    def __init__(self, spec: ObservationSpec) -> None:
        super().__init__()
        sensors = spec.sensors.values()
        self.spec, widths = spec, [sensor.width for sensor in sensors]
        self._is_box = np.repeat([isinstance(sensor.space, spaces.Box) for sensor in sensors], widths)
        self.register_buffer("moments", torch.tensor([[0.0], [1.0], [0.0]], dtype=torch.float64).repeat(1, sum(widths)))
        self.register_buffer("is_pixels", torch.tensor([sensor.is_pixels for sensor in sensors]))

    def forward(self, obs: Arrays, learn: bool = False) -> torch.Tensor:
        rows, moments = self._rows(obs), as_numpy(self.moments)
        if learn:
            mean, variance, count = merge_moments(moments[0], moments[1], moments[2, 0], rows)
            moments = np.stack([mean * self._is_box, np.where(self._is_box, variance, 1), np.full_like(mean, count)])
            self.moments.copy_(torch.from_numpy(moments))
        standard = (rows - moments[0].astype(np.float32)) / deviation_of(*moments[:2]).astype(np.float32)
        return torch.as_tensor(standard, device=self.moments.device).clamp_(-STANDARD_LIMIT, STANDARD_LIMIT)

    def _rows(self, obs: Arrays) -> np.ndarray:
        parts = [sensor.features(named(obs)[key], scale_pixels=False) for key, sensor in self.spec.sensors.items()]
        for index in np.flatnonzero(as_numpy(self.is_pixels)):
            parts[index] = parts[index] / np.float32(255)
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)


class Senses(nn.Module):
    """Standardised rows with each image replaced by a few bounded features."""

    def __init__(self, spec: ObservationSpec) -> None:
        super().__init__()
        sensors = spec.sensors.values()
        self._widths = [sensor.width for sensor in sensors]
        self.parts = nn.ModuleList(_Convolutions(one.shape) if _is_image(one) else nn.Identity() for one in sensors)
        self.width = sum(IMAGE_FEATURES if _is_image(sensor) else sensor.width for sensor in sensors)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        parts = [read(part) for read, part in zip(self.parts, rows.split(self._widths, dim=1), strict=True)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


class _Convolutions(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._shape, self._axis = shape, 0 if shape[0] <= shape[2] else 2
        channels, sides = shape[self._axis], shape[:2] if self._axis else shape[1:]
        layers: list[nn.Module] = []
        while min(sides) > 6:
            wider = 32 if layers else 16
            layers += [_initialized(nn.Conv2d(channels, wider, 4, 2)), nn.ReLU()]
            channels, sides = wider, tuple(side // 2 - 1 for side in sides)
        last = mlp(channels * sides[0] * sides[1], IMAGE_FEATURES)
        self.layers = nn.Sequential(*layers, nn.Flatten(), last, nn.LayerNorm(IMAGE_FEATURES, elementwise_affine=False))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return self.layers(rows.unflatten(1, self._shape).movedim(1 + self._axis, 1))


class Trainable(nn.Module):
    """A module that holds Adam's state as buffers, so that its `state_dict` is all there is to save."""

    def add_optimizer(self) -> None:
        """Once every parameter exists."""
        self.adam = nn.Module()
        for index, tensor in enumerate(self._trained()):
            self.adam.register_buffer(f"exp_avg_{index}", torch.zeros_like(tensor))
            self.adam.register_buffer(f"exp_avg_sq_{index}", torch.zeros_like(tensor))
            self.adam.register_buffer(f"step_{index}", torch.zeros(()))

    def descend(self, loss: torch.Tensor, learning_rate: float, name: str) -> None:
        if not torch.isfinite(loss):
            raise FloatingPointError(f"The loss of {name} is NaN or infinite, so its update was not applied")
        weights, state = self._trained(), list(self.adam.buffers())
        gradients = [one.contiguous() for one in torch.autograd.grad(loss, weights, materialize_grads=True)]
        with torch.no_grad():
            adam(
                weights, gradients, state[0::3], state[1::3], [], state[2::3], fused=True, amsgrad=False, beta1=0.9,
                beta2=0.999, lr=learning_rate, weight_decay=0.0, eps=1e-8, maximize=False,
            )  # fmt: skip

    def _trained(self) -> list[torch.Tensor]:
        return [tensor for tensor in self.parameters() if tensor.requires_grad]


class NeuralProvider(RewardProvider):
    """A provider with one trainable module."""

    _traits = Traits(is_centred=True)
    _module: Any = None

    def setup(
        self, observation_space: spaces.Space, action_space: spaces.Space, device: torch.device | str = "cpu"
    ) -> None:
        self._observations, self._actions = ObservationSpec(channels_first(observation_space)), ActionSpec(action_space)
        module = self._build()
        module.add_optimizer()
        # The running statistics are float64, which Apple's GPUs lack.
        super().setup(observation_space, action_space, "cpu" if torch.device(device).type == "mps" else device)
        self._module = module.to(self.device)

    def get_modules(self) -> dict[str, Any]:
        return {} if self._module is None else {f"Module:{self.name}": self._module}

    def _build(self) -> Trainable:
        raise NotImplementedError

    def _steps(self, batch: Batch) -> Steps:
        if self._module is None:
            raise RuntimeError(f"{self.name} has no networks yet: call setup(), or give it to a model or RewardWrapper")
        return Steps(batch, self._observations, self._actions)

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.as_tensor(array, device=self.device)


def mlp(*sizes: int) -> nn.Sequential:
    """ReLU between the layers, whose outputs start at about the size of the inputs."""
    layers = [part for pair in pairwise(sizes) for part in (_initialized(nn.Linear(*pair)), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def as_numpy(values: Any) -> np.ndarray:
    return values.detach().cpu().numpy() if isinstance(values, torch.Tensor) else np.asarray(values)


def shapes_of(space: spaces.Space) -> dict[str, tuple[tuple[int, ...], int]]:
    """All that networks depend on: each part's shape, and its width once categories are one-hot."""
    return {key: (one.shape, one.width) for key, one in named(ObservationSpec(channels_first(space)).sensors).items()}


def _initialized(layer: nn.Linear | nn.Conv2d) -> nn.Module:
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    return layer


def _is_image(sensor: Sensor) -> bool:
    shape = sensor.shape
    return sensor.counts is None and len(shape) == 3 and min(shape[1], max(shape[0], shape[2])) >= SMALLEST_IMAGE
