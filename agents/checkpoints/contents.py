"""What a checkpoint holds, in one form whether Recall or SB3 wrote it."""

import difflib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from recall_rl.agents.checkpoints import attributes
from recall_rl.agents.checkpoints.archive import decoder_of, read_tree
from recall_rl.agents.checkpoints.classes import OWN, find_class, name_of, package_of
from recall_rl.agents.checkpoints.errors import Refusal
from recall_rl.agents.checkpoints.generators import generators_kept, set_global_generators
from recall_rl.agents.checkpoints.manifest import MODEL_FORMAT, Source
from recall_rl.agents.checkpoints.providers import PROVIDER_SETTINGS, is_stock
from recall_rl.agents.checkpoints.resume import RUN_PREFIX
from recall_rl.agents.checkpoints.saving import REPLAY, VARIABLES
from recall_rl.agents.checkpoints.sb3_data import guess_algorithm, read_data
from recall_rl.base.arguments import check_integer, unknown_name

# All that acting needs. The others may hold demonstrations, or classes that are not imported.
_ACTING_SETTINGS = "policy", "policy_kwargs", "use_sde", "use_kernels", "target_entropy", "ent_coef"


@dataclass
class Request:
    """The arguments of `load`."""

    algorithm: Any = None  # the class whose `load` was called
    device: Any = "auto"
    custom_objects: Mapping[str, Any] = field(default_factory=dict)
    trusted: bool = False
    overrides: Mapping[str, Any] = field(default_factory=dict)
    only_acts: bool = False
    shows_system: bool = False


@dataclass
class Contents:
    algorithm: Any
    spaces: dict[str, Any]
    n_envs: int
    settings: dict[str, Any]
    attributes: dict[str, Any]
    counters: dict[str, Any]
    # Names of entries, by the name of a module, or by its path from the model.
    sb3_modules: dict[str, str]
    modules: dict[str, str] = field(default_factory=dict)
    env_modules: dict[str, str] = field(default_factory=dict)
    policy_notes: dict[str, Any] = field(default_factory=dict)
    statistics: dict[str, Any] | None = None
    run: dict[str, Any] | None = None
    has_replay: bool = False


def model_manifest(source: Source) -> dict[str, Any] | None:
    if source.manifest is not None and source.manifest["format"] != MODEL_FORMAT:
        raise Refusal("it holds a policy alone. Open it with the policy class's load().")
    return source.manifest


def read_contents(source: Source, request: Request) -> Contents:
    manifest = model_manifest(source)
    contents = _from_sb3(source, request) if manifest is None else _from_recall(source, manifest, request)
    check_integer("n_envs", contents.n_envs, 1)
    for name in contents.counters.keys() & {"num_timesteps", "_n_updates", "_episode_num"}:
        check_integer(name, contents.counters[name], 0)
    if contents.run is not None:
        with generators_kept():  # a fault shows now, and not in `learn`
            set_global_generators(contents.run["generators"])
    for name in contents.attributes:
        if attributes.is_behaviour(contents.algorithm, name):
            raise Refusal(f"its entry {name!r} would replace a part of {contents.algorithm.__name__}")
    return contents


def apply_keywords(contents: Contents, request: Request) -> None:
    """As in SB3, a keyword of `load` replaces what the file has under that name. A misspelt one is refused."""
    known = [*attributes.setting_names(contents.algorithm), *PROVIDER_SETTINGS]
    for name, value in request.overrides.items():
        if name in known:
            contents.settings[name] = value
        elif name in contents.spaces:
            contents.spaces[name] = value
        elif attributes.is_counter(name):
            contents.counters[name] = value
        elif name in contents.attributes:
            contents.attributes[name] = value
        elif name == "n_envs":
            check_integer(name, value, 1)
        else:
            options = [*known, "env", "n_envs", "device", "custom_objects", "trusted", "max_bytes"]
            raise TypeError(
                unknown_name(f"argument of load, or setting of {contents.algorithm.__name__},", name, options)
            )
    # SB3's users pass the same custom_objects to every algorithm, so only a near miss is worth a word.
    for name in request.custom_objects.keys() - {*known, *attributes.DERIVED, "policy_class"}:
        if nearest := difflib.get_close_matches(str(name), known, 1, 0.9):
            warnings.warn(f"custom_objects has the unknown key {name!r}. Did you mean {nearest[0]!r}?", stacklevel=4)


