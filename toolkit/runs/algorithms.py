"""The class that a run's `algo` names: a learner in the registry, or module:Class for any other."""

import inspect
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv

from recall_rl.agents.learners.registry import LEARNERS
from recall_rl.agents.sb3.front import Front
from recall_rl.agents.sb3.fronts import front_of
from recall_rl.base.arguments import unknown_name
from recall_rl.builder import Plan
from recall_rl.config.schema import STOCK, read_algo
from recall_rl.presets.settings import read_preset
from recall_rl.runs.envs.factories import import_named
from recall_rl.wrappers.vector.gymnasium_vector import AutoresetMode, GymnasiumVecEnv


def algo_name(algo: str | type) -> str:
    """As a config has it."""
    if not isinstance(algo, type):
        return read_algo(algo)
    path, short = f"{algo.__module__}:{algo.__name__}", f"{algo.__module__.partition('.')[0]}:{algo.__name__}"
    return next((name for name in LEARNERS if LEARNERS[name] == path), short if STOCK.fullmatch(short) else path)


def algorithm_of(algo: str | type) -> Any:
    """A front, or one of SB3's classes. A name has been typed by the user, or has passed `algo_named_by_file`."""
    if isinstance(algo, str) and ":" in algo:
        module, name = import_named(algo, may_be_local=not STOCK.fullmatch(algo)), algo.partition(":")[2]
        if not isinstance(algo := getattr(module, name, None), type):  # type: ignore[assignment]
            classes = [key for key, value in vars(module).items() if isinstance(value, type)]
            raise ValueError(unknown_name(f"algo in {module.__name__}", name, classes))
    is_sb3 = isinstance(algo, type) and issubclass(algo, OnPolicyAlgorithm | OffPolicyAlgorithm)
    return algo if is_sb3 else front_of(algo)


def arguments_of(algorithm: type) -> set[str]:
    """A constructor that takes further keywords is taken to pass them on to its parent's."""
    names: set[str] = set()
    for owner in (owner for owner in algorithm.__mro__ if "__init__" in vars(owner)):
        parameters = inspect.signature(owner).parameters.values()
        names |= {one.name for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)}
        if all(one.kind is not one.VAR_KEYWORD for one in parameters):
            break
    return names


def is_stock(algorithm: type) -> bool:
    return not issubclass(algorithm, Front)


def stock_plan(algorithm: Any, venv: VecEnv, settings: dict[str, Any]) -> Plan:
    """With SB3's own defaults and its usual policy for the observations, and the budget that Recall's would get."""
    known = {*arguments_of(algorithm), "reward_providers"}
    for name in sorted(settings.keys() - known):
        raise ValueError(unknown_name(f"setting of {algorithm.__name__}", name, known))
    if isinstance(base := venv.unwrapped, GymnasiumVecEnv) and base.mode is AutoresetMode.NEXT_STEP:
        raise ValueError(
            f"A stock {algorithm.__name__} would learn from the steps that this vector env spends on resets. "
            "Pass an id, a class, an SB3 VecEnv or a vector env whose autoreset_mode is SAME_STEP."
        )
    space = venv.observation_space
    kind = "MultiInput" if isinstance(space, spaces.Dict) else "Cnn" if is_image_space(space) else "Mlp"
    policy = next((name for name in algorithm.policy_aliases if name.startswith(kind)), "MlpPolicy")
    steps = read_preset("ppo" if issubclass(algorithm, OnPolicyAlgorithm) else "sac", venv.action_space)["steps"]
    return Plan(algorithm, venv, {"policy": policy} | settings, steps, ["Settings: SB3's defaults."])
