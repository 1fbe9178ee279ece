"""What a config says of Unity games, of teams and of env parameters, put into effect."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

from stable_baselines3.common.vec_env import VecEnv

from recall_rl.base.arguments import unknown_name
from recall_rl.config.layers import Config
from recall_rl.runs.env_names import game_command
from recall_rl.wrappers.curriculum.attributes import UnknownParameter
from recall_rl.wrappers.curriculum.wrapper import Curriculum
from recall_rl.wrappers.games.self_play.teams import is_one_team
from recall_rl.wrappers.games.self_play.vec_env import SelfPlay
from recall_rl.wrappers.games.team import Team


def open_unity(config: Config) -> VecEnv:
    """`env_kwargs` win over the `unity` block, which is what a trainer file of ML-Agents says."""
    from recall_rl.envs.unity.vec_env import UnityVecEnv  # it needs an optional extra

    kwargs, command = config.get("unity", {}) | config.get("env_kwargs", {}), game_command(config["env"])
    team_change = {"team_change": kwargs.pop("team_change")} if "team_change" in kwargs else {}
    if ("self_play" in config or team_change) and "self_play" not in config.get("env_kwargs", {}):
        kwargs["self_play"] = config.get("self_play", {}) | team_change
    known = inspect.signature(UnityVecEnv).parameters.keys() - {"env_path", "seed"}
    for key in kwargs.keys() - known:
        raise ValueError(unknown_name("env argument", key, known))
    if command is None:  # as with mlagents-learn, whose base_port is for builds
        kwargs["port"] = config.get("env_kwargs", {}).get("port")
        if kwargs.pop("n_parallel", 1) != 1:
            warnings.warn("n_parallel has no effect: the editor runs one game.", stacklevel=1)
    return UnityVecEnv(command, seed=config.get("seed"), **kwargs)


def open_pettingzoo(config: Config, make_game: Callable[[], Any], n_envs: int | None) -> VecEnv:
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
