"""Step the envs, for any algorithm. The Collector owns all that one step hands to the next, and knows no model."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from recall_rl.base.arrays import Arrays, Rows
from recall_rl.base.protocols import Decision
from recall_rl.base.transition import Observed, Transition
from recall_rl.wrappers.vector.feed import Feed

# From observations, the state and the masks.
Decide = Callable[[Arrays, np.ndarray, np.ndarray | None], Decision]


class Collector:
    """Between `step` and `advance`, the envs are a step ahead of it, and `transition` is that step.

    A row whose action has no outcome yet stays as it was, and its decision is held until the step that brings one.
    """

    feed: Feed
    obs: Rows = None  # None until the envs are reset, and whenever their state is unknown
    raw_obs: Rows = None
    masks: np.ndarray | None = None
    transition: Transition | None = None
    _held: tuple[np.ndarray, Decision] | None = None  # the pending rows, and a decision that has theirs

    def __init__(self, n_envs: int = 0, state_size: int = 0) -> None:
        self.starts, self.active = np.ones(n_envs, np.bool_), np.ones(n_envs, np.bool_)
        self.state = np.zeros((n_envs, state_size), np.float32)  # a row is zeroed only when it is next used

    @classmethod
    def started(cls, feed: Feed) -> "Collector":
        """On new episodes, for play with no memory."""
        collector = cls(feed.venv.num_envs)
        collector.feed = feed
        collector.reset(0)
        return collector

    def random_step(self, rng: np.random.Generator, steps: int = 0) -> Transition:
        draw = self.feed.actions.random
        self.advance(step := self.step(lambda _, state, masks: Decision(draw(len(state), masks, rng), state), steps))
        return step

    def reset(self, step: int) -> None:
        """Start new episodes. `step` is the run's count, for messages."""
        self.abandon()
        self.obs, self.raw_obs, self.masks, self.active = self.feed.reset(step)
        self.starts = np.ones(len(self.active), np.bool_)

    def abandon(self) -> None:
        """Give up the running episodes: nothing more is asked of the envs until a reset."""
        self.obs = self.transition = self._held = None

    def step(self, decide: Decide, step: int) -> Transition:
        state = self.fresh_state()
        decision = decide(self.obs, state, self.masks)
        if self._held is not None:
            pending, held = self._held
            decision = Decision._make(
                np.where(pending, old.T, new.T).T.copy() if len(new) else new
                for old, new in zip(held, decision, strict=True)
            )
        now = Observed(self.obs, self.raw_obs, self.masks, self.active)
        try:
            self.transition = self.feed.take(now, self.starts, state, decision, step)
        except BaseException:
            self.abandon()
            raise
        self._held = None if self.feed.pending is None else (self.feed.pending, decision)
        return self.transition

    def advance(self, transition: Transition) -> None:
        self.obs, self.raw_obs, self.masks, self.active = transition.following
        self.starts, self.state, self.transition = transition.dones, transition.decision.state, None
        if transition.size < len(self.active):
            idle = (~transition.active).nonzero()
            self.starts, self.state = self.starts.copy(), self.state.copy()
            self.starts[idle], self.state[idle] = transition.starts[idle], transition.state[idle]

    def fresh_state(self) -> np.ndarray:
        """The state, with zeros where an episode starts."""
        if not np.count_nonzero(self.starts):
            return self.state
        state = self.state.copy()
        state[np.asarray(self.starts, np.bool_)] = 0
        return state

    def state_dict(self) -> dict[str, Any]:
        held = self._held and [self._held[0], *self._held[1]]
        return {key: getattr(self, name) for key, name in _STORED.items()} | {"_last_held": held}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raises ValueError, with nothing changed, if the memory has another size."""
        if state["_last_state"].shape != self.state.shape:
            raise ValueError(f"The saved memory has the shape {state['_last_state'].shape}, not {self.state.shape}")
        # The first release stored these only where it needed them.
        defaults = {"_last_masks": None, "_last_active": np.ones(len(self.state), np.bool_)}
        vars(self).update({name: (defaults | dict(state))[key] for key, name in _STORED.items()})
        self._held = (held[0], Decision(*held[1:])) if (held := state.get("_last_held")) else None
        self.raw_obs = self.feed.unnormalized(self.obs, self.raw_obs)


# By their keys in a checkpoint.
_STORED = {
    "_last_obs": "obs",
    "_last_original_obs": "raw_obs",
    "_last_episode_starts": "starts",
    "_last_state": "state",
    "_last_masks": "masks",
    "_last_active": "active",
}
