"""Write a model's checkpoint."""

import contextlib
import json
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import stable_baselines3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import get_system_info
from torch.optim import Optimizer

from recall_rl.agents.checkpoints.archive import Draft, drafting, tree_to_bytes
from recall_rl.agents.checkpoints.classes import OWN, name_of, package_of
from recall_rl.agents.checkpoints.generators import generators_kept
from recall_rl.agents.checkpoints.layers import described
from recall_rl.agents.checkpoints.manifest import MODEL_FORMAT, Location
from recall_rl.agents.checkpoints.states import check_finite, has_state, is_weights_only, state_of
from recall_rl.agents.checkpoints.trees import is_storable
from recall_rl.agents.sb3.checkpoints import attributes, modules
from recall_rl.agents.sb3.checkpoints.additions import ADDITIONS, additions_of
from recall_rl.agents.sb3.checkpoints.carried import carried_by, current_statistics
from recall_rl.agents.sb3.checkpoints.data import data_of
from recall_rl.agents.sb3.checkpoints.providers import ENTRY, PROVIDERS, carry_providers, provider_settings, states_of
from recall_rl.agents.sb3.checkpoints.replay import REPLAY, buffer_state
from recall_rl.agents.sb3.checkpoints.resume import run_state
from recall_rl.base.arguments import unknown_name
from recall_rl.base.protocols import Stateful
from recall_rl.wrappers.rewards.wrapper import find_wrapper

Names = Iterable[str] | None
REVISION = 1  # of what the manifest's fields mean. Files of 0.1.0 have none.


def save(model: BaseAlgorithm, path: Location, *, exclude: Names = None, include: Names = None) -> None:
    """Write one zip that restores the model and its run. An earlier file is replaced whole or not at all.

    :param path: A path, which gets ".zip" if it has no suffix, or a binary file.
    :param exclude: Attributes to leave out.
    :param include: With ["replay_buffer"], that is stored too.
    """
    save_model(model, path, exclude, include)


def save_model(
    model: BaseAlgorithm,
    path: Location,
    exclude: Names = None,
    include: Names = None,
    note: object = None,
    **trees: object,
) -> None:
    """`note` is plain JSON for the manifest. `trees` become further entries, which loading ignores."""
    modules.check_model(model)
    included, excluded = ({names} if isinstance(names, str) else set(names or ()) for names in (include, exclude))
    excluded -= {*included, "policy", "policy_class"}
    for name in included - vars(model).keys():
        raise ValueError(unknown_name("attribute to include", name, vars(model)))
    if isinstance(path, str | os.PathLike) and not Path(path).suffix:
        if not Path(path).name or os.fspath(path).endswith(("/", os.sep)):
            raise IsADirectoryError(f"Cannot save {os.fspath(path)!r}: it names a folder, not a file")
        path = f"{os.fspath(path)}.zip"

    wrapper = find_wrapper(model.env)
    if wrapper is not None and isinstance(vars(model).get(ENTRY), dict):  # SB3 has loaded it, and it has not learned
        carry_providers(model)

    def kept(values: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if not {name, attributes.attribute_of(name)} & excluded}

    with drafting(path) as draft, generators_kept():  # a schedule may draw random numbers
        for stem, tree in {"run": run_state(model), **trees}.items():
            draft.add_tree(stem, tree, "The run's state")
        settings = kept(attributes.settings_of(model) | provider_settings(model))
        values = kept(attributes.counters_of(model) | attributes.other_attributes(model, included))
        objects = {name: _state_if_any(value) for name, value in values.items() if not is_storable(value, name)}
        data = data_of(model, settings | values | _providers_for_sb3(model))
        state: dict[str, Any] = {"counters": {}, "attributes": {}, "objects": objects}
        for name in [name for name in values if name not in objects]:
            state["counters" if attributes.is_counter(name) else "attributes"][name] = values[name]
        statistics = current_statistics(model)
        check_finite("VecNormalize", statistics and statistics | {"settings": None})  # a limit may be infinite
        state |= {"policy": attributes.policy_notes(vars(model.policy)), "vec_normalize": statistics}
        draft.add_tree("state", state, "The model's state")
        if has_replay := REPLAY in included and getattr(model, REPLAY) is not None:
            draft.add_tree(REPLAY, buffer_state(getattr(model, REPLAY)), REPLAY)
        if additions := additions_of(model):
            draft.add_tree(ADDITIONS, additions, "An added layer", allows_gaps=True)
        fields = {
            "revision": REVISION,
            **_names_of(type(model)),
            "num_timesteps": int(model.num_timesteps),
            "n_envs": int(model.n_envs),
            **{name: getattr(model, name) for name in attributes.SPACES},
            "settings": _stored_settings(model, settings),
            "in_wrapper": [] if wrapper is None else [provider.name for provider in wrapper.providers],
            **_add_modules(draft, model),
        }
        draft.add_manifest(MODEL_FORMAT, fields | {"vec_normalize": bool(statistics), REPLAY: has_replay, "note": note})
        draft["data"], draft["_stable_baselines3_version"] = json.dumps(data), stable_baselines3.__version__
        draft["system_info.txt"] = get_system_info(print_info=False)[1]
    if lost := [name for name in objects if objects[name] is None and name not in data]:
        warnings.warn(f"{path} is saved without the attributes {lost}, which cannot be pickled", stacklevel=3)


