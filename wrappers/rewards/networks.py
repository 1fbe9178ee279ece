"""The parts that the built-in providers share: their inputs, their layers and their optimiser."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike
from torch import nn
from torch.optim.adam import adam

from recall_rl.base.arguments import check_integer
from recall_rl.base.arrays import Arrays, map_arrays, named, unnamed
from recall_rl.base.moments import deviation_of, merge_moments
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.layout import stated_layout, with_layout
from recall_rl.base.spaces.observations import ObservationSpec, Sensor
from recall_rl.base.units import AdaptiveMoments
from recall_rl.wrappers.rewards.provider import Batch, RewardProvider, Traits
from recall_rl.wrappers.rewards.steps import Step

SMALLEST_IMAGE = 16  # a smaller grid is flattened
IMAGE_FEATURES = 64
STANDARD_LIMIT = 5.0

# Rewards [envs] for one step of each env. It advances the provider's state [envs, its size] in place.
StepScorer = Callable[[Step, np.ndarray], np.ndarray]


def channels_first(space: spaces.Space, floats: bool = True) -> spaces.Space:
    """The flat space with its images turned, so that a wrapper and its model mean the same networks.

    A Box that states no layout is turned as SB3 would turn it, which stored networks rely on.

    :param floats: Also turn the images of floats that VecNormalize makes of pixels, which SB3 leaves as they are.
    """
    parts: dict[str, spaces.Space] = {}
    for key, sensor in ObservationSpec(space).sensors.items():
        stated, parts[key] = stated_layout(sensor.space), sensor.space
        if len(sensor.shape) == 3 and (sensor.is_pixels or (floats and sensor.dtype.kind == "f")):
            by_sb3 = np.argmin(sensor.shape) in ((1, 2) if sensor.is_pixels else (2,))
            if by_sb3 if stated is None else not stated:
                low, high = (np.moveaxis(bound, 2, 0) for bound in (sensor.low, sensor.high))
                parts[key] = with_layout(
                    spaces.Box(low, high, dtype=sensor.dtype.type), None if stated is None else True
                )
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
        # In float32, values with a large offset would lose their differences.
        self._dtype = np.float64 if any(sensor.dtype == np.float64 for sensor in sensors) else np.float32
        self.register_buffer("moments", torch.tensor([[0.0], [1.0], [0.0]], dtype=torch.float64).repeat(1, sum(widths)))
        self.register_buffer("is_pixels", torch.tensor([sensor.is_pixels for sensor in sensors]))

    def forward(self, obs: Arrays, learn: bool = False) -> torch.Tensor:
        if learn:
            rows, known = self._rows(obs), AdaptiveMoments(self.moments.shape[1])
            known.state[:3] = mean, variance, count = as_numpy(self.moments)
            rows = known.trimmed(rows) if count[0] and not self.is_pixels.any() else rows
            mean, variance, count = merge_moments(mean, variance, count[0], rows)
            moments = np.stack([mean * self._is_box, np.where(self._is_box, variance, 1), np.full_like(mean, count)])
            self.moments.copy_(torch.from_numpy(moments))
        return torch.as_tensor(self.in_numpy()(obs), device=self.moments.device)

    def in_numpy(self) -> Callable[[Arrays], np.ndarray]:
        """With the moments as they are now."""
        mean, variance, _ = as_numpy(self.moments)
        mean, deviation = mean.astype(self._dtype), deviation_of(mean, variance).astype(self._dtype)
        low, high = np.float32(-STANDARD_LIMIT), np.float32(STANDARD_LIMIT)
        return lambda obs: np.minimum(np.maximum((self._rows(obs) - mean) / deviation, low), high, dtype=np.float32)

    def _rows(self, obs: Arrays) -> np.ndarray:
        parts = [sensor.features(named(obs)[key], False, self._dtype) for key, sensor in self.spec.sensors.items()]
        parts = [part / 255 if scales else part for part, scales in zip(parts, self.is_pixels.tolist(), strict=True)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)


class FeatureExtractor(nn.Module):
    """Standardised rows with each image replaced by a few bounded features."""

    def __init__(self, spec: ObservationSpec) -> None:
        super().__init__()
        sensors = spec.sensors.values()
        self._widths = [sensor.width for sensor in sensors]
        self.parts = nn.ModuleList(_Convolutions(one) if _is_image(one) else nn.Identity() for one in sensors)
        self.width = sum(IMAGE_FEATURES if _is_image(sensor) else sensor.width for sensor in sensors)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        parts = [read(part) for read, part in zip(self.parts, rows.split(self._widths, dim=1), strict=True)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


class _Convolutions(nn.Module):
    def __init__(self, sensor: Sensor) -> None:
        super().__init__()
        self._shape, self._axis = sensor.shape, _channel_axis(sensor)
        channels, sides = self._shape[self._axis], self._shape[:2] if self._axis else self._shape[1:]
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
        self.adam, self.version = nn.Module(), object()  # a new version stands for each change
        for index, tensor in enumerate(self._trained()):
            self.adam.register_buffer(f"exp_avg_{index}", torch.zeros_like(tensor))
            self.adam.register_buffer(f"exp_avg_sq_{index}", torch.zeros_like(tensor))
            self.adam.register_buffer(f"step_{index}", torch.zeros(()))

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self.version = object()
        return super().load_state_dict(*args, **kwargs)

    def descend(self, loss: torch.Tensor, learning_rate: float, name: str) -> None:
        self.version = object()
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
    _module: Any = None  # a Trainable, with attributes of the subclass's choosing

    def __init__(
        self,
        strength: float = 1.0,
        gamma: float = 0.99,
        learning_rate: float = 3e-4,
        name: str | None = None,
        *,
        hidden_size: int = 128,
    ) -> None:
        super().__init__(strength, gamma, learning_rate, name)
        self.hidden_size = check_integer("hidden_size", hidden_size, 1)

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

    def _step_scorer(self) -> StepScorer | None:
        """`evaluate`'s twin in NumPy, good until the next update. On a few rows, torch is mostly overhead."""
        return None

    def _encoded(self, step: Step) -> np.ndarray:
        return self._actions.encode(self._actions.from_env(step["actions"]))

    def _steps(self, batch: Batch) -> Steps:
        if self._module is None:
            raise RuntimeError(f"{self.name} has no networks yet: call setup(), or give it to a model or RewardWrapper")
        return Steps(batch, self._observations, self._actions)

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.as_tensor(array, device=self.device)


