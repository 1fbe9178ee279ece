"""From an env's name to a function that builds one. The user has typed it, or it has passed `check_named_by_file`."""

import contextlib
import functools
import importlib
import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecMonitor,
    VecNormalize,
    is_vecenv_wrapped,
)

from recall_rl.agents.sb3.rewards.wrapper import RewardWrapper
from recall_rl.base.arguments import unknown_name
from recall_rl.config.layers import Config
from recall_rl.config.wrappers import KNOWN_WRAPPERS, Wrapper, split_wrapper
from recall_rl.envs.godot.vec_env import GodotVecEnv
from recall_rl.runs.env_names import KNOWN_MODULES, game_id, is_engine, is_unnamed, kind_of
from recall_rl.runs.envs.given import arguments_for
from recall_rl.runs.envs.stored import env_config_for
from recall_rl.runs.envs.traits import check_traits
from recall_rl.runs.files.folder import find_model
from recall_rl.wrappers.families import PREPROCESSING, make_registered, register
from recall_rl.wrappers.previous_reward import PreviousReward
from recall_rl.wrappers.vector.serial import as_env
from recall_rl.wrappers.vectorize import layers_of

AnyEnv = gym.Env[Any, Any] | gym.vector.VectorEnv | VecEnv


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
    if run is None and (env is None or Path(env).is_dir()):
        raise ValueError('make_env takes an id, or a run folder as run="runs/mine"')
    model = None if run is None else find_model(Path(run).expanduser())
    named = [wrappers] if isinstance(wrappers, str) else list(wrappers)
    config = env_config_for(model, env, env_kwargs, wrappers=named)
    if loaded_kind(config["env"]) != "gymnasium":
        raise ValueError(f"make_env builds only Gymnasium envs, which {config['env']} is not")
    return as_env(gym_factory(config)())


def loaded_kind(name: str) -> str:
    """Only once a module has been imported is it known which registry it fills."""
    register(name)
    if not is_engine(name) and ":" in name:
        import_named(name)
    return kind_of(name)


def gym_factory(
    config: Config, given: Callable[..., AnyEnv] | None = None, on_build: Callable[[AnyEnv], None] | None = None
) -> Callable[[], AnyEnv]:
    """`on_build` sees each env before the config's wrappers do."""
    name, kwargs = config["env"], arguments_for(config, given)
    register(name)
    maker = given or _attribute(name)
    factory: Callable[..., Any] = maker or functools.partial(make_registered, name)
    if not is_unnamed(name) and (preprocess := PREPROCESSING.get(config.get("preprocessing", "none"))):
        factory = functools.partial(preprocess, factory)

    def build() -> AnyEnv:
        env = _built(name, factory, kwargs, maker)
        if "expected_env" in config:
            check_traits(config["expected_env"], env)
        if on_build is not None:
            on_build(env)
        return ready_env(config, env)

    return build


def game_factory(name: str, kwargs: Config) -> Callable[[], Any]:
    """For a PettingZoo game, by its id or its module."""
    if (key := game_id(name)) is None:
        module = import_named(name)
        if not callable(factory := getattr(module, "parallel_env", None) or getattr(module, "env", None)):
            raise ValueError(
                f"The module {name} has neither env() nor parallel_env(), so it is not a PettingZoo game. "
                f"For a Gymnasium env, write {name}:Id or {name}:Class."
            )
        return functools.partial(_built, name, factory, kwargs, getattr(module, "raw_env", factory))
    pettingzoo = import_named("pettingzoo:_")
    for api in "parallel", "aec":
        for spec in getattr(pettingzoo, f"{api}_registry").values():
            if key in (spec.id, spec.id.rpartition("-v")[0]):
                if isinstance(entry := spec.entry_point, str):
                    entry = getattr(import_named(entry, may_be_local=False), "raw_env", entry)
                return functools.partial(_built, name, functools.partial(pettingzoo.make, api, key), kwargs, entry)
    raise ValueError(unknown_name("PettingZoo game", key, {*pettingzoo.aec_registry, *pettingzoo.parallel_registry}))