def _from_recall(source: Source, manifest: dict[str, Any], request: Request) -> Contents:
    custom = dict(request.custom_objects)
    if "policy_class" in custom:
        custom["policy"] = custom["policy_class"]
    name = manifest["base_algorithm" if request.only_acts else "algorithm"]
    if request.algorithm is not None and name.partition(":")[2] == request.algorithm.__qualname__:
        name = name if package_of(request.algorithm) == OWN else None  # the caller's own class, wherever it now lives
    saved = custom.get("algorithm") or (find_class(name, "algorithm", request.trusted) if name else request.algorithm)
    algorithm = _choose(saved, request.algorithm)

    options = {"custom_objects": custom, "trusted": request.trusted}
    decoder, known = decoder_of(source, "recall", **options), [*attributes.setting_names(algorithm), *PROVIDER_SETTINGS]
    settings = {name: custom[name] for name in known if name in custom}
    for name, node in manifest["settings"].items():
        if name not in known and not request.only_acts:
            warnings.warn(f"{source.name} has the setting {name!r}, which is unknown and ignored", stacklevel=5)
        elif (
            name not in custom and name not in request.overrides and (name in _ACTING_SETTINGS or not request.only_acts)
        ):
            settings[name] = decoder.decode(node, name)
    if isinstance(alias := settings.get("policy"), str):
        settings["policy"] = saved.policy_aliases[alias]
    spaces = {name: custom[name] if name in custom else decoder.decode(manifest[name]) for name in attributes.SPACES}
    tables: dict[str, Any] = {name: dict(manifest[name]) for name in ("sb3_modules", "modules", "env_modules")}
    contents = Contents(algorithm, spaces, manifest["n_envs"], settings, {}, {}, **tables)

    decoder, state = decoder_of(source, "state", device=request.device, **options), source.json("state.json")
    contents.policy_notes, contents.statistics = decoder.decode([state["policy"], state["vec_normalize"]])
    if not request.only_acts:
        contents.counters, contents.attributes = decoder.decode([state["counters"], state["attributes"]])
        contents.attributes |= {name: custom[name] for name in contents.attributes.keys() & custom.keys()}
        contents.has_replay = manifest[REPLAY]
        run = read_tree(source, "run.json", device=request.device)
        contents.run = {name: run[name] for name in ("generators", "action_space", "episodes")}
        if is_stock(saved) != is_stock(algorithm):  # they keep memory differently
            contents.run["episodes"] = None
    return contents


def _from_sb3(source: Source, request: Request) -> Contents:
    custom = dict(request.custom_objects)
    saved = custom.pop("algorithm", None)
    if "policy" in custom:
        custom["policy_class"] = custom.pop("policy")
    given = {attributes.attribute_of(name): value for name, value in request.overrides.items()}
    data = read_data(source, custom | given, request.trusted)
    algorithm = _choose(saved or find_class(guess_algorithm(data), "algorithm"), request.algorithm)
    names = {attributes.attribute_of(name): name for name in attributes.setting_names(algorithm)}
    settings = {name: data.pop(attribute) for attribute, name in names.items() if attribute in data}
    options = settings.get("policy_kwargs") or {}
    options.pop("device", None)
    if isinstance(layers := options.get("net_arch"), list) and layers and isinstance(layers[0], dict):
        options["net_arch"] = layers[0]  # as SB3 wrote it before 1.8
    counters = {name: data.pop(name) for name in list(data) if attributes.is_counter(name)}
    spaces, n_envs = {name: data.pop(name) for name in attributes.SPACES}, data.pop("n_envs")
    others = {name: value for name, value in data.items() if not name.startswith(RUN_PREFIX)}
    entries = {entry.removesuffix(".pth"): entry for entry in source.entries - {VARIABLES} if entry.endswith(".pth")}
    return Contents(algorithm, spaces, n_envs, settings, others, counters, entries)


def _choose(saved: Any, asked: Any) -> Any:
    """The more specific of the class that was saved and the one whose `load` was called."""
    if asked is None or issubclass(saved, asked):
        return saved
    if issubclass(asked, saved):
        return asked
    raise Refusal(
        f"it holds a {name_of(saved).replace(':', '.')}, not a {asked.__name__}. recall_rl.load() opens any algorithm."
    )
