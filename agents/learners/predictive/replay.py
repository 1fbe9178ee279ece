"""The steps that the envs gave, a row for each observation, with the action and reward that led to it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from recall_rl.agents.learners.horizon import LONGEST, gap_of
from recall_rl.base.arrays import Arrays, map_arrays
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.transition import Transition
from recall_rl.episodes.columns import MASKS, to_columns
from recall_rl.episodes.episode import Episode
from recall_rl.episodes.ring import Columns, Ring


class Replay:
    """An episode's first row has an action and a reward of zero. A row's "position" counts all the rows before it."""

    def __init__(self, n_envs: int, mask_size: int) -> None:
        self.rows, self._mask_size = Ring(), mask_size
        self.table: Any = None  # what the learner has worked out from the settled rows
        self.settled = 0  # the position up to which the last burst read
        self.logged = 0  # how many rows came from a user's logs
        self._episodes = np.full(n_envs, -1)  # each env's, named by the position of its first row

    def size(self) -> int:
        return len(self.rows)

    def add(self, step: Transition) -> None:
        led_here = {"actions": step.decision.actions, "rewards": step.raw_rewards}
        led_here |= {"terminated": step.terminated, "truncated": step.truncated}
        if np.count_nonzero(first := step.active & (step.starts | (self._episodes < 0))):
            self._episodes[first] = self.rows.tail + np.arange(np.count_nonzero(first))
            self._push(first, step.raw_obs, step.masks, map_arrays(np.zeros_like, led_here))
        # An ended episode's last mask is unknown: the env has been reset since.
        masks = None if step.following.masks is None else step.following.masks | step.dones[:, None]
        self._push(step.active, step.raw_final_obs, masks, led_here)

    def add_episode(self, rows: Columns) -> None:
        self.rows.push(rows | {"episode": np.full(len(rows["rewards"]), self.rows.tail)})

    def add_log(self, episode: Episode, spec: ActionSpec) -> None:
        """A long one that was cut short loses its last step, if its final observation only repeats the one before."""
        steps = {"actions": spec.from_env(episode.actions), "rewards": episode.rewards}
        steps |= {"terminated": episode.terminated, "truncated": episode.truncated}
        rows = {name: np.concatenate([np.zeros_like(column[:1]), column]) for name, column in steps.items()}
        obs, masks = to_columns("obs", episode.obs), episode.action_masks
        rows |= obs | {MASKS: np.ones((episode.length + 1, self._mask_size), bool) if masks is None else masks}
        is_open = episode.length > LONGEST and not episode.terminated[-1]
        is_made_up = is_open and all((part[-1] == part[-2]).all() for part in obs.values())
        self.add_episode(taken(rows, slice(-1 if is_made_up else None)))
        self.logged = self.rows.tail

    def settle(self, capacity: int) -> None:
        """Take in the new rows, and forget the oldest."""
        self.settled, self.rows.head = self.rows.tail, max(self.rows.head, self.rows.tail - capacity)
        self.table = None

    def read(self) -> Columns:
        """The settled rows, episode after episode. "first" marks where each begins."""
        positions = self.rows.head + np.argsort(self.rows.read("episode", stop=self.settled), kind="stable")
        rows = {name: self.rows.take(name, self.rows.slots(positions)) for name in self.rows.layout()}
        return rows | {"position": positions, "first": np.diff(rows["episode"], prepend=-1) != 0}

    def state_dict(self) -> dict[str, Any]:
        marks = {"settled": self.settled, "logged": self.logged, "episodes": self._episodes.copy()}
        return {"rows": self.rows.state_dict()} | marks

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.rows.load_state_dict(state["rows"])
        self.settled, self.logged, self.table = int(state["settled"]), int(state["logged"]), None
        self._episodes[:] = state["episodes"] if len(state["episodes"]) == len(self._episodes) else -1

    def _push(self, envs: np.ndarray, obs: Arrays, masks: np.ndarray | None, led_here: Columns) -> None:
        masks = np.ones((len(envs), self._mask_size), bool) if masks is None else masks
        rows = to_columns("obs", obs) | led_here | {"episode": self._episodes, MASKS: masks}
        self.rows.push(rows if envs.all() else taken(rows, envs))


def taken(rows: Columns, which: np.ndarray | slice) -> Columns:
    return map_arrays(lambda column: column[which], rows)


def measure(rows: Columns) -> tuple[float, float, float]:
    """The length of the episodes in the last third of the rows, the steps between clues, and the share that end."""
    first, (starts, lengths) = rows["first"], spans(rows["first"])
    recent = first[rows["position"].argsort()][2 * len(first) // 3 :]
    has_changed = (rows["rewards"] != np.roll(rows["rewards"], 1)) & ~first & ~np.roll(first, 1)
    gap = gap_of(lengths - 1, np.add.reduceat(has_changed, starts, dtype=int))
    return len(recent) / max(1, int(recent.sum())), gap, float(rows["terminated"].sum() / len(starts))


def spans(first: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first row of each episode, and how many rows it has."""
    starts = np.flatnonzero(first)
    return starts, np.diff(starts, append=len(first))
