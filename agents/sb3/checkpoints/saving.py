"""Write a model's checkpoint."""

import contextlib
import json
import os
import shutil
import warnings
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import stable_baselines3
import torch
from sb3_contrib import ppo_recurrent
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import data_to_json
from stable_baselines3.common.utils import get_system_info

from recall_rl.agents.checkpoints.archive import Draft, drafting, tree_to_bytes
from recall_rl.agents.checkpoints.classes import OWN, name_of, package_of
from recall_rl.agents.checkpoints.generators import generators_kept
from recall_rl.agents.checkpoints.manifest import MODEL_FORMAT, Location
from recall_rl.agents.checkpoints.records import TableSchedule
from recall_rl.agents.checkpoints.states import check_finite, state_of
from recall_rl.agents.checkpoints.trees import Layer, is_storable, leaves
from recall_rl.agents.sb3.checkpoints import additions, carried, modules, normalizers, providers, resume
from recall_rl.agents.sb3.checkpoints.replay import REPLAY, stateful
from recall_rl.base.arguments import unknown_name
from recall_rl.base.atomic import atomic_write
from recall_rl.wrappers.rewards.provider import Configurable

Names = Iterable[str] | None
REVISION = 1  # of what the manifest's fields mean. Files of 0.1.0 have none.
_WEIGHTS_ONLY = torch.Tensor, torch.nn.Parameter, bool, int, float, str, type(None)  # what torch's safe loader takes


def save(model: BaseAlgorithm, path: Location, *, exclude: Names = None, include: Names = None) -> None:
    """Write one zip that restores the model and its run. An earlier file is replaced whole or not at all.

    :param path: A path, which gets ".zip" if it has no suffix, or a binary file.
    :param exclude: Attributes to leave out.
    :param include: With ["replay_buffer"], that is stored too.
    """
    save_model(model, path, exclude, include)


def save_model(
    model: Any, path: Location, exclude: Names = None, include: Names = None, note: object = None, **trees: object
) -> None:
    """`note` is plain JSON for the manifest. `trees` become further entries, which loading ignores."""
    own, wrapper = modules.own_modules(model), providers.wrapper_settings(model.env)
    included, excluded = ({names} if isinstance(names, str) else set(names or ()) for names in (include, exclude))
    excluded -= {*included, "policy", "policy_class"}
    for name in included - vars(model).keys():
        raise ValueError(unknown_name("attribute to include", name, vars(model)))
    if isinstance(path, str | os.PathLike) and not Path(path).suffix:
        if not Path(path).name or os.fspath(path).endswith(("/", os.sep)):
            raise IsADirectoryError(f"Cannot save {os.fspath(path)!r}: it names a folder, not a file")
        path = f"{os.fspath(path)}.zip"
    if wrapper and isinstance(vars(model).get(providers.ENTRY), dict):  # SB3 has loaded it, and it has not learned
        providers.carry_providers(model)
        own = modules.own_modules(model)

    def kept(values: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if not {name, modules.attribute_of(name)} & excluded}

    with drafting(path) as draft, generators_kept():  # a schedule may draw random numbers
        for stem, tree in {"run": resume.run_state(model), **trees}.items():
            draft.add_tree(stem, tree, "The run's state")
        settings = kept(modules.settings_of(model) | providers.provider_settings(model))
        values = kept(additions.added_attributes(model, included) | modules.counters_of(model))
        objects = {name: additions.state_if_any(one) for name, one in values.items() if not is_storable(one, name)}
        data, env_states = _data_for_sb3(model, settings | values), carried.env_states(model)
        statistics = env_states.pop(normalizers.VEC_NORMALIZE, None)
        check_finite("VecNormalize", statistics and statistics | {"settings": None})  # a limit may be infinite
        state = {"counters": {}, "attributes": {}, "objects": objects, "vec_normalize": statistics}
        for name in [name for name in values if name not in objects]:
            state["counters" if modules.is_counter(name) else "attributes"][name] = values[name]
        draft.add_tree("state", state | {"policy": modules.policy_notes(vars(model.policy))}, "The model's state")
        if has_replay := REPLAY in included and model.replay_buffer is not None:
            draft.add_tree(REPLAY, stateful(model.replay_buffer).state_dict(), REPLAY)
        if layers := additions.added_layers(model):
            draft.add_tree("additions", layers, "An added layer", allows_gaps=True)
        if aliases := [alias for alias, cls in model.policy_aliases.items() if cls is model.policy_class]:
            settings["policy"] = aliases[0]
        settings |= {"loss_terms": list(map(Layer, settings["loss_terms"]))} if settings.get("loss_terms") else {}
        fields = {"revision": REVISION, **_names_of(type(model)), "settings": settings, "note": note}
        fields |= {"num_timesteps": int(model.num_timesteps), "n_envs": int(model.n_envs), REPLAY: has_replay}
        fields |= {name: getattr(model, name) for name in modules.SPACES} | {"vec_normalize": bool(statistics)}
        fields["in_wrapper"] = [provider.name for provider in wrapper.get(providers.PROVIDERS, ())]
        draft.add_manifest(MODEL_FORMAT, fields | _add_modules(draft, model, own, env_states))
        draft["data"], draft["_stable_baselines3_version"] = json.dumps(data), stable_baselines3.__version__
        draft["system_info.txt"] = get_system_info(print_info=False)[1]
    if lost := [name for name in objects if objects[name] is None and name not in data]:
        warnings.warn(f"{path} is saved without the attributes {lost}, which cannot be pickled", stacklevel=3)


