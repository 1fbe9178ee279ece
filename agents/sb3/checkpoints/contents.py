"""What a checkpoint holds, in one form whether Recall or SB3 wrote it."""

import difflib
import warnings
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm

from recall_rl.agents.checkpoints.archive import read_tree, reader_of
from recall_rl.agents.checkpoints.classes import OWN, find_class, package_of
from recall_rl.agents.checkpoints.errors import Refusal
from recall_rl.agents.checkpoints.manifest import MANIFEST, MODEL_FORMAT, Source
from recall_rl.agents.sb3.checkpoints import attributes, providers
from recall_rl.agents.sb3.checkpoints.attributes import SPACES, attribute_of, is_counter, setting_names
from recall_rl.agents.sb3.checkpoints.data import guess_algorithm, read_data, read_entries, unpickled
from recall_rl.agents.sb3.checkpoints.gym_statistics import OBSERVED
from recall_rl.agents.sb3.checkpoints.modules import POLICY
from recall_rl.agents.sb3.checkpoints.old_releases import read_state
from recall_rl.agents.sb3.checkpoints.providers import ENTRY, PROVIDER_SETTINGS, PROVIDERS, STRENGTH, is_stock
from recall_rl.base.arguments import check_integer, unknown_name

# Acting needs only these of a model with an SB3 policy. The others may hold demonstrations, or need code.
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
    wrapper: Mapping[str, Any] = field(default_factory=dict)  # the settings of the env's RewardWrapper
    find_algorithm: Callable[[str, str, bool], type[BaseAlgorithm]] = find_class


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
    modules: dict[str, Any] = field(default_factory=dict)  # their states
    env_modules: dict[str, Any] = field(default_factory=dict)


def read_contents(source: Source, request: Request) -> Contents:
    custom = dict(request.custom_objects)
    if policy := custom.get("policy_class", custom.get("policy")):  # one thing with two names
        custom |= {"policy": policy, "policy_class": policy}
    if source.manifest is None:
        return _from_sb3(source, request, custom)
    if source.manifest["format"] != MODEL_FORMAT:
        raise Refusal("it holds a policy alone. Open it with the policy class's load().")
    return _from_recall(source, source.manifest, request, custom)


def read_spaces(source: Source) -> list[spaces.Space]:
    if source.manifest is None:
        return read_entries(source, *SPACES)
    if source.manifest["format"] == MODEL_FORMAT:
        return read_tree(source, MANIFEST, *SPACES)
    return [reader_of(source, "recall").read(source.manifest["arguments"]["keywords"][name]) for name in SPACES]


def read_modules(source: Source, only: Container[str] | None = None, table: str = "modules") -> dict[str, Any]:
    """States by name. Of a zip that SB3 wrote, only the policy and the providers have names."""
    entries = source.manifest[table] if source.manifest else {POLICY: "policy.pth"}
    states = {name: read_state(source, entry) for name, entry in entries.items() if only is None or name in only}
    (held,) = [None] if source.manifest else read_entries(source, ENTRY)
    return states | (providers.held_part(held, "modules", spend=source.spend) or {})


def apply_keywords(contents: Contents, request: Request) -> None:
    """As in SB3, a keyword of `load` replaces what the file has under that name. A misspelt one is refused."""
    known = _known(contents.algorithm)
    if "tensorboard_log" not in request.custom_objects:  # a file does not choose where anything is written
        contents.settings.pop("tensorboard_log", None)
        contents.attributes.pop("tensorboard_log", None)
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
    for name in request.custom_objects.keys() - {*known, *attributes.DERIVED, "policy_class"}:
        if nearest := difflib.get_close_matches(str(name), known, 1, 0.9):
            warnings.warn(f"custom_objects has the unknown key {name!r}. Did you mean {nearest[0]!r}?", stacklevel=4)


def _known(algorithm: type) -> list[str]:
    return [*setting_names(algorithm), *(PROVIDER_SETTINGS if is_stock(algorithm) else ())]


