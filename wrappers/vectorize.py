"""Turn whatever a user passes as `env` into a VecEnv with flat observations."""

import inspect
import traceback
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.patch_gym import _patch_env

from recall_rl.base.arrays import map_arrays, named, unnamed
from recall_rl.base.spaces.observations import ObservationSpec, Sensor

_IMMUTABLE = frozenset({bool, int, float, str, type(None), np.bool_, np.int64, np.float32, np.float64})


def vectorize(env: Any, monitor: bool = True) -> VecEnv:
    if isinstance(env, gym.vector.VectorEnv):
        raise TypeError(
            "A Gymnasium vector env resets and reports differently from SB3's. "
            "Use stable_baselines3.common.env_util.make_vec_env, or recall_rl.make(..., n_envs=)."
        )
    if not isinstance(env, VecEnv):
        return SerialVecEnv([lambda: monitored(env) if monitor else as_env(env)])
    if type(base := layers_of(env)[-1]) is DummyVecEnv:
        base.buf_infos = _Infos(base.buf_infos)
    spec = ObservationSpec(env.observation_space)
    return env if spec.space is env.observation_space else FlatObservations(env, spec)


def layers_of(venv: VecEnv | None) -> list[Any]:
    """The VecEnv and those inside it, outermost first."""
    return [] if venv is None else [venv, *layers_of(venv.venv if isinstance(venv, VecEnvWrapper) else None)]


def as_env(env: Any) -> gym.Env[Any, Any]:
    if not isinstance(env, gym.Env) and hasattr(env, "possible_agents"):
        raise TypeError("This is a PettingZoo game. Pass SelfPlay(make_game) instead.")
    if not hasattr(env, "step"):
        raise TypeError(f"Expected a Gymnasium env or an SB3 VecEnv, not {env!r:.80}")
    return _patch_env(env)


def monitored(env: Any) -> gym.Env[Any, Any]:
    layer = env = as_env(env)
    while isinstance(layer, gym.Wrapper) and not isinstance(layer, Monitor):
        layer = layer.env
    return env if isinstance(layer, Monitor) else Monitor(env)


def _copy_info(info: dict[str, Any]) -> dict[str, Any]:
    return {key: value if type(value) in _IMMUTABLE else deepcopy(value) for key, value in info.items()}


class _Infos(list[dict[str, Any]]):
    """DummyVecEnv deep-copies its list of infos at every step, which can take a fifth of a small env's time."""

    def __deepcopy__(self, memo: Any) -> list[dict[str, Any]]:
        return [_copy_info(info) if type(info) is dict else deepcopy(info) for info in self]


class SerialVecEnv(DummyVecEnv):
    """DummyVecEnv that takes nested observations, refuses what NumPy would silently broadcast, and copies less."""

    def __init__(self, env_fns: list[Callable[[], gym.Env[Any, Any]]]) -> None:
        self.envs = [as_env(make_env()) for make_env in env_fns]
        if len({id(env.unwrapped) for env in self.envs}) < len(self.envs):
            raise ValueError("The env factory returned one env twice; each call must build a new one")
        self._spec = ObservationSpec(self.envs[0].observation_space)
        VecEnv.__init__(self, len(self.envs), self._spec.space, self.envs[0].action_space)
        self.metadata = self.envs[0].metadata

    def reset(self) -> Any:
        batch = named(self._spec.zeros(self.num_envs))
        for index, env in enumerate(self.envs):
            options: dict[str, Any] = {"options": self._options[index]} if self._options[index] else {}
            observation, self.reset_infos[index] = env.reset(seed=self._seeds[index], **options)
            self._put(batch, index, observation)
        self._reset_seeds()
        self._reset_options()
        return unnamed(batch)

    def step_wait(self) -> Any:
        batch, infos = named(self._spec.zeros(self.num_envs)), []
        rewards, dones = np.empty(self.num_envs, np.float32), np.zeros(self.num_envs, np.bool_)
        for index, env in enumerate(self.envs):
            try:
                observation, reward, terminated, truncated, info = env.step(self.actions[index])
                rewards[index] = reward
            except Exception as error:
                # SB3's Monitor, or the line above, is where a reward that is no number fails.
                place = traceback.extract_tb(error.__traceback__)[-1]
                is_reward = place.filename in (__file__, inspect.getfile(Monitor)) and "reward" in (place.line or "")
                hint = ", which must return one number as its reward" if is_reward else ""
                error.add_note(f"Raised by a step of env {index}{hint}.")
                raise
            info = _copy_info(info)
            info["TimeLimit.truncated"] = truncated and not terminated
            self._put(batch, index, observation)
            if terminated or truncated:
                dones[index] = True
                info["terminal_observation"] = unnamed({key: rows[index].copy() for key, rows in batch.items()})
                observation, self.reset_infos[index] = env.reset()
                self._put(batch, index, observation)
            infos.append(info)
        return unnamed(batch), rewards, dones, infos

    def _put(self, batch: dict[str, np.ndarray], index: int, observation: Any) -> None:
        for key, value in self._spec.flatten(observation).items():
            sensor = self._spec.sensors[key]
            is_exact = type(value) is np.ndarray and value.shape == sensor.shape and value.dtype == sensor.dtype
            batch[key][index] = value if is_exact else _converted(sensor, value, index)


def _converted(sensor: Sensor, value: Any, index: int) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "fiub":
        raise ValueError(f"Env {index} returned an {sensor.label} that does not hold numbers: {value!r:.80}")
    if array.shape != sensor.shape and array.squeeze().shape != tuple(side for side in sensor.shape if side != 1):
        raise ValueError(
            f"Env {index} returned an {sensor.label} of shape {array.shape}, but its space has the shape {sensor.shape}"
        )
    if sensor.dtype.kind != "f" and array.dtype != sensor.dtype:
        with np.errstate(invalid="ignore"):
            if (array.astype(sensor.dtype) != array).any():
                raise ValueError(
                    f"Env {index} returned an {sensor.label} that {sensor.dtype} cannot hold: {value!r:.80}"
                )
    return array.reshape(sensor.shape)


class FlatObservations(VecEnvWrapper):
    """Tuple and nested observations as one flat dict."""

    def __init__(self, venv: VecEnv, spec: ObservationSpec) -> None:
        super().__init__(venv, observation_space=spec.space)
        self._flatten = spec.flatten

    def reset(self) -> Any:
        return self._flatten(self.venv.reset())

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = self.venv.step_wait()
        for info in infos:
            if info.get("terminal_observation") is not None:
                info["terminal_observation"] = map_arrays(np.asarray, self._flatten(info["terminal_observation"]))
        return self._flatten(observations), rewards, dones, infos
