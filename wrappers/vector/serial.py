"""Gymnasium envs, stepped one after another in this process."""

import re
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3.common import monitor
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.patch_gym import _patch_env

from recall_rl.base.arrays import SINGLE, named, unnamed
from recall_rl.base.spaces.actions import actions_by_env
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.wrappers.vector.batched import BatchedVecEnv, BatchStep, Info, mask_of, step_infos
from recall_rl.wrappers.vector.conversion import converted, copy_info
from recall_rl.wrappers.vector.task_rewards import tap_task_rewards


def as_env(env: Any) -> gym.Env[Any, Any]:
    if isinstance(env, gym.vector.VectorEnv | VecEnv):
        raise TypeError(f"Expected one env, but {type(env).__name__} is a vector env. Pass it by itself instead.")
    if isinstance(env, gym.Env):
        return env
    if hasattr(env, "possible_agents"):
        raise TypeError("This is a PettingZoo game. Pass Team(make_game), or SelfPlay(make_game) for rivals.")
    if any(kind.__module__ == "gym.core" for kind in type(env).__mro__):  # SB3 adapts OpenAI Gym's
        return _patch_env(env)
    hint = ""
    if isinstance(env, type):
        hint = ". That is a class: call it, or pass it to recall_rl.make."
    elif hasattr(env, "all_env_ids"):
        hint = ". Build an EnvPool with envpool.make_gymnasium."
    elif hasattr(env, "step"):
        hint = f". {type(env).__name__} must be a subclass of gymnasium.Env."
    raise TypeError(f"Expected a Gymnasium env, a Gymnasium vector env or an SB3 VecEnv, not {env!r:.80}{hint}")


def monitored(env: Any) -> gym.Env[Any, Any]:
    env = as_env(env)
    return env if is_wrapped(env, monitor.Monitor) else Monitor(env)


def bounded_actions(env: Any) -> gym.Space[Any]:
    """Gymnasium's ClipAction declares that it takes any number. The bounds that it clips to are the ones to learn."""
    layer = env
    while isinstance(layer, gym.Wrapper) and not isinstance(layer, gym.wrappers.ClipAction):
        layer = layer.env
    is_clipped = isinstance(layer, gym.wrappers.ClipAction) and layer.action_space == env.action_space
    return bounded_actions(layer.env) if is_clipped else env.action_space


