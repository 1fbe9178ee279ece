"""What the Collector, `Agent` and the algorithms know of a network. NumPy alone, so any framework can stand behind."""

from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from recall_rl.base.arrays import Arrays, Rows
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.observations import ObservationSpec

Batch = TypeVar("Batch", contravariant=True)
_NOTHING = np.zeros(0, np.float32)


class Decision(NamedTuple):
    actions: np.ndarray  # [n, action width]
    state: np.ndarray  # [n, state size], after the step
    log_probs: np.ndarray = _NOTHING  # [n], for PPO
    values: np.ndarray = _NOTHING  # [n], for PPO
    latents: np.ndarray = _NOTHING  # [n, width], for PPO where they can be had: the last layers of actor and critic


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


class Explorer(Policy, Protocol):
    """PPO's policy in training. Its joint state is the actor's followed by the critic's.

    `privileged` is float32 [n, size], for a critic that reads more than the actor does.
    """

    def explore(self, obs: Arrays, state: np.ndarray, masks: np.ndarray | None, privileged: Rows = None) -> Decision:
        """Sample actions, from and to the joint state."""

    def values(self, obs: Arrays, state: np.ndarray, privileged: Rows = None) -> np.ndarray:
        """Values [n] from the joint state. Draws no random numbers."""

    def critic_latent(self, obs: Arrays, state: np.ndarray, privileged: Rows = None) -> np.ndarray:
        """[n, width]: what those values are read from, and so those of reward providers too."""


class ComputePath(NamedTuple):
    name: str  # "kernels", "torch" or "tensorflow"
    reason: str

    def __str__(self) -> str:
        return f"{self.name}, since {self.reason}"


ON_KERNELS = ComputePath("kernels", "they cover the whole of this network and loss")


class Update(Protocol[Batch]):
    path: ComputePath

    def __call__(self, batch: Batch) -> dict[str, float]:
        """Take one gradient step and return its statistics."""


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> object: ...


class Logger(Protocol):
    def record(self, key: str, value: object, exclude: str | tuple[str, ...] | None = None) -> None: ...
