"""Turn whatever a user passes as `env` into a VecEnv with flat observations."""

from collections import OrderedDict
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, VecFrameStack, VecMonitor

from recall_rl.base.arrays import map_arrays
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.wrappers.games.members import MemberVecEnv
from recall_rl.wrappers.vector.batched import Info
from recall_rl.wrappers.vector.conversion import copy_info
from recall_rl.wrappers.vector.gymnasium_vector import GymnasiumVecEnv, adapt
from recall_rl.wrappers.vector.serial import SerialVecEnv, as_env, bounded_actions, monitored

# SB3's wrappers that would take the step after an episode's end for part of the next episode, and what to do instead.
_NEED_REAL_STEPS = {
    VecFrameStack: "Wrap each env in gymnasium.wrappers.FrameStackObservation instead.",
    VecMonitor: "Leave it out: episodes are reported without it.",
}


def vectorize(env: Any, monitor: bool = True) -> VecEnv:
    """An env, a Gymnasium vector env, an EnvPool or a VecEnv as an SB3 VecEnv, ready for wrappers such as VecNormalize.

    :param monitor: Whether a single env gets SB3's Monitor, if it has none.
    """
    if isinstance(env, VectorEnv):
        return adapt(env)
    if not isinstance(env, VecEnv):
        return SerialVecEnv([lambda: monitored(env) if monitor else as_env(env)])
    *wrappers, base = layers_of(env)
    if type(base) is DummyVecEnv:
        base.buf_infos, base.buf_obs = _Infos(base.buf_infos), _Observations(base.buf_obs)
        for layer in [layer for layer in (*wrappers, base) if layer.action_space == base.envs[0].action_space]:
            layer.action_space = bounded_actions(base.envs[0])
    if isinstance(base, GymnasiumVecEnv) and base.mode is AutoresetMode.NEXT_STEP:
        for kind, advice in _NEED_REAL_STEPS.items():
            if any(isinstance(wrapper, kind) for wrapper in wrappers):
                raise ValueError(f"{kind.__name__} cannot follow a vector env that resets on the next step. {advice}")
    if isinstance(base, MemberVecEnv) and any(isinstance(wrapper, VecFrameStack) for wrapper in wrappers):
        raise ValueError("VecFrameStack would stack the steps in which a member only waits. Its memory needs no stack.")
    spec = ObservationSpec(env.observation_space)
    return env if spec.space is env.observation_space else FlatObservations(env, spec)


def layers_of(venv: VecEnv | None) -> list[Any]:
    """The VecEnv and those inside it, outermost first."""
    return [] if venv is None else [venv, *layers_of(venv.venv if isinstance(venv, VecEnvWrapper) else None)]


class _Info(Info):
    """DummyVecEnv notes the final observation and then resets the env, which may write into that same array."""

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, deepcopy(value) if key == "terminal_observation" else value)


class _Infos(list[Info]):
    """DummyVecEnv deep-copies its list of infos at every step, which can take a fifth of a small env's time."""

    def __setitem__(self, index: Any, info: Any) -> None:
        super().__setitem__(index, _Info(info) if type(info) is dict else info)

    def __deepcopy__(self, memo: Any) -> list[Info]:
        return [copy_info(info) if type(info) is _Info else deepcopy(info) for info in self]


class _Observations(OrderedDict[Any, np.ndarray]):
    """And so it does its observations, where a copy of each array is enough."""

    def __deepcopy__(self, memo: Any) -> OrderedDict[Any, np.ndarray]:
        return OrderedDict((key, deepcopy(rows) if rows.dtype.hasobject else rows.copy()) for key, rows in self.items())


class FlatObservations(VecEnvWrapper):
    """Tuple and nested observations as one flat dict."""

    def __init__(self, venv: VecEnv, spec: ObservationSpec) -> None:
        super().__init__(venv, observation_space=spec.space)
        spec.warn_of_text()
        self._flatten = spec.flatten

    def reset(self) -> Any:
        return self._flatten(self.venv.reset())

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = self.venv.step_wait()
        for info in infos:
            if info.get("terminal_observation") is not None:
                info["terminal_observation"] = map_arrays(np.asarray, self._flatten(info["terminal_observation"]))
        return self._flatten(observations), rewards, dones, infos
