"""What rollout collection and `Agent` know of a network, in NumPy alone, so that any framework can stand behind."""

from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from recall_rl.base.arrays import Arrays
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.observations import ObservationSpec

Batch = TypeVar("Batch", contravariant=True)


class Decision(NamedTuple):
    actions: np.ndarray  # [n, action width]
    log_probs: np.ndarray  # [n]
    values: np.ndarray  # [n]
    state: np.ndarray  # [n, actor state + critic state], after the step


class Policy(Protocol):
    """Acts on batches. State is float32 [n, state_size]; a row of zeros is a fresh episode.

    No method changes its arguments, and each returns arrays that later calls leave alone.
    """

    observations: ObservationSpec
    actions: ActionSpec
    state_size: int

    def act(
        self, obs: Arrays, state: np.ndarray, masks: np.ndarray | None, deterministic: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Actions [n, action width] and the next state."""


class ActorCritic(Policy, Protocol):
    """A policy in training. Its joint state is the actor's followed by the critic's."""

    joint_state_size: int

    def explore(self, obs: Arrays, state: np.ndarray, masks: np.ndarray | None) -> Decision:
        """Sample actions, from and to the joint state."""

    def values(self, obs: Arrays, state: np.ndarray) -> np.ndarray:
        """Values [n] from the joint state. Draws no random numbers."""


class Optimizer(Protocol[Batch]):
    def update(self, batch: Batch) -> dict[str, float]:
        """Take one gradient step and return its statistics."""

    def get_modules(self) -> dict[str, Any]:
        """By name, what a checkpoint must hold. Each has `state_dict()` and `load_state_dict()`."""
