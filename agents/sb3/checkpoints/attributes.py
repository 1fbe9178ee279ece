"""Sort a model's attributes into settings, counters and the rest."""

import inspect
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from recall_rl.agents.checkpoints.classes import OWN, package_of
from recall_rl.agents.checkpoints.states import has_state
from recall_rl.agents.checkpoints.trees import is_storable, leaves
from recall_rl.agents.sb3.checkpoints.modules import own_modules

STOCK = "stable_baselines3", "sb3_contrib"
RUN_PREFIX = "_last_"  # how stock models, and users' subclasses, name what the running episodes have left in them
COUNTERS = (
    "num_timesteps", "_total_timesteps", "_num_timesteps_at_start", "_episode_num", "_n_updates",
    "_current_progress_remaining", "ep_info_buffer", "ep_success_buffer",
)  # fmt: skip
SPACES = "observation_space", "action_space"
# `_setup_model` or `learn` makes these anew.
DERIVED = "lr_schedule", "exploration_schedule", "batch_norm_stats", "batch_norm_stats_target", "start_time"
_NOT_SETTINGS = "self", "env", "device", "init_path", "_init_setup_model"
_ATTRIBUTES = {"policy": "policy_class", "stats_window_size": "_stats_window_size"}


def attribute_of(setting: str) -> str:
    return _ATTRIBUTES.get(setting, setting)


def setting_names(algorithm: type) -> list[str]:
    """The constructor's arguments. A user's subclass has those of the algorithm that it extends too."""
    names: dict[str, None] = {}
    for cls in algorithm.__mro__:
        if "__init__" in vars(cls):
            parameters = inspect.signature(vars(cls)["__init__"]).parameters.values()
            names |= {p.name: None for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
            if package_of(cls) in (OWN, *STOCK) and not any(p.kind is p.VAR_KEYWORD for p in parameters):
                break
    return [name for name in names if name not in _NOT_SETTINGS]


def settings_of(model: BaseAlgorithm) -> dict[str, Any]:
    names = [name for name in setting_names(type(model)) if hasattr(model, attribute_of(name))]
    return {name: getattr(model, attribute_of(name)) for name in names}


def is_counter(name: str) -> bool:
    """Whether it comes back after `_setup_model`, which may reset it. Subclasses choose that by a name's prefix."""
    return name in COUNTERS or name.startswith("_saved_")


def counters_of(model: BaseAlgorithm) -> dict[str, Any]:
    counters = {name: value for name, value in vars(model).items() if is_counter(name)}
    for name in "ep_info_buffer", "ep_success_buffer":  # they hold whatever an env put in its info
        if not is_storable(counters[name]):
            counters[name] = type(counters[name])(filter(is_storable, counters[name]), counters[name].maxlen)
    return counters


def is_behaviour(algorithm: type, name: str) -> bool:
    """Whether it names a method, a property or a table of the class, which no file may replace."""
    if name == "loss":  # scripts keep their own figures under this name too
        return False
    return name.startswith("__") or not isinstance(getattr(algorithm, name, None), bool | int | float | str | None)


def other_attributes(model: BaseAlgorithm, include: set[str]) -> dict[str, Any]:
    """What SB3 would keep besides: a stock algorithm's own counts, and whatever a user has put on the model."""
    owners = [path.partition(".")[0] for paths in model._get_torch_save_params() for path in paths]
    settings = map(attribute_of, setting_names(type(model)))
    reserved = {*model._excluded_save_params(), *settings, *owners, *SPACES, *DERIVED, "n_envs"}
    reserved -= include - {"replay_buffer"}
    modules, attributes = {id(module) for module in own_modules(model).values()}, {}
    for name, value in vars(model).items():
        if name in reserved or name.startswith(RUN_PREFIX) or is_counter(name) or is_behaviour(type(model), name):
            continue
        is_built = any(id(leaf) in modules or package_of(type(leaf)) == OWN for leaf in leaves(value))
        is_users = package_of(type(model)) != OWN and (has_state(value) or is_storable(value, name))
        if name in include or (not is_built and (is_users or not name.startswith("_"))):
            attributes[name] = value
    return attributes


def policy_notes(attributes: dict[str, Any]) -> dict[str, Any]:
    """Those of a policy's plain attributes that belong with its weights."""
    return {name: attributes[name] for name in ("requires_masks", "steps_since_cloning") if name in attributes}
