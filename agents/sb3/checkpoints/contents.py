"""What a checkpoint holds, in one form whether Recall or SB3 wrote it."""

import contextlib
import difflib
import warnings
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from recall_rl.agents.checkpoints.archive import read_tree, reader_of
from recall_rl.agents.checkpoints.classes import OWN, find_class, package_of
from recall_rl.agents.checkpoints.errors import CheckpointError, NeedsCode
from recall_rl.agents.checkpoints.generators import set_global_generators
from recall_rl.agents.checkpoints.manifest import MODEL_FORMAT, Source
from recall_rl.agents.checkpoints.trees import TreeReader
from recall_rl.agents.sb3.checkpoints import additions, modules, providers, sb3_zips
from recall_rl.agents.sb3.checkpoints.modules import POLICY, SPACES, attribute_of
from recall_rl.agents.sb3.checkpoints.normalizers import VEC_NORMALIZE
from recall_rl.agents.sb3.checkpoints.providers import ENTRY, PROVIDERS, STRENGTH, is_stock
from recall_rl.base.arguments import check_integer, unknown_name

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


def read_states(source: Source, only: Container[str] | None = None) -> list[dict[str, Any]]:
    """By name, the states of the model's modules and of its env's, and the notes on its policy."""
    if (manifest := source.manifest) is None:  # SB3 wrote it, and only the policy and the providers have names
        held = sb3_zips.unpickled(source.json("data").get(ENTRY), ENTRY)
        own, statistics = (providers.held_part(held, name, spend=source.spend) for name in ("modules", "vec_normalize"))
        own, outer, notes = own | {POLICY: sb3_zips.read_state(source, "policy.pth")}, {}, dict[str, Any]()
    else:
        tables = manifest["modules"], manifest.get("env_modules", {})
        own, outer = ({n: read_tree(source, one[n]) for n in one if only is None or n in only} for one in tables)
        is_model = manifest["format"] == MODEL_FORMAT
        notes, statistics = read_tree(source, "state.json", "policy", "vec_normalize") if is_model else ({}, {})
    return [own, outer | ({VEC_NORMALIZE: statistics} if statistics else {}), modules.policy_notes(notes)]


