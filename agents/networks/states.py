"""Between Recall's one state row per env and sb3-contrib's (h, c) pairs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from sb3_contrib.common.recurrent.type_aliases import RNNStates

from recall_rl.base.arrays import Rows
from recall_rl.base.spaces.actions import ActionSpec


class PairShape(NamedTuple):
    """What sb3-contrib reads from a policy's `lstm_actor`."""

    num_layers: int
    hidden_size: int


class StateLayout:
    """The actor's state is its core's, followed by its encoded previous action if it sees that.

    A critic with a memory of its own has the same again, and the joint state is the two side by side.
    """

    def __init__(self, shape: PairShape, core_size: int, action_size: int, has_critic: bool) -> None:
        self.shape, self.core_size, self.action_size, self.has_critic = shape, core_size, action_size, has_critic
        self.size = core_size + action_size
        self.joint_size = self.size * (1 + has_critic)
        self._padding = 2 * shape.num_layers * shape.hidden_size - self.size

    def remember(self, state: np.ndarray, spec: ActionSpec, actions: np.ndarray) -> None:
        """Make `actions` the previous ones in the actor's or the joint state, in place."""
        if self.action_size:
            state.reshape(len(state), -1, self.size)[:, :, self.core_size :] = spec.encode(actions)[:, None]

    def to_pair(self, state: Rows) -> tuple[Rows, Rows]:
        """[n, size] as two [layers, n, hidden], arrays or tensors. They may share its memory."""
        if self._padding and isinstance(state, np.ndarray):
            state = np.concatenate([state, np.zeros((len(state), self._padding), state.dtype)], axis=1)
        elif self._padding:
            state = torch.nn.functional.pad(state, (0, self._padding))
        parts = state.reshape(len(state), self.shape.num_layers, 2, self.shape.hidden_size).swapaxes(0, 2)
        return parts[0], parts[1]

    def from_pair(self, pair: Sequence[Rows]) -> Rows:
        joined = (np.concatenate if isinstance(pair[0], np.ndarray) else torch.cat)([pair[0], pair[1]], 2)
        return joined.swapaxes(0, 1).reshape(joined.shape[1], -1)[:, : self.size]

    def to_states(self, joint: Rows, device: torch.device) -> RNNStates:
        """With the actor's state alone, the critic's is a copy of it."""
        halves = (self.to_pair(half) for half in (joint[:, : self.size], joint[:, joint.shape[1] - self.size :]))
        pi, vf = (tuple(torch.as_tensor(part, device=device).contiguous() for part in pair) for pair in halves)
        return RNNStates(pi, vf)

    def from_states(self, states: RNNStates) -> torch.Tensor:
        return torch.cat([self.from_pair(pair) for pair in (states.pi, states.vf)[: 1 + self.has_critic]], dim=1)
