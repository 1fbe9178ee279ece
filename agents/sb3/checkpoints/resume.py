"""The state of a run in progress: taken at a save, and put back by the next `learn`."""

import warnings
from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import ActionNoise

from recall_rl.agents.acting.snapshot import PLAYS_SAMPLED
from recall_rl.agents.checkpoints.generators import set_global_generators, space_generators
from recall_rl.agents.checkpoints.states import state_of
from recall_rl.agents.checkpoints.trees import TreeWriter
from recall_rl.agents.sb3.checkpoints import carried, env_state, normalizers, replay
from recall_rl.agents.sb3.checkpoints.modules import RUN_PREFIX, env_modules, episodes_state
from recall_rl.agents.sb3.random_streams import generators_of
from recall_rl.wrappers.curriculum.wrapper import COURSE


def run_state(model: BaseAlgorithm) -> dict[str, Any]:
    if (waiting := carried.carried_by(model).run) is not None:  # loaded, and not trained since
        return waiting
    samplers = [generator.state for generator in space_generators(model.action_space)]
    return {"generators": generators_of(model), "action_space": samplers, "episodes": _episodes(model)}


def own_state(model: BaseAlgorithm) -> dict[str, Any]:
    """What only this one of a run's workers has: its envs, their memories and its random generators."""
    return {"run": run_state(model), "env_modules": carried.env_states(model)}


def take_own_state(model: BaseAlgorithm, state: dict[str, Any]) -> None:
    """For a model that has just been loaded."""
    left = carried.hand_over(state["env_modules"] or {}, model.env)
    vars(model)[carried.ATTRIBUTE] = carried.Carried(left, state["run"], is_seed_due=True)


def resume(model: BaseAlgorithm, reset_num_timesteps: bool) -> ActionNoise | None:
    """Call as `learn` begins. Unless the saved episodes carry on, `_last_obs` is left as None.

    If they do, it returns their action noise, to be put back once SB3's `_setup_learn` has reset the model's.
    """
    if model.env is None:
        raise ValueError("This model has no env to learn in. Pass env= when you load it, or call set_env().")
    vars(model.policy).pop(PLAYS_SAMPLED, None)  # that was found of the weights as they are now
    if COURSE in (waiting := carried.carried_by(model)).states:
        problem = "This model was trained with env_parameters, but its env now has none and keeps its own values."
        warnings.warn(f"{problem} To go on with them, wrap it as Curriculum(env, env_parameters).", stacklevel=4)
    run, is_seed_due = None if reset_num_timesteps else waiting.run, waiting.is_seed_due
    carried.forget_run(model)
    is_exact = run is not None and run["episodes"] is not None and _continue_episodes(model, run["episodes"])
    if is_seed_due and not is_exact:
        replay.cut_episodes(getattr(model, replay.REPLAY, None))
        if model.seed is not None:  # a run that goes on does not get the episodes of step 0 again
            model.set_random_seed((int(model.seed) + (0 if reset_num_timesteps else model.num_timesteps)) % 2**32)
    if run is not None:
        set_global_generators(run["generators"])
        for generator, state in zip(space_generators(model.action_space), run["action_space"], strict=False):
            if state["bit_generator"] == type(generator).__name__:
                generator.state = state
    return deepcopy(model.action_noise) if is_exact else None


def _episodes(model: BaseAlgorithm) -> dict[str, Any] | None:
    if model.env is None or (own := episodes_state(model)) is None or not normalizers.answers(model.env):
        return None
    last = own | {name: value for name, value in vars(model).items() if name.startswith(RUN_PREFIX)}
    try:
        episodes = {"envs": env_state.env_state(model.env), "model": last, "n_envs": model.n_envs}
        TreeWriter().write(episodes, "state")
    except Exception as error:  # a broken env must not cost the weights
        if not isinstance(error, NotImplementedError):
            warnings.warn(f"The envs' state is not saved, so a resume will start new episodes: {error}", stacklevel=5)
        return None
    return None if episodes["envs"] is None else episodes | {"has_replay": replay.has_steps(model)}


def _continue_episodes(model: Any, episodes: dict[str, Any]) -> bool:
    last = {name: value for name, value in episodes["model"].items() if name.startswith(RUN_PREFIX)}
    is_own = hasattr(model, "episodes_state")
    present = vars(model) | (model.collector.state_dict() if is_own else {})
    pairs = [(value, present.get(name)) for name, value in last.items() if isinstance(value, np.ndarray)]
    is_resized = any(isinstance(fresh, np.ndarray) and fresh.shape != saved.shape for saved, fresh in pairs)
    if is_resized or episodes["n_envs"] != model.n_envs or episodes["has_replay"] != replay.has_steps(model):
        return False
    if episodes["envs"]["envs"] is not None:  # Gymnasium's wrappers refuse to step before their first reset
        states = [(module, deepcopy(state_of(module))) for module in env_modules(model.env).values()]
        model.env.reset()
        for module, state in states:  # which nothing is to learn from
            module.load_state_dict(state)
    try:
        if not env_state.set_env_state(model.env, episodes["envs"]):
            return False
    except (LookupError, TypeError, ValueError, AttributeError, NotImplementedError) as error:
        warnings.warn(f"The envs did not take their saved state, so new episodes start: {error!r}", stacklevel=5)
        return False
    if is_own:
        model.load_episodes_state(last)
        last = {name: value for name, value in last.items() if name not in model.episodes_state()}
    vars(model).update(last)
    return True
