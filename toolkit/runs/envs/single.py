"""`make_env`: one env, as the `recall` command builds it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym

from recall_rl.config.layers import checked
from recall_rl.config.wrappers import Wrapper, names_of
from recall_rl.runs.envs.building import gym_factory, loaded_kind
from recall_rl.runs.envs.stored import env_config_for
from recall_rl.runs.files.folder import find_model
from recall_rl.wrappers.families import usual_preprocessing
from recall_rl.wrappers.vector.serial import as_env


def make_env(
    env: str | None = None,
    *,
    run: str | os.PathLike[str] | None = None,
    wrappers: Sequence[Wrapper] = (),
    **env_kwargs: Any,
) -> gym.Env[Any, Any]:
    """A Gymnasium env with its family's usual preprocessing, or just as a run had it.

    :param env: An id or module:Name. With `run`, it is needed only where `recall eval` needs `--env`.
    :param run: A run folder or its model. The env gets that run's arguments, preprocessing and wrappers.
    :param wrappers: What `--wrapper` takes, innermost first.
    :param env_kwargs: For the env, such as `render_mode`.
    """
    named = [wrappers] if isinstance(wrappers, str) else list(wrappers)
    if run is not None:
        config = env_config_for(find_model(Path(run).expanduser()), env, env_kwargs, wrappers=named)
    elif env is None or Path(env).is_dir():
        raise ValueError('make_env takes an id, or a run folder as run="runs/mine"')
    else:
        config = {"env": env, "env_kwargs": env_kwargs} | checked({"wrappers": named or None})
        config["wrappers"] = config.get("wrappers") or []
        config["preprocessing"] = usual_preprocessing(env, env_kwargs, names_of(config["wrappers"])) or "none"
    if loaded_kind(config["env"]) != "gymnasium":
        raise ValueError(f"make_env builds only Gymnasium envs, which {config['env']} is not")
    return as_env(gym_factory(config)())
