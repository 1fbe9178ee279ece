"""Play episodes within a budget."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from recall_rl.agents.acting.agent import Agent
from recall_rl.agents.checkpoints.generators import generators_kept
from recall_rl.agents.sb3.evaluation import evaluate, memory_held
from recall_rl.base.arrays import Arrays
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.runs.envs.building import WAS_CUT
from recall_rl.wrappers.vector.batched import pending_rows

_MONITOR_ROUNDING = 1e-6


class Budget(NamedTuple):
    """Play goes in rounds of one episode for each env, so that an early end does not favour short episodes."""

    episodes: int
    seconds: float = math.inf  # after these, or
    steps: float = math.inf  # these steps of all envs, the rounds that are whole suffice
    patience: float = math.inf  # the most seconds that one round may take
    longest: float = math.inf  # the most steps of each env that one round may take
    fewest: int = 0  # episodes, before `steps` counts


class Ending(NamedTuple):
    total: float  # the return
    length: int
    is_cut: bool  # by whoever was playing, and not by the task
    info: dict[str, Any]
    place: tuple[int, int]  # its env, and how many episodes that had before


@dataclass
class Played:
    n_envs: int
    endings: list[Ending] = field(default_factory=list)
    is_complete: bool = True  # whether it has all the episodes of its budget
    is_rushed: bool = False  # whether the clock has cut some of them
    steps: int = 0
    env_seconds: float = 0.0
    player_seconds: float = 0.0
    player_cpu_seconds: float = 0.0  # fewer, on a machine that is busy with other work
    rewards: tuple[float, float] = (math.inf, -math.inf)  # the lowest and the highest of any step

    @property
    def returns(self) -> np.ndarray:
        return np.array([ending.total for ending in self.endings], np.float64)

    @property
    def lengths(self) -> list[int]:
        return [ending.length for ending in self.endings]

    @property
    def is_endless(self) -> bool:
        return self.cut_short == len(self.endings)

    @property
    def level(self) -> float:
        """The mean return, or the reward per step if no episode ended."""
        return float(self.returns.sum()) / (sum(self.lengths) if self.is_endless else len(self.endings))

    @property
    def cut_short(self) -> int:
        return sum(ending.is_cut for ending in self.endings)


class Player(Protocol):
    def act(self, obs: Arrays, masks: np.ndarray | None, ages: np.ndarray) -> Any:
        """Actions for the envs. `ages` [envs] counts the steps that each episode has had."""


class RandomPlayer:
    def __init__(self, space: spaces.Space, seed: int) -> None:
        self._spec, self._rng = ActionSpec(space), np.random.default_rng(seed)

    def act(self, obs: Arrays, masks: np.ndarray | None, ages: np.ndarray) -> Any:
        return self._spec.to_env(self._spec.random(len(ages), masks, self._rng))


class AgentPlayer:
    """`forget_every` clears the memory before steps N, 2N and so on of each episode."""

    def __init__(self, agent: Agent, deterministic: bool = True, forget_every: int | None = None) -> None:
        self.agent, self._deterministic, self._forget_every = agent, deterministic, forget_every
        agent.reset()

    def act(self, obs: Arrays, masks: np.ndarray | None, ages: np.ndarray) -> Any:
        self.agent.reset(ages % self._forget_every == 0 if self._forget_every else ages == 0)
        self.prepare(obs, ages)
        return self.agent.act(obs, masks, self._deterministic)

    def prepare(self, obs: Arrays, ages: np.ndarray) -> None:
        """A subclass may read or change the agent's memory here."""


def play(
    player: Player,
    venv: VecEnv,
    budget: Budget,
    seed: int | None,
    *,
    watch: Callable[[int], None] | None = None,
    on_reward: Callable[[int, float], None] | None = None,
) -> Played:
    """The global random generators are left as they were, so a run in training does not notice.

    :param seed: With None, the envs are not seeded.
    :param watch: Called before each step, with the number of episodes so far.
    :param on_reward: Called with an env's index and its reward.
    """
    match = _Match(player, venv, budget, watch, on_reward)
    with generators_kept(), _unnormalized(venv):
        if seed is not None:
            set_random_seed(seed)
            with contextlib.suppress(NotImplementedError):
                venv.seed(seed)
        try:
            evaluate(match, venv, budget.episodes, callback=match.note, warn=False)
        except _Spent:
            match.settle()
    return match.played


class _Spent(Exception):
    """Leaves `evaluate`, which has no other way to end early."""


