"""How a run's config records an env that was given in Python."""

import functools
import math
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym

_VECTOR_ARGUMENTS = "num_envs", "vectorization_mode", "vector_kwargs"


def check_given(env: Any) -> None:
    is_env = hasattr(env, "step") and hasattr(env, "reset")
    if not (isinstance(env, str) or is_env or (callable(env) and not isinstance(env, type))):
        raise ValueError(
            f"{env!r:.80} is not an env. Pass a Gymnasium id, a subclass of gymnasium.Env or an instance of one, "
            "a function that returns an env, or a vector env."
        )


def name_and_arguments(env: Any) -> tuple[str, dict[str, Any]]:
    """Its id and arguments if those would build it again, and otherwise a description such as "<mine:Maze>"."""
    spec = getattr(env, "spec", None) if isinstance(env, gym.Env | gym.vector.VectorEnv) else None
    if spec is not None and (registered := gym.registry.get(spec.id)) is not None:
        is_vector = isinstance(env, gym.vector.VectorEnv)
        arguments = {key: value for key, value in spec.kwargs.items() if not is_vector or key not in _VECTOR_ARGUMENTS}
        if spec.max_episode_steps != registered.max_episode_steps:
            arguments["max_episode_steps"] = spec.max_episode_steps or -1
        is_bare = env is env.unwrapped if is_vector else spec.additional_wrappers == registered.additional_wrappers
        if is_bare and is_plain(arguments) and not arguments.get("wrappers"):
            return spec.id, arguments
    keywords = env.keywords if isinstance(env, functools.partial) else {}
    arguments = {key: value for key, value in keywords.items() if is_plain(value)}
    while isinstance(env, functools.partial):
        if env.func is gym.make and env.args:
            return f"<{env.args[0]}>", arguments
        env = env.func
    owner = env if hasattr(env, "__qualname__") else type(getattr(env, "unwrapped", env))
    module = owner.__module__
    if module == "__main__":
        module = Path(getattr(sys.modules["__main__"], "__file__", None) or module).stem
    return f"<{module}:{owner.__name__.strip('<>')}>", arguments


def is_plain(value: Any) -> bool:
    """Whether YAML gives it back as it was."""
    if type(value) is dict:
        return all(type(key) is str and is_plain(part) for key, part in value.items())
    if type(value) is list:
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))
