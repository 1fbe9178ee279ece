"""Weights without the run: a policy's own file, `init_path`, and SB3's `get_parameters` and `set_parameters`."""

import contextlib
import warnings
from collections import OrderedDict
from copy import deepcopy
from operator import attrgetter
from typing import Any, Self

import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.utils import ConstantSchedule, get_device
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from recall_rl.agents.checkpoints import transfer
from recall_rl.agents.checkpoints.archive import drafting, read_tree, reader_of
from recall_rl.agents.checkpoints.classes import OWN, find_class, name_of, package_of
from recall_rl.agents.checkpoints.errors import CheckpointError
from recall_rl.agents.checkpoints.generators import generators_kept
from recall_rl.agents.checkpoints.manifest import MANIFEST, POLICY_FORMAT, Location, open_zip
from recall_rl.agents.checkpoints.states import check_finite, misfits, restore, state_of
from recall_rl.agents.networks.encoder import Encoder
from recall_rl.agents.sb3.checkpoints import carried, contents, modules, providers, sb3_zips
from recall_rl.agents.sb3.checkpoints.normalizers import OBSERVED, VEC_NORMALIZE
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.changes import describe_changes, parts_of
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.wrappers.vector.fitting import fit_spaces
from recall_rl.wrappers.vectorize import vectorize


class SavablePolicy:
    """A mixin that goes before SB3's policy class. It notes the constructor's arguments, so none can be forgotten."""

    _constructed_with: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        policy, leading = super().__new__(cls), (*modules.SPACES, "lr_schedule")
        keywords = dict(zip(leading, args, strict=False)) | kwargs
        keywords.pop("lr_schedule", None)
        vars(policy)["_constructed_with"] = {"positional": list(args[len(leading) :]), "keywords": keywords}
        return policy

    def save(self: Any, path: Location) -> None:
        """The policy alone, without its optimiser or any VecNormalize. As safe as `model.save`."""
        with drafting(path) as draft:
            check_finite(modules.POLICY, state := self.state_dict(), self)
            fields = {"policy": name_of(type(self)), "arguments": self._constructed_with}
            table = {modules.POLICY: draft.add_tree("modules/0", state, modules.POLICY)}
            draft.add_manifest(POLICY_FORMAT, fields | {"notes": modules.policy_notes(vars(self)), "modules": table})

    @classmethod
    def load(
        cls, path: Location, device: torch.device | str = "auto", *, custom_objects: dict[str, Any] | None = None
    ) -> Self:
        device = get_device(device)
        with open_zip(path) as source, source.blamed(), generators_kept():
            manifest = source.manifest
            if manifest is None or manifest["format"] != POLICY_FORMAT:
                raise CheckpointError("it holds a whole model. Use recall_rl.load(path).policy.")
            is_this = name_of(cls) == manifest["policy"] or package_of(cls) != OWN
            saved = cls if is_this else find_class(manifest["policy"], "policy")
            arguments = read_tree(source, MANIFEST, "arguments", custom_objects=custom_objects or {})[0]
            spaces = [arguments["keywords"].pop(name) for name in modules.SPACES]
            policy: Any = saved(*spaces, ConstantSchedule(0.0), *arguments["positional"], **arguments["keywords"])
            restore(modules.POLICY, policy, read_tree(source, manifest["modules"][modules.POLICY]))
            vars(policy).update(modules.policy_notes(manifest["notes"]))
            if getattr(policy, "use_sde", False):
                policy.reset_noise()
            return policy.to(device)


def arranged_for(init_path: Location | None, env: Any) -> Any:
    """`env` with its Dict parts in the order that the file's weights read them. Call before the policy is built."""
    if init_path is None or not (saved := spaces_in(init_path)):
        return env
    providers.match_order(env, *saved)
    return fit_spaces(vectorize(env), *saved)


def initialize(model: Any, init_path: Location | None) -> None:
    """Optimisers, counters and reward statistics stay new. Only the policy has to fit."""
    if init_path is None:
        return
    own = {name: one for name, one in modules.own_modules(model).items() if isinstance(one, torch.nn.Module)}
    with open_zip(init_path) as source, source.blamed("as init_path, it does not fit this model and its env"):
        states, env_states, notes = contents.read_states(source, [*own, OBSERVED])
        if (saved := spaces_in(init_path)) is not None:
            states = _carried_over(model, own, states, saved)
        for name, module in [(name, module) for name, module in own.items() if list(module.parameters())]:
            if not (problems := _problems(module, states[name]) if name in states else "the file has no such module"):
                restore(name, module, states[name])
            elif name == modules.POLICY:
                remedy = "Give this one the same network, images and slots' rows, or start without init_path."
                raise CheckpointError(f"as init_path, its policy does not fit this model's: {problems}. {remedy}")
            else:
                warnings.warn(f"{name!r} starts fresh, as init_path={init_path} does not fit: {problems}", stacklevel=3)
        vars(model.policy).update(notes)
        if (statistics := env_states.pop(VEC_NORMALIZE, None)) and statistics["observations"]:
            statistics["settings"] |= {"training": True, "norm_reward": False}
            model.env = carried.normalized(model.env, statistics)
            model._vec_normalize_env = unwrap_vec_normalize(model.env)
            env_states[VEC_NORMALIZE] = statistics | {"returns": None}
        carried.hand_over(env_states, model.env)  # the weights mean nothing without them