class _Match:
    """Stands where `evaluate` expects a model, and keeps the books."""

    def __init__(
        self,
        player: Player,
        venv: VecEnv,
        budget: Budget,
        watch: Callable[[int], None] | None,
        on_reward: Callable[[int, float], None] | None,
    ) -> None:
        self._player, self._budget, self._watch, self._on_reward = player, budget, watch, on_reward
        self._venv, n_envs = venv, venv.num_envs
        self.played = Played(n_envs)
        self._ages = np.zeros(n_envs, np.int64)
        self._running = [[0.0, 0] for _ in range(n_envs)]  # each env's return and length so far
        self._ended: list[list[Ending]] = [[] for _ in range(n_envs)]
        self._rounds, self._round_began = 0, (math.inf, 0)  # its time and step
        self._began = self._acted_at = math.inf

    def predict(
        self, obs: Arrays, state: Any, episode_start: np.ndarray, deterministic: bool, action_masks: Any = None
    ) -> tuple[Any, tuple[()]]:
        now, played, budget = time.monotonic(), self.played, self._budget
        if played.steps:
            played.env_seconds += now - self._acted_at
            has_steps = played.steps >= budget.steps and self._rounds * played.n_envs >= budget.fewest
            is_enough = self._rounds and (has_steps or now - self._began > budget.seconds)
            since, step = self._round_began
            if now - since > budget.patience:
                played.is_rushed = not self._rounds
                raise _Spent
            if is_enough or played.steps - step >= budget.longest * len(self._ages):
                raise _Spent
        if self._watch is not None:
            self._watch(len(played.endings))
        self._ages[np.asarray(episode_start, np.bool_)] = 0
        player, pending, cpu_time = self._player, pending_rows(self._venv), time.thread_time()
        with memory_held(player.agent, self._venv) if isinstance(player, AgentPlayer) else contextlib.nullcontext():
            actions = player.act(obs, action_masks, self._ages)
        self._ages += 1 if pending is None else ~pending
        self._acted_at = time.monotonic()
        played.player_seconds += self._acted_at - now
        played.player_cpu_seconds += time.thread_time() - cpu_time
        if not played.steps:  # only now, as the first action may wait for the compiler
            self._began, self._round_began = self._acted_at, (self._acted_at, 0)
        played.steps += len(self._ages)
        return actions, ()

    def note(self, names: dict[str, Any], _: dict[str, Any]) -> None:
        env, reward, info, played = names["i"], float(names["reward"]), names["info"], self.played
        running = self._running[env]
        running[0] += reward
        running[1] += 1
        if not played.rewards[0] <= reward <= played.rewards[1]:
            played.rewards = min(played.rewards[0], reward), max(played.rewards[1], reward)
        if self._on_reward is not None:
            self._on_reward(env, reward)
        if not (names["done"] and ("episode" in info or WAS_CUT in info)):
            return
        total, length = (info["episode"]["r"], info["episode"]["l"]) if "episode" in info else running
        if abs(total) < 1000 * _MONITOR_ROUNDING and abs(total - running[0]) < _MONITOR_ROUNDING:
            total = running[0]
        played.endings.append(Ending(float(total), int(length), WAS_CUT in info, info, (env, len(self._ended[env]))))
        self._ended[env].append(played.endings[-1])
        self._running[env] = [0.0, 0]
        if (rounds := min(map(len, self._ended))) > self._rounds:
            self._rounds, self._round_began = rounds, (time.monotonic(), played.steps)

    def settle(self) -> None:
        """Keep the whole rounds, or else the first one as far as it got."""
        self.played.is_complete = False
        self.played.endings = [
            ending
            for env, (ended, (total, length)) in enumerate(zip(self._ended, self._running, strict=True))
            for ending in ended[: max(1, self._rounds)] or [Ending(total, int(length), True, {}, (env, 0))]
            if ending.length
        ]


@contextlib.contextmanager
def _unnormalized(venv: VecEnv) -> Iterator[None]:
    """A VecNormalize neither learns from the play nor changes it: an Agent has the statistics inside."""
    normalizer = unwrap_vec_normalize(venv)
    if normalizer is None:
        yield
        return
    before = normalizer.training, normalizer.norm_obs, normalizer.norm_reward
    normalizer.training = normalizer.norm_obs = normalizer.norm_reward = False
    try:
        yield
    finally:
        normalizer.training, normalizer.norm_obs, normalizer.norm_reward = before
