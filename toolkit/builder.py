"""`make`: a model with tuned settings, in one line."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, TypeVar, overload

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv

from recall_rl.advice import LearnerAdvice
from recall_rl.agents.cores.core import Core
from recall_rl.agents.sb3 import random_streams
from recall_rl.agents.sb3.checkpoints.parameters import arranged_for, changes_from
from recall_rl.agents.sb3.front import Front
from recall_rl.agents.sb3.fronts import front_of, name_of
from recall_rl.agents.sb3.policies.memory import MemoryPolicy
from recall_rl.agents.sb3.ppo import RecurrentPPO
from recall_rl.agents.sb3.predictive import PredictiveSAC
from recall_rl.agents.sb3.sac import RecurrentSAC
from recall_rl.base.arguments import check_integer, unknown_name
from recall_rl.presets.images import (
    as_decided,
    bound_memory,
    choose_encoder,
    decide_layouts,
    explain_images,
    sees_frames,
)
from recall_rl.presets.older import NETWORK, algo_of, network_of
from recall_rl.presets.reasons import explain
from recall_rl.presets.settings import (
    as_argument,
    fit_ppo,
    fit_sac,
    hint_in,
    read_preset,
    runs_in_kernels,
    slots_of,
)
from recall_rl.wrappers.curriculum.wrapper import Curriculum
from recall_rl.wrappers.families import make_by_id, register
from recall_rl.wrappers.vector.pool import WorkerVecEnv
from recall_rl.wrappers.vector.privileged import privileged_size
from recall_rl.wrappers.vectorize import SerialVecEnv, monitored, vectorize

_MEMORY = "core", "memory_size", "memory_horizon", "slots"
_RECIPES = {"ppo": fit_ppo, "sac": fit_sac}  # for the learners that take an SB3 policy
DEFAULT_STEPS = 50_000
Model = TypeVar("Model", bound=Front)
Env: TypeAlias = str | gym.Env[Any, Any] | Callable[..., gym.Env[Any, Any]] | gym.vector.VectorEnv | VecEnv


@dataclass
class Plan:
    algorithm: type[Front]
    env: VecEnv
    settings: dict[str, Any]  # the constructor's other arguments
    steps: int  # the preset's budget
    reasons: list[str]  # what was chosen and why
    advice: LearnerAdvice | None = None  # if another learner may turn out to suit the env better
    changes: list[str] = field(default_factory=list)  # to the spaces, since the agent that it starts from

    def build(self) -> Front:
        arguments: dict[str, Any] = {name: as_argument(name, value) for name, value in self.settings.items()}
        model = self.algorithm(env=self.env, **arguments)
        if isinstance(model, RecurrentPPO):
            model.advice = self.advice
        return model


@overload
def make(env: Env, algo: Literal["ppo"] | None = None, **settings: Any) -> RecurrentPPO: ...
@overload
def make(env: Env, algo: Literal["sac"], **settings: Any) -> RecurrentSAC: ...
@overload
def make(env: Env, algo: Literal["predictive"], **settings: Any) -> PredictiveSAC: ...
@overload
def make(env: Env, algo: type[Model], **settings: Any) -> Model: ...
@overload
def make(env: Env, algo: str | type, **settings: Any) -> Front: ...
def make(
    env: Env,
    algo: str | type | None = None,
    *,
    seed: int | None = None,
    env_kwargs: dict[str, Any] | None = None,
    n_envs: int | None = None,
    env_workers: int | None = None,
    core: str | type[Core] | None = None,
    memory_size: int | None = None,
    memory_horizon: int | None = None,
    env_parameters: dict[str, Any] | None = None,
    **overrides: Any,
) -> Front:
    """A model with the learner's recipe for the env's spaces.

    :param env: A Gymnasium id, an env, a function that returns one, a Gymnasium vector env, an EnvPool or a VecEnv.
    :param algo: "ppo", "sac" or "predictive", your own subclass of one of their classes, or a learner of your own.
        By default that of the agent that `init_path` names, or else "ppo".
    :param env_kwargs: For the id or the function.
    :param env_workers: How many processes share the envs, for an id or a function. By default they run in this one.
    :param memory_horizon: A hint of how far back the agent may need to remember. Rollouts and windows then span it
        from the start.
    :param env_parameters: Attributes of the env to sample, or to move through lessons, as for `Curriculum`.
    :param overrides: Arguments of the algorithm's constructor. `policy_kwargs` merge with the recipe's. With
        `verbose=1`, `make` prints what it chose and why.
    """
    overrides |= {"seed": seed, "core": core, "memory_size": memory_size, "memory_horizon": memory_horizon}
    overrides |= {"env_kwargs": env_kwargs, "env_workers": env_workers, "env_parameters": env_parameters}
    advice = LearnerAdvice('recall_rl.make(env, "predictive")')
    chosen = plan(env, algo or algo_of(overrides.get("init_path")), n_envs=n_envs, advice=advice, **overrides)
    for line in (chosen.reasons if overrides.get("verbose") else []) + chosen.changes:
        print(line)
    return chosen.build()


def plan(
    env: Env,
    algo: str | type = "ppo",
    *,
    env_kwargs: dict[str, Any] | None = None,
    n_envs: int | None = None,
    env_workers: int | None = None,
    env_parameters: dict[str, Any] | None = None,
    advice: LearnerAdvice | None = None,
    **overrides: Any,
) -> Plan:
    """Everything that `make` decides, from the same arguments."""
    algorithm, name = front_of(algo), name_of(algo)
    overrides = {key: value for key, value in overrides.items() if value is not None or key not in _MEMORY}
    _check_names(algorithm, overrides, name in _RECIPES)
    for key, value in ("n_envs", n_envs), ("env_workers", env_workers), ("seed", overrides.get("seed")):
        if value is not None:
            check_integer(key, value, int(key == "n_envs"))

    random_streams.put_aside()  # the envs may draw from the global generators too
    factory = env_factory(env, env_kwargs)
    first: Any = factory() if factory else env
    if isinstance(first, gym.vector.VectorEnv | VecEnv):
        factory = None  # it builds all of its envs at once
    else:
        first = monitored(first)
    venv = lone = vectorize(first)
    if not factory and n_envs not in (None, venv.num_envs):
        raise ValueError(f"n_envs={n_envs}, but {venv.num_envs} env(s) were given. Pass an id or a function instead.")
    if not factory and env_workers:
        raise ValueError("env_workers builds envs in other processes: pass an id, or a function that returns one env")
    decide_layouts(venv, overrides.get("seed"))
    n_envs, start = n_envs if factory else venv.num_envs, overrides.get("init_path")
    if name in _RECIPES:
        chosen, n_envs = _from_recipe(algorithm, name, venv, overrides, n_envs, env_workers or 0)
        # The predictive learner has no lead on frames, and does not take PPO's weights.
        if advice and name == "ppo" and not sees_frames(venv) and not start:
            chosen.advice, advice.usual_steps = advice, chosen.steps
    else:
        preset = getattr(algorithm.Learner, "preset", None)
        settings = dict(preset(venv.observation_space, venv.action_space)) if preset else {}
        steps, preset_envs = settings.pop("steps", DEFAULT_STEPS), settings.pop("n_envs", 1)
        n_envs = n_envs or max(preset_envs, env_workers or 0)
        reasons = [f"Settings: the default, with n_envs={n_envs}."]
        settings |= network_of(start, algorithm, name) if start else {}
        chosen = Plan(algorithm, venv, settings | overrides, steps, reasons)
    if match := slots_of(chosen.settings, venv.observation_space, venv.action_space):
        chosen.reasons.append(match.describe())
    if factory and env_workers:
        first.close()
        venv = WorkerVecEnv(factory, n_envs, env_workers)
    elif factory:
        venv = SerialVecEnv([lambda: first, *[lambda: monitored(factory())] * (n_envs - 1)])
    chosen.env = as_decided(Curriculum(venv, env_parameters) if env_parameters else venv, lone, overrides)
    if start:
        arranged = arranged_for(start, chosen.env)
        chosen.changes = changes_from(start, arranged.observation_space, arranged.action_space)
    return chosen


def _check_names(algorithm: type[Front], overrides: dict[str, Any], has_policy: bool) -> None:
    """A user's subclass takes its own arguments, and those of its parents."""
    owners = [owner for owner in algorithm.__mro__ if issubclass(owner, Front) and "__init__" in vars(owner)]
    arguments = [one for owner in owners for one in inspect.signature(owner).parameters.values()]
    known = [one.name for one in arguments if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
    known = [*(name for name in known if name[0] != "_"), *_MEMORY * has_policy]
    for name in overrides.keys() - known:
        if has_policy and name in inspect.signature(MemoryPolicy).parameters:
            raise TypeError(f"{name} is a setting of the policy: pass policy_kwargs={{{name!r}: ...}}")
        raise TypeError(unknown_name("setting", name, {*known, "n_envs", "env_workers", "env_parameters"}))


def _from_recipe(
    algorithm: type[Front], algo: str, venv: VecEnv, overrides: dict[str, Any], n_envs: int | None, env_workers: int
) -> tuple[Plan, int]:
    """PPO's or SAC's settings and number of envs, from `venv`'s spaces. `n_envs` is None if it is free."""
    memory = {name: overrides.pop(name) for name in _MEMORY if name in overrides}
    memory = {name: one for name, one in memory.items() if one or (algo, name) != ("sac", "slots")}  # it has none
    preset = read_preset(algo, venv.action_space, has_frames := sees_frames(venv))
    steps, preset_envs = preset.pop("steps"), preset.pop("n_envs")

    policy_kwargs = (overrides.get("policy_kwargs") or {}) | memory
    given, hint = {*overrides, *policy_kwargs}, hint_in(policy_kwargs)
    policy = overrides.setdefault("policy", "MemoryPolicy")
    if policy == "MemoryPolicy" or (isinstance(policy, type) and issubclass(policy, MemoryPolicy)):
        policy_kwargs = choose_encoder(policy_kwargs, venv, overrides)
        if "features_extractor_class" in policy_kwargs:
            preset["policy_kwargs"].pop("normalize_observations", None)
    elif memory.keys() - {"memory_horizon"}:
        raise ValueError(f"core, memory_size and slots are settings of MemoryPolicy, not of {policy}")
    else:
        preset["policy_kwargs"], policy_kwargs = {}, overrides.get("policy_kwargs") or {}
    is_own_critic = algo == "ppo" and policy == "MemoryPolicy" and overrides.get("framework", "torch") == "torch"
    if is_own_critic and (size := privileged_size(venv)):
        policy_kwargs = {"privileged_size": size} | policy_kwargs

    n_envs = n_envs or max(preset_envs, env_workers)
    settings = _RECIPES[algo](preset, overrides | {"policy_kwargs": policy_kwargs}, hint, n_envs)
    if (start := overrides.get("init_path")) and policy == "MemoryPolicy":
        older = network_of(start, algorithm.policy_aliases[policy], algo)
        free = set(NETWORK if older else ()) - given
        own = {name: value for name, value in settings["policy_kwargs"].items() if name not in free}
        settings["policy_kwargs"] = own | {name: value for name, value in older.items() if name not in given}
    bound_memory(settings, overrides | memory, venv, n_envs, algo)
    if settings.get("device", "auto") == "auto" and runs_in_kernels(settings, venv.observation_space):
        settings["device"] = "cpu"
    reasons = explain(settings, given, n_envs, has_frames) + explain_images(settings["policy_kwargs"], venv)
    return Plan(algorithm, venv, settings, steps, reasons), n_envs


def env_factory(env: Env, env_kwargs: dict[str, Any] | None) -> Callable[[], Any] | None:
    """None for an env that is already built."""
    if isinstance(env, str):
        register(env)
        return lambda: make_by_id(env, **env_kwargs or {})
    if callable(env):
        return lambda: env(**env_kwargs or {})
    if env_kwargs:
        raise ValueError("env_kwargs cannot reach an env that is already built. Pass an id or a function instead.")
    return None
