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
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecFrameStack

from recall_rl.agents.checkpoints.generators import global_generators, set_global_generators
from recall_rl.agents.checkpoints.states import has_state
from recall_rl.wrappers.curriculum.attributes import Parameterized
from recall_rl.wrappers.curriculum.wrapper import Curriculum
from recall_rl.wrappers.vector import serial
from recall_rl.wrappers.vector.attributes import vector_layers
from recall_rl.wrappers.vector.fitting import ReorderedActions
from recall_rl.wrappers.vector.gymnasium_vector import GymnasiumVecEnv
from recall_rl.wrappers.vector.pool import WorkerVecEnv
from recall_rl.wrappers.vector.task_rewards import TaskRewards
from recall_rl.wrappers.vectorize import FlatObservations, layers_of

_TALLIES = "episode_returns", "episode_lengths"
# Wrappers without a state_dict(), and the attributes that are all of their state.
_WRAPPER_STATE: dict[type[gym.Wrapper[Any, Any, Any, Any]], tuple[str, ...]] = {
    gym.wrappers.TimeLimit: ("_elapsed_steps",),
    Monitor: ("rewards",),  # which covers serial.Monitor
    gym.wrappers.RecordEpisodeStatistics: _TALLIES,
    gym.wrappers.FrameStackObservation: ("obs_queue", "padding_value"),
    gym.wrappers.TimeAwareObservation: ("timesteps",),
    gym.wrappers.StickyAction: ("last_action", "is_sticky_actions", "num_repeats", "repeats_taken"),
    gym.wrappers.NormalizeReward: ("discounted_reward",),
    Parameterized: ("parameter_state",),
}
_STATE: dict[type, tuple[str, ...]] = {
    vec_env.VecNormalize: ("returns", "old_obs", "old_reward"),
    vec_env.VecMonitor: _TALLIES,
    GymnasiumVecEnv: ("active", *_TALLIES),
    gym.wrappers.vector.RecordEpisodeStatistics: (*_TALLIES, "episode_start_times", "prev_dones"),
    SyncVectorEnv: ("_autoreset_envs",),
}
# Beside those, the wrappers that keep nothing, or only what is saved in another way.
_KNOWN = {*_WRAPPER_STATE, *_STATE, VecFrameStack, Curriculum, FlatObservations, gym.wrappers.NormalizeObservation}
_KNOWN |= {vec_env.VecTransposeImage, vec_env.VecExtractDictObs, vec_env.VecCheckNan, serial.Monitor}
_KNOWN |= {gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker}
_NOT_STATE = {"env", "venv", "class_attributes", "reset_infos", "_seeds", "_options", "_cached_spec", "_saved_kwargs"}


def env_state(venv: VecEnv) -> dict[str, Any] | None:
    """None if the envs offer no state."""
    layers, base = _take_apart(venv)
    if not has_state(base) and not (_holds_envs(base) and base.has_attr("state_dict")):
        return None
    parts = [one.state_dict() if has_state(one) else {k: getattr(*at) for k, at in _places(one)} for one in layers]
    state: dict[str, Any] = {"envs": None, "layers": parts, "outline": _outline(layers, base)}
    groups = [] if has_state(base) else _in_groups(base, _member_states)
    if any(part is None for part in (*parts, *groups)):
        return None
    if isinstance(base, WorkerVecEnv):
        state["generators"] = base.in_workers(lambda _: global_generators())
    return state | {"envs": [member for group in groups for member in group] or None}


def set_env_state(venv: VecEnv, state: dict[str, Any]) -> bool:
    """For envs that have just been reset. False, with nothing changed, if they are not like those that were saved."""
    layers, base = _take_apart(venv)
    if _outline(layers, base) != state["outline"]:
        return False
    if state["envs"] is not None:
        if not base.has_attr("load_state_dict") or not all(_in_groups(base, _same_wrappers, state["envs"])):
            return False
        _in_groups(base, _set_member_states, state["envs"])
        if isinstance(base, WorkerVecEnv) and len(saved := state.get("generators", ())) == len(base.shares):
            per_env = [own for rows, own in zip(base.shares, saved, strict=True) for _ in rows]
            base.in_workers(lambda _, own: set_global_generators(own[0]), per_env)
    for layer, part in reversed(list(zip(layers, state["layers"], strict=True))):
        if has_state(layer):
            layer.load_state_dict(part)
        for key, place in _places(layer):
            setattr(*place, part[key])
    return True


def _take_apart(venv: VecEnv) -> tuple[list[Any], Any]:
    """The layers, and the innermost again: as a VecEnv over its envs, if it is a SyncVectorEnv."""
    layers: list[Any] = [layer for layer in layers_of(venv) if type(layer) is not ReorderedActions]
    layers += vector_layers(layers[-1].env) if isinstance(layers[-1], GymnasiumVecEnv) else []
    if type(layers[-1]) is SyncVectorEnv:
        return layers, serial.SerialVecEnv([partial(serial.as_env, env) for env in layers[-1].envs])
    return layers, layers[-1]