def _names_of(algorithm: type[BaseAlgorithm]) -> dict[str, str]:
    """Acting needs only the base. A user's subclass of a front leaves its SB3 policy as it is, unlike their learner."""
    known = [cls for cls in algorithm.__mro__ if package_of(cls) in (OWN, *attributes.STOCK)]
    base_name = f"{package_of(known[0])}:{known[0].__name__}"  # without its module, which is free to move
    name = base_name if algorithm is known[0] else name_of(algorithm)
    return {"algorithm": name, "base_algorithm": base_name if algorithm.policy_aliases else name}


def _stored_settings(model: BaseAlgorithm, settings: dict[str, Any]) -> dict[str, Any]:
    aliases = [alias for alias, cls in model.policy_aliases.items() if cls is model.policy_class]
    terms = {"loss_terms": list(map(described, settings["loss_terms"]))} if settings.get("loss_terms") else {}
    return settings | terms | ({"policy": aliases[0]} if aliases else {})


def _providers_for_sb3(model: BaseAlgorithm) -> dict[str, object]:
    """SB3's `load` reads only `data`. What the providers are, it will learn from the env."""
    providers = provider_settings(model).get(PROVIDERS)
    return {ENTRY: {"modules": tree_to_bytes(states_of(providers))}} if providers else {}


def _state_if_any(value: Any) -> object:
    with contextlib.suppress(Exception):
        if has_state(value) and is_storable(state := state_of(value)):
            return state
    return None


def _add_modules(draft: Draft, model: BaseAlgorithm) -> dict[str, dict[str, str]]:
    """Each module once, in SB3's entry for it if there is one. Returns the manifest's tables of entries."""
    parts, variables = modules.sb3_parts(model)
    sb3_paths = {id(module): path for path, module in parts.items()}
    own, outer = modules.own_modules(model), modules.env_modules(model.env)  # kept alive, so that no two share an id
    owned = set(map(id, own.values()))  # a wrapper's providers are the model's too
    entries: dict[int, str] = {}

    def add(name: str, module: Stateful) -> str:
        if id(module) not in entries:
            check_finite(name, state := state_of(module), module)
            if id(module) in sb3_paths and is_weights_only(state):
                entries[id(module)] = entry = f"{sb3_paths[id(module)]}.pth"
                draft[entry] = state
            else:
                entries[id(module)] = draft.add_tree(f"modules/{len(entries)}", state, name)
        return entries[id(module)]

    tables = {
        "modules": {name: add(name, module) for name, module in own.items()},
        "env_modules": {name: add(name, module) for name, module in outer.items() if id(module) not in owned},
        "sb3_modules": {path: add(path, module) for path, module in parts.items()},
        "optimizers": {name: type(one).__name__ for name, one in own.items() if isinstance(one, Optimizer)},
    }
    for index, (name, state) in enumerate(carried_by(model).modules.items()):
        if name not in outer:
            tables["env_modules"][name] = draft.add_tree(f"modules/carried_{index}", state, name)
    check_finite("Variables", variables)
    draft["pytorch_variables.pth"] = {path: tensor.detach() for path, tensor in variables.items()}
    return tables