def _from_recall(source: Source, manifest: dict[str, Any], request: Request, custom: dict[str, Any]) -> Contents:
    name, asked = manifest["base_algorithm" if request.only_acts else "algorithm"], request.algorithm
    if asked is not None and package_of(asked) != OWN and name.partition(":")[2] == asked.__qualname__:
        custom.setdefault("algorithm", asked)  # the caller's own class, wherever it now lives
    saved = custom.get("algorithm") or request.find_algorithm(name, "algorithm", request.trusted)
    algorithm = _choose(saved, asked)

    options = {"custom_objects": custom, "trusted": request.trusted}
    reader, known, nodes = reader_of(source, "recall", **options), _known(algorithm), manifest["settings"]
    settings = dict(request.wrapper) if is_stock(algorithm) else {}  # just the providers that its user has listed
    settings |= {name: custom[name] for name in known if name in custom}
    skipped = {*settings, *request.overrides, *(() if is_stock(algorithm) else providers.WRAPPER_OPTIONS)}
    if request.only_acts:
        skipped |= nodes.keys() - _ACTING_SETTINGS if "policy" in nodes else {PROVIDERS, "cloning", "loss_terms"}
    for name in [name for name in nodes if name not in skipped]:
        if name not in known:
            warnings.warn(f"{source.name} has the setting {name!r}, which is unknown and ignored", stacklevel=5)
            continue
        try:
            settings[name] = reader.read(nodes[name], name)
        except Refusal as refusal:
            if not request.trusted and attribute_of(name) in source.json("data"):
                raise Refusal(f"{refusal} Or use trusted=True.") from None
            if not (request.trusted and (found := unpickled(source, [name]))):
                raise
            settings |= found
    _follow_new_rate(settings, nodes.get("learning_rate"), request)
    if not is_stock(algorithm):
        _add_wrappers_providers(settings, manifest.get("in_wrapper", ()), request)
    elif nodes.get(PROVIDERS) and "revision" not in manifest:  # 0.1.0 had neither option
        settings = dict.fromkeys(providers.WRAPPER_OPTIONS, False) | settings
        settings["rescore"] &= not manifest["replay_buffer"]  # whose rewards hold the bonuses
    if isinstance(alias := settings.get("policy"), str):
        settings["policy"] = saved.policy_aliases[alias]
    spaces = {name: custom[name] if name in custom else reader.read(manifest[name]) for name in SPACES}
    contents = Contents(algorithm, spaces | {"n_envs": manifest["n_envs"]}, settings)

    reader, state = reader_of(source, "state", device=request.device, **options), source.json("state.json")
    contents.policy_notes, contents.statistics = reader.read([state["policy"], state["vec_normalize"]])
    contents.modules = read_modules(source, [POLICY] if request.only_acts else None)
    contents.env_modules = read_modules(source, [OBSERVED] if request.only_acts else None, "env_modules")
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
    held, known = data.pop(ENTRY, None), _known(algorithm)
    if held is not None and not (request.only_acts or request.wrapper or PROVIDERS in given):
        options = {"spend": source.spend, "custom_objects": custom, "trusted": request.trusted}
        if (stored := providers.held_part(held, "settings", **options)) is None:
            raise Refusal("its reward providers were not saved whole. Give the env a RewardWrapper with them.")
        settings |= {name: value for name, value in stored.items() if name in known}
    settings |= {name: value for name, value in request.wrapper.items() if name in known}
    settings |= {name: data.pop(name) for name in PROVIDER_SETTINGS if name in data}  # the caller's
    shape = {name: data.pop(name) for name in (*SPACES, "n_envs")}
    others = {name: value for name, value in data.items() if not name.startswith(attributes.RUN_PREFIX)}
    statistics = providers.held_part(held, "vec_normalize", spend=source.spend)
    return Contents(algorithm, shape, settings, others, statistics=statistics, modules=read_modules(source))


def _add_wrappers_providers(settings: dict[str, Any], in_wrapper: Container[str], request: Request) -> None:
    """They replace those of the saved model's wrapper. Recall's models may have others besides."""
    if request.wrapper and PROVIDERS in settings.keys() - request.custom_objects.keys():
        others = [one for one in settings[PROVIDERS] or () if one.name not in in_wrapper]
        settings[PROVIDERS] = list({one.name: one for one in (*others, *request.wrapper[PROVIDERS])}.values())
        if in_wrapper or request.wrapper[STRENGTH] != 1:
            settings[STRENGTH] = request.wrapper[STRENGTH]


def _follow_new_rate(settings: dict[str, Any], stored: object, request: Request) -> None:
    """SAC's memory follows a new learning_rate too. A function in custom_objects is the old schedule, passed again."""
    custom = request.custom_objects
    rate = request.overrides.get("learning_rate", None if callable(rate := custom.get("learning_rate")) else rate)
    if rate not in (None, stored) and "core_learning_rate" in settings.keys() - custom.keys():
        settings["core_learning_rate"] = None


def _choose(saved: type[BaseAlgorithm], asked: type[BaseAlgorithm] | None) -> type[BaseAlgorithm]:
    """The more specific of the class that was saved and the one whose `load` was called."""
    if asked is None or issubclass(saved, asked):
        return saved
    if issubclass(asked, saved):
        return asked
    name = f"{package_of(saved)}.{saved.__name__}"
    raise Refusal(f"it holds a {name}, not a {asked.__name__}. recall_rl.load() opens any algorithm.")
