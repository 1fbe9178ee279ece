"""What a checkpoint holds, in one form whether Recall or SB3 wrote it."""

import difflib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from recall_rl.agents.checkpoints.archive import read_tree, reader_of
from recall_rl.agents.checkpoints.classes import OWN, find_class, package_of
from recall_rl.agents.checkpoints.errors import Refusal
from recall_rl.agents.checkpoints.manifest import MODEL_FORMAT, Source
from recall_rl.agents.sb3.checkpoints.attributes import (
    DERIVED,
    RUN_PREFIX,
    SPACES,
    attribute_of,
    is_counter,
    setting_names,
)
from recall_rl.agents.sb3.checkpoints.data import guess_algorithm, read_data, unpickled
from recall_rl.agents.sb3.checkpoints.providers import PROVIDER_SETTINGS, is_stock
from recall_rl.base.arguments import check_integer, unknown_name

# All that acting needs. The others may hold demonstrations, or classes that are not imported.
_ACTING_SETTINGS = "policy", "policy_kwargs", "use_sde", "use_kernels", "target_entropy", "ent_coef"


@dataclass
class Request:
    """The arguments of `load`."""

    algorithm: type[BaseAlgorithm] | None = None  # the class whose `load` was called
    device: torch.device | str = "auto"
    custom_objects: Mapping[str, Any] = field(default_factory=dict)
    trusted: bool = False
    overrides: Mapping[str, object] = field(default_factory=dict)
    only_acts: bool = False
    shows_system: bool = False


@dataclass
class Contents:
    algorithm: type[BaseAlgorithm]
    shape: dict[str, Any]  # the spaces, and n_envs
    settings: dict[str, Any]
    attributes: dict[str, Any] = field(default_factory=dict)
    objects: dict[str, Any] = field(default_factory=dict)  # of each attribute that needs code, its state or None
    policy_notes: dict[str, Any] = field(default_factory=dict)
    statistics: dict[str, Any] | None = None
    run: dict[str, Any] | None = None


def read_contents(source: Source, request: Request) -> Contents:
    custom = dict(request.custom_objects)
    if policy := custom.get("policy_class", custom.get("policy")):  # one thing with two names
        custom |= {"policy": policy, "policy_class": policy}
    if source.manifest is None:
        return _from_sb3(source, request, custom)
    if source.manifest["format"] != MODEL_FORMAT:
        raise Refusal("it holds a policy alone. Open it with the policy class's load().")
    return _from_recall(source, source.manifest, request, custom)


def apply_keywords(contents: Contents, request: Request) -> None:
    """As in SB3, a keyword of `load` replaces what the file has under that name. A misspelt one is refused."""
    known = [*setting_names(contents.algorithm), *PROVIDER_SETTINGS]
    for name, value in request.overrides.items():
        if name in known:
            contents.settings[name] = value
        elif name in contents.shape:
            contents.shape[name] = check_integer(name, value, 1) if name == "n_envs" else value
        elif is_counter(name) or name in contents.attributes | contents.objects:
            contents.attributes[name] = value
        else:
            options = [*known, "env", "n_envs", "device", "custom_objects", "trusted", "max_bytes"]
            kind = f"argument of load, or setting of {contents.algorithm.__name__},"
            raise TypeError(unknown_name(kind, name, options))
    # SB3's users pass the same custom_objects to every algorithm, so only a near miss is worth a word.
    for name in request.custom_objects.keys() - {*known, *DERIVED, "policy_class"}:
        if nearest := difflib.get_close_matches(str(name), known, 1, 0.9):
            warnings.warn(f"custom_objects has the unknown key {name!r}. Did you mean {nearest[0]!r}?", stacklevel=4)


def _from_recall(source: Source, manifest: dict[str, Any], request: Request, custom: dict[str, Any]) -> Contents:
    name, asked = manifest["base_algorithm" if request.only_acts else "algorithm"], request.algorithm
    if asked is not None and package_of(asked) != OWN and name.partition(":")[2] == asked.__qualname__:
        custom.setdefault("algorithm", asked)  # the caller's own class, wherever it now lives
    saved = custom.get("algorithm") or find_class(name, "algorithm", request.trusted)
    algorithm = _choose(saved, asked)

    options = {"custom_objects": custom, "trusted": request.trusted}
    reader, known = reader_of(source, "recall", **options), [*setting_names(algorithm), *PROVIDER_SETTINGS]
    settings = {name: custom[name] for name in known if name in custom}
    for name, node in manifest["settings"].items():
        if name in custom or name in request.overrides or (request.only_acts and name not in _ACTING_SETTINGS):
            continue
        if name not in known:
            warnings.warn(f"{source.name} has the setting {name!r}, which is unknown and ignored", stacklevel=5)
            continue
        try:
            settings[name] = reader.read(node, name)
        except Refusal as refusal:
            if not (request.trusted and (found := unpickled(source, [name]))):
                raise Refusal(f"{refusal}{'' if request.trusted else ' Or use trusted=True.'}") from None
            settings |= found
    if isinstance(alias := settings.get("policy"), str):
        settings["policy"] = saved.policy_aliases[alias]
    spaces = {name: custom[name] if name in custom else reader.read(manifest[name]) for name in SPACES}
    contents = Contents(algorithm, spaces | {"n_envs": manifest["n_envs"]}, settings)

    reader, state = reader_of(source, "state", device=request.device, **options), source.json("state.json")
    contents.policy_notes, contents.statistics = reader.read([state["policy"], state["vec_normalize"]])
    if not request.only_acts:
        contents.objects = objects = reader.read(state.get("objects", {}))
        others = reader.read(state["attributes"]) | (unpickled(source, objects) if request.trusted and objects else {})
        others |= {name: custom[name] for name in {*others, *objects} & {*custom}}
        contents.attributes = reader.read(state["counters"]) | others
        run = read_tree(source, "run.json", device=request.device)
        episodes = run["episodes"] if is_stock(saved) == is_stock(algorithm) else None  # they keep memory differently
        contents.run = {"generators": run["generators"], "action_space": run["action_space"], "episodes": episodes}
    return contents


def _from_sb3(source: Source, request: Request, custom: dict[str, Any]) -> Contents:
    saved, given = custom.pop("algorithm", None), custom | dict(request.overrides)
    data = read_data(source, {attribute_of(name): value for name, value in given.items()}, request.trusted)
    algorithm = _choose(saved or find_class(guess_algorithm(data), "algorithm"), request.algorithm)
    settings = {name: data.pop(attribute_of(name)) for name in setting_names(algorithm) if attribute_of(name) in data}
    shape = {name: data.pop(name) for name in (*SPACES, "n_envs")}
    return Contents(algorithm, shape, settings, {name: data[name] for name in data if not name.startswith(RUN_PREFIX)})


def _choose(saved: type[BaseAlgorithm], asked: type[BaseAlgorithm] | None) -> type[BaseAlgorithm]:
    """The more specific of the class that was saved and the one whose `load` was called."""
    if asked is None or issubclass(saved, asked):
        return saved
    if issubclass(asked, saved):
        return asked
    name = f"{package_of(saved)}.{saved.__name__}"
    raise Refusal(f"it holds a {name}, not a {asked.__name__}. recall_rl.load() opens any algorithm.")