def step_scorer(provider: RewardProvider) -> StepScorer | None:
    """A built-in provider's, unless `evaluate` is a user's, or it reads images or runs on a GPU."""
    if not (isinstance(provider, NeuralProvider) and provider.evaluate.__module__.startswith(f"{__package__}.")):
        return None
    has_images = any(map(_is_image, provider._observations.sensors.values()))
    return provider._step_scorer() if provider.device.type == "cpu" and not has_images else None


def is_untrained(provider: RewardProvider) -> bool:
    return isinstance(provider, NeuralProvider) and not provider._module.adam.step_0


def version_of(provider: RewardProvider) -> object:
    return provider._module.version if isinstance(provider, NeuralProvider) else None


def in_numpy(*modules: nn.Module) -> Callable[[np.ndarray], np.ndarray]:
    """Their linear layers, ReLUs and layer norms in a row, with the same weights."""
    layers = [layer for module in modules for layer in module.modules()]
    stages = [_stage(layer) for layer in layers if isinstance(layer, nn.Linear | nn.ReLU | nn.LayerNorm)]

    def run(rows: np.ndarray) -> np.ndarray:
        for stage in stages:
            rows = stage(rows)
        return rows

    return run


def _stage(layer: nn.Linear | nn.ReLU | nn.LayerNorm) -> Callable[[np.ndarray], np.ndarray]:
    if isinstance(layer, nn.Linear):
        weight, bias = as_numpy(layer.weight).T, as_numpy(layer.bias)
        return lambda rows: rows.dot(weight) + bias
    if isinstance(layer, nn.ReLU):
        return lambda rows: np.maximum(rows, np.float32(0))
    average, epsilon = np.full((layer.normalized_shape[0], 1), 1 / layer.normalized_shape[0], np.float32), layer.eps
    return lambda rows: (centred := rows - rows.dot(average)) / np.sqrt(np.square(centred).dot(average) + epsilon)


def mlp(*sizes: int) -> nn.Sequential:
    """ReLU between the layers, whose outputs start at about the size of the inputs."""
    layers = [part for pair in pairwise(sizes) for part in (_initialized(nn.Linear(*pair)), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def as_numpy(values: torch.Tensor | ArrayLike) -> np.ndarray:
    return values.detach().cpu().numpy() if isinstance(values, torch.Tensor) else np.asarray(values)


def shapes_of(space: spaces.Space) -> dict[str, tuple[tuple[int, ...], int]]:
    """All that networks depend on: each part's shape, and its width once categories are one-hot."""
    return {key: (one.shape, one.width) for key, one in named(ObservationSpec(channels_first(space)).sensors).items()}


def _initialized(layer: nn.Linear | nn.Conv2d) -> nn.Module:
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    return layer


def _channel_axis(sensor: Sensor) -> int:
    """Where the Box states no layout, the smaller end, which stored networks rely on."""
    is_first = sensor.shape[0] <= sensor.shape[2] if stated_layout(sensor.space) is None else sensor.channels_first
    return 0 if is_first else 2


def _is_image(sensor: Sensor) -> bool:
    is_grid = sensor.counts is None and len(sensor.shape) == 3
    return is_grid and min(np.delete(sensor.shape, _channel_axis(sensor))) >= SMALLEST_IMAGE