def changes_from(init_path: Location, observation_space: spaces.Space, action_space: spaces.Space) -> list[str]:
    """What is kept, added and dropped of the file's observation and action."""
    pairs = zip(("observation", "action"), spaces_in(init_path) or (), (observation_space, action_space), strict=False)
    with open_zip(init_path) as source, source.blamed("as init_path, it does not fit this model and its env"):
        return [line for pair in pairs if (line := describe_changes(*pair))]


def _carried_over(model: Any, own: dict[str, Any], states: dict[str, Any], saved: list[spaces.Space]) -> dict[str, Any]:
    """The states for the model's spaces, if its modules say how their tensors are laid out."""
    present = [model.observation_space, model.action_space]
    encoder = next((one for one in model.policy.modules() if isinstance(one, Encoder)), None)
    if encoder is None or modules.POLICY not in states:
        return states
    seen = parts_of(saved[0], present[0])
    old, new = transfer.labels_of(saved, present, encoder.image_features(seen[0] | seen[1]))
    privileged = next((one for key, one in states[modules.POLICY].items() if key.startswith("privileged_enc")), None)
    sizes = 0 if privileged is None else privileged.shape[-1], getattr(model.policy, "privileged_size", 0)
    old["P"], new["P"] = (list[Any](range(size)) for size in sizes)
    for pair in zip(("observation", "action"), saved, present, strict=True):
        describe_changes(*pair)  # which refuses if nothing fits
    axes = {name: getattr(own[name], "axes", {}) for name in own.keys() & states.keys()} if old != new else {}
    return states | {key: transfer.carry_over(states[key], state_of(own[key]), axes[key], old, new) for key in axes}


def _problems(module: torch.nn.Module, state: dict[str, Any]) -> str:
    """A module may convert a state of another form as it loads, so a copy of it gets a try."""
    if problems := misfits(module, state):
        with contextlib.suppress(CheckpointError):
            restore("", deepcopy(module), state)
            return ""
    return problems


def noted(model: BaseAlgorithm, parameters: dict[str, Any]) -> dict[str, Any]:
    """With the order of the spaces' parts as an attribute, which `torch.save` and its safe `load` keep."""
    vars(parameters := OrderedDict(parameters))["order"] = _order(model.observation_space, model.action_space)
    return parameters


def checked(model: BaseAlgorithm, given: Any, device: torch.device | str) -> dict[str, Any]:
    """For SB3's `set_parameters`. An optimiser whose groups differ, as with another learning rate, stays as it is."""
    own, is_dict = _order(model.observation_space, model.action_space), isinstance(given, dict)
    order = getattr(given, "order", own) if is_dict else _order(*saved) if (saved := spaces_in(given)) else own
    for here, there in zip(own, order, strict=True):
        if here != there and sorted(here) == sorted(there):
            problem = f"These parameters are for Dict parts in the order {there}, and this model has {here}."
            raise ValueError(f"{problem} Use load() or init_path=, which match the parts by name.")
    parameters: dict[str, Any] = (
        dict(given) if is_dict else load_from_zip_file(given, load_data=False, device=device)[1]
    )
    for name in parameters.keys() & model._get_torch_save_params()[0]:
        if _groups(parameters[name]) != _groups(present := attrgetter(name)(model).state_dict()):
            parameters[name] = present
    return parameters


def spaces_in(path: Location) -> list[spaces.Space] | None:
    with open_zip(path) as source, source.blamed(), contextlib.suppress(CheckpointError):  # only code can read some
        if (manifest := source.manifest) is None:
            return [sb3_zips.unpickled(source.json("data")[name], name) for name in modules.SPACES]
        fields = manifest["arguments"]["keywords"] if "arguments" in manifest else manifest  # of a policy's file
        return reader_of(source, "recall").read([fields[name] for name in modules.SPACES])
    return None


def _order(observation_space: spaces.Space, action_space: spaces.Space) -> list[list[str]]:
    return [list(ObservationSpec(observation_space).sensors), list(ActionSpec(action_space).parts)]


def _groups(state: dict[str, Any]) -> list[tuple[int, float]]:
    return [(len(group["params"]), group.get("lr_share", 1)) for group in state.get("param_groups", ())]
