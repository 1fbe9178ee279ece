"""Whether one set of episodes scored better than another, beyond chance."""

import math
from typing import NamedTuple

import numpy as np

from recall_rl.runs.playing import Played

FEWEST_EPISODES, FEWEST_PAIRS = 5, 20
# A difference counts if it is this many standard errors, or, where episodes are few, half a standard deviation.
SURE, LARGE = 3.0, 0.5


class Sample(NamedTuple):
    """The scores of some episodes."""

    values: np.ndarray
    places: tuple[tuple[int, int], ...] = ()  # plays share a seed, so episodes in one place may share their luck

    @property
    def mean(self) -> float:
        return float(self.values.mean())

    @property
    def std(self) -> float:
        return float(self.values.std(ddof=1))

    def surely_beats(self, other: "Sample") -> bool:
        error = math.hypot(self.std / math.sqrt(len(self.values)), other.std / math.sqrt(len(other.values)))
        rounding = 1e-6 * abs(other.mean)
        if self.mean - other.mean > SURE * error + rounding:
            return True
        # Where luck makes most of a return, the gain shows only between episodes that had the same.
        theirs = dict(zip(other.places, other.values, strict=False))
        gains = [
            value - theirs[place] for place, value in zip(self.places, self.values, strict=False) if place in theirs
        ]
        if len(gains) < FEWEST_PAIRS:
            return False
        return bool(np.mean(gains) > SURE * np.std(gains, ddof=1) / math.sqrt(len(gains)) + rounding)

    def beats(self, other: "Sample") -> bool:
        spread = math.hypot(self.std, other.std) / math.sqrt(2)
        return self.surely_beats(other) or self.mean - other.mean > LARGE * spread + 1e-6 * abs(other.mean)


def sample_of(played: Played | None, is_endless: bool) -> Sample | None:
    """None if there is too little to go by: few episodes, or some that the clock has ended."""
    if played is None or len(played.episodes) < FEWEST_EPISODES or (played.is_rushed and not is_endless):
        return None
    places = tuple(episode.place for episode in played.episodes)
    return Sample(played.returns / played.lengths if is_endless else played.returns, places)
