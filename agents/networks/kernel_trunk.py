"""`Trunk` on kernels. Torch still runs convolutions, and a features extractor of a user's own."""

from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import torch
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn

from recall_rl.agents.kernels.autograd import as_array
from recall_rl.agents.kernels.obstacles import is_altered
from recall_rl.agents.kernels.route import Route
from recall_rl.agents.kernels.tower import Pass, Tower, Weights, Wiring
from recall_rl.agents.networks.encoder import Encoder
from recall_rl.agents.networks.kernel_encoder import KernelEncoder
from recall_rl.agents.networks.standardizer import Standardizer
from recall_rl.agents.networks.trunk import Trunk, as_tensors
from recall_rl.base.arrays import Arrays
from recall_rl.base.pieces import Pieces
from recall_rl.base.spaces.observations import ObservationSpec

Origin = torch.Tensor | KernelEncoder  # what takes the gradient of features: their tensor, or what made them
FeatureGradients = list[tuple[Origin, np.ndarray]]


class Features(NamedTuple):
    array: np.ndarray  # [rows, width]
    origin: Origin | None = None  # if their gradient is wanted


class KernelTrunk(Weights):
    """Its state lies from `column` on. Raises `Obstacle` if its core has no kernels."""

    def __init__(self, trunk: Trunk, column: int = 0) -> None:
        self.trunk, self.flatten = trunk, _flattener(trunk)
        extractor = trunk.extractor
        has_kernels = type(extractor) is Encoder and extractor.patches and extractor.images
        self.encoder = KernelEncoder(extractor) if has_kernels else None  # type: ignore[arg-type]
        self.tower = None if trunk.core is None else Tower.of([trunk.core], column)
        super().__init__([] if self.tower is None else [self.tower])
        self.previous = slice(column + trunk.core_size, column + trunk.state_size)  # the action's columns

    def encode(self, obs: Arrays, trains: bool = False) -> Features:
        if self.flatten:
            return Features(self.flatten(obs))
        if self.encoder:
            trains = trains and any(tensor.requires_grad for tensor in self.encoder.parameters)
            return Features(self.encoder(obs, trains), self.encoder if trains else None)
        with torch.set_grad_enabled(trains):
            tensor = self.trunk.encode(as_tensors(obs))
        return Features(as_array(tensor), tensor if tensor.requires_grad else None)

    def lay_out(self, route: Route, features: np.ndarray) -> np.ndarray:
        """What heads read, for one step. It writes the core's columns of the route's next state."""
        return self._wire(route, features, route.state[:, self.previous])

    def forward(
        self, features: Features, state: np.ndarray, pieces: Pieces, taken: np.ndarray, rows: np.ndarray | None = None
    ) -> np.ndarray:
        """What heads read along packed pieces, at `rows` or at all. `taken` is each row's encoded action."""
        self._features, self._rows = features, rows
        previous = None
        if self.trunk.action_size:
            previous = np.concatenate([state[:, self.previous], taken.take(pieces.previous_rows(), axis=0)])
        seen = self._wire(Pass(state, pieces.sizes), features.array, previous)
        return seen if rows is None else seen.take(rows, axis=0)

    def backward(self, d_seen: np.ndarray) -> FeatureGradients:
        """After `forward`, whose `rows` must not repeat. Returns what `finish_backward` takes."""
        (count, width), origin = self._features.array.shape, self._features.origin
        gradients = []
        if self.tower is not None:
            d_memory = self._to_all_rows(d_seen[:, : self.tower.output_size], count)
            gradients.append(self.tower.backward(d_memory, origin is not None)[:, :width])
        if origin is not None and (self.tower is None or self.trunk.shows_features):
            gradients.append(self._to_all_rows(d_seen[:, d_seen.shape[1] - width :], count))
        return [] if origin is None else [(origin, np.array(reduce(np.add, gradients)))]

    def _wire(self, wiring: Wiring, features: np.ndarray, previous: np.ndarray | None) -> np.ndarray:
        """The twin of `Trunk.recall`."""
        if self.tower is None:
            return features
        memory = wiring.through([self.tower], features if previous is None else wiring.joined(features, previous))
        return wiring.joined(memory, features) if self.trunk.shows_features else memory

    def _to_all_rows(self, gradient: np.ndarray, count: int) -> np.ndarray:
        if self._rows is None:
            return np.ascontiguousarray(gradient)
        spread = np.zeros((count, gradient.shape[1]), np.float32)
        spread[self._rows] = gradient
        return spread


def finish_backward(features: FeatureGradients, trunks: Iterable[KernelTrunk]) -> None:
    """Pass the features' gradients on to the trunks' extractors, in one call, as one loss would."""
    for extractor in {trunk.trunk.extractor for trunk in trunks} if features else ():
        extractor.zero_grad()
    if pairs := [(origin, torch.from_numpy(d)) for origin, d in features if isinstance(origin, torch.Tensor)]:
        torch.autograd.backward(*map(list, zip(*pairs, strict=True)))  # type: ignore[arg-type]
    for encoder in dict.fromkeys(origin for origin, _ in features if isinstance(origin, KernelEncoder)):
        encoder.backward(reduce(np.add, (d for origin, d in features if origin is encoder)))


def _flattener(trunk: Trunk) -> Callable[[Arrays], np.ndarray] | None:
    """A NumPy function that does what the extractor does, if that only flattens and standardises."""
    extractor, (_, *parts) = trunk.extractor, trunk.extractor.modules()
    is_bare = all(type(part) in (nn.Flatten, nn.ModuleDict, nn.ModuleList, Standardizer) for part in parts)
    if not is_bare or any(map(is_altered, [extractor, *parts])):
        return None
    if type(extractor) is Encoder:
        return extractor.flat_features
    if type(extractor) in (FlattenExtractor, CombinedExtractor):
        spec = ObservationSpec(trunk.policy.observation_space)
        return partial(spec.features, scale_pixels=trunk.policy.normalize_images)
    return None
