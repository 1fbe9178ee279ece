"""A VecEnv with a row for each member of some teams. Members come, go and decide at times of their own."""

import time
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any, Protocol

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from recall_rl.base.arrays import Arrays, named, unnamed
from recall_rl.base.spaces.actions import ActionSpec, actions_by_env
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.wrappers.vector.batched import BatchedVecEnv, BatchStep, Info, step_infos
from recall_rl.wrappers.vector.conversion import copy_info

# A dead member stops waiting for its team's rewards once the discount has brought them down to this share.
LEAST_CREDIT = 0.01
# All that one step leaves for the next.
_STATE = "active pending _obs _masks _last _last_infos _owed _returns _lengths _dead _shown _must_restart".split()  # noqa: SIM905


class Reader(Protocol):
    """Turns what a game says of its members into arrays. `envs` numbers them, for messages."""

    observations: ObservationSpec
    actions: ActionSpec

    def stack(self, observations: Sequence[Any], envs: Sequence[int]) -> Arrays: ...

    def masks(self, observations: Sequence[Any], infos: Sequence[Info]) -> np.ndarray: ...


class MemberVecEnv(BatchedVecEnv):
    """A subclass plays its games, and tells what happens with `_pay`, `_credit`, `_leave`, `_disband` and `_ask`.

    A row is not active while it has no member, and pending from a member's action until its next turn or its end.
    The last step of a member that dies stays pending while its team plays on, and collects what the team earns.
    """

    privileged_size = 0  # the width of `privileged()`; 0 if the critic is offered nothing
    model: BaseAlgorithm | None = None  # the one that learns here

    def __init__(self, num_envs: int, reader: Reader) -> None:
        self._reader = reader
        self._rng, self._began = np.random.default_rng(), time.time()
        self._teams = np.arange(num_envs)  # each row's team, numbered below num_envs
        self._is_running = self._must_restart = False
        # A mean of pictures says little, and would dwarf the critic.
        self._pooled = {key: sensor for key, sensor in reader.observations.sensors.items() if len(sensor.shape) < 3}
        super().__init__(num_envs, reader.observations.space, reader.actions.space)

    @abstractmethod
    def _start(self) -> None:
        """Reset the games, and play until each has asked some member to decide."""

    @abstractmethod
    def _play(self, actions: Any) -> None:
        """Give the members that were asked their actions, by row, and play until each game has asked again."""

    def attach(self, model: BaseAlgorithm) -> None:
        self.model = model

    def restart(self) -> None:
        """Cut every episode short at the end of the next step."""
        self._must_restart = True

    def reset(self) -> Arrays:
        n, spec = self.num_envs, self._reader.observations
        if self._seeds[0] is not None:
            self._rng = np.random.default_rng(self._seeds[0])
        self.active, self.pending = np.zeros(n, np.bool_), None
        self._obs, self._last = named(spec.zeros(n)), named(spec.zeros(n))  # the latest, and those of members that left
        for key, sensor in spec.sensors.items():
            if sensor.counts is not None:  # 0 may be no category
                self._obs[key][:] = sensor.low
        self._masks = np.ones((n, self._reader.actions.mask_size), np.bool_)
        self._owed, self._returns, self._lengths = [0.0] * n, [0.0] * n, np.zeros(n, np.int64)
        self._dead: dict[int, float] = {}  # by row, the weight of its team's next reward
        self._last_infos: dict[int, Info] = {}
        self._shown: np.ndarray | None = None  # the latest `privileged()`
        self._is_running = self._must_restart = False
        self._begin_step()
        self._start()
        self._reset_seeds()
        self._reset_options()
        self._take_requests()
        self._is_running = True
        return unnamed(self._obs)

    def step_batch(self, actions: Any) -> BatchStep:
        if not self._is_running:
            raise RuntimeError("No games are running: call reset() before step()")
        actions = actions_by_env(self.action_space, actions)
        if len(actions) != self.num_envs:
            raise ValueError(f"Expected an action for each of {self.num_envs} rows, but got {len(actions)}")
        self._lengths += self.active if self.pending is None else self.active & ~self.pending
        was_active = self.active
        self._begin_step()
        self._is_running = False  # a game that raises is left anywhere
        self._play(actions)
        self._take_requests()
        if self._must_restart:
            self._cut_short(was_active)
        self._is_running, self._final = True, self._obs
        if np.count_nonzero(ended := self._terminated | self._truncated):
            self._final = {key: rows.copy() for key, rows in self._obs.items()}
            for key, rows in self._final.items():
                rows[ended] = self._last[key][ended]
        own, final = self._infos, unnamed(self._final)
        infos = step_infos(lambda row: own.get(row, {}), self._terminated, self._truncated, final)
        obs = unnamed(self._obs)
        return BatchStep(obs, self._rewards, self._terminated, self._truncated, final, infos, self._episodes)

    def privileged(self, final: bool = False) -> np.ndarray:
        """Float32 [n, privileged_size] for the critic. With `final`, it goes with the latest step's final observations.

        A pending row keeps what it had when it acted.
        """
        values = self._privileged(final)
        if not final:
            if self.pending is not None and self._shown is not None:
                values = np.where(self.pending[:, None], self._shown, values)
            self._shown = values
        return values

    def _privileged(self, final: bool) -> np.ndarray:
        """The mean of the teammates' observations, and their number."""
        obs, is_present = (self._final, self._truncated.copy()) if final else (self._obs, self.active.copy())
        if final:
            is_present |= self.active & ~self._terminated
        is_present[list(self._dead)] = False
        parts = [sensor.features(obs[key], True) for key, sensor in self._pooled.items()]
        own = np.concatenate([*parts, np.ones((self.num_envs, 1), np.float32)], axis=1) * is_present[:, None]
        mates = (self._teams[:, None] == self._teams).astype(np.float32) @ own - own
        mates[:, :-1] /= np.maximum(mates[:, -1:], 1)
        return mates

    def action_masks(self) -> np.ndarray:
        """Bool [n, choices]. True means allowed."""
        return self._masks

    def info_masks(self) -> None:
        return None

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        """It reports episodes just as Monitor does."""
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def _members_state(self) -> dict[str, Any]:
        return deepcopy({name: getattr(self, name) for name in _STATE}) | {"generator": self._rng.bit_generator.state}

    def _load_members_state(self, state: Mapping[str, Any]) -> None:
        vars(self).update(deepcopy({name: state[name] for name in _STATE}))
        self._rng.bit_generator.state, self._is_running = state["generator"], True
        self._reset_seeds()

    def _pooled_size(self) -> int:
        return sum(sensor.width for sensor in self._pooled.values()) + 1

    def _is_alive(self, row: int) -> bool:
        return bool(self.active[row]) and row not in self._dead

    def _pay(self, row: int, reward: float, of_others: float = 0.0) -> None:
        """For a living member's last action. `of_others` is learned from, but is no part of its episode's return."""
        self._owed[row] += reward + of_others
        self._returns[row] += reward

    def _credit(self, row: int, reward: float) -> None:
        """For a dead member: what its team earned in one more step."""
        self._owed[row] += self._dead[row] * reward
        self._dead[row] *= self._discount()
        if self._dead[row] < LEAST_CREDIT:
            self._close(row, is_truncated=False)

    def _leave(self, row: int, observation: object, info: Info, is_truncated: bool, is_credited: bool = True) -> None:
        """A member's episode ends. With None for `observation`, it ends where it last acted."""
        self._put_last(row, observation)
        self._last_infos[row] = copy_info(info)
        if is_truncated or not is_credited:
            self._close(row, is_truncated)
        else:
            self._dead[row] = self._discount()

    def _disband(self, rows: Iterable[int], survivor: int | None) -> None:
        """A team's episode is over, so its dead wait no longer. `survivor` is a row that a time limit has just cut."""
        for row in [row for row in rows if row in self._dead]:
            if survivor is not None and self._is_still_credited(row):
                for rows_of_key in self._last.values():  # the survivor's future stands for the team's
                    rows_of_key[row] = rows_of_key[survivor]
                self._close(row, is_truncated=True)
            else:
                self._close(row, is_truncated=False)

    def _ask(self, row: int, observation: object, info: Info) -> None:
        """A member must decide: a new one, or one whose last action has now had its outcome."""
        if row in self._dead:  # it comes back while its team plays on
            if is_credited := self._is_still_credited(row):
                self._put_last(row, observation)
            self._close(row, is_credited)
        if self.active[row]:
            self._rewards[row], self._owed[row], self._waits[row] = self._owed[row], 0.0, False
            if info:
                self._infos[row] = copy_info(info)
        else:
            self.active[row], self._returns[row], self._lengths[row] = True, 0.0, 0
            self.reset_infos[row] = copy_info(info)
        self._requests.append((row, observation, info))

    def _is_still_credited(self, row: int) -> bool:
        """The learner discounts the value after a cut by one step, but a dead member has waited for more.

        To count that value only by this chance gives it the right weight on average.
        """
        return self._rng.random() * self._discount() < self._dead[row]

    def _discount(self) -> float:
        """A learner may choose its own as it goes."""
        return getattr(getattr(self.model, "learner", None), "gamma", getattr(self.model, "gamma", 0.99))

    def _put_last(self, row: int, observation: object) -> None:
        source = self._obs if observation is None else named(self._reader.stack([observation], [row]))
        for key, rows in self._last.items():
            rows[row] = source[key][row if observation is None else 0]

    def _close(self, row: int, is_truncated: bool) -> None:
        self._dead.pop(row, None)
        self._rewards[row], self._owed[row] = self._owed[row], 0.0
        (self._truncated if is_truncated else self._terminated)[row] = True
        self.active[row] = self._waits[row] = False
        seconds, info = round(time.time() - self._began, 6), self._last_infos.pop(row, {})
        episode = {"r": round(self._returns[row], 6), "l": int(self._lengths[row]), "t": seconds}
        self._infos[row] = info | {"episode": episode}
        self._episodes.append(episode | ({"is_success": info["is_success"]} if "is_success" in info else {}))

    def _begin_step(self) -> None:
        n = self.num_envs
        self.active, self._waits = self.active.copy(), self.active.copy()
        self._rewards = np.zeros(n, np.float32)
        self._terminated, self._truncated = np.zeros(n, np.bool_), np.zeros(n, np.bool_)
        self._requests: list[tuple[int, object, Info]] = []
        self._infos: dict[int, Info] = {}
        self._episodes: list[Info] = []

    def _take_requests(self) -> None:
        rows, observations, infos = map(list, zip(*self._requests, strict=True))
        fresh, self._requests = named(self._reader.stack(observations, rows)), []
        self._obs = {key: old.copy() for key, old in self._obs.items()}
        for key, part in fresh.items():
            self._obs[key][rows] = part
        if self._masks.size:
            self._masks = self._masks.copy()
            self._masks[rows] = self._reader.masks(observations, infos)
        self.pending = self._waits if np.count_nonzero(self._waits) else None

    def _cut_short(self, was_active: np.ndarray) -> None:
        """End every episode at its latest observation, unreported, and start new ones."""
        for row in np.flatnonzero(was_active & ~self._terminated & ~self._truncated).tolist():
            self._put_last(row, None)
            self._rewards[row] += self._owed[row]
            (self._terminated if row in self._dead else self._truncated)[row] = True
        self.active[:] = self._waits[:] = self._must_restart = False
        self._owed, self._dead, self._last_infos = [0.0] * self.num_envs, {}, {}
        self._start()
        self._take_requests()
