"""One model's past selves and their ratings."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from recall_rl.base.normalizer import Normalizer


@dataclass(eq=False)
class Snapshot:
    number: int  # unique within its pool
    rating: float
    weights: dict[str, Any]
    normalizer: Normalizer | None
    agent: Any = field(default=None, repr=False)  # after a restore, None until it is needed

    def state_dict(self) -> dict[str, Any]:
        normalizer = self.normalizer and dict(vars(self.normalizer))
        return {"number": self.number, "rating": self.rating, "weights": self.weights, "normalizer": normalizer}

    @classmethod
    def of(cls, state: dict[str, Any], held: Iterable["Snapshot | None"] = ()) -> "Snapshot":
        """One of `held` if it is among them, as its games must share a rating and a batch."""
        normalizer = state["normalizer"] and Normalizer(**state["normalizer"])
        stored = cls(int(state["number"]), float(state["rating"]), dict(state["weights"]), normalizer)
        return next((own for own in held if own and own.number == stored.number), stored)


class Pool:
    def __init__(self, window: int, rating: float) -> None:
        self.model: Any = None
        self.rating = rating  # the model's own
        self.snapshots: deque[Snapshot] = deque(maxlen=window)
        self._taken = 0

    def freeze(self) -> Snapshot:
        """The model as it is now. Draws no random numbers."""
        agent = self.model.agent()
        self._taken += 1
        return Snapshot(self._taken, self.rating, self._weights(), agent.normalizer, agent)

    def add(self) -> None:
        self.snapshots.append(self.freeze())

    def agent_of(self, snapshot: Snapshot) -> Any:
        if snapshot.agent is None:
            # Only the model knows how to build its Agent, so it wears the old weights for a moment.
            actor, own = self._actor(), self._weights()
            try:
                actor.load_state_dict(snapshot.weights)
                snapshot.agent = self.model.agent()
            except RuntimeError as error:
                raise ValueError(f"The restored opponents do not fit this model's network: {error}") from error
            finally:
                actor.load_state_dict(own)
            snapshot.agent.normalizer = snapshot.normalizer
        return snapshot.agent

    def state_dict(self) -> dict[str, Any]:
        return {"rating": self.rating, "taken": self._taken, "snapshots": [one.state_dict() for one in self.snapshots]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.snapshots = deque(map(Snapshot.of, state["snapshots"]), self.snapshots.maxlen)
        self.rating, self._taken = float(state["rating"]), int(state["taken"])

    def _actor(self) -> Any:
        """SAC's critics never play."""
        return getattr(self.model.policy, "actor", self.model.policy)

    def _weights(self) -> dict[str, Any]:
        return {name: tensor.detach().cpu().clone() for name, tensor in self._actor().state_dict().items()}
