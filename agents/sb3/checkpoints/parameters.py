"""Weights without the run: `init_path`, and SB3's `get_parameters` and `set_parameters`."""

import contextlib
import warnings
from collections import OrderedDict
from operator import attrgetter
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from recall_rl.agents.checkpoints.archive import reader_of
from recall_rl.agents.checkpoints.errors import CheckpointError
from recall_rl.agents.checkpoints.manifest import Location, open_zip
from recall_rl.agents.checkpoints.states import misfits, restore
from recall_rl.agents.sb3.checkpoints import carried, contents, modules, providers, sb3_zips
from recall_rl.agents.sb3.checkpoints.normalizers import OBSERVED, VEC_NORMALIZE
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.wrappers.vector.fitting import fit_spaces
from recall_rl.wrappers.vectorize import vectorize


def arranged_for(init_path: Location | None, env: Any) -> Any:
    """`env` with its Dict parts in the order that the file's weights read them. Call before the policy is built."""
    if init_path is None or not (saved := _spaces_in(init_path)):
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
        for name, module in [(name, module) for name, module in own.items() if list(module.parameters())]:
            if not (problems := misfits(module, states[name]) if name in states else "the file has no such module"):
                restore(name, module, states[name])
            elif name == modules.POLICY:
                raise CheckpointError(f"as init_path, its policy does not fit this model's: {problems}")
            else:
                warnings.warn(f"{name!r} starts fresh, as init_path={init_path} does not fit: {problems}", stacklevel=3)
        vars(model.policy).update(notes)
        if (statistics := env_states.pop(VEC_NORMALIZE, None)) and statistics["observations"]:
            statistics["settings"] |= {"training": True, "norm_reward": False}
            model.env = carried.normalized(model.env, statistics)
            model._vec_normalize_env = unwrap_vec_normalize(model.env)
            env_states[VEC_NORMALIZE] = statistics | {"returns": None}
        carried.hand_over(env_states, model.env)  # the weights mean nothing without them


def noted(model: BaseAlgorithm, parameters: dict[str, Any]) -> dict[str, Any]:
    """With the order of the spaces' parts as an attribute, which `torch.save` and its safe `load` keep."""
    vars(parameters := OrderedDict(parameters))["order"] = _order(model.observation_space, model.action_space)
    return parameters


def checked(model: BaseAlgorithm, given: Any, device: torch.device | str) -> dict[str, Any]:
    """For SB3's `set_parameters`. An optimiser whose groups differ, as with another learning rate, stays as it is."""
    own, is_dict = _order(model.observation_space, model.action_space), isinstance(given, dict)
    order = getattr(given, "order", own) if is_dict else _order(*saved) if (saved := _spaces_in(given)) else own
    for here, there in zip(own, order, strict=True):
        if here != there and sorted(here) == sorted(there):
            problem = f"These parameters are for Dict parts in the order {there}, and this model has {here}."
            raise ValueError(f"{problem} Use load() or init_path=, which match the parts by name.")
    parameters = dict(given) if is_dict else load_from_zip_file(given, load_data=False, device=device)[1]
    for name in parameters.keys() & model._get_torch_save_params()[0]:
        if _groups(parameters[name]) != _groups(present := attrgetter(name)(model).state_dict()):
            parameters[name] = present
    return parameters


def _spaces_in(path: Location) -> list[spaces.Space] | None:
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
