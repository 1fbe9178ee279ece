"""The state of a stack of VecEnv layers, and of the envs and Gymnasium wrappers at its bottom."""

import hashlib
import re
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import SyncVectorEnv
from stable_baselines3.common import vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper

from recall_rl.agents.checkpoints.generators import global_generators, set_global_generators
from recall_rl.wrappers import serial
from recall_rl.wrappers.gymnasium_vector import GymnasiumVecEnv
from recall_rl.wrappers.vector_attributes import vector_layers
from recall_rl.wrappers.vectorize import FlatObservations, layers_of
from recall_rl.wrappers.workers import WorkerVecEnv

# Wrappers without a state_dict(), and the attributes that are all of their state.
_LAYER_STATE: dict[type, tuple[str, ...]] = {
    vec_env.VecNormalize: ("returns", "old_obs", "old_reward"),
    vec_env.VecMonitor: ("episode_returns", "episode_lengths"),
    vec_env.VecFrameStack: (),  # see _frames
    vec_env.VecTransposeImage: (),
    vec_env.VecExtractDictObs: (),
    vec_env.VecCheckNan: (),
    FlatObservations: (),
    GymnasiumVecEnv: ("active", "episode_returns", "episode_lengths"),
    gym.wrappers.vector.RecordEpisodeStatistics: (
        "episode_returns",
        "episode_lengths",
        "episode_start_times",
        "prev_dones",
    ),
    SyncVectorEnv: ("_autoreset_envs",),
}
_WRAPPER_STATE: dict[type[gym.Wrapper[Any, Any, Any, Any]], tuple[str, ...]] = {
    gym.wrappers.TimeLimit: ("_elapsed_steps",),
    Monitor: ("rewards",),
    serial.Monitor: (),  # a Monitor
    gym.wrappers.RecordEpisodeStatistics: ("episode_returns", "episode_lengths"),
    gym.wrappers.FrameStackObservation: ("obs_queue", "padding_value"),
    gym.wrappers.TimeAwareObservation: ("timesteps",),
    gym.wrappers.StickyAction: ("last_action", "is_sticky_actions", "num_repeats", "repeats_taken"),
    gym.wrappers.OrderEnforcing: (),
    gym.wrappers.PassiveEnvChecker: (),
}
# Wrappers in another process cannot be inspected, so those known to have further state are looked for.
_STATEFUL = gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward, gym.wrappers.DelayObservation
_NOT_STATE = {"env", "venv", "class_attributes", "reset_infos", "_seeds", "_options", "_cached_spec", "_saved_kwargs"}


def env_state(venv: VecEnv) -> dict[str, Any] | None:
    """None if the envs offer no state."""
    layers = _layers(venv)
    base = _members(layers[-1])
    if not _has_state(base) and not _are_reachable(base):
        return None
    parts = [_layer_state(layer) for layer in layers]
    if any(_has_state(layer) and part is None for layer, part in zip(layers, parts, strict=True)):
        return None
    state: dict[str, Any] = {"envs": None, "layers": parts, "outline": _outline(layers)}
    if _has_state(base):
        return state
    if not base.has_attr("state_dict"):
        return None
    if isinstance(base, WorkerVecEnv):
        state["generators"] = base.in_workers(lambda _: global_generators())
    groups = _in_groups(base, _member_states)
    return None if None in groups else state | {"envs": [member for group in groups for member in group]}


def set_env_state(venv: VecEnv, state: dict[str, Any]) -> bool:
    """For envs that have just been reset. False, with nothing changed, if they are not like those that were saved."""
    layers = _layers(venv)
    base = _members(layers[-1])
    if _outline(layers) != state["outline"]:
        return False
    if state["envs"] is not None:
        if not base.has_attr("load_state_dict") or not all(_in_groups(base, _same_wrappers, state["envs"])):
            return False
        _in_groups(base, _set_member_states, state["envs"])
        if isinstance(base, WorkerVecEnv) and len(saved := state.get("generators", ())) == len(base.workers):
            per_env = [own for worker, own in zip(base.workers, saved, strict=True) for _ in worker.rows]
            base.in_workers(lambda _, own: set_global_generators(own[0]), per_env)
    for layer, part in reversed(list(zip(layers, state["layers"], strict=True))):
        if _has_state(layer):
            layer.load_state_dict(part)
        elif type(layer) is vec_env.VecFrameStack:
            for key, stack in _frames(layer).items():
                stack.stacked_obs = part[key]
        else:
            vars(layer).update({name: part[name] for name in _LAYER_STATE.get(type(layer), ())})
    return True


def _layers(venv: VecEnv) -> list[Any]:
    layers = layers_of(venv)
    return layers + vector_layers(layers[-1].env) if isinstance(layers[-1], GymnasiumVecEnv) else layers


def _members(base: Any) -> Any:
    """A SyncVectorEnv's envs as a VecEnv. Any other innermost layer stands for itself."""
    if type(base) is not SyncVectorEnv:
        return base
    return serial.SerialVecEnv([partial(serial.as_env, env) for env in base.envs])


def _are_reachable(base: Any) -> bool:
    """Whether it holds separate envs that can be asked for their state."""
    return base.has_episodes if isinstance(base, WorkerVecEnv) else isinstance(base, DummyVecEnv | SubprocVecEnv)


