"""Step the envs, for any algorithm. The Collector owns all that one step hands to the next, and knows no model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from recall_rl.base.arrays import Arrays
from recall_rl.base.protocols import Decision
from recall_rl.wrappers.rewards.tape import Step, step_of
from recall_rl.wrappers.vector.batched import Info, pending_rows
from recall_rl.wrappers.vector.feed import Feed, Sight

# From observations, the state and the masks.
Decide = Callable[[Arrays, np.ndarray, np.ndarray | None], Decision]


class Transition(NamedTuple):
    """One step of every env, a row each. What is `raw` is as it was before VecNormalize."""

    obs: Arrays
    raw_obs: Arrays
    starts: np.ndarray  # bool: `obs` is an episode's first
    state: np.ndarray  # before the step, and zero where an episode starts
    masks: np.ndarray | None  # None allows everything
    active: np.ndarray  # bool: the row is a real step. Any other is not learned from, counted or remembered.
    size: int  # how many rows are active
    decision: Decision
    env_actions: Any
    rewards: np.ndarray
    raw_rewards: np.ndarray
    dones: np.ndarray
    truncated: np.ndarray  # done because of a time limit alone, so `final_obs` still has a value
    final_obs: Arrays  # what each action led to, before any reset
    raw_final_obs: Arrays
    infos: Sequence[Info]
    episodes: list[Info] | None  # Monitor's figures of those that ended, or None if only `infos` has them
    following: Sight  # what the next step acts on

    @property
    def terminated(self) -> np.ndarray:
        return self.dones & ~self.truncated

    def for_providers(self, actions: Arrays) -> Step:
        return step_of(
            self.raw_obs, self.starts, actions, self.raw_rewards, self.raw_final_obs, self.dones, self.truncated
        )


class Collector:
    """Between `step` and `advance`, the envs are a step ahead of it, and `transition` is that step.

    A row whose action has no outcome yet stays as it was, and its decision is held until the step that brings one.
    """

    feed: Feed
    obs: Any = None  # None until the envs are reset, and whenever their state is unknown
    raw_obs: Any = None
    masks: np.ndarray | None = None
    transition: Transition | None = None
    _held: tuple[np.ndarray, Decision] | None = None  # the pending rows, and a decision that has theirs

    def __init__(self, n_envs: int = 0, state_size: int = 0) -> None:
        self.starts, self.active = np.ones(n_envs, np.bool_), np.ones(n_envs, np.bool_)
        self.state = np.zeros((n_envs, state_size), np.float32)  # a row is zeroed only when it is next used

    def reset(self, step: int) -> None:
        """Start new episodes. `step` is the run's count, for messages."""
        self.abandon()
        self.obs, self.raw_obs, self.masks, self.active = self.feed.reset(step)
        self.starts = np.ones(len(self.active), np.bool_)

    def abandon(self) -> None:
        """Give up the running episodes: nothing more is asked of the envs until a reset."""
        self.obs = self.transition = self._held = None

    def step(self, decide: Decide, step: int) -> Transition:
        obs, state, size = self.obs, self.fresh_state(), int(np.count_nonzero(self.active))
        decision = decide(obs, state, self.masks)
        if self._held is not None:
            pending, held = self._held
            decision = Decision._make(
                np.where(pending, old.T, new.T).T.copy() if len(new) else new
                for old, new in zip(held, decision, strict=True)
            )
        env_actions = self.feed.actions.to_env(decision.actions)
        try:
            outcome = self.feed.step(env_actions, step + size, obs, self.raw_obs)
        except BaseException:
            self.abandon()
            raise
        active, self._held = self.active, None
        if self.feed.may_idle and (waiting := pending_rows(self.feed.venv)) is not None:
            active, self._held = active & ~waiting, (waiting, decision)
            size = int(np.count_nonzero(active))
        before = obs, self.raw_obs, self.starts, state, self.masks, active, size, decision, env_actions
        self.transition = Transition._make(before + outcome)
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
        return {key: getattr(self, name) for key, name in _STORED.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raises ValueError, with nothing changed, if the memory has another size."""
        if state["_last_state"].shape != self.state.shape:
            raise ValueError(f"The saved memory has the shape {state['_last_state'].shape}, not {self.state.shape}")
        # The first release stored these only where it needed them.
        defaults = {"_last_masks": None, "_last_active": np.ones(len(self.state), np.bool_)}
        vars(self).update({name: (defaults | dict(state))[key] for key, name in _STORED.items()})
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
