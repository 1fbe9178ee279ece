"""What a checkpoint holds, in one form whether Recall or SB3 wrote it."""

import contextlib
import warnings
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from recall_rl.agents.checkpoints.archive import read_tree, reader_of
from recall_rl.agents.checkpoints.classes import OWN, find_class, package_of
from recall_rl.agents.checkpoints.errors import CheckpointError, NeedsCode
from recall_rl.agents.checkpoints.manifest import MODEL_FORMAT, Source
from recall_rl.agents.sb3.checkpoints import modules, providers, sb3_zips
from recall_rl.agents.sb3.checkpoints.modules import POLICY, SPACES, attribute_of
from recall_rl.agents.sb3.checkpoints.normalizers import VEC_NORMALIZE
from recall_rl.agents.sb3.checkpoints.providers import ENTRY, PROVIDERS, STRENGTH, is_stock

# Acting needs only these of a model with an SB3 policy. The others may hold demonstrations, or need code.
_ACTING_SETTINGS = "policy", "policy_kwargs", "use_sde", "use_kernels", "target_entropy", "ent_coef"


@dataclass
class Request:
    """The arguments of `load`."""

    algorithm: type[BaseAlgorithm] | None  # the class whose `load` was called
    device: torch.device | str
    custom_objects: Mapping[str, Any]
    trusted: bool
    overrides: Mapping[str, Any] = field(default_factory=dict)
    only_acts: bool = False
    shows_system: bool = False
    wrapper: Mapping[str, Any] = field(default_factory=dict)  # the settings of the env's RewardWrapper
    find_algorithm: Callable[[str, str, bool], type[BaseAlgorithm]] = find_class

    def options(self) -> dict[str, Any]:
        """For a `TreeReader`."""
        return {"custom_objects": self.custom_objects, "trusted": self.trusted}


@dataclass
class Contents:
    algorithm: type[BaseAlgorithm]
    shape: dict[str, Any]  # the spaces, and n_envs
    settings: dict[str, Any]
    attributes: dict[str, Any] = field(default_factory=dict)
    objects: dict[str, Any] = field(default_factory=dict)  # of each attribute that needs code, its state or None
    run: dict[str, Any] | None = None


class States(NamedTuple):
    modules: dict[str, Any]
    env_modules: dict[str, Any]
    policy_notes: dict[str, Any]


def read_states(source: Source, only: Container[str] | None = None) -> States:
    """By their modules' names. Of a zip that SB3 wrote, only the policy and the providers have names."""
    if (manifest := source.manifest) is None:
        held = sb3_zips.unpickled(source.json("data").get(ENTRY), ENTRY)
        own, statistics = (providers.held_part(held, name, spend=source.spend) for name in ("modules", "vec_normalize"))
        own, outer, notes = own | {POLICY: sb3_zips.read_state(source, "policy.pth")}, {}, {}
    else:
        tables = manifest["modules"], manifest.get("env_modules", {})
        own, outer = ({n: read_tree(source, one[n]) for n in one if only is None or n in only} for one in tables)
        is_model = manifest["format"] == MODEL_FORMAT
        notes, statistics = read_tree(source, "state.json", "policy", "vec_normalize") if is_model else ({}, None)
    return States(own, outer | ({VEC_NORMALIZE: statistics} if statistics else {}), modules.policy_notes(notes))


def known_settings(algorithm: type) -> list[str]:
    return [*modules.setting_names(algorithm), *(providers.SETTINGS if is_stock(algorithm) else ())]


def from_recall(source: Source, manifest: dict[str, Any], request: Request) -> Contents:
    if manifest["format"] != MODEL_FORMAT:
        raise CheckpointError("it holds a policy alone. Open it with the policy class's load().")
    custom, asked = request.custom_objects, request.algorithm
    name, saved = manifest["base_algorithm" if request.only_acts else "algorithm"], custom.get("algorithm")
    if asked is not None and package_of(asked) != OWN and name.partition(":")[2] == asked.__qualname__:
        saved = saved or asked  # the caller's own class, wherever it now lives
    saved = saved or request.find_algorithm(name, "algorithm", request.trusted)
    algorithm, reader = _choose(saved, asked), reader_of(source, "recall", **request.options())
    settings = _read_settings(source, manifest, algorithm, request)
    if isinstance(alias := settings.get("policy"), str):
        settings["policy"] = saved.policy_aliases[alias]
    shape = {name: custom[name] if name in custom else reader.read(manifest[name]) for name in SPACES}
    contents = Contents(algorithm, shape | {"n_envs": manifest["n_envs"]}, settings)
    if not request.only_acts:
        state = read_tree(source, "state.json", device=request.device, **request.options())
        contents.objects = objects = state.get("objects", {})
        found = state["counters"] | state["attributes"] | _trusted(source, request, *objects)
        contents.attributes = found | {name: custom[name] for name in {*state["attributes"], *objects} & {*custom}}
        run = read_tree(source, "run.json", device=request.device)
        episodes = run["episodes"] if is_stock(saved) == is_stock(algorithm) else None  # they keep memory differently
        contents.run = {"generators": run["generators"], "action_space": run["action_space"], "episodes": episodes}
    return contents