def ready_env(config: Config, env: Any) -> AnyEnv:
    """As the config wants it, and reporting its episodes."""
    for wrapper in config.get("wrappers", ()):
        env = _wrapped(env, *split_wrapper(wrapper))
    if config.get("previous_reward"):
        return PreviousReward(env)
    if not isinstance(env, VecEnv) or not isinstance(env.unwrapped, DummyVecEnv | SubprocVecEnv | GodotVecEnv):
        return env
    if is_vecenv_wrapped(env, VecMonitor) or env.env_is_wrapped(Monitor)[0]:
        return env
    if changers := [layer for layer in layers_of(env) if isinstance(layer, VecNormalize | RewardWrapper)]:
        changers[-1].venv = VecMonitor(changers[-1].venv)  # inside them, where the reward is the task's own
        return env
    return VecMonitor(env)


def import_named(env: str, may_be_local: bool = True) -> ModuleType:
    """As `python -m` would, it also looks in the working folder: last, and not for a name that a file may give."""
    name = env.partition(":")[0]
    if may_be_local and os.getcwd() not in sys.path and not KNOWN_MODULES.fullmatch(env):
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        missing = (error.name or "").partition(".")[0]
        is_extra = name.partition(".")[0] == "pettingzoo" and (error.name == "pettingzoo" or missing == "pygame")
        hint = ". Install it with: pip install pettingzoo pygame-ce" if is_extra else ""
        raise ModuleNotFoundError(f"Cannot import {name}: {error}{hint}") from None


def _wrapped(env: Any, name: str, arguments: Config) -> AnyEnv:
    is_known = KNOWN_WRAPPERS.fullmatch(name)
    module, attribute = import_named(name, may_be_local=not is_known), name.partition(":")[2]
    wrapper: Any = getattr(module, attribute, None)
    if not (isinstance(wrapper, type) and issubclass(wrapper, gym.Wrapper) if is_known else callable(wrapper)):
        classes = [key for key, value in vars(module).items() if isinstance(value, type) and key != attribute]
        raise ValueError(unknown_name(f"wrapper in {module.__name__}", attribute, classes))
    # A config has only lists, and some wrappers insist on tuples.
    arguments = {key: tuple(value) if isinstance(value, list) else value for key, value in arguments.items()}
    try:
        inspect.signature(wrapper).bind(env, **arguments)
    except TypeError as error:
        raise ValueError(f"The wrapper {name} does not fit its arguments: {error}") from None
    try:
        wrapped = wrapper(env, **arguments)
    except Exception as error:
        if not is_known:  # the place in the user's own code says more
            raise
        has_mission = "mission" in getattr(env.observation_space, "spaces", ())
        hint = ". To drop the mission's text first, use minigrid.wrappers:ImgObsWrapper." * has_mission
        raise ValueError(f"The wrapper {name} cannot take this env: {error!r:.300}{hint}") from error
    if not isinstance(wrapped, gym.Env | gym.vector.VectorEnv | VecEnv):
        raise ValueError(f"The wrapper {name} must return an env, not {wrapped!r:.60}")
    return wrapped


def _attribute(name: str) -> Callable[..., AnyEnv] | None:
    """The class or function that module:Name means. Never of a module that a file may name, which could call any."""
    if ":" not in name:
        return None
    module, attribute = import_named(name), name.partition(":")[2]
    if KNOWN_MODULES.fullmatch(name) or any(attribute in (spec.id, spec.name) for spec in gym.registry.values()):
        return None
    found = getattr(module, attribute, None)
    if found is not None and not callable(found):
        raise ValueError(f"{name} is {found!r:.60}. Name an id, an env's class or a function that returns an env.")
    return found


def _built(name: str, factory: Callable[..., Any], kwargs: Config, constructor: Any) -> Any:
    """Names an argument that the env does not take. With no `constructor`, that is the id's entry point."""
    try:
        return factory(**kwargs)
    except TypeError as error:
        if not (found := re.search(r"unexpected keyword argument '(\w+)'", str(error))) or found[1] not in kwargs:
            raise
    if found[1] == "render_mode":
        raise ValueError(f"{name} draws no pictures: it takes no render_mode")
    with contextlib.suppress(gym.error.Error):
        entry: Any = constructor or gym.spec(name.rpartition(":")[2]).entry_point
        if known := inspect.signature(pkgutil.resolve_name(entry) if isinstance(entry, str) else entry).parameters:
            raise ValueError(unknown_name("env argument", found[1], known))
    raise ValueError(f"{name} takes no argument {found[1]!r}")
