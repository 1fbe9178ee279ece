"""Find everything that learns in a model and its env."""

from operator import attrgetter
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from recall_rl.agents.checkpoints.states import Variable, state_of
from recall_rl.agents.sb3.checkpoints.gym_statistics import gym_statistics
from recall_rl.agents.sb3.checkpoints.providers import PROVIDERS, provider_settings
from recall_rl.base.protocols import Stateful
from recall_rl.wrappers.rewards.training import modules_of
from recall_rl.wrappers.vectorize import layers_of

POLICY = "Policy"
__all__ = ["POLICY", "env_modules", "get_modules", "own_modules", "state_of"]


def check_model(model: object) -> None:
    if not isinstance(model, BaseAlgorithm):
        raise TypeError(f"Expected a model of Recall, SB3 or sb3-contrib, not {model!r:.80}")


def sb3_parts(model: BaseAlgorithm) -> tuple[dict[str, Stateful], dict[str, torch.Tensor]]:
    """The modules and the bare tensors that SB3 saves, by their paths from the model."""
    modules, tensors = ({path: attrgetter(path)(model) for path in paths} for paths in model._get_torch_save_params())
    return modules, {path: tensor for path, tensor in tensors.items() if tensor is not None}


def get_modules(model: BaseAlgorithm) -> dict[str, Any]:
    """Everything that learns in the model and its env, by name. Each has `state_dict()` and `load_state_dict()`."""
    check_model(model)
    modules = own_modules(model)
    return modules | {name: module for name, module in env_modules(model.env).items() if name not in modules}


def own_modules(model: BaseAlgorithm) -> dict[str, Stateful]:
    if hasattr(model, "get_modules"):
        return dict(model.get_modules())
    modules, tensors = sb3_parts(model)
    own = {_stock_name(path, module): module for path, module in modules.items()}
    own |= {f"Module:{path}": Variable(tensor) for path, tensor in tensors.items()}
    return own | modules_of(provider_settings(model).get(PROVIDERS) or ())


def _stock_name(path: str, module: Stateful) -> str:
    if isinstance(module, torch.optim.Optimizer):
        return "Optimizer" if path == "policy.optimizer" else f"Optimizer:{path.removesuffix('optimizer')[:-1] or path}"
    return POLICY if path == "policy" else f"Module:{path}"


def env_modules(venv: VecEnv | None) -> dict[str, Stateful]:
    """Those of each layer that has any. Where two layers use one name, the outer one's gets a mark."""
    modules: dict[str, Stateful] = {**gym_statistics(venv)}
    for layer in reversed(layers_of(venv)):
        for name, module in layer.get_modules().items() if hasattr(type(layer), "get_modules") else ():
            while name in modules:
                name += "'"
            modules[name] = module
    return modules


def episodes_state(model: BaseAlgorithm) -> dict[str, Any] | None:
    """None if there are no episodes, or while a callback's `on_step` runs, when the envs are a step ahead."""
    if hasattr(model, "episodes_state"):
        return model.episodes_state()
    # A stock model counts a step before that call, and updates its progress or fills its buffer only after it.
    steps, total = model.num_timesteps, model._total_timesteps
    is_level = steps == model._num_timesteps_at_start or getattr(getattr(model, "rollout_buffer", None), "full", False)
    is_level = is_level or (total and model._current_progress_remaining == 1 - steps / total)
    return {} if is_level and model._last_obs is not None else None
