"""Build the envs that a config names, as one VecEnv."""

import contextlib
import inspect
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, SupportsFloat

import gymnasium as gym
from stable_baselines3.common.vec_env import (
    VecEnv,
    VecMonitor,
)

from recall_rl.agents.acting.episodes import WAS_CUT
from recall_rl.base.arguments import unknown_name
from recall_rl.config.layers import Config
from recall_rl.envs.godot.vec_env import GodotVecEnv
from recall_rl.runs.env_names import game_command
from recall_rl.runs.envs.factories import AnyEnv, game_factory, gym_factory, loaded_kind, ready_env
from recall_rl.runs.envs.given import arguments_for, is_ready
from recall_rl.runs.envs.traits import check_traits
from recall_rl.wrappers.curriculum.attributes import UnknownParameter
from recall_rl.wrappers.curriculum.wrapper import Curriculum
from recall_rl.wrappers.games.self_play.vec_env import SelfPlay
from recall_rl.wrappers.games.sides import is_one_team
from recall_rl.wrappers.games.team import Team
from recall_rl.wrappers.vector.pool import WorkerVecEnv
from recall_rl.wrappers.vector.serial import SerialVecEnv, as_env, monitored
from recall_rl.wrappers.vectorize import vectorize

Wrap = Callable[[Any], Any]


class Cut(NamedTuple):
    """A time limit for a Gymnasium env that is only played in."""

    steps: int
    is_forced: bool = False  # otherwise an env that has a time limit keeps it


def open_envs(
    config: Config,
    n_envs: int | None,
    cleanup: contextlib.ExitStack,
    given: Any = None,
    cut: Cut | None = None,
    wrap: Wrap = lambda env: env,
) -> VecEnv:
    """A Godot or Unity game decides its number of envs itself, and a team has one for each member of each game.

    :param config: With "expected_env", an env that has other traits than those is refused.
    :param cleanup: Closes the envs, unless they were given ready.
    :param given: A class, a function or a ready env, in place of the config's name.
    :param wrap: Put around each Gymnasium env or PettingZoo game that is built.
    """
    if is_ready(given):
        check_traits(config.get("expected_env", {}), given)
        return vectorize(ready_env(config, given))
    kind = "gymnasium" if given is not None else loaded_kind(config["env"])
    for setting in "env_workers", "previous_reward", "wrappers":
        if config.get(setting) and kind != "gymnasium":
            hint = ". An engine's game takes --env-arg n_parallel=N." * (setting == "env_workers")
            raise ValueError(f"{setting} works only with Gymnasium envs{hint}")
    if kind == "gymnasium":
        factory = gym_factory(config, given)
        venv = open_copies(lambda: wrap(factory()), n_envs or 1, config.get("env_workers"), cut)
    elif kind == "pettingzoo":
        make_game = game_factory(config["env"], arguments_for(config, None))
        venv = _open_pettingzoo(config, lambda: wrap(make_game()), n_envs)
    else:
        venv = _open_unity(config) if kind == "unity" else _open_godot(config)
    cleanup.callback(venv.close)
    return venv


def open_copies(factory: Callable[[], AnyEnv], n_envs: int, workers: int | None, cut: Cut | None) -> VecEnv:
    def finished(env: AnyEnv) -> gym.Env[Any, Any]:
        env = as_env(env)
        is_cut = cut is not None and (cut.is_forced or not env.has_wrapper_attr("_max_episode_steps"))
        return monitored(_CutOff(env, cut.steps) if cut and is_cut else env)

    if workers:
        return WorkerVecEnv(lambda: finished(factory()), n_envs, min(workers, n_envs))
    first = factory()
    if isinstance(first, gym.vector.VectorEnv | VecEnv):
        return vectorize(first)
    return SerialVecEnv([lambda: finished(first), *[lambda: finished(factory())] * (n_envs - 1)])


def with_curriculum(venv: VecEnv, config: Config) -> tuple[VecEnv, Config]:
    """And the config as it took effect: a trainer file's parameters are for its game, and another env may lack them."""
    parameters = dict(config.get("env_parameters", {}))
    while parameters:
        try:
            return Curriculum(venv, parameters), config | {"env_parameters": parameters}
        except UnknownParameter as error:
            if "unity" not in config:
                raise
            for name in error.names or list(parameters):
                warnings.warn(f"environment_parameters.{name} has no effect. {error}", stacklevel=1)
                del parameters[name]
    return venv, {key: value for key, value in config.items() if key != "env_parameters"}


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


def _open_godot(config: Config) -> VecEnv:
    kwargs, command = _engine_arguments(GodotVecEnv, arguments_for(config, None), config["env"])
    if command is None:  # a run's stored arguments may be those of an export
        for key in sorted(kwargs.keys() & {"action_repeat", "speedup"}):
            warnings.warn(f"In the editor, set {key} to {kwargs.pop(key)} on the Sync node yourself.", stacklevel=1)
    return VecMonitor(GodotVecEnv(command, seed=None if command is None else config.get("seed"), **kwargs))


def _open_unity(config: Config) -> VecEnv:
    """`env_kwargs` win over the `unity` block, which is what a trainer file of ML-Agents says."""
    from recall_rl.envs.unity.vec_env import UnityVecEnv  # it needs an optional extra

    kwargs = config.get("unity", {}) | (own := arguments_for(config, None))
    team_change = {"team_change": kwargs.pop("team_change")} if "team_change" in kwargs else {}
    if ("self_play" in config or team_change) and "self_play" not in own:
        kwargs["self_play"] = config.get("self_play", {}) | team_change
    kwargs, command = _engine_arguments(UnityVecEnv, kwargs, config["env"])
    if command is None:  # as with mlagents-learn, whose base_port is for builds
        kwargs["port"] = own.get("port")
    return UnityVecEnv(command, seed=config.get("seed"), **kwargs)


def _engine_arguments(engine: type[VecEnv], kwargs: Config, name: str) -> tuple[Config, list[str] | None]:
    known, command = inspect.signature(engine).parameters.keys() - {"env_path", "seed"}, game_command(name)
    for key in kwargs.keys() - known:
        raise ValueError(unknown_name("env argument", key, known))
    if command is None and kwargs.pop("n_parallel", 1) != 1:
        warnings.warn("n_parallel has no effect: the editor runs one game.", stacklevel=1)
    return kwargs, command


def _open_pettingzoo(config: Config, make_game: Callable[[], Any], n_envs: int | None) -> VecEnv:
    """A team if the config says so, or if the game cannot have two sides. Otherwise self-play."""
    count = {"n_envs": n_envs} if n_envs else {}
    if (is_team := config.get("team")) is None and "self_play" not in config:
        game = make_game()
        is_team = hasattr(game, "possible_agents") and is_one_team(list(game.possible_agents))
        if hasattr(game, "close"):
            game.close()
    if is_team:
        return Team(make_game, **count, credit_after_death=config.get("credit_after_death", "auto"))
    return SelfPlay(make_game, **config.get("self_play", {}) | count)
