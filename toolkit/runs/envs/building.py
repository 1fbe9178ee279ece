"""Build the env that a config names. Its name has been typed by the user, or has passed `check_named_by_file`."""

import contextlib
import functools
import importlib
import inspect
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple, SupportsFloat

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

from recall_rl.agents.acting.episodes import WAS_CUT
from recall_rl.agents.sb3.rewards.wrapper import RewardWrapper
from recall_rl.base.arguments import unknown_name
from recall_rl.config.layers import Config
from recall_rl.config.wrappers import KNOWN_WRAPPERS, split_wrapper
from recall_rl.envs.godot.vec_env import GodotVecEnv
from recall_rl.runs.env_names import KNOWN_MODULES, game_command, game_id, is_engine, is_unnamed, kind_of
from recall_rl.runs.envs.games import open_pettingzoo, open_unity
from recall_rl.runs.envs.given import arguments_for, is_ready
from recall_rl.runs.envs.traits import check_traits
from recall_rl.wrappers.curriculum.lessons import last_lessons
from recall_rl.wrappers.curriculum.wrapper import Curriculum
from recall_rl.wrappers.families import PREPROCESSING, make_registered, register
from recall_rl.wrappers.previous_reward import PreviousReward
from recall_rl.wrappers.vector.pool import build_envs
from recall_rl.wrappers.vector.serial import SerialVecEnv, as_env, monitored
from recall_rl.wrappers.vectorize import layers_of, vectorize

_VECTORS = gym.vector.VectorEnv, VecEnv
Wrap = Callable[[Any], Any]


class Cut(NamedTuple):
    """A time limit for a Gymnasium env that is only played in."""

    steps: int
    is_forced: bool = False  # otherwise an env that has a time limit keeps it


def open_envs(
    config: Config, n_envs: int | None, cut: Cut | None = None, given: Any = None, wrap: Wrap | None = None
) -> VecEnv:
    """Envs to play in, with each env parameter at its last lesson. The arguments are those of `open_bare_envs`."""
    venv = open_bare_envs(config, n_envs, cut, given, wrap)
    if not config.get("env_parameters") or any(isinstance(layer, Curriculum) for layer in layers_of(venv)):
        return venv
    with contextlib.ExitStack() as on_failure:
        if not is_ready(given):
            on_failure.callback(venv.close)
        venv = Curriculum(venv, last_lessons(config["env_parameters"]))
        on_failure.pop_all()
    return venv


def open_bare_envs(
    config: Config, n_envs: int | None, cut: Cut | None = None, given: Any = None, wrap: Wrap | None = None
) -> VecEnv:
    """A Godot or Unity game decides its number of envs itself, and a team has one for each member of each game.

    :param config: With "expected_env", an env that has other traits than those is refused.
    :param given: A class, a function or a ready env, in place of the config's name.
    :param wrap: Put around each Gymnasium env or PettingZoo game that is built.
    """
    if is_ready(given):
        check_traits(config.get("expected_env", {}), given)
        return vectorize(ready_env(config, given))
    name, kwargs = config["env"], arguments_for(config, given)
    kind = "gymnasium" if given is not None else loaded_kind(name)
    if kind == "gymnasium":
        return open_copies(_then(gym_factory(config, given), wrap), n_envs or 1, config.get("env_workers"), cut)
    if config.get("env_workers"):
        raise ValueError("env_workers works only with Gymnasium envs. An engine's game takes --env-arg n_parallel=N.")
    for setting in "previous_reward", "wrappers":
        if config.get(setting):
            raise ValueError(f"{setting} works only with Gymnasium envs")
    if kind == "godot":
        return VecMonitor(_godot(name, kwargs, config.get("seed")))
    if kind == "unity":
        return open_unity(config)
    return open_pettingzoo(config, _then(_game_factory(name, kwargs), wrap), n_envs)


def _then(factory: Callable[[], Any], wrap: Wrap | None) -> Callable[[], Any]:
    return factory if wrap is None else lambda: wrap(factory())


def ready_env(config: Config, env: Any) -> Any:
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


def loaded_kind(name: str) -> str:
    """Only once a module has been imported is it known which registry it fills."""
    register(name)
    if not is_engine(name) and ":" in name:
        import_named(name)
    return kind_of(name)


