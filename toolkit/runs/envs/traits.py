"""Tell whether an env, or another object that a config cannot hold, is the one that a run had."""

import hashlib
import inspect
import itertools
import os
import re
from typing import Any

import gymnasium as gym
import numpy as np

from recall_rl.episodes.buffer import EpisodeBuffer

Traits = dict[str, str]
KIND, WRAPPERS = "env", "wrappers"
MOST_HASHED = 100_000  # of an array's values, spread evenly: every copy of an env may hold a whole data set
# Arguments and wrappers that leave the task as it is.
_INCIDENTAL = re.compile(r"(.*_)?(seed|rng|rank|id|index|port|render|log|logs|verbose|debug|device|worker)(_.*)?")
_PLUMBING = re.compile(r"_.*|Monitor|OrderEnforcing|PassiveEnvChecker|Parameterized|Record.*|.*Render.*")


def fingerprint(value: Any, depth: int = 4) -> str:
    """Short text that is the same in every process for the same data, function or class."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, int | float | str | None | range | os.PathLike):
        text = repr(os.fspath(value) if isinstance(value, os.PathLike) else value)
        return text if len(text) <= 200 else _hashed("text", text.encode(errors="replace"))
    if isinstance(value, type):
        return value.__name__
    name = getattr(value, "__name__" if inspect.isroutine(value) else "", type(value).__name__)
    if hasattr(value, "__array__"):
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        array = array.flat[:: 1 + array.size // MOST_HASHED]
        return _hashed(name, repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes())
    parts: Any
    if isinstance(value, EpisodeBuffer):
        parts = [vars(episode) for episode in itertools.islice(value.episodes.values(), 100)] + [len(value)]
    elif isinstance(value, dict):
        parts = [part for item in sorted(value.items(), key=lambda item: repr(item[0])) for part in item]
    elif isinstance(value, list | tuple | set | frozenset):
        parts = value if isinstance(value, list | tuple) else sorted(value, key=repr)
    elif inspect.isfunction(value):  # its numbers, as in a schedule; the rest of its code may be mended
        held = *value.__code__.co_consts, *(value.__defaults__ or ()), *inspect.getclosurevars(value).nonlocals.values()
        parts = [part for part in held if isinstance(part, float)]
    else:
        parts = [part for item in _arguments_of(value).items() for part in item]
    return _hashed(name, " ".join(fingerprint(part, depth - 1) for part in parts if depth).encode(errors="replace"))


def traits_of(env: Any) -> Traits:
    """Its id or class, its wrappers, and the constructor's arguments that it keeps. Empty for one out of reach."""
    if hasattr(env, "num_envs") and not isinstance(env, gym.Env):  # of SB3 or of Gymnasium, or one around the other
        base = getattr(env, "unwrapped", env)
        base = getattr(vars(base).get("env"), "unwrapped", base)
        if hasattr(base, "all_env_ids"):  # an EnvPool, whose class is that of its task
            return {KIND: type(base).__name__}
        env = next(iter(vars(base).get("envs", ())), None)
    if not isinstance(env, gym.Env):
        return {}
    wrappers: list[str] = []
    while isinstance(env, gym.Wrapper):
        wrappers, env = [type(env).__name__, *wrappers], env.env
    kind = env.spec.id if isinstance(env.spec, gym.envs.registration.EnvSpec) else type(env).__name__
    arguments = {name: fingerprint(value) for name, value in _arguments_of(env).items()}
    kept = [name for name in wrappers if not _PLUMBING.fullmatch(name)]
    return arguments | {KIND: kind, WRAPPERS: ", ".join(kept) or "none"}


def common_traits(traits: Traits | None, env: Any) -> Traits:
    """Those that `env` has too. None stands for all."""
    return {name: text for name, text in traits_of(env).items() if traits is None or traits.get(name) == text}


def check_traits(expected: Traits, env: Any) -> None:
    found = traits_of(env)
    for name in sorted(expected.keys() & found.keys(), key=lambda name: name != KIND):
        if found[name] != expected[name]:
            raise ValueError(
                f"This is not the env of the run, which was trained with {name}={expected[name]}, not {found[name]}. "
                "Give the env as it was built then. If the difference does not matter, delete built_env from the "
                "run's config.yaml."
            )


def _arguments_of(thing: Any) -> dict[str, Any]:
    try:
        names = inspect.signature(type(thing)).parameters
    except (TypeError, ValueError):
        return {}
    held = {name.lstrip("_"): value for name, value in getattr(thing, "__dict__", {}).items()}
    return {name: held[name] for name in names if name in held and not _INCIDENTAL.fullmatch(name)}


def _hashed(name: str, data: bytes) -> str:
    return f"{name} {hashlib.sha256(data).hexdigest()[:8]}"
