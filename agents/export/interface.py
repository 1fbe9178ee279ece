"""What a target defines: its tensors around the actor's step."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from recall_rl.agents.export.actor import RawActor, Tensors

Feed = dict[str, np.ndarray]


class Situation(NamedTuple):
    """What one step starts from, for a batch."""

    obs: dict[str, np.ndarray]  # raw, in the shapes and types of the actor's sensors
    state: np.ndarray  # as the last step left it
    starts: np.ndarray
    masks: np.ndarray  # bool [B, mask_size]

    @property
    def fresh_state(self) -> np.ndarray:
        return np.where(self.starts[:, None], np.float32(0), self.state)


class Interface(nn.Module):
    """`forward` is the file. `feed` and `read` play the part of the program that runs it, for the check."""

    obeys_masks = True
    takes_float64 = False

    def __init__(self, actor: RawActor) -> None:
        super().__init__()
        self.actor = actor
        self.constants: dict[str, list] = {}  # outputs that depend on no input

    def forward(self, inputs: Tensors) -> Tensors:
        raise NotImplementedError

    def feed(self, situation: Situation) -> Feed:
        raise NotImplementedError

    def read(self, outputs: Feed) -> Feed:
        """What the file gives of the fields of `Outputs` and `Action`, each [B, columns]."""
        raise NotImplementedError

    def by_kind(self, parts: Iterable[np.ndarray], discrete: str = "choices") -> Feed:
        """For `read`: the columns of each of the actor's `parts`, joined into the continuous ones and the others."""
        kinds = ["values" if part.continuous else discrete for part in self.actor.parts.values()]
        pairs = list(zip(kinds, parts, strict=True))
        return {kind: np.hstack([columns for own, columns in pairs if own == kind]) for kind in kinds}

    def raw_shape(self, key: str) -> tuple[int, ...]:
        """A sensor's shape as the env gives it, before SB3 moves an image's channels to the front."""
        shape = self.actor.sensors[key].shape
        return (*shape[1:], shape[0]) if key in self.actor.channels_last else shape

    def to_raw(self, key: str, rows: np.ndarray) -> np.ndarray:
        return np.moveaxis(rows, 1, -1) if key in self.actor.channels_last else rows

    def from_raw(self, key: str, rows: torch.Tensor) -> torch.Tensor:
        return rows.permute(0, 3, 1, 2) if key in self.actor.channels_last else rows

    def to_flat(self, key: str, rows: np.ndarray) -> np.ndarray:
        """[B, size], for a program that has only flat arrays."""
        rows = self.to_raw(key, rows)
        return (np.moveaxis(rows, 1, -1) if self.is_interleaved(key) else rows).reshape(len(rows), -1)

    def from_flat(self, key: str, rows: torch.Tensor) -> torch.Tensor:
        shape = self.raw_shape(key)
        if self.is_interleaved(key):
            return self.from_raw(key, rows.reshape(-1, *shape[1:], shape[0]).permute(0, 3, 1, 2))
        return rows if len(shape) == 1 or 0 in shape else self.from_raw(key, rows.reshape(-1, *shape))

    def is_interleaved(self, key: str) -> bool:
        """Whether a flat image keeps each pixel's channels together, though its space has them first."""
        return False

    def is_camera(self, key: str) -> bool:
        """Whether the env gives bytes of an image. VecNormalize replaces their space with one of its own limits."""
        sensor, normalizer = self.actor.sensors[key], self.actor.normalizer
        if normalizer is None or key not in normalizer.means:
            return sensor.is_pixels
        return len(sensor.shape) == 3 and bool((sensor.low == np.float32(-normalizer.limit)).all())

    def refuse_offsets(self) -> None:
        """For engines, whose choices count from zero."""
        for part in self.actor.parts.values():
            if np.any(getattr(part.space, "start", 0)):
                engine = type(self).__name__
                raise ValueError(f"{engine}'s discrete actions count from 0, and this model's do not: {part.space}")