def update_notes(model: BaseAlgorithm, path: Path) -> None:
    """Put the policy's notes into its checkpoint. A new save would lose the episodes and workers that have left."""
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as new, zipfile.ZipFile(path) as old:
        for name in old.namelist():
            with old.open(name) as source, new.open(name, "w", force_zip64=True) as target:
                if name == "state.json":
                    state = json.load(source) | {"policy": modules.policy_notes(vars(model.policy))}
                    target.write(json.dumps(state).encode())
                else:
                    shutil.copyfileobj(source, target)


def _names_of(algorithm: type[BaseAlgorithm]) -> dict[str, str]:
    """Acting needs only the base. A user's subclass of a front leaves its SB3 policy as it is, unlike their learner."""
    base = next(cls for cls in algorithm.__mro__ if package_of(cls) in modules.LIBRARIES)
    base_name = f"{package_of(base)}:{base.__name__}"  # without its module, which is free to move
    name = base_name if algorithm is base else name_of(algorithm)
    return {"algorithm": name, "base_algorithm": base_name if algorithm.policy_aliases else name}


def _add_modules(draft: Draft, model: Any, own: dict[str, Any], env_states: dict[str, Any]) -> dict[str, Any]:
    """Each module once, in SB3's entry for it if there is one. Returns the manifest's tables of entries."""
    (parts, variables), outer = modules.sb3_parts(model), modules.env_modules(model.env)
    paths, entries, env_entries = {id(module): path for path, module in parts.items()}, {}, dict[str, str]()
    for key, (name, module) in {id(one): (name, one) for name, one in (*parts.items(), *own.items())}.items():
        check_finite(name, state := state_of(module), module)
        if key in paths and all(type(leaf) in _WEIGHTS_ONLY for leaf in leaves(state)):
            entries[key], draft[f"{paths[key]}.pth"] = f"{paths[key]}.pth", state
        else:
            entries[key] = draft.add_tree(f"modules/{len(entries)}", state, name)
    for name, state in env_states.items():
        if name in outer:
            check_finite(name, state, outer[name])
        env_entries[name] = draft.add_tree(f"modules/env_{len(env_entries)}", state, name)
    check_finite("Variables", variables)
    draft["pytorch_variables.pth"] = {path: tensor.detach() for path, tensor in variables.items()}
    named, by_path = ({name: entries[id(module)] for name, module in table.items()} for table in (own, parts))
    kinds = {name: type(one).__name__ for name, one in own.items() if isinstance(one, torch.optim.Optimizer)}
    return {"modules": named, "env_modules": env_entries, "sb3_modules": by_path, "optimizers": kinds}


def _data_for_sb3(model: BaseAlgorithm, values: dict[str, Any]) -> dict[str, object]:
    """For stock loaders, and for the objects that only a pickle can hold. What cannot be pickled is left out."""
    policy, data = model.policy_class, dict[str, object]()
    if isinstance(model, ppo_recurrent.RecurrentPPO) and package_of(policy) == OWN:
        policy = getattr(ppo_recurrent, policy.__name__, policy)  # which opens where Recall is not installed
    values = {"verbose": 0} | {modules.attribute_of(name): value for name, value in values.items()}
    values |= {name: getattr(model, name) for name in (*modules.SPACES, "n_envs")}
    if listed := providers.provider_settings(model).get(providers.PROVIDERS):  # SB3's `load` finds them in the env
        values[providers.ENTRY] = {"modules": tree_to_bytes(providers.states_of(listed))}
    for name, value in (values | {"_last_obs": None, "policy_class": policy}).items():
        with contextlib.suppress(Exception):
            if not any(isinstance(leaf, Configurable) for leaf in leaves(value)):
                data |= json.loads(data_to_json({name: value}))
        if name not in data and name.startswith(("learning_rate", "clip_range")) and (table := TableSchedule.of(value)):
            data |= json.loads(data_to_json({name: table}))
    return data
