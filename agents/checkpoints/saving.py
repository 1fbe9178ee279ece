"""Write a model's checkpoint."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import stable_baselines3
from stable_baselines3.common.utils import get_system_info

from recall_rl.agents.checkpoints import attributes
from recall_rl.agents.checkpoints.archive import Draft, drafting
from recall_rl.agents.checkpoints.carried import carried_by, current_statistics
from recall_rl.agents.checkpoints.classes import OWN, STOCK, name_of, package_of
from recall_rl.agents.checkpoints.errors import Refusal
from recall_rl.agents.checkpoints.manifest import MODEL_FORMAT, Location
from recall_rl.agents.checkpoints.modules import (
    check_finite,
    check_model,
    env_modules,
    is_weights_only,
    own_modules,
    sb3_parts,
    state_of,
)
from recall_rl.agents.checkpoints.providers import provider_settings
from recall_rl.agents.checkpoints.replay import buffer_state
from recall_rl.agents.checkpoints.resume import run_state
from recall_rl.agents.checkpoints.sb3_data import write_data
from recall_rl.agents.checkpoints.trees import Encoder
from recall_rl.base.arguments import unknown_name

REPLAY = "replay_buffer"
VARIABLES = "pytorch_variables.pth"


def save_model(
    model: Any,
    path: Location,
    exclude: Iterable[str] | None = None,
    include: Iterable[str] | None = None,
    note: dict[str, Any] | None = None,
) -> None:
    """`note` is plain JSON for the manifest."""
    check_model(model)
    included = _names(include)
    excluded = _names(exclude) - included - {"policy", "policy_class"}
    for name in included - vars(model).keys():
        raise ValueError(unknown_name("attribute to include", name, vars(model)))
    if isinstance(path, str | os.PathLike) and not Path(path).suffix:
        if not Path(path).name or os.fspath(path).endswith(("/", os.sep)):
            raise IsADirectoryError(f"Cannot save {os.fspath(path)!r}: it names a folder, not a file")
        path = f"{os.fspath(path)}.zip"

    def kept(values: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if not {name, attributes.attribute_of(name)} & excluded}

    with drafting(path) as draft:
        settings = kept(attributes.settings_of(model) | provider_settings(model))
        counters, others = kept(attributes.counters_of(model)), kept(attributes.other_attributes(model, included))
        draft.add_tree("run", run_state(model), "The run's state")  # before a schedule can draw a random number
        _check_attributes(counters | others)
        statistics = current_statistics(model)
        check_finite("VecNormalize", statistics and {name: statistics[name] for name in ("observations", "returns")})
        state = {"counters": counters, "attributes": others, "policy": attributes.policy_notes(model.policy)}
        draft.add_tree("state", state | {"vec_normalize": statistics}, "The model's state")
        has_replay = REPLAY in included and getattr(model, REPLAY) is not None
        if has_replay:
            draft.add_tree(REPLAY, buffer_state(model.replay_buffer), REPLAY)

        encoder = Encoder(takes_functions=True)
        fields = {
            "algorithm": name_of(type(model)),
            "base_algorithm": name_of(next(c for c in type(model).__mro__ if package_of(c) in (OWN, *STOCK))),
            "num_timesteps": int(model.num_timesteps),
            "n_envs": int(model.n_envs),
            **{name: encoder.encode(getattr(model, name), name) for name in attributes.SPACES},
            "settings": {name: _encode_setting(model, encoder, name, value) for name, value in settings.items()},
            **_add_modules(draft, model),
            "vec_normalize": statistics is not None,
            REPLAY: has_replay,
            "note": note,
        }
        draft.add_manifest(MODEL_FORMAT, fields, encoder)
        draft.entries["data"] = write_data(model, settings, counters | others)
        draft.entries["_stable_baselines3_version"] = stable_baselines3.__version__
        draft.entries["system_info.txt"] = get_system_info(print_info=False)[1]


def _names(names: Iterable[str] | None) -> set[str]:
    return {names} if isinstance(names, str) else set(names or ())


def _check_attributes(values: dict[str, Any]) -> None:
    for name, value in values.items():
        try:
            Encoder().encode(value, f"the attribute {name}", name)
        except Refusal as refusal:
            raise Refusal(f"{refusal} Leave it out with exclude=[{name!r}].") from None


def _encode_setting(model: Any, encoder: Encoder, name: str, value: Any) -> Any:
    if name == "policy" and (aliases := [alias for alias, cls in model.policy_aliases.items() if cls is value]):
        return aliases[0]
    try:
        return encoder.encode(value, f"the setting {name}", name)
    except Refusal as refusal:
        raise Refusal(f"{refusal} Save with exclude=[{name!r}], and pass it again when you load.") from None


def _add_modules(draft: Draft, model: Any) -> dict[str, dict[str, str]]:
    """Each module once, in SB3's entry for it if there is one. Returns the manifest's tables of entries."""
    parts, variables = sb3_parts(model)
    sb3_paths = {id(module): path for path, module in parts.items()}
    own, outer = own_modules(model), env_modules(model.env)  # kept alive, so that no two share an id
    owned = set(map(id, own.values()))  # a wrapper's providers are the model's too
    entries: dict[int, str] = {}

    def add(name: str, module: Any) -> str:
        if id(module) not in entries:
            state = state_of(module)
            check_finite(name, state, module)
            if id(module) in sb3_paths and is_weights_only(state):
                entries[id(module)] = f"{sb3_paths[id(module)]}.pth"
                draft.entries[entries[id(module)]] = state
            else:
                entries[id(module)] = draft.add_tree(f"modules/{len(entries)}", state, name)
        return entries[id(module)]

    tables = {
        "modules": {name: add(name, module) for name, module in own.items()},
        "env_modules": {name: add(name, module) for name, module in outer.items() if id(module) not in owned},
        "sb3_modules": {path: add(path, module) for path, module in parts.items()},
    }
    for index, (name, state) in enumerate(carried_by(model).modules.items()):
        if name not in outer:
            tables["env_modules"][name] = draft.add_tree(f"modules/carried_{index}", state, name)
    check_finite("Variables", variables)
    draft.entries[VARIABLES] = {path: tensor.detach() for path, tensor in variables.items()}
    return tables