def _read_settings(source: Source, manifest: dict[str, Any], algorithm: type, request: Request) -> dict[str, Any]:
    """What the caller replaces is not even read, since it may need code."""
    known, nodes, custom = known_settings(algorithm), manifest["settings"], request.custom_objects
    settings = dict(request.wrapper) if is_stock(algorithm) else {}  # just the providers that its user has listed
    settings |= {name: custom[name] for name in known if name in custom}
    skipped = {*settings, *request.overrides, *(() if is_stock(algorithm) else providers.WRAPPER_OPTIONS)}
    if request.only_acts:
        skipped |= nodes.keys() - _ACTING_SETTINGS if "policy" in nodes else {PROVIDERS, "cloning", "loss_terms"}
    reader = reader_of(source, "recall", **request.options())
    for name in [name for name in nodes if name not in skipped]:
        try:
            if name in known:
                settings[name] = reader.read(nodes[name], name)
            else:
                warnings.warn(f"{source.name} has the setting {name!r}, which is unknown and ignored", stacklevel=5)
        except NeedsCode as error:
            settings |= _trusted(source, request, name)
            if name not in settings:
                can_trust = not request.trusted and attribute_of(name) in source.json("data")
                raise NeedsCode(f"{error}{' Or use trusted=True.' * can_trust}") from None
    # SAC's memory follows a new learning_rate too. A function in custom_objects is the old schedule, passed again.
    rate = request.overrides.get("learning_rate", None if callable(rate := custom.get("learning_rate")) else rate)
    if rate not in (None, nodes.get("learning_rate")) and "core_learning_rate" in settings.keys() - custom.keys():
        settings["core_learning_rate"] = None
    if is_stock(algorithm) and nodes.get(PROVIDERS) and "revision" not in manifest:  # 0.1.0 had neither option
        settings = dict.fromkeys(providers.WRAPPER_OPTIONS, False) | settings
        settings["rescore"] &= not manifest["replay_buffer"]  # whose rewards hold the bonuses
    if not is_stock(algorithm) and request.wrapper and PROVIDERS in settings.keys() - custom.keys():
        replaced = manifest.get("in_wrapper", ())  # by those of the new wrapper. Recall's models may have others too.
        others = [one for one in settings[PROVIDERS] or () if one.name not in replaced]
        settings[PROVIDERS] = list({one.name: one for one in (*others, *request.wrapper[PROVIDERS])}.values())
        if replaced or request.wrapper[STRENGTH] != 1:
            settings[STRENGTH] = request.wrapper[STRENGTH]
    return settings


def _trusted(source: Source, request: Request, *names: str) -> dict[str, Any]:
    """If the caller trusts the file, those of the names that its `data` has a working pickle of."""
    found: dict[str, Any] = {}
    for name in names if request.trusted else ():
        with contextlib.suppress(Exception):
            found[name] = sb3_zips.unpickled(source.json("data")[attribute_of(name)], name, trusted=True)
    return found


def from_sb3(source: Source, request: Request) -> Contents:
    given = {attribute_of(name): value for name, value in {**request.custom_objects, **request.overrides}.items()}
    data = sb3_zips.read_data(source, given, request.trusted)
    saved = data.pop("algorithm", None) or find_class(sb3_zips.guess_algorithm(data), "algorithm")
    algorithm, held, wrapper = _choose(saved, request.algorithm), data.pop(ENTRY, None), request.wrapper
    if held is not None and not (request.only_acts or wrapper or PROVIDERS in given):
        wrapper = providers.held_part(held, "settings", spend=source.spend, **request.options())
        if not wrapper:
            raise CheckpointError("its reward providers were not saved whole. Give the env a RewardWrapper with them.")
    known = known_settings(algorithm)
    settings = {name: wrapper[name] for name in known if name in wrapper}
    settings |= {name: data.pop(attribute_of(name)) for name in known if attribute_of(name) in data}
    shape = {name: data.pop(name) for name in (*SPACES, "n_envs")}
    return Contents(algorithm, shape, settings, {n: data[n] for n in data if not n.startswith(modules.RUN_PREFIX)})


def _choose(saved: type[BaseAlgorithm], asked: type[BaseAlgorithm] | None) -> type[BaseAlgorithm]:
    """The more specific of the class that was saved and the one whose `load` was called."""
    if asked is None or issubclass(saved, asked):
        return saved
    if issubclass(asked, saved):
        return asked
    name = f"{package_of(saved)}.{saved.__name__}"
    raise CheckpointError(f"it holds a {name}, not a {asked.__name__}. recall_rl.load() opens any algorithm.")
