"""Batches of sequences from the replay buffer, packed so that there is no padding."""

from typing import NamedTuple

import numpy as np

from recall_rl.base.arrays import Arrays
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
    """Each piece is a burn-in, a window, and the steps that its last targets look ahead to."""

    pieces: Pieces
    observations: Arrays  # [rows, ...]
    actions: np.ndarray  # [rows, width]; the last row of a piece has none that counts
    used: np.ndarray  # the rows after the burn-in
    masks: np.ndarray | None  # [used, mask size]
    now: np.ndarray  # [steps]: the windows' rows, as indices into `used`
    ahead: np.ndarray  # [steps]: those whose values their targets take
    rewards: np.ndarray  # [steps, n_steps], zero beyond the episode
    horizons: np.ndarray  # [steps]: how many steps `ahead` lies after `now`
    terminated: np.ndarray  # [steps]: whether the episode truly ended there
    windows: np.ndarray  # [steps]: which window each lies in
    offsets: np.ndarray  # [steps]: and how far into it
    signals: np.ndarray | None = None  # [reward providers, steps, n_steps], as `rewards`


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
