"""What a target defines: its tensors around the actor's step."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from recall_rl.agents.export.actor import Actor

Tensors = dict[str, torch.Tensor]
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

    def __init__(self, actor: Actor) -> None:
        super().__init__()
        self.actor = actor
        self.constants: dict[str, Any] = {}  # outputs that depend on no input

    def forward(self, inputs: Tensors) -> Tensors:
        raise NotImplementedError

    def feed(self, situation: Situation) -> Feed:
        raise NotImplementedError

    def read(self, outputs: Feed) -> Feed:
        """Whichever the file gives of "values" (in the env's units) and the fields of `Step`, each [B, columns]."""
        raise NotImplementedError

    def raw_shape(self, key: str) -> tuple[int, ...]:
        """A sensor's shape as the env gives it, before SB3 moves an image's channels to the front."""
        shape = self.actor.sensors[key].shape
        return (*shape[1:], shape[0]) if key in self.actor.channels_last else shape

    def to_raw(self, key: str, rows: np.ndarray) -> np.ndarray:
        return np.moveaxis(rows, 1, -1) if key in self.actor.channels_last else rows

    def from_raw(self, key: str, rows: torch.Tensor) -> torch.Tensor:
        return rows.permute(0, 3, 1, 2) if key in self.actor.channels_last else rows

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
