"""Whether an agent uses its memory, and how far back.

Wiping the memory puts the agent in a state that it never met, so it can fail even on a task that needs no memory. Here
the memory is swapped instead, for one that the agent really had when it saw nearly the same observation, in another
episode. That takes away the past and nothing else.
"""

import math
from collections.abc import Callable

import numpy as np

from recall_rl.agents.acting.agent import Agent
from recall_rl.agents.acting.episodes import Player, TimeStep
from recall_rl.agents.acting.players import AgentPlayer
from recall_rl.base.arrays import Arrays
from recall_rl.diagnosis.evidence import Evidence
from recall_rl.diagnosis.recording import Recording, Sketch
from recall_rl.diagnosis.report import MemoryUse
from recall_rl.runs.console.output import number
from recall_rl.runs.samples import Sample

MOST_DONORS = 4096
# Of its lead over a random policy. docs/results/diagnosis.md has what tasks that need no memory lose.
SMALLEST_LOSS = 0.25
MOST_TRIALS = 6

Trial = Callable[[Player], Sample | None]  # None once the time is up


class Donors:
    """Memories from earlier play, to be found by the observation that came next."""

    def __init__(self, recordings: list[Recording], rng: np.random.Generator) -> None:
        ages = np.concatenate([step for one in recordings for step in one.ages])
        chosen = rng.permutation(np.flatnonzero(ages > 0))[:MOST_DONORS]
        seen = [one.observations() for one in recordings]
        obs = {key: np.concatenate([part[key] for part in seen])[chosen] for key in seen[0]}
        self._memories = np.concatenate([step for one in recordings for step in one.memories])[chosen]
        self._sketch, self._rng = Sketch(recordings[0].spec, obs), rng
        # Equal observations share a place, and any of their memories may be drawn.
        self._places, place_of, self._counts = np.unique(
            self._sketch(obs), axis=0, return_inverse=True, return_counts=True
        )
        self._members, self._firsts = np.argsort(place_of.reshape(-1)), np.cumsum(self._counts) - self._counts
        self._norms = np.square(self._places).sum(axis=1)

    def nearest(self, obs: Arrays, rows: np.ndarray) -> np.ndarray:
        places = (self._norms - 2 * self._sketch(obs)[rows] @ self._places.T).argmin(axis=1)
        return self._memories[self._members[self._firsts[places] + self._rng.integers(self._counts[places])]]


class Forgetful(AgentPlayer):
    """Loses its memory every `period` steps, from a random one on. Without donors, the memory is wiped."""

    def __init__(
        self, agent: Agent, deterministic: bool, period: int, donors: Donors | None, rng: np.random.Generator
    ) -> None:
        super().__init__(agent, deterministic)
        self._period, self._donors, self._rng = period, donors, rng
        self._phases = np.zeros(1, np.int64)

    def prepare(self, now: TimeStep) -> None:
        obs, ages = now.obs, now.ages
        self._phases = np.where(ages == 0, self._rng.integers(self._period, size=len(ages)), self._phases)
        if (rows := (ages > 0) & (ages % self._period == self._phases)).any():
            memory = self.agent.state_dict()["memory"]
            memory[rows] = 0 if self._donors is None else self._donors.nearest(obs, rows)
            self.agent.load_state_dict({"memory": memory})


def memory_use(agent: Agent, evidence: Evidence, trial: Trial, seed: int) -> MemoryUse:
    full, random = evidence.best, evidence.random
    if not agent.state_dict()["memory"].shape[1]:
        return MemoryUse(False, "This agent has none.")
    if full is None or random is None or not full.beats(random):
        return MemoryUse(None, "Its use cannot be told until the agent is seen to play better than at random.")
    is_deterministic = full is evidence.samples.get("deterministic")
    longest = max(evidence.plays["deterministic" if is_deterministic else "sampled"].lengths)
    if longest == 1:
        return MemoryUse(False, "Its episodes have one step, so there is nothing to remember.")
    rng = np.random.default_rng(seed)
    donors: Donors | None = Donors([one for one in evidence.recordings.values() if one.memories], rng)

    def forgetting(period: int, source: Donors | None) -> Sample | None:
        return trial(Forgetful(agent, is_deterministic, period, source, rng))

    swapped, wiped = forgetting(1, donors), forgetting(1, None)
    if swapped is None or wiped is None:
        return MemoryUse(None, "There was no time to test it. Raise --seconds.")
    # Either is a policy without memory, so the better one shows what can be had without.
    without, donors = (wiped, None) if wiped.mean > swapped.mean and not swapped.beats(wiped) else (swapped, donors)
    loss = (full.mean - without.mean) / (full.mean - random.mean)
    figures = {"with_memory": full.mean, "swapped": swapped.mean, "wiped": wiped.mean, "share_lost": loss}
    change = f"its {evidence.unit} goes from {number(full.mean)} to {number(without.mean)}"
    if loss < SMALLEST_LOSS:
        return MemoryUse(False, f"The agent does not rely on it: without its past, {change}.", None, figures)
    if not full.surely_beats(without):
        return MemoryUse(None, f"Unclear: without its past, {change}, which may be chance.", None, figures)
    steps = _reach(lambda period: forgetting(period, donors), full.mean, without.mean, longest)
    reach = "" if steps is None else f", from about {steps:,} step{'s' * (steps > 1)} back"
    return MemoryUse(True, f"The agent uses it{reach}: without its past, {change}.", steps, figures)


def _reach(forgetting: Callable[[int], Sample | None], full: float, without: float, longest: int) -> int | None:
    """If what it needs lies d steps back, forgetting every N steps costs d / N of what forgetting always does.

    That share is measured best where it is a half, so the period is bisected towards there.
    """
    low, high = 1.0, 4.0 * longest
    shares: dict[int, float] = {}
    for _ in range(MOST_TRIALS):
        period = max(2, round(math.sqrt(low * high)))
        if period in shares or high < 1.3 * low:
            break
        if (sample := forgetting(period)) is None:
            return None
        shares[period] = share = (full - sample.mean) / (full - without)
        if abs(share - 0.5) < 0.2:
            return min(longest, max(1, round(period * share)))
        low, high = (period, high) if share > 0.5 else (low, period)
    return min(longest, max(1, round(math.sqrt(low * high) / 2)))
