"""Build the env that a config names. Its name has been typed by the user, or has passed `check_named_by_file`."""

import contextlib
import importlib
import inspect
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv, VecMonitor

from recall_rl.base.arguments import unknown_name
from recall_rl.builder import env_factory
from recall_rl.config.layers import Config
from recall_rl.envs.godot.vec_env import GodotVecEnv
from recall_rl.runs.env_names import KNOWN_MODULES, game_command, kind_of
from recall_rl.wrappers.previous_reward import PreviousReward
from recall_rl.wrappers.self_play.vec_env import SelfPlay
from recall_rl.wrappers.vectorize import SerialVecEnv, monitored


def open_envs(config: Config, n_envs: int | None, max_steps: int | None = None) -> VecEnv:
    """A Godot game decides its number of envs itself. `max_steps` is a time limit for a Gymnasium env."""
    name, kwargs = config["env"], config.get("env_kwargs", {})
    kind = kind_of(name)
    if kind == "gymnasium":
        factory = gym_factory(config)

        def build() -> gym.Env[Any, Any]:
            return monitored(factory() if max_steps is None else gym.wrappers.TimeLimit(factory(), max_steps))

        return SerialVecEnv([build] * (n_envs or 1))
    if config.get("previous_reward"):
        raise ValueError("previous_reward works only with Gymnasium envs")
    if kind == "godot":
        return VecMonitor(_godot(name, kwargs, config.get("seed")))
    options = config.get("self_play", {}) | ({"n_envs": n_envs} if n_envs else {})
    return SelfPlay(_game_factory(name, kwargs), **options)


def gym_factory(config: Config) -> Callable[[], gym.Env[Any, Any]]:
    name, kwargs = config["env"], config.get("env_kwargs", {})
    if ":" in name:
        _import(name)
    factory = env_factory(name, kwargs)
    assert factory is not None

    def build() -> gym.Env[Any, Any]:
        with _arguments_blamed(name, lambda: _constructor(name)):
            env = factory()
        return PreviousReward(env) if config.get("previous_reward") else env

    return build


def _constructor(name: str) -> Any:
    entry_point = gym.spec(name.rpartition(":")[2]).entry_point
    return gym.envs.registration.load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def _game_factory(name: str, kwargs: dict[str, Any]) -> Callable[[], Any]:
    module = _import(name)
    factory = getattr(module, "parallel_env", None) or getattr(module, "env", None)
    if not callable(factory):
        raise ValueError(
            f"The module {name} has neither env() nor parallel_env(), so it is not a PettingZoo game. "
            f"If it registers a Gymnasium env, write {name}:Id."
        )

    def build() -> Any:
        with _arguments_blamed(name, lambda: getattr(module, "raw_env", factory)):
            return factory(**kwargs)

    return build


def _godot(name: str, kwargs: dict[str, Any], seed: int | None) -> GodotVecEnv:
    known = inspect.signature(GodotVecEnv).parameters.keys() - {"env_path", "seed"}
    for key in kwargs.keys() - known:
        raise ValueError(unknown_name("env argument", key, known))
    command = game_command(name)
    if command is None:  # a run's stored arguments may be those of an export
        for key in sorted(kwargs.keys() & {"action_repeat", "speedup"}):
            warnings.warn(f"In the editor, set {key} to {kwargs[key]} on the Sync node yourself.", stacklevel=1)
        if kwargs.get("n_parallel", 1) != 1:
            warnings.warn("n_parallel has no effect: the editor runs one game.", stacklevel=1)
        kwargs = {key: value for key, value in kwargs.items() if key not in ("action_repeat", "speedup", "n_parallel")}
    return GodotVecEnv(command, seed=None if command is None else seed, **kwargs)


def _import(env: str) -> Any:
    """As `python -m` would, it also looks in the working folder: last, and not for a name that a file may give."""
    name = env.partition(":")[0]
    if os.getcwd() not in sys.path and not KNOWN_MODULES.fullmatch(env):
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        missing = (error.name or "").partition(".")[0]
        is_extra = name.startswith("pettingzoo.") and (error.name == "pettingzoo" or missing == "pygame")
        hint = ". Install it with: pip install 'recall-rl[self-play]'" if is_extra else ""
        raise ModuleNotFoundError(f"Cannot import {name}: {error}{hint}") from None


@contextlib.contextmanager
def _arguments_blamed(name: str, constructor: Callable[[], Any]) -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        if match := re.search(r"unexpected keyword argument '(\w+)'", str(error)):
            if match[1] == "render_mode":
                raise ValueError(f"{name} draws no pictures: it takes no render_mode") from None
            with contextlib.suppress(gym.error.Error):
                if known := inspect.signature(constructor()).parameters.keys() - {"args", "kwargs", match[1]}:
                    raise ValueError(unknown_name("env argument", match[1], known)) from None
        raise