def _holds_envs(base: object) -> bool:
    """Whether it holds separate envs that can be asked for their state."""
    return base.has_episodes if isinstance(base, WorkerVecEnv) else isinstance(base, DummyVecEnv | SubprocVecEnv)


def _in_groups(base: VecEnv, function: Callable[..., Any], *per_env: list[Any]) -> list[Any]:
    """`function` of each VecEnv that holds the envs: those in the workers, where their wrappers can be inspected."""
    return base.in_workers(function, *per_env) if isinstance(base, WorkerVecEnv) else [function(base, *per_env)]


def _places(layer: Any) -> list[tuple[str, tuple[object, str]]]:
    """Each part of the state of a layer that has no state_dict(): its key, and the object and attribute of it."""
    if type(layer) is not VecFrameStack:
        return [(name, (layer, name)) for name in _STATE.get(type(layer), ())]
    stacks = getattr(layer.stacked_obs, "sub_stacked_observations", {"": layer.stacked_obs})
    return [(key, (stack, "stacked_obs")) for key, stack in stacks.items()]


def _outline(layers: list[Any], base: Any) -> list[object]:
    """What must be the same at a resume. How the envs are run, in this process or in others, need not be."""
    outline: list[object] = [[type(layer).__name__, _digest(layer)] for layer in layers[:-1]]
    outline += [layer.mode.value for layer in layers[:-1] if isinstance(layer, GymnasiumVecEnv)]
    if has_state(base) or not _holds_envs(base):
        return [*outline, type(base).__name__, base.num_envs]
    # Gymnasium prints an env as <Wrapper<Wrapper<Env<id>>>>.
    return [*outline, *(re.findall(r"<(?!TaskRewards<)([\w/.-]+)", text) for text in base.env_method("__str__"))]


def _member_states(base: VecEnv) -> list[dict[str, Any]] | None:
    if isinstance(base, SubprocVecEnv) and any(base.env_is_wrapped(gym.wrappers.DelayObservation)):
        return None  # it has state, and in another process it cannot be inspected
    members: list[dict[str, Any]] = [{"state": state, "counters": {}} for state in base.env_method("state_dict")]
    for wrapper, names in _WRAPPER_STATE.items():
        rows = np.flatnonzero(base.env_is_wrapped(wrapper)).tolist()
        for name in names if rows else ():
            for row, value in zip(rows, base.get_attr(name, rows), strict=True):
                members[row]["counters"][name] = value
    for member, (digests, inner) in zip(members, _inspected(base), strict=False):
        member |= {"inner": [layer.state_dict() for layer in inner], "digests": digests}
    return members


def _same_wrappers(base: VecEnv, members: list[dict[str, Any]]) -> bool:
    return all(one.get("digests", own) == own for one, (own, _) in zip(members, _inspected(base), strict=False))


def _set_member_states(base: VecEnv, members: list[dict[str, Any]]) -> None:
    for member, (_, inner) in zip(members, _inspected(base), strict=False):
        for layer, state in zip(inner, member.get("inner", ()), strict=False):
            layer.load_state_dict(state)
    for index, member in enumerate(members):
        base.env_method("load_state_dict", member["state"], indices=index)
        for name in member["counters"].keys() & {name for names in _WRAPPER_STATE.values() for name in names}:
            base.env_method("set_wrapper_attr", name, member["counters"][name], indices=index)


def _inspected(base: VecEnv) -> list[tuple[list[str | None], list[Any]]]:
    """For each env in this process, the digests of the wrappers outside its outermost state_dict(), and the layers
    inside it that have one too, of which that one need not know."""
    found = []
    for chain in ([env] for env in (base.envs if isinstance(base, DummyVecEnv) else ())):
        while isinstance(chain[-1], gym.Wrapper):
            chain.append(chain[-1].env)
        chain = [layer for layer in chain if type(layer) is not TaskRewards]  # a part of Monitor
        outermost, *inner = [layer for layer in chain if has_state(layer)] or chain[-1:]
        found.append(([_digest(wrapper) for wrapper in chain[: chain.index(outermost)]], inner))
    return found


def _digest(wrapper: object) -> str | None:
    """A wrapper that offers no state may have none. It is taken to if a fresh one has the same attributes."""
    if type(wrapper) in _KNOWN or has_state(wrapper):
        return None
    attributes = {name: value for name, value in vars(wrapper).items() if name not in _NOT_STATE}
    return hashlib.sha256(repr(_sketch(attributes, 5)).encode()).hexdigest()[:16]


def _sketch(value: object, depth: int) -> object:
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