class Monitor(monitor.Monitor[Any, Any]):
    """SB3's with no file, counting the task's own reward. Checkpoints know an env's wrappers by their names."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self._task, self._is_counted = tap_task_rewards(env), is_wrapped(env, gym.wrappers.RecordEpisodeStatistics)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Info]:
        if self.needs_reset:
            raise RuntimeError("Call reset() before step(), and again after each episode")
        result = self.env.step(action)
        if len(result) != 5:
            raise _old_interface(f"step() returned {len(result)} values")
        _, reward, terminated, truncated, info = result
        try:
            self.rewards.append(float(reward) if self._task is None else self._task.take())
        except (TypeError, ValueError):
            raise _bad_reward(reward) from None
        self.total_steps += 1
        if terminated or truncated:
            self.needs_reset = True
            total, length, seconds = sum(self.rewards), len(self.rewards), time.time() - self.t_start
            self.episode_returns.append(total)
            self.episode_lengths.append(length)
            self.episode_times.append(seconds)
            if not (self._is_counted and "episode" in info):
                info["episode"] = {"r": round(total, 6), "l": length, "t": round(seconds, 6)}
        return result


def _old_interface(fault: str) -> TypeError:
    return TypeError(
        f"The env's {fault}, as in the old OpenAI Gym. Gymnasium needs reset(self, *, seed=None, options=None) to "
        "return (observation, info), and step to return (observation, reward, terminated, truncated, info)."
    )


def _first_reset(env: gym.Env[Any, Any], **arguments: Any) -> tuple[Any, Info]:
    try:
        result = env.reset(**arguments)
    except TypeError as error:
        if not re.search("unexpected keyword argument '(seed|options)'", str(error)):
            raise
        raise _old_interface("reset() takes no seed or no options") from error
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise _old_interface(f"reset() returned {result!r:.80}")
    return result


def _bad_reward(reward: object) -> TypeError:
    return TypeError(f"An env must return one number as its reward, not {reward!r:.80}")


class Results(NamedTuple):
    """One step of several envs. The dicts are by row, and leave out the rows that have nothing to say."""

    obs: dict[str, np.ndarray]
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    infos: dict[int, Info]
    endings: dict[int, tuple[dict[str, np.ndarray], Info]]  # the final observation, and the info of the reset after it


class RowwiseVecEnv(BatchedVecEnv):
    """Separate envs, each reset as soon as its episode ends."""

    _latest_infos: Mapping[int, Info] = {}  # those that came with the latest observations

    def info_masks(self) -> tuple[np.ndarray, Any] | None:
        masks = {row: mask for row, info in self._latest_infos.items() if (mask := mask_of(info)) is not None}
        return (np.array(list(masks)), list(masks.values())) if masks else None

    def _started(self, reset_infos: list[Info]) -> None:
        self.reset_infos, self._latest_infos = reset_infos, dict(enumerate(reset_infos))
        self._reset_seeds()
        self._reset_options()

    def _batch_step(self, results: Results) -> BatchStep:
        obs, rewards, terminated, truncated, infos, endings = results
        final, episodes, self._latest_infos = obs, [], infos
        for row, info in infos.items():
            if (episode := info.get("episode")) is not None:
                has_verdict = row in endings and info.get("is_success") is not None
                episodes.append({**episode, "is_success": info["is_success"]} if has_verdict else episode)
        if endings:
            final, latest = {key: rows.copy() for key, rows in obs.items()}, dict(infos)
            for row, (last, reset_info) in endings.items():
                self.reset_infos[row] = latest[row] = reset_info
                for key, rows in final.items():
                    rows[row] = last[key]
            self._latest_infos = latest
        final_obs = unnamed(final)
        lazy = step_infos(lambda row: infos.get(row) or {}, terminated, truncated, final_obs)
        return BatchStep(unnamed(obs), rewards, terminated, truncated, final_obs, lazy, episodes)


class SerialVecEnv(RowwiseVecEnv, DummyVecEnv):
    """DummyVecEnv that takes nested observations, refuses what NumPy would silently broadcast, and copies less.

    Errors number the envs from `first_index`.
    """

    def __init__(self, env_fns: list[Callable[[], gym.Env[Any, Any]]], first_index: int = 0) -> None:
        self.envs, self._first_index = [as_env(make_env()) for make_env in env_fns], first_index
        if len({id(env.unwrapped) for env in self.envs}) < len(self.envs):
            raise ValueError("The env factory returned one env twice; each call must build a new one")
        self._spec = ObservationSpec(self.envs[0].observation_space)
        self._spec.warn_of_text()
        super().__init__(len(self.envs), self._spec.space, bounded_actions(self.envs[0]))
        self.metadata = self.envs[0].metadata

    def reset(self) -> Any:
        batch, infos = named(self._spec.zeros(self.num_envs)), []
        for index, env in enumerate(self.envs):
            options: dict[str, Any] = {"options": self._options[index]} if self._options[index] else {}
            observation, info = _first_reset(env, seed=self._seeds[index], **options)
            self._put(batch, index, observation)
            infos.append(info)
        self._started(infos)
        return unnamed(batch)

    def step_batch(self, actions: Any) -> BatchStep:
        return self._batch_step(self.step_envs(actions_by_env(self.action_space, actions)))

    def step_envs(self, actions: Any) -> Results:
        n, sensors = self.num_envs, self._spec.sensors
        batch = {key: np.empty((n, *sensor.shape), sensor.dtype) for key, sensor in sensors.items()}
        results = Results(batch, np.empty(n, np.float32), np.zeros(n, np.bool_), np.zeros(n, np.bool_), {}, {})
        # A lone array that is just as its space says goes straight in.
        rows, rewards = batch.get(SINGLE), results.rewards
        shape, dtype = (None, None) if rows is None else (rows.shape[1:], rows.dtype)
        for index, env in enumerate(self.envs):
            try:
                obs, reward, terminated, truncated, info = env.step(actions[index])
                try:
                    rewards[index] = reward
                except (TypeError, ValueError):
                    raise _bad_reward(reward) from None
            except Exception as error:
                error.add_note(f"Raised by a step of env {self._first_index + index}.")
                raise
            if rows is not None and type(obs) is np.ndarray and obs.shape == shape and obs.dtype is dtype:
                rows[index] = obs
            else:
                self._put(batch, index, obs)
            if info:
                results.infos[index] = copy_info(info)
            if terminated or truncated:
                (results.terminated if terminated else results.truncated)[index] = True
                last = {key: part[index].copy() for key, part in batch.items()}
                obs, info = env.reset()
                self._put(batch, index, obs)
                results.endings[index] = last, info
        return results

    def _put(self, batch: dict[str, np.ndarray], index: int, observation: Any) -> None:
        for key, value in self._spec.flatten(observation).items():
            batch[key][index] = converted(self._spec.sensors[key], value, self._first_index + index)
