"""How a run's config records an env that was given in Python."""

import functools
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym

from recall_rl.config.layers import Config
from recall_rl.config.yaml_text import is_plain
from recall_rl.runs.env_names import check_is_env
from recall_rl.runs.envs.traits import fingerprint
from recall_rl.wrappers.families import make_registered

OBJECT = "$object"  # in `env_kwargs`, {OBJECT: its fingerprint} stands for a value that a config cannot hold
_VECTOR_ARGUMENTS = "num_envs", "vectorization_mode", "vector_kwargs"


def is_ready(env: Any) -> bool:
    """Whether it is built already, so that there is no way to a second one."""
    return env is not None and not callable(env)


def named_env(env: Any, env_kwargs: dict[str, Any]) -> tuple[Any, Config]:
    """What must be at hand to build the envs, or None if their name is enough, and a config's `env` and `env_kwargs`.

    An env that no name would build again gets a description, such as "<mine:Maze>".
    """
    is_env = hasattr(env, "step") and hasattr(env, "reset")
    if not (isinstance(env, str) or is_env or (callable(env) and not isinstance(env, type))):
        raise ValueError(
            f"{env!r:.80} is not an env. Pass a Gymnasium id, a subclass of gymnasium.Env or an instance of one, "
            "a function that returns an env, or a vector env."
        )
    if isinstance(env, str):
        check_is_env(env)
        name, given = env, None
    elif is_ready(env):
        if env_kwargs:
            raise ValueError("env_kwargs cannot reach an env that is already built. Pass an id or a function instead.")
        return env, _registered(env) or {"env": _description(env), "env_kwargs": {}}
    else:
        name, given, env_kwargs = _description(env), env, _bound(env) | env_kwargs
    if objects := {key: value for key, value in env_kwargs.items() if not is_plain(value)}:
        given = functools.partial(given or functools.partial(make_registered, name), **objects)
    marks = {key: {OBJECT: fingerprint(value)} for key, value in objects.items()}
    return given, {"env": name, "env_kwargs": env_kwargs | marks}


def objects_in(env_kwargs: Config) -> set[str]:
    return {key for key, value in env_kwargs.items() if isinstance(value, dict) and OBJECT in value}


def arguments_for(config: Config, given: Any) -> dict[str, Any]:
    """The config's `env_kwargs`, without the objects that `given` brings."""
    objects = objects_in(kwargs := config.get("env_kwargs", {}))
    if missing := sorted(objects - _bound(given).keys()):
        raise ValueError(
            f"The run's env was given {', '.join(missing)} in Python, which a config cannot hold. "
            f"In Python, pass env_kwargs={{{missing[0]!r}: ...}} again; in a command, --env-arg {missing[0]}=VALUE."
        )
    return {key: value for key, value in kwargs.items() if key not in objects}


def _bound(function: Any) -> dict[str, Any]:
    return function.keywords if isinstance(function, functools.partial) else {}


def _registered(env: Any) -> Config | None:
    """A ready env's id and arguments, if those would build it again."""
    spec = getattr(env, "spec", None) if isinstance(env, gym.Env | gym.vector.VectorEnv) else None
    if not isinstance(spec, gym.envs.registration.EnvSpec) or (registered := gym.registry.get(spec.id)) is None:
        return None
    is_vector = isinstance(env, gym.vector.VectorEnv)
    arguments = {key: value for key, value in spec.kwargs.items() if not is_vector or key not in _VECTOR_ARGUMENTS}
    if spec.max_episode_steps != registered.max_episode_steps:
        arguments["max_episode_steps"] = spec.max_episode_steps or -1
    is_bare = env is env.unwrapped if is_vector else spec.additional_wrappers == registered.additional_wrappers
    is_whole = is_bare and is_plain(arguments) and not arguments.get("wrappers")
    return {"env": spec.id, "env_kwargs": arguments} if is_whole else None


def _description(env: Any) -> str:
    while isinstance(env, functools.partial):
        if env.func is gym.make and env.args:
            return f"<{env.args[0]}>"
        env = env.func
    owner = env if hasattr(env, "__qualname__") else type(getattr(env, "unwrapped", env))
    module = owner.__module__
    if module == "__main__":
        module = Path(getattr(sys.modules["__main__"], "__file__", None) or module).stem
    return f"<{module}:{owner.__name__.strip('<>')}>"