def gym_factory(
    config: Config, given: Callable[..., Any] | None = None, on_build: Callable[[Any], None] | None = None
) -> Callable[[], Any]:
    """`on_build` sees each env before the config's wrappers do."""
    name, kwargs = config["env"], arguments_for(config, given)
    register(name)
    maker = given or _attribute(name)
    factory = maker or functools.partial(make_registered, name)
    if not is_unnamed(name) and (preprocess := PREPROCESSING.get(config.get("preprocessing", "none"))):
        factory = functools.partial(preprocess, factory)

    def build() -> Any:
        with _arguments_blamed(name, kwargs, lambda: maker or _constructor(name)):
            env = factory(**kwargs)
        if "expected_env" in config:
            check_traits(config["expected_env"], env)
        if on_build is not None:
            on_build(env)
        return ready_env(config, env)

    return build


def _wrapped(env: Any, name: str, arguments: dict[str, Any]) -> Any:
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
    if not isinstance(wrapped, (gym.Env, *_VECTORS)):
        raise ValueError(f"The wrapper {name} must return an env, not {wrapped!r:.60}")
    return wrapped


def open_copies(factory: Callable[[], Any], n_envs: int, workers: int | None, cut: Cut | None) -> VecEnv:
    def finished(env: Any) -> gym.Env[Any, Any]:
        env = as_env(env)
        is_cut = cut is not None and (cut.is_forced or not env.has_wrapper_attr("_max_episode_steps"))
        return monitored(_CutOff(env, cut.steps) if cut and is_cut else env)

    if workers:
        return build_envs(lambda: finished(factory()), n_envs, min(workers, n_envs))
    first = factory()
    if isinstance(first, _VECTORS):
        return vectorize(first)
    return SerialVecEnv([lambda: finished(first), *[lambda: finished(factory())] * (n_envs - 1)])


class _CutOff(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gym.Env[Any, Any], steps: int) -> None:
        super().__init__(env)
        self._most, self._taken = steps, 0

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self._taken = 0
        return self.env.reset(**options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._taken += 1
        if self._taken < self._most or terminated or truncated:
            return observation, reward, terminated, truncated, info
        # A Monitor further in does not see this end.
        return observation, reward, False, True, info | {WAS_CUT: True}


def _attribute(name: str) -> Callable[..., Any] | None:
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


def _constructor(name: str) -> Any:
    entry_point = gym.spec(name.rpartition(":")[2]).entry_point
    return gym.envs.registration.load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def _game_factory(name: str, kwargs: dict[str, Any]) -> Callable[[], Any]:
    factory, constructor = _game_in_module(name) if (key := game_id(name)) is None else _registered_game(key)

    def build() -> Any:
        with _arguments_blamed(name, kwargs, constructor):
            return factory(**kwargs)

    return build


def _registered_game(key: str) -> tuple[Callable[..., Any], Callable[[], Any]]:
    pettingzoo = import_named("pettingzoo:_")
    for api in "parallel", "aec":
        for spec in getattr(pettingzoo, f"{api}_registry").values():
            if key in (spec.id, spec.id.rpartition("-v")[0]):
                entry = spec.entry_point
                module = import_named(entry, may_be_local=False) if isinstance(entry, str) else None
                return functools.partial(pettingzoo.make, api, key), functools.partial(
                    getattr, module, "raw_env", entry
                )
    raise ValueError(unknown_name("PettingZoo game", key, {*pettingzoo.aec_registry, *pettingzoo.parallel_registry}))


def _game_in_module(name: str) -> tuple[Callable[..., Any], Callable[[], Any]]:
    module = import_named(name)
    factory = getattr(module, "parallel_env", None) or getattr(module, "env", None)
    if not callable(factory):
        raise ValueError(
            f"The module {name} has neither env() nor parallel_env(), so it is not a PettingZoo game. "
            f"For a Gymnasium env, write {name}:Id or {name}:Class."
        )
    return factory, lambda: getattr(module, "raw_env", factory)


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


@contextlib.contextmanager
def _arguments_blamed(name: str, kwargs: dict[str, Any], constructor: Callable[[], Any]) -> Iterator[None]:
    """Name the argument that the env's constructor does not take."""
    try:
        yield
    except TypeError:
        try:
            parameters = inspect.signature(constructor()).parameters.values()
        except (gym.error.Error, TypeError, ValueError):
            parameters = None
        if parameters is None or any(one.kind is one.VAR_KEYWORD for one in parameters):
            raise
        known = {one.name for one in parameters}
        for key in sorted(kwargs.keys() - known - {"max_episode_steps", "disable_env_checker"}):
            if key == "render_mode":
                raise ValueError(f"{name} draws no pictures: it takes no render_mode") from None
            message = unknown_name("env argument", key, known) if known else f"{name} takes no arguments, not {key!r}"
            raise ValueError(message) from None
        raise
