"""The parts that a model and its env declare: modules, settings and counters."""

import inspect
from operator import attrgetter
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from recall_rl.agents.acting.snapshot import PLAYS_SAMPLED
from recall_rl.agents.checkpoints.classes import OWN, package_of
from recall_rl.agents.checkpoints.states import Variable
from recall_rl.agents.checkpoints.trees import is_storable
from recall_rl.agents.sb3.checkpoints.normalizers import VEC_NORMALIZE, normalizers_in
from recall_rl.agents.sb3.checkpoints.providers import PROVIDERS, provider_settings
from recall_rl.base.protocols import Stateful
from recall_rl.wrappers.rewards.training import modules_of
from recall_rl.wrappers.vectorize import layers_of

POLICY, SPACES = "Policy", ("observation_space", "action_space")
LIBRARIES = OWN, "stable_baselines3", "sb3_contrib"  # a class from any other package is a user's
RUN_PREFIX = "_last_"  # how stock models, and users' subclasses, name what the running episodes have left in them
COUNTS, _INFOS = ("num_timesteps", "_episode_num", "_n_updates"), ("ep_info_buffer", "ep_success_buffer")
_COUNTERS = *COUNTS, *_INFOS, "_total_timesteps", "_num_timesteps_at_start", "_current_progress_remaining"
# `_setup_model` or `learn` makes these anew.
DERIVED = "lr_schedule", "exploration_schedule", "batch_norm_stats", "batch_norm_stats_target", "start_time"


def get_modules(model: BaseAlgorithm) -> dict[str, Any]:
    """Everything that learns in the model and its env, by name. Each has `state_dict()` and `load_state_dict()`."""
    own = own_modules(model)
    return own | {name: one for name, one in env_modules(model.env).items() if name not in {*own, VEC_NORMALIZE}}


def own_modules(model: BaseAlgorithm) -> dict[str, Stateful]:
    """A front gives its learner's parts. A stock model lists its own for SB3's `save`."""
    if not isinstance(model, BaseAlgorithm):
        raise TypeError(f"Expected a model of Recall, SB3 or sb3-contrib, not {model!r:.80}")
    if hasattr(model, "get_modules"):
        return dict(model.get_modules())
    (modules, tensors), own = sb3_parts(model), {}
    for path, module in (modules | {path: Variable(tensor) for path, tensor in tensors.items()}).items():
        kind = "Optimizer" if isinstance(module, torch.optim.Optimizer) else "Module"
        owner = path.removesuffix("optimizer")[:-1] if path.endswith("optimizer") else path
        own[{"policy": POLICY, "policy.optimizer": "Optimizer"}.get(path, f"{kind}:{owner or path}")] = module
    return own | modules_of(provider_settings(model).get(PROVIDERS) or ())


def sb3_parts(model: BaseAlgorithm) -> tuple[dict[str, Stateful], dict[str, torch.Tensor]]:
    """The modules and the bare tensors that SB3 saves, by their paths from the model."""
    modules, tensors = ({path: attrgetter(path)(model) for path in paths} for paths in model._get_torch_save_params())
    return modules, {path: tensor for path, tensor in tensors.items() if tensor is not None}


def env_modules(venv: VecEnv | None) -> dict[str, Stateful]:
    """Those of each layer that has any. Where two layers use one name, the outer one's gets a mark."""
    modules = normalizers_in(venv)
    for layer in reversed(layers_of(venv)):
        for name, module in layer.get_modules().items() if hasattr(type(layer), "get_modules") else ():
            while name in modules:
                name += "'"
            modules[name] = module
    return modules


def attribute_of(setting: str) -> str:
    return {"policy": "policy_class", "stats_window_size": "_stats_window_size"}.get(setting, setting)


def setting_names(algorithm: type) -> list[str]:
    """The constructor's arguments. A user's subclass has those of the algorithm that it extends too."""
    names: dict[str, None] = {}
    for cls in [cls for cls in algorithm.__mro__ if "__init__" in vars(cls)]:
        parameters = inspect.signature(vars(cls)["__init__"]).parameters.values()
        names |= {p.name: None for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        if package_of(cls) in LIBRARIES and not any(p.kind is p.VAR_KEYWORD for p in parameters):
            break
    return [name for name in names if name not in ("self", "env", "device", "init_path", "_init_setup_model")]


def settings_of(model: BaseAlgorithm) -> dict[str, Any]:
    names = [name for name in setting_names(type(model)) if hasattr(model, attribute_of(name))]
    return {name: getattr(model, attribute_of(name)) for name in names}


def is_counter(name: str) -> bool:
    """Whether it comes back after `_setup_model`, which may reset it. Subclasses choose that by a name's prefix."""
    return name in _COUNTERS or name.startswith("_saved_")


def counters_of(model: BaseAlgorithm) -> dict[str, Any]:
    counters = {name: value for name, value in vars(model).items() if is_counter(name)}
    for name in [name for name in _INFOS if not is_storable(counters[name])]:  # they hold what an env put in its info
        counters[name] = type(counters[name])(filter(is_storable, counters[name]), counters[name].maxlen)
    return counters


def policy_notes(attributes: dict[str, Any]) -> dict[str, Any]:
    """Those of a policy's plain attributes that belong with its weights."""
    names = "requires_masks", "steps_since_cloning", PLAYS_SAMPLED
    return {name: attributes[name] for name in names if name in attributes}


def episodes_state(model: BaseAlgorithm) -> dict[str, Any] | None:
    """None if there are no episodes, or while a callback's `on_step` runs, when the envs are a step ahead."""
    if hasattr(model, "episodes_state"):
        return model.episodes_state()
    # A stock model counts a step before that call, and updates its progress or fills its buffer only after it.
    steps, total = model.num_timesteps, model._total_timesteps
    is_level = steps == model._num_timesteps_at_start or getattr(getattr(model, "rollout_buffer", None), "full", False)
    is_level = is_level or (total and model._current_progress_remaining == 1 - steps / total)
    return {} if is_level and model._last_obs is not None else None
