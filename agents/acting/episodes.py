"""The one loop that plays whole episodes. Evaluation, recording, a run's scores and diagnosis iterate over it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, is_vecenv_wrapped

from recall_rl.base.arrays import Arrays, Rows
from recall_rl.wrappers.vector.batched import Info, active_rows, pending_rows
from recall_rl.wrappers.vector.masks import MaskReader

WAS_CUT = "recall/cut"  # in the last info of an episode that was cut off for the player's sake, and not by its task
MOST_IDLE_STEPS = 1000  # after these, no member of a team is expected to come and play a row
_MONITOR_ROUNDING = 1e-6


class TimeStep(NamedTuple):
    """What a player acts on, with a row for each env."""

    obs: Arrays
    masks: np.ndarray | None  # None until the env has offered some
    ages: np.ndarray  # the decisions that each episode has had, so 0 where one starts
    waiting: np.ndarray | None  # bool: the row has acted and waits for the outcome, so it decides nothing now


EnvActions: TypeAlias = np.ndarray | list[Any]  # as a VecEnv takes them: a list if they are Dicts or Tuples
Player = Callable[[TimeStep], EnvActions]


class EpisodeResult(NamedTuple):
    total: float  # the return
    length: int
    is_cut: bool
    info: Info  # of its last step
    place: tuple[int, int]  # its env, and how many episodes that had before


class PlayedStep(NamedTuple):
    before: TimeStep
    actions: EnvActions
    outcome: tuple[Rows, np.ndarray, np.ndarray, Sequence[Info]]  # what the VecEnv's `step` returned
    counted: np.ndarray  # bool: the row took a real step, in an episode that is wanted
    returns: np.ndarray  # of the running episodes, with this step
    lengths: np.ndarray


class EpisodeLoop:
    """Iterating resets the envs and yields each step, until `results` holds all of the episodes.

    Each env plays a fixed share of them, since the first to end would be the shortest. Where the envs have a Monitor,
    it says when an episode ends and what it paid, if `uses_monitor`: some wrappers end one at each lost life.
    """

    def __init__(self, player: Player, venv: VecEnv, episodes: int, uses_monitor: bool = True) -> None:
        self._player, self._venv, n = player, venv, venv.num_envs
        self.is_monitored = uses_monitor and (is_vecenv_wrapped(venv, VecMonitor) or venv.env_is_wrapped(Monitor)[0])
        self.shares, self.counts = (episodes + np.arange(n)) // n, np.zeros(n, np.int64)
        self.results: list[EpisodeResult] = []
        self._returns, self._lengths = np.zeros(n), np.zeros(n, np.int64)

    def __iter__(self) -> Iterator[PlayedStep]:
        venv, n = self._venv, self._venv.num_envs
        obs: Rows = venv.reset()
        ages, idle_steps = np.zeros(n, np.int64), np.zeros(n, np.int64)
        reader = MaskReader(venv)  # only now, as an env's `action_masks()` may need a running episode
        masks, waiting = reader.read(obs), pending_rows(venv)
        while np.count_nonzero(counted := self.counts < self.shares):
            if masks is None and reader.is_offered:
                masks = np.ones((n, reader.spec.mask_size), np.bool_)
            before, active = TimeStep(obs, masks, ages, waiting), active_rows(venv)
            actions = self._player(before)
            outcome = obs, rewards, dones, infos = venv.step(actions)  # type: ignore[arg-type]
            masks, dones = reader.read(obs, dones, infos), np.asarray(dones, np.bool_)
            ages = (ages + (1 if waiting is None else ~waiting)) * ~dones
            if (waiting := pending_rows(venv)) is not None:
                counted &= ~waiting
            if active is not None:  # the others have spent this step on a reset
                counted, ages, idle_steps = counted & active, ages * active, (idle_steps + 1) * ~active
                self._pass_on_shares(idle_steps)
            else:
                idle_steps[:] = 0
            self._returns, self._lengths = self._returns + rewards * counted, self._lengths + counted
            step = PlayedStep(before, actions, outcome, counted, self._returns, self._lengths)
            if np.count_nonzero(ended := dones & counted):
                self._end_episodes(ended, infos)
            yield step

    def unfinished(self, env: int) -> EpisodeResult:
        """That env's running episode, as far as it has got."""
        return EpisodeResult(float(self._returns[env]), int(self._lengths[env]), True, {}, (env, int(self.counts[env])))

    def _end_episodes(self, ended: np.ndarray, infos: Sequence[Info]) -> None:
        self._returns, self._lengths = self._returns.copy(), self._lengths.copy()
        for env in np.flatnonzero(ended).tolist():
            result = self.unfinished(env)._replace(is_cut=WAS_CUT in infos[env], info=infos[env])
            if self.is_monitored and (reported := infos[env].get("episode")) is not None:
                total = float(reported["r"])
                is_rounded = abs(total) < 1000 * _MONITOR_ROUNDING and abs(total - result.total) < _MONITOR_ROUNDING
                result = result._replace(total=result.total if is_rounded else total, length=int(reported["l"]))
            elif self.is_monitored and not result.is_cut:
                continue
            self.results.append(result)
            self.counts[env] += 1
            self._returns[env] = self._lengths[env] = 0

    def _pass_on_shares(self, idle_steps: np.ndarray) -> None:
        for env in np.flatnonzero(idle_steps > MOST_IDLE_STEPS).tolist():
            left, self.shares[env] = self.shares[env] - self.counts[env], self.counts[env]
            self.shares[idle_steps.argmin()] += left
