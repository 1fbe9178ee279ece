"""Weights without the run: `init_path`, and SB3's `get_parameters` and `set_parameters`."""

import contextlib
import warnings
from collections import OrderedDict
from operator import attrgetter
from typing import Any, cast

import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.vec_env import VecNormalize, unwrap_vec_normalize

from recall_rl.agents.checkpoints.archive import read_tree
from recall_rl.agents.checkpoints.errors import Refusal
from recall_rl.agents.checkpoints.manifest import MODEL_FORMAT, Location, open_zip
from recall_rl.agents.checkpoints.states import misfits, restore
from recall_rl.agents.sb3.checkpoints.attributes import policy_notes
from recall_rl.agents.sb3.checkpoints.carried import Carried, hand_over, normalized
from recall_rl.agents.sb3.checkpoints.contents import read_modules, read_spaces
from recall_rl.agents.sb3.checkpoints.gym_statistics import OBSERVED
from recall_rl.agents.sb3.checkpoints.modules import POLICY, own_modules
from recall_rl.agents.sb3.checkpoints.normalization import put_statistics
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.wrappers.vector.fitting import fit_spaces
from recall_rl.wrappers.vectorize import vectorize


def arranged_for(init_path: Location | None, env: Any) -> Any:
    """`env` with its Dict parts in the order that the file's weights read them. Call before the policy is built."""
    saved = None if init_path is None else _spaces_in(init_path)
    return env if saved is None else fit_spaces(vectorize(env), *saved)


def initialize(model: BaseAlgorithm, path: Location | None) -> None:
    """`init_path`. Optimisers, counters and reward statistics stay new. Only the policy has to fit."""
    if path is None:
        return
    modules = {name: one for name, one in own_modules(model).items() if isinstance(one, torch.nn.Module)}
    modules = {name: module for name, module in modules.items() if list(module.parameters())}
    with open_zip(path) as source, source.blamed():
        states = read_modules(source, modules)
        for name, module in modules.items():
            if not (problems := misfits(module, states[name]) if name in states else "the file has no such module"):
                restore(name, module, states[name])
            elif name == POLICY:
                raise Refusal(f"as init_path, its policy does not fit this model's: {problems}")
            else:
                warnings.warn(f"{name!r} starts fresh, as init_path={path} does not fit: {problems}", stacklevel=3)
        if source.manifest is None or source.manifest["format"] != MODEL_FORMAT:
            return
        notes, statistics = read_tree(source, "state.json", "policy", "vec_normalize")
        vars(model.policy).update(policy_notes(notes))
        with source.blamed("as init_path, it does not fit this env"):  # the weights mean nothing without statistics
            if entry := source.manifest["env_modules"].get(OBSERVED):
                hand_over(Carried(modules={OBSERVED: read_tree(source, entry)}), model.env)
            if statistics is not None and statistics["observations"]:
                statistics["settings"] |= {"training": True, "norm_reward": False}
                model.env = normalized(model.get_env(), statistics)
                model._vec_normalize_env = layer = cast(VecNormalize, unwrap_vec_normalize(model.env))
                put_statistics(layer, statistics, with_returns=False)


def noted(model: BaseAlgorithm, parameters: dict[str, Any]) -> dict[str, Any]:
    """With the order of the spaces' parts as an attribute, which `torch.save` and its safe `load` keep."""
    vars(parameters := OrderedDict(parameters))["order"] = _order(model.observation_space, model.action_space)
    return parameters


def checked(model: BaseAlgorithm, given: Any, device: torch.device | str) -> dict[str, Any]:
    """For SB3's `set_parameters`. An optimiser whose groups differ, as with another learning rate, stays as it is."""
    own = _order(model.observation_space, model.action_space)
    if isinstance(given, dict):
        order, parameters = getattr(given, "order", own), dict(given)
    else:
        order = _order(*saved) if (saved := _spaces_in(given)) else own
        parameters = load_from_zip_file(given, load_data=False, device=device)[1]
    for here, there in zip(own, order, strict=True):
        if here != there and sorted(here) == sorted(there):
            raise ValueError(
                f"These parameters are for Dict parts in the order {there}, and this model has {here}. "
                "Use load() or init_path=, which match the parts by name."
            )
    for name in parameters.keys() & model._get_torch_save_params()[0]:
        optimizer = attrgetter(name)(model)
        if isinstance(optimizer, torch.optim.Optimizer) and _groups(parameters[name]) != _groups(
            optimizer.state_dict()
        ):
            parameters[name] = optimizer.state_dict()
    return parameters


def _spaces_in(path: Location) -> list[spaces.Space] | None:
    with open_zip(path) as source, source.blamed(), contextlib.suppress(Refusal):  # a space that only code can read
        return read_spaces(source)
    return None


def _order(observation_space: spaces.Space, action_space: spaces.Space) -> list[list[str]]:
    return [list(ObservationSpec(observation_space).sensors), list(ActionSpec(action_space).parts)]


def _groups(state: dict[str, Any]) -> list[tuple[int, float]]:
    return [(len(group["params"]), group.get("lr_share", 1)) for group in state["param_groups"]]
