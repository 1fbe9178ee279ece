"""Running statistics that make a task's units irrelevant: one outlier does not move them, and a lasting change does."""

from collections.abc import Sequence

import numpy as np

from recall_rl.base.moments import merged, moments_of
from recall_rl.base.peers import ALONE, Peers

OUTLIER = 30  # deviations from the mean
NARROW = 25  # times less spread than the statistics say, so that a network would take the values for a constant
# A change has lasted after this many episodes. A batch counts for a few at most, as it may hold only their beginnings.
LASTING_EPISODES, EPISODES_A_BATCH = 16, 6
FEWEST_ROWS = 128
SURPRISE = 100  # times the second largest reward


class AdaptiveMoments:
    """The mean and variance of each column of all rows so far, or of those since its units last changed.

    Whatever blinds running statistics (an outlier, a new offset, a smaller scale) leaves later values in a band far
    narrower than their spread. A column whose values have stayed in such a band for whole episodes, or for longer than
    all that went before, starts again from those values. Each time it does, it waits four times as long for the next.

    :param rounding: The share of its mean by which a column may vary and still be a constant.
    """

    def __init__(self, width: int, rounding: np.ndarray | float = 1e-12) -> None:
        self.rounding = rounding
        # Mean, variance and count; the same for the narrow band; the episodes in that band; and the restarts.
        self.state = np.zeros((8, width))

    @property
    def mean(self) -> np.ndarray:
        return self.state[0]

    @property
    def deviation(self) -> np.ndarray:
        """A column that has never varied has no scale but its own size."""
        mean, variance = self.state[:2]
        return np.where(self._varies(mean, variance), np.sqrt(variance), np.maximum(np.abs(mean), 1))

    def trimmed(self, rows: np.ndarray, peers: Peers = ALONE) -> np.ndarray:
        """[n, width] with outliers pulled in. Many at once are no outliers."""
        mean, variance = self.state[:2]
        reach = np.where(self._varies(mean, variance), OUTLIER * np.sqrt(variance), np.inf)
        totals = peers.sum(np.append(np.count_nonzero(np.abs(rows - mean) > reach, axis=0), len(rows)))
        reach[totals[:-1] > 1 + totals[-1] // 100] = np.inf
        return np.clip(rows, mean - reach, mean + reach) if totals[:-1].any() else rows

    def add(self, rows: np.ndarray, starts: int, peers: Peers = ALONE) -> None:
        """Every worker's [n, width] rows, among which `starts` episodes begin."""
        _, variance, count = new = moments_of(rows, peers)
        starts = int(peers.sum(np.array(starts)))
        if not count:
            return
        whole, band, episodes, restarts = self.state[:3], self.state[3:6], self.state[6], self.state[7]
        whole[:], band[:] = merged(whole, new), merged(band, new)
        episodes += min(starts, EPISODES_A_BATCH)
        self.state[3:7, np.maximum(variance, band[1]) * NARROW**2 >= whole[1]] = 0
        has_lasted = (episodes >= LASTING_EPISODES * 4**restarts) | (band[2] >= np.maximum(whole[2] / 2, FEWEST_ROWS))
        if (changed := has_lasted & self._varies(band[0], band[1])).any():
            whole[:, changed], restarts[changed] = band[:, changed], restarts[changed] + 1
            self.state[3:7, changed] = 0

    def _varies(self, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
        return variance > 1e-24 + (self.rounding * mean) ** 2


def two_largest(known: np.ndarray, rewards: np.ndarray, peers: Peers = ALONE) -> np.ndarray:
    """The two largest magnitudes so far, the smaller first."""
    own = np.sort(np.abs(rewards, dtype=float), axis=None)[-2:].tolist()
    return np.sort(np.concatenate([known, *peers.gather(own)]))[-2:]


def believable(rewards: np.ndarray, largest: Sequence[float] | np.ndarray) -> np.ndarray:
    """A reward far beyond all others is cut down. Once there are two, they are the task's own and count in full."""
    limit = SURPRISE * float(largest[0])
    return rewards.clip(-limit, limit) if 0 < limit < largest[1] else rewards
