"""The state of a run in progress: taken at a save, and put back by the next `learn`."""

import warnings
from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from recall_rl.agents.checkpoints import generators
from recall_rl.agents.checkpoints.states import state_of
from recall_rl.agents.checkpoints.trees import TreeWriter
from recall_rl.agents.sb3.checkpoints.attributes import RUN_PREFIX
from recall_rl.agents.sb3.checkpoints.carried import (
    ATTRIBUTE,
    Carried,
    carried_by,
    forget_run,
    hand_over,
)
from recall_rl.agents.sb3.checkpoints.env_state import env_state, set_env_state
from recall_rl.agents.sb3.checkpoints.gym_statistics import answers
from recall_rl.agents.sb3.checkpoints.modules import env_modules, episodes_state, own_modules
from recall_rl.agents.sb3.checkpoints.normalization import put_statistics, statistics_of
from recall_rl.agents.sb3.checkpoints.replay import REPLAY, cut_episodes
from recall_rl.agents.sb3.random_streams import generators_of
from recall_rl.wrappers.curriculum.wrapper import COURSE


def run_state(model: BaseAlgorithm) -> dict[str, Any]:
    if (waiting := carried_by(model).run) is not None:  # loaded, and not trained since
        return waiting
    sampler = generators.space_generators(model.action_space)
    return {"generators": generators_of(model), "action_space": sampler, "episodes": _episodes(model)}


def own_state(model: BaseAlgorithm) -> dict[str, Any]:
    """What only this one of a run's workers has: its envs, their memories and its random generators."""
    shared = set(map(id, own_modules(model).values()))
    states = {name: state_of(one) for name, one in env_modules(model.env).items() if id(one) not in shared}
    return {"run": run_state(model), "env_modules": states}


def take_own_state(model: BaseAlgorithm, state: dict[str, Any]) -> None:
    """For a model that has just been loaded."""
    carried = vars(model)[ATTRIBUTE] = Carried(None, dict(state["env_modules"] or {}), state["run"], is_seed_due=True)
    hand_over(carried, model.env)


def resume(model: BaseAlgorithm, reset_num_timesteps: bool) -> ActionNoise | None:
    """Call as `learn` begins. Unless the saved episodes carry on, `_last_obs` is left as None.

    If they do, it returns their action noise, to be put back once SB3's `_setup_learn` has reset the model's.
    """
    carried = carried_by(model)
    if COURSE in carried.modules:
        warnings.warn(
            "This model was trained with env_parameters, but its env now has none and keeps its own values. To go on "
            "with them, give load() or set_env() a Curriculum(env, env_parameters).",
            stacklevel=4,
        )
    run, is_seed_due = None if reset_num_timesteps else carried.run, carried.is_seed_due
    forget_run(model)
    is_exact = run is not None and run["episodes"] is not None and _continue_episodes(model, run["episodes"])
    if is_seed_due and not is_exact:
        cut_episodes(getattr(model, REPLAY, None))
        if model.seed is not None:  # a run that goes on does not get the episodes of step 0 again
            model.set_random_seed((int(model.seed) + (0 if reset_num_timesteps else model.num_timesteps)) % 2**32)
    if run is not None:
        generators.set_global_generators(run["generators"])
        generators.set_space_generators(model.action_space, run["action_space"])
    return deepcopy(model.action_noise) if is_exact else None


def _episodes(model: BaseAlgorithm) -> dict[str, Any] | None:
    venv = model.env
    if venv is None or (own := episodes_state(model)) is None or not answers(venv):
        return None
    try:
        envs = env_state(venv)
        last = own | {name: value for name, value in vars(model).items() if name.startswith(RUN_PREFIX)}
        episodes = {"envs": envs, "model": last, "n_envs": model.n_envs, "has_replay": _has_replay(model)}
        TreeWriter().write(episodes, "state")
    except NotImplementedError:
        return None
    except Exception as error:  # a broken env must not cost the weights
        warnings.warn(f"The envs' state is not saved, so a resume will start new episodes: {error}", stacklevel=5)
        return None
    return None if envs is None else episodes


def _has_replay(model: BaseAlgorithm) -> bool:
    return (buffer := getattr(model, REPLAY, None)) is not None and buffer.size() > 0


def _continue_episodes(model: Any, episodes: dict[str, Any]) -> bool:
    last = {name: value for name, value in episodes["model"].items() if name.startswith(RUN_PREFIX)}
    if episodes["n_envs"] != model.n_envs or episodes["has_replay"] != _has_replay(model):
        return False
    is_own = hasattr(model, "episodes_state")
    present = vars(model) | (model.collector.state_dict() if is_own else {})
    fresh = {name: value for name, value in present.items() if name in last and isinstance(value, np.ndarray)}
    if any(isinstance(last[name], np.ndarray) and last[name].shape != value.shape for name, value in fresh.items()):
        return False
    if episodes["envs"]["envs"] is not None:  # Gymnasium's wrappers refuse to step before their first reset
        _reset_unnoticed(model.env)
    try:
        if not set_env_state(model.env, episodes["envs"]):
            return False
    except (LookupError, TypeError, ValueError, AttributeError, NotImplementedError) as error:
        warnings.warn(f"The envs did not take their saved state, so new episodes start: {error!r}", stacklevel=5)
        return False
    if is_own:
        model.load_episodes_state(last)
        last = {name: value for name, value in last.items() if name not in model.episodes_state()}
    vars(model).update(last)
    return True


def _reset_unnoticed(venv: VecEnv) -> None:
    """A reset that no statistics and no module learn from."""
    normalizer, modules = unwrap_vec_normalize(venv), env_modules(venv)
    statistics = None if normalizer is None else statistics_of(normalizer)
    states = {name: deepcopy(state_of(module)) for name, module in modules.items()}
    venv.reset()
    if normalizer is not None and statistics is not None:
        put_statistics(normalizer, statistics)
    for name, module in modules.items():
        module.load_state_dict(states[name])