def _in_groups(base: VecEnv, function: Callable[..., Any], *per_env: list[Any]) -> list[Any]:
    """`function` of each VecEnv that holds the envs: those in the workers, where their wrappers can be inspected."""
    return base.in_workers(function, *per_env) if isinstance(base, WorkerVecEnv) else [function(base, *per_env)]


def _has_state(layer: Any) -> bool:
    """By its class, since a VecEnv wrapper passes on the attributes of those inside it."""
    return hasattr(type(layer), "state_dict") and hasattr(type(layer), "load_state_dict")


def _layer_state(layer: Any) -> Any:
    if _has_state(layer):
        return layer.state_dict()
    if type(layer) is vec_env.VecFrameStack:
        return {key: stack.stacked_obs for key, stack in _frames(layer).items()}
    return {name: vars(layer)[name] for name in _LAYER_STATE.get(type(layer), ())}


def _frames(layer: vec_env.VecFrameStack) -> dict[str, Any]:
    return getattr(layer.stacked_obs, "sub_stacked_observations", {"": layer.stacked_obs})


def _outline(layers: list[Any]) -> list[Any]:
    """What must be the same at a resume. How the envs are run, in this process or in others, need not be."""
    *wrappers, base = layers
    outline: list[Any] = [[type(layer).__name__, _digest(layer, _LAYER_STATE)] for layer in wrappers]
    outline += [layer.mode.value for layer in wrappers if isinstance(layer, GymnasiumVecEnv)]
    base = _members(base)
    if _has_state(base) or not _are_reachable(base):
        return [*outline, type(base).__name__, base.num_envs]
    # Gymnasium prints an env as <Wrapper<Wrapper<Env<id>>>>.
    return [*outline, *(re.findall(r"<([\w/.-]+)", text) for text in base.env_method("__str__"))]


def _member_states(base: VecEnv) -> list[dict[str, Any]] | None:
    if isinstance(base, SubprocVecEnv) and any(any(base.env_is_wrapped(wrapper)) for wrapper in _STATEFUL):
        return None
    members: list[dict[str, Any]] = [{"state": state, "counters": {}} for state in base.env_method("state_dict")]
    for wrapper, names in _WRAPPER_STATE.items():
        rows = np.flatnonzero(base.env_is_wrapped(wrapper)).tolist() if names else []
        for name in names if rows else ():
            for row, value in zip(rows, base.get_attr(name, rows), strict=True):
                members[row]["counters"][name] = value
    for member, env in zip(members, _local_envs(base), strict=False):
        # The outermost state_dict() was read above. It need not know of those further in.
        member["inner"] = [layer.state_dict() for layer in _chain(env) if _has_state(layer)][1:]
        member["digests"] = _digests(env)
    return members


def _same_wrappers(base: VecEnv, members: list[dict[str, Any]]) -> bool:
    pairs = zip(members, _local_envs(base), strict=False)
    return all("digests" not in member or member["digests"] == _digests(env) for member, env in pairs)


def _set_member_states(base: VecEnv, members: list[dict[str, Any]]) -> None:
    for index, member in enumerate(members):
        _set_member_state(base, index, member)


def _set_member_state(base: VecEnv, index: int, member: dict[str, Any]) -> None:
    for env in _local_envs(base)[index : index + 1]:
        inner = [layer for layer in _chain(env) if _has_state(layer)][1:]
        for layer, state in zip(inner, member.get("inner", ()), strict=False):
            layer.load_state_dict(state)
    base.env_method("load_state_dict", member["state"], indices=index)
    for name, value in member["counters"].items():
        if any(name in names for names in _WRAPPER_STATE.values()):
            base.env_method("set_wrapper_attr", name, value, indices=index)


def _local_envs(base: VecEnv) -> list[Any]:
    return base.envs if isinstance(base, DummyVecEnv) else []


def _chain(env: Any) -> list[Any]:
    return [env, *_chain(env.env)] if isinstance(env, gym.Wrapper) else [env]


def _digests(env: Any) -> list[str | None]:
    """For the wrappers outside the outermost state_dict(), which answers for all that is inside it."""
    chain = _chain(env)
    outside = next((index for index, layer in enumerate(chain) if _has_state(layer)), len(chain) - 1)
    return [_digest(wrapper, _WRAPPER_STATE) for wrapper in chain[:outside]]


def _digest(wrapper: gym.Env[Any, Any] | VecEnvWrapper, known: Mapping[Any, Any]) -> str | None:
    """A wrapper that offers no state may have none. It is taken to if a fresh one has the same attributes."""
    if type(wrapper) in known or _has_state(wrapper):
        return None
    attributes = {name: value for name, value in vars(wrapper).items() if name not in _NOT_STATE}
    return hashlib.sha256(repr(_sketch(attributes, 5)).encode()).hexdigest()[:16]


def _sketch(value: Any, depth: int) -> Any:
    if value is None or isinstance(value, bool | int | float | str | np.generic):
        return str(value)
    if isinstance(value, np.ndarray):
        return None if value.dtype.hasobject else hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if depth <= 0 or callable(value) or isinstance(value, gym.Space | gym.Env | VecEnv):
        return None
    if isinstance(value, Mapping):
        return [(str(key), _sketch(part, depth - 1)) for key, part in value.items()]
    if isinstance(value, list | tuple | deque):
        return [_sketch(part, depth - 1) for part in value]
    return _sketch(getattr(value, "__dict__", None), depth - 2)
