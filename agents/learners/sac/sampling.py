"""Batches of sequences from the replay buffer, packed so that there is no padding."""

from typing import NamedTuple

import numpy as np

from recall_rl.base.arrays import Rows, map_arrays
from recall_rl.base.pieces import Pieces
from recall_rl.episodes.store import EpisodeStore


class Windows(NamedTuple):
    """Stretches of episodes to learn from. Each field is int64 [windows]."""

    handles: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    firsts: np.ndarray  # the episode's first step still held
    lengths: np.ndarray  # the episode's


class Batch(NamedTuple):
    """Each piece is a burn-in, a window, and the steps that its last targets look ahead to. `loss` gets tensors."""

    pieces: Pieces
    observations: Rows  # [rows, ...]
    actions: Rows  # [rows, width]; the last row of a piece has none that counts
    used: Rows  # the rows after the burn-in
    masks: Rows  # [used, mask size]
    now: Rows  # [steps]: the windows' rows, as indices into `used`
    ahead: Rows  # [steps]: those whose values their targets take
    rewards: Rows  # [steps, n_steps], zero beyond the episode
    horizons: Rows  # [steps]: how many steps `ahead` lies after `now`
    terminated: Rows  # [steps]: whether the episode truly ended there
    windows: Rows  # [steps]: which window each lies in
    offsets: Rows  # [steps]: and how far into it
    returns: Rows = None  # [signals, steps]: the discounted rewards up to `ahead`, the task's being the first signal
    discounts: Rows = None  # [signals, steps]: of the value at `ahead`
    target_entropies: Rows = None  # [parts]: for the continuous values if there are any, then for each branch

    def learned_rows(self) -> "Batch":
        """With observations, actions and masks for the windows' steps alone."""
        rows, masks = self.used[self.now], None if self.masks is None else self.masks[self.now]
        observations = map_arrays(lambda array: array[rows], self.observations)
        return self._replace(observations=observations, actions=self.actions[rows], masks=masks)

    def with_targets(self, rewards: np.ndarray, gammas: list[float], target_entropies: np.ndarray) -> "Batch":
        """`rewards` is [signals, steps, n_steps]."""
        column = np.array(gammas)[:, None]
        returns = (rewards * column[..., None] ** np.arange(rewards.shape[2])).sum(axis=2).astype(np.float32)
        discounts = (column**self.horizons * ~self.terminated).astype(np.float32)
        return self._replace(returns=returns, discounts=discounts, target_entropies=target_entropies)


def draw_windows(store: EpisodeStore, batch_size: int, length: int, rng: np.random.Generator) -> Windows:
    """About `batch_size` steps, every step in the buffer being equally likely.

    Episodes are tiled with windows of `length`, so one that fits is a single window. Drawing steps uniformly and
    keeping those that begin a window makes all windows equally likely, whatever their size.
    """
    found = np.zeros((5, 0), np.int64)
    while (found[2] - found[1]).sum() < batch_size:
        handles, steps, lengths, firsts = store.draw(batch_size if length == 1 else 2 * batch_size, rng)
        ends = np.minimum((steps // length + 1) * length, lengths)
        begins = (steps % length == 0) | (steps == firsts)
        found = np.concatenate([found, np.array([handles, steps, ends, firsts, lengths])[:, begins]], axis=1)
    sizes = found[2] - found[1]
    return Windows(*found[:, : max(1, np.count_nonzero(sizes.cumsum() - sizes / 2 <= batch_size))])


def read_batch(store: EpisodeStore, windows: Windows, burn_in: int, n_steps: int) -> Batch:
    """The memory is to start from zero, up to `burn_in` steps before each window."""
    origins = np.maximum(windows.starts - burn_in, windows.firsts)
    pieces = Pieces(np.minimum(windows.ends - 1 + n_steps, windows.lengths) + 1 - origins)
    owners, steps = pieces.order[pieces.owners], pieces.indices(origins)
    handles, lengths = windows.handles[owners], windows.lengths[owners]
    actions, rewards, terminated, _ = store.transitions(handles, np.minimum(steps, lengths - 1))
    assert isinstance(actions, np.ndarray)

    is_used = steps >= windows.starts[owners]
    (now,) = (is_used & (steps < windows.ends[owners])).nonzero()
    horizons = np.minimum(lengths[now] - steps[now], n_steps)
    # [steps, n_steps + 1]: each row of a window and those after it, staying at the episode's end once there.
    later_steps = pieces.steps[now, None] + np.minimum(np.arange(n_steps + 1), horizons[:, None])
    later = (pieces.sizes.cumsum() - pieces.sizes)[later_steps] + pieces.owners[now, None]
    (used,), position = is_used.nonzero(), is_used.cumsum() - 1
    return Batch(
        pieces,
        store.observations(handles, steps),
        actions.astype(np.float32, copy=False),
        used,
        store.action_masks(handles[used], steps[used]),
        position[now],
        position[later[:, -1]],
        rewards[later[:, :-1]] * (np.arange(n_steps) < horizons[:, None]),
        horizons,
        terminated[later[np.arange(len(now)), horizons - 1]],
        owners[now],
        steps[now] - windows.starts[owners[now]],
    )
