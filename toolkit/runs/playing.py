"""Play episodes within a budget of time and steps."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from recall_rl.agents.acting.episodes import EpisodeLoop, EpisodeResult, PlayedStep, Player, TimeStep
from recall_rl.agents.sb3.playing import frozen, seeded
from recall_rl.wrappers.curriculum.wrapper import COURSE, Curriculum
from recall_rl.wrappers.vectorize import layers_of


class Budget(NamedTuple):
    """Play goes in rounds of one episode for each env, so that an early end does not favour short episodes."""

    episodes: int
    seconds: float = math.inf  # after these, or
    steps: float = math.inf  # these steps of all envs, the rounds that are whole suffice
    patience: float = math.inf  # the most seconds that one round may take
    longest: float = math.inf  # the most steps of each env that one round may take
    fewest: int = 0  # episodes, before `steps` counts
    warms_up: bool = False  # with a round that counts only if no other ends: a game's first episodes can be untypical


@dataclass
class Played:
    n_envs: int
    episodes: list[EpisodeResult] = field(default_factory=list)
    is_complete: bool = True  # whether it has all the episodes of its budget
    is_rushed: bool = False  # whether the clock has cut some of them
    steps: int = 0
    env_seconds: float = 0.0
    player_seconds: float = 0.0
    player_cpu_seconds: float = 0.0  # fewer, on a machine that is busy with other work
    rewards: tuple[float, float] = (math.inf, -math.inf)  # the lowest and the highest of any step

    @property
    def returns(self) -> np.ndarray:
        return np.array([episode.total for episode in self.episodes], np.float64)

    @property
    def lengths(self) -> list[int]:
        return [episode.length for episode in self.episodes]

    @property
    def cut_short(self) -> int:
        return sum(episode.is_cut for episode in self.episodes)

    @property
    def is_endless(self) -> bool:
        return self.cut_short == len(self.episodes)

    @property
    def reward_per_step(self) -> float:
        return float(self.returns.sum()) / sum(self.lengths)

    @property
    def typical_return(self) -> float | None:
        """The mean. None if any episode was cut off, since those that end are the short ones, or was an env's first."""
        is_typical = not self.cut_short and all(episode.place[1] for episode in self.episodes)
        return float(self.returns.mean()) if is_typical else None


def play(
    player: Player,
    venv: VecEnv,
    budget: Budget,
    seed: int | None,
    *,
    watch: Callable[[int], None] | None = None,
    on_step: Callable[[PlayedStep], None] | None = None,
) -> Played:
    """With raw observations, the task's own rewards, and any curriculum at its last lessons.

    :param seed: With None, the envs are not seeded.
    :param watch: Called before each action, with the number of episodes so far.
    """
    played, skipped, acted_at = Played(venv.num_envs), int(budget.warms_up), 0.0

    def timed(now: TimeStep) -> Any:
        nonlocal acted_at
        if watch is not None:
            watch(max(0, len(loop.results) - skipped * venv.num_envs))
        asked_at, cpu_time = time.monotonic(), time.thread_time()
        actions = player(now)
        acted_at = time.monotonic()
        played.player_seconds += acted_at - asked_at
        played.player_cpu_seconds += time.thread_time() - cpu_time
        return actions

    loop = EpisodeLoop(timed, venv, budget.episodes + skipped * venv.num_envs)
    rounds, began, round_began, round_steps = 0, 0.0, 0.0, 0
    with seeded(venv, seed), frozen(venv), _at_last_lessons(venv):
        for step in loop:
            now = time.monotonic()
            if not played.steps:  # only now, as the first action may wait for the compiler
                began = round_began = acted_at
            played.steps, round_steps = played.steps + venv.num_envs, round_steps + 1
            played.env_seconds += now - acted_at
            if len(rewards := np.asarray(step.outcome[1])[step.counted].tolist()):
                played.rewards = min(played.rewards[0], *rewards), max(played.rewards[1], *rewards)
            if on_step is not None:
                on_step(step)
            if loop.counts.min() > rounds:
                rounds, round_began, round_steps = rounds + 1, now, 0
            has_steps = played.steps >= budget.steps and (rounds - skipped) * venv.num_envs >= budget.fewest
            is_late = now - round_began > budget.patience
            if (
                is_late
                or round_steps >= budget.longest
                or (rounds > skipped and (has_steps or now - began > budget.seconds))
            ):
                played.is_complete = not (loop.counts < loop.shares).any()
                played.is_rushed = is_late and not rounds and not played.is_complete
                break
    played.episodes = _whole_rounds(loop, skipped, None if played.is_complete else rounds)
    return played


def _whole_rounds(loop: EpisodeLoop, skipped: int, rounds: int | None) -> list[EpisodeResult]:
    """The episodes after the `skipped` rounds. If no round after those is whole, the first as far as it got."""
    if rounds is None or rounds > skipped:
        return [episode for episode in loop.results if skipped <= episode.place[1] < (rounds or sys.maxsize)]
    running = [loop.unfinished(env) for env in np.flatnonzero(loop.counts == 0).tolist()]
    return [episode for episode in [*loop.results, *running] if episode.place[1] == 0 and episode.length]


@contextlib.contextmanager
def _at_last_lessons(venv: VecEnv) -> Iterator[None]:
    """They are the task itself. A course that is loaded with too high a lesson takes its last."""
    with contextlib.ExitStack() as undo:
        for course in (layer.get_modules()[COURSE] for layer in layers_of(venv) if isinstance(layer, Curriculum)):
            undo.callback(course.load_state_dict, state := course.state_dict())
            course.load_state_dict(state | {"lessons": dict.fromkeys(state["lessons"], sys.maxsize)})
        yield