class Contents:
    """The model's class and what it is built from, with whatever the request replaces."""

    def __init__(self, source: Source, request: Request) -> None:
        self.source, self.request = source, request
        self.options: dict[str, Any] = {"custom_objects": request.custom_objects, "trusted": request.trusted}
        self.attributes: dict[str, Any] = {}
        self.objects: dict[str, Any] = {}  # of each attribute that needs code, its state or None
        self.run: dict[str, Any] | None = None
        self.settings, self.shape = self._from_recall(source.manifest) if source.manifest else self._from_sb3()
        check_integer("n_envs", self.shape["n_envs"], 1)  # a fault shows now, and not in `learn`
        for name in self.attributes | self.objects:
            if name in modules.COUNTS:
                check_integer(name, self.attributes[name], 0)
            if not modules.is_counter(name) and additions.is_behaviour(self.algorithm, name):
                raise CheckpointError(f"its entry {name!r} would replace a part of {self.algorithm.__name__}")
        for values in () if "tensorboard_log" in request.custom_objects else (self.settings, self.attributes):
            values.pop("tensorboard_log", None)  # a file does not choose where anything is written

    def apply_keywords(self) -> None:
        """As in SB3, a keyword of `load` replaces what the file has under that name. A misspelt one is refused."""
        for name, value in self.request.overrides.items():
            if name in self.known:
                self.settings[name] = value
            elif name in self.shape:
                self.shape[name] = check_integer(name, value, 1) if name == "n_envs" else value
            elif modules.is_counter(name) or name in self.attributes | self.objects:
                self.attributes[name] = value
            else:
                kind = f"argument of load, or setting of {self.algorithm.__name__},"
                raise TypeError(unknown_name(kind, name, [*self.known, "env", "n_envs", "custom_objects", "trusted"]))
        # SB3's users pass the same custom_objects to every algorithm, so only a near miss is worth a word.
        for name in self.request.custom_objects.keys() - {*self.known, *modules.DERIVED, "policy_class"}:
            for near in difflib.get_close_matches(str(name), self.known, 1, 0.9):
                warnings.warn(f"custom_objects has the unknown key {name!r}. Did you mean {near!r}?", stacklevel=4)

    def _choose(self, saved: type[BaseAlgorithm]) -> None:
        """The more specific of the class that was saved and the one whose `load` was called."""
        asked = self.request.algorithm or saved
        if not issubclass(saved, asked) and not issubclass(asked, saved):
            name = f"{package_of(saved)}.{saved.__name__}"
            raise CheckpointError(f"it holds a {name}, not a {asked.__name__}. recall_rl.load() opens any algorithm.")
        self.algorithm: Any = saved if issubclass(saved, asked) else asked
        self.is_stock = is_stock(self.algorithm)
        self.known = [*modules.setting_names(self.algorithm), *(providers.SETTINGS if self.is_stock else ())]

    def _from_sb3(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The settings and the shape, which is the spaces and `n_envs`."""
        request, wrapper = self.request, self.request.wrapper
        given = {attribute_of(name): value for name, value in {**request.custom_objects, **request.overrides}.items()}
        data = sb3_zips.read_data(self.source, given, request.trusted)
        self._choose(data.pop("algorithm", None) or find_class(sb3_zips.guess_algorithm(data), "algorithm"))
        if (held := data.pop(ENTRY, None)) is not None and not (request.only_acts or wrapper or PROVIDERS in given):
            wrapper = providers.held_part(held, "settings", spend=self.source.spend, **self.options)
            if not wrapper:
                raise CheckpointError("its reward providers were not saved whole. Give the env a RewardWrapper.")
        settings = {name: wrapper[name] for name in self.known if name in wrapper}
        settings |= {name: data.pop(attribute_of(name)) for name in self.known if attribute_of(name) in data}
        shape = {name: data.pop(name) for name in (*SPACES, "n_envs")}
        self.attributes = {name: value for name, value in data.items() if not name.startswith(modules.RUN_PREFIX)}
        return settings, shape

    def _from_recall(self, manifest: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        if manifest["format"] != MODEL_FORMAT:
            raise CheckpointError("it holds a policy alone. Open it with the policy class's load().")
        source, request, custom, asked = self.source, self.request, self.request.custom_objects, self.request.algorithm
        name, saved = manifest["base_algorithm" if request.only_acts else "algorithm"], custom.get("algorithm")
        if asked is not None and package_of(asked) != OWN and name.partition(":")[2] == asked.__qualname__:
            saved = saved or asked  # the caller's own class, wherever it now lives
        self._choose(saved := saved or request.find_algorithm(name, "algorithm", request.trusted))
        settings = self._read_settings(manifest, reader := reader_of(source, "recall", **self.options))
        if isinstance(alias := settings.get("policy"), str):
            settings["policy"] = saved.policy_aliases[alias]
        if not request.only_acts:
            state = read_tree(source, "state.json", device=request.device, **self.options)
            self.objects = state.get("objects", {})
            self.attributes = state["counters"] | state["attributes"] | self._trusted(*self.objects)
            self.attributes |= {name: custom[name] for name in {*state["attributes"], *self.objects} & {*custom}}
            run = read_tree(source, "run.json", device=request.device)
            set_global_generators(run["generators"])  # as a check. `load_model` puts the present ones back.
            episodes = run["episodes"] if is_stock(saved) == self.is_stock else None  # they keep memory differently
            self.run = {"generators": run["generators"], "action_space": run["action_space"], "episodes": episodes}
        shape = {name: custom[name] if name in custom else reader.read(manifest[name]) for name in (*SPACES, "n_envs")}
        return settings, shape

    def _read_settings(self, manifest: dict[str, Any], reader: TreeReader) -> dict[str, Any]:
        """What the caller replaces is not even read, since it may need code."""
        request, nodes, custom = self.request, manifest["settings"], self.request.custom_objects
        settings = dict(request.wrapper) if self.is_stock else {}  # just the providers that its user has listed
        settings |= {name: custom[name] for name in self.known if name in custom}
        skipped = {*settings, *request.overrides, *(() if self.is_stock else providers.WRAPPER_OPTIONS)}
        if request.only_acts:
            skipped |= nodes.keys() - _ACTING_SETTINGS if "policy" in nodes else {PROVIDERS, "cloning", "loss_terms"}
        for name in sorted(nodes.keys() - skipped - {*self.known}):
            warnings.warn(f"{self.source.name} has the setting {name!r}, which is unknown and ignored", stacklevel=6)
        for name in [name for name in self.known if name in nodes and name not in skipped]:
            try:
                settings[name] = reader.read(nodes[name], name)
            except NeedsCode as error:
                settings |= self._trusted(name)
                if name not in settings:
                    can_trust = not request.trusted and attribute_of(name) in self.source.json("data")
                    raise NeedsCode(f"{error}{' Or use trusted=True.' * can_trust}") from None
        # SAC's memory follows a new learning_rate too. A function in custom_objects is the old schedule, passed again.
        rate = request.overrides.get("learning_rate", None if callable(rate := custom.get("learning_rate")) else rate)
        if rate not in (None, nodes.get("learning_rate")) and "core_learning_rate" in settings.keys() - custom.keys():
            settings["core_learning_rate"] = None
        if self.is_stock and nodes.get(PROVIDERS) and "revision" not in manifest:  # 0.1.0 had neither option
            settings = dict.fromkeys(providers.WRAPPER_OPTIONS, False) | settings
            settings["rescore"] &= not manifest["replay_buffer"]  # whose rewards hold the bonuses
        if not self.is_stock and request.wrapper and PROVIDERS in settings.keys() - custom.keys():
            replaced = manifest.get("in_wrapper", ())  # by the new wrapper's. Recall's models may have others too.
            others = [one for one in settings[PROVIDERS] or () if one.name not in replaced]
            settings[PROVIDERS] = list({one.name: one for one in (*others, *request.wrapper[PROVIDERS])}.values())
            if replaced or request.wrapper[STRENGTH] != 1:
                settings[STRENGTH] = request.wrapper[STRENGTH]
        return settings

    def _trusted(self, *names: str) -> dict[str, Any]:
        """If the caller trusts the file, those of the names that its `data` has a working pickle of."""
        found: dict[str, Any] = {}
        for name in names if self.request.trusted else ():
            with contextlib.suppress(Exception):
                found[name] = sb3_zips.unpickled(self.source.json("data")[attribute_of(name)], name, trusted=True)
        return found
