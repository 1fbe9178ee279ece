"""A small image encoder in which each layer is one matrix product. `kernel_encoder` has it on kernels."""

import math
import warnings

import numpy as np
import torch
from torch import nn

from recall_rl.agents.networks.standardizer import Standardizer, exact_type, typical_values
from recall_rl.base.arrays import Rows
from recall_rl.base.moments import merge_moments
from recall_rl.base.peers import Peers
from recall_rl.base.spaces.images import UNDECLARED_CODES, Tiling
from recall_rl.base.spaces.observations import Sensor

PATCH_FEATURES, GROUP_FEATURES = 16, 32
LARGEST_INPUT = 16  # what a rare bright pixel on a still background may be scaled up to
BEYOND_CODES = 1 / 128  # what the last code's input grows by, for each unit that a value lies beyond it
_FRAMES_OBSERVED = 32  # of each batch, since its frames are much alike
# Later frames count only in a whole rollout or if their contrast is new, since SAC would pay for them at every step.
_ENOUGH_FRAMES, _WHOLE_ROLLOUT = 1000, 512


class Patches(nn.Module):
    """A layer on each patch, one on each group of neighbouring patches, and one on all of the groups.

    With `standardizes`, it reads how a frame differs from the mean frame, each value over its own spread. So what is
    rare, such as a key or a ball, stands out from walls and scores.

    With `adapt_units`, frames of wider values than bytes pass through a `Standardizer` instead. And where a grid was
    only taken to hold codes, the last code stands for all higher values, by their size: it may be a dark picture.
    """

    mean: torch.Tensor
    variance: torch.Tensor
    count: torch.Tensor
    span: torch.Tensor
    scale: torch.Tensor

    def __init__(
        self, sensor: Sensor, output_size: int, holds_codes: bool, standardizes: bool, adapt_units: bool = False
    ) -> None:
        super().__init__()
        self.tiling, self.standardizes = Tiling(sensor, holds_codes), standardizes
        tiling, width = self.tiling, GROUP_FEATURES if self.tiling.group_size > 1 else PATCH_FEATURES
        is_guess = adapt_units and holds_codes and tiling.codes is not None and sensor.high.max() > tiling.codes.max()
        self.last_code = float(UNDECLARED_CODES - 1) if is_guess else math.inf
        self.standardizer, self._dtype = None, exact_type(sensor.dtype)
        if adapt_units and standardizes and tiling.codes is None and sensor.dtype.itemsize > 1:
            self.standardizer = Standardizer([sensor.dtype] * tiling.frame_size, 2 / LARGEST_INPUT)
        self.patch = nn.Linear(tiling.patch_size, PATCH_FEATURES)
        self.group = nn.Linear(tiling.group_size * PATCH_FEATURES, width)
        self.whole = nn.Linear(tiling.groups * width, output_size)
        are_bytes = standardizes and tiling.codes is None and sensor.dtype == np.uint8 and sensor.high.max() == 255
        self.register_buffer("mean", torch.zeros(len(tiling.table)))
        self.register_buffer("variance", torch.zeros(len(tiling.table)))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("span", torch.zeros(()))
        self.register_buffer("scale", torch.full(tiling.table.shape, 1 / 255 if are_bytes else 1.0))

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        table, codes = self.tiling.table, self.tiling.codes
        x = frames.flatten(1)
        x = self.standardizer(x) if self.standardizer else x.float()
        x = x.index_select(1, torch.as_tensor(table, device=frames.device))
        if codes is not None:
            x = self._one_hot(x, torch.as_tensor(codes, device=frames.device).float())
        x = (x - self.mean) * self.scale
        for layer in self.patch, self.group, self.whole:
            x = layer(x.reshape(-1, layer.in_features)).relu()
        return x

    def standardized(self, frames: np.ndarray) -> np.ndarray:
        """What `forward` cuts into patches, in NumPy."""
        return self.standardizer.of_array(self._values(frames)) if self.standardizer else frames

    def typical_frames(self, count: int, rng: np.random.Generator) -> np.ndarray | None:
        """[count, values]: the mean frame, with so many values changed that it differs about as much as a real one."""
        if self.standardizer:
            return typical_values(self.standardizer.units.cpu().numpy(), count, rng)
        if not self.span or self.tiling.codes is not None:
            return None
        frames, span = np.zeros((count, self.tiling.frame_size)), float(self.span)
        frames[:, self.tiling.table] = self.mean.cpu().numpy()
        is_changed = rng.random(frames.shape) < 3 / (float(self.scale.max()) * span) ** 2
        return frames + is_changed * rng.uniform(-span, span, frames.shape)

    def observe(self, frames: np.ndarray, peers: Peers, starts: int = 0) -> None:
        table, codes = self.tiling.table, self.tiling.codes
        is_rollout = max(peers.gather(len(frames))) >= _WHOLE_ROLLOUT
        frames = frames[:: len(frames) // _FRAMES_OBSERVED | 1]  # an odd step does not keep to a few of the envs
        if self.standardizer:
            return self.standardizer.observe(self._values(frames), starts, peers)
        rows = frames.reshape(len(frames), self.tiling.frame_size).take(table, axis=1)
        if codes is not None and self.last_code == math.inf and rows.max(initial=0) > codes.max():
            warnings.warn(
                f"A grid holds codes above {codes.max()}, which the encoder cannot tell apart. Give its space the true "
                "bounds or, if its values are quantities, set "
                'policy_kwargs={"features_extractor_kwargs": {"codes": []}}.',
                stacklevel=1,
            )
        rows = rows if codes is None else self._one_hot(rows, codes)
        span = max(peers.gather(float(rows.max()) - float(rows.min()) if len(rows) else 0.0))
        if not self.standardizes or (self.count >= _ENOUGH_FRAMES and span <= self.span and not is_rollout):
            return
        moments = self.mean.cpu().numpy(), self.variance.cpu().numpy()
        mean, variance, count = merge_moments(*moments, int(self.count), rows.astype(np.float32), peers)
        self.mean[:], self.variance[:] = torch.from_numpy(mean), torch.from_numpy(variance)
        self.count.fill_(count)
        if span := float(self.span.clamp_(min=span)):
            self.scale[:] = 1 / self.variance.sqrt().clamp(min=span / LARGEST_INPUT)

    def _values(self, frames: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(frames, self._dtype).reshape(len(frames), self.tiling.frame_size)

    def _one_hot(self, values: Rows, codes: Rows) -> Rows:
        """For arrays or tensors."""
        if self.last_code == math.inf:
            return values == codes if isinstance(values, np.ndarray) else (values.long() == codes.long()).float()
        held = values.clip(max=self.last_code)
        return (1 + BEYOND_CODES * (values - held)) * (abs(held - codes) < 0.5)
