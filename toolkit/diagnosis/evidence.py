"""All that the checks go by."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.diagnosis.recording import Recording
from recall_rl.runs.files.progress import HIGH_RETURN, MEAN_RETURN, STEP_REWARD, Rows, columns
from recall_rl.runs.playing import Played

FEWEST_EPISODES, FEWEST_PAIRS = 5, 20
# A difference counts if it is this many standard errors, or, where episodes are few, half a standard deviation.
SURE, LARGE = 3.0, 0.5
NEAR_THE_GOAL = 0.9  # of the way there from a random policy's score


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


@dataclass
class Evidence:
    """Whatever was not measured is None or empty, and the checks that need it say nothing."""

    settings: dict[str, Any]  # the model's constructor arguments, as far as they are plain data
    steps: int
    n_envs: int
    actions: ActionSpec
    rows: Rows
    task_rows: Rows  # without those of a curriculum's earlier lessons
    is_endless: bool = False  # then scores are rewards per step
    longest_unended: int = 0  # steps, if it is endless
    is_normalized: bool = False  # by VecNormalize
    env_workers: int = 1
    workers: int = 1  # each with `n_envs` of its own
    threshold: float | None = None  # the score at which the env calls itself solved
    plays: dict[str, Played] = field(default_factory=dict)  # "random", "deterministic" and "sampled"
    in_training: Sample | None = None  # the last episodes, which stand in for sampled play
    recordings: dict[str, Recording] = field(default_factory=dict)
    env_seconds: float | None = None  # for one step of one env
    best_checkpoint: str | None = None
    notes: list[str] = field(default_factory=list)

    @cached_property
    def samples(self) -> dict[str, Sample]:
        samples = {name: sample_of(played, self.is_endless) for name, played in self.plays.items()}
        return {name: sample for name, sample in samples.items() if sample is not None}

    @property
    def random(self) -> Sample | None:
        return self.samples.get("random")

    @property
    def sampled(self) -> Sample | None:
        return self.samples.get("sampled", self.in_training)

    @property
    def own(self) -> list[Sample]:
        return [sample for sample in (self.samples.get("deterministic"), self.sampled) if sample is not None]

    @property
    def best(self) -> Sample | None:
        """The better of the agent's two ways to play."""
        return max(self.own, key=lambda sample: sample.mean, default=None)

    @property
    def is_compared(self) -> bool:
        """Whether both the agent and a random policy have played enough to be judged."""
        return self.random is not None and bool(self.own)

    @property
    def has_failed(self) -> bool:
        """Whether it is known to be no better than random."""
        return self.random is not None and bool(self.own) and not any(one.beats(self.random) for one in self.own)

    @property
    def has_learned(self) -> bool:
        return self.is_compared and not self.has_failed

    @property
    def is_self_play(self) -> bool:
        """Then the log's returns are against an opponent that learns too, and say little."""
        return any(name.startswith("self_play/") for row in self.rows[-1:] for name in row)

    @property
    def best_episode(self) -> float:
        logged = [] if self.is_self_play else columns(self.task_rows, HIGH_RETURN)[1].tolist()
        return max([*logged, *(float(one.values.max()) for one in self.samples.values())], default=math.nan)

    @cached_property
    def is_solved(self) -> bool:
        """Whether it is near the env's own threshold or, without one, near the best episode that was ever seen."""
        if not self.has_learned or self.best is None or self.random is None:
            return False
        goal = self.best_episode if self.threshold is None or self.is_endless else self.threshold
        return self.best.mean - self.random.mean >= NEAR_THE_GOAL * (goal - self.random.mean)

    @property
    def curve(self) -> np.ndarray:
        """[2, rows]: the steps, and the score in training."""
        return columns([] if self.is_self_play else self.task_rows, STEP_REWARD if self.is_endless else MEAN_RETURN)

    @property
    def cpu_share(self) -> float:
        """How much of a core the play got."""
        wall = sum(one.player_seconds for one in self.plays.values())
        return min(1.0, sum(one.player_cpu_seconds for one in self.plays.values()) / wall) if wall else 1.0

    @property
    def unit(self) -> str:
        return "reward per step" if self.is_endless else "mean return"


def smoothed(values: np.ndarray) -> np.ndarray:
    """The running median over a tenth of the values."""
    half = len(values) // 20
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(values, half, mode="reflect"), 2 * half + 1)
    return np.median(windows, axis=1)
