"""What a model holds and has not declared: a user's attributes and layers, and a stock algorithm's own counts."""

import contextlib
import warnings
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from torch import nn
from torch.optim import Optimizer

from recall_rl.agents.checkpoints.archive import reader_of
from recall_rl.agents.checkpoints.classes import OWN, package_of
from recall_rl.agents.checkpoints.errors import CheckpointError
from recall_rl.agents.checkpoints.manifest import Source
from recall_rl.agents.checkpoints.states import has_state, restore, state_of
from recall_rl.agents.checkpoints.trees import Layer, is_storable, leaves
from recall_rl.agents.sb3.checkpoints import modules


def added_attributes(model: BaseAlgorithm, include: set[str]) -> dict[str, Any]:
    """Those that SB3 would keep too. A private one counts only on a stock model or a user's subclass."""
    owners = [path.partition(".")[0] for paths in model._get_torch_save_params() for path in paths]
    settings = map(modules.attribute_of, modules.setting_names(type(model)))
    reserved = {*model._excluded_save_params(), *settings, *owners, *modules.SPACES, *modules.DERIVED, "n_envs"}
    reserved -= include - {"replay_buffer"}
    declared, found = set(map(id, modules.own_modules(model).values())), {}
    for name, value in vars(model).items():
        if name in reserved or name.startswith(modules.RUN_PREFIX) or is_behaviour(type(model), name):
            continue
        is_built = any(id(leaf) in declared or package_of(type(leaf)) == OWN for leaf in leaves(value))
        is_users = package_of(type(model)) != OWN and (has_state(value) or is_storable(value, name))
        if name in include or (not is_built and (is_users or not name.startswith("_"))):
            found[name] = value
    return found


def is_behaviour(algorithm: type, name: str) -> bool:
    """Whether it names a method, a property or a table of the class, which no file may replace."""
    is_plain = isinstance(getattr(algorithm, name, None), bool | int | float | str | None)
    return name != "loss" and (name.startswith("__") or not is_plain)  # scripts keep their own figures in `loss`


def state_if_any(value: Any) -> object:
    """Of an attribute that needs code. Whoever builds it again can give it this."""
    with contextlib.suppress(Exception):
        if has_state(value) and is_storable(state := state_of(value)):
            return state
    return None


def note_layers(policy: nn.Module) -> None:
    """Call on a policy that has just been built. Whatever joins it later counts as added."""
    vars(policy).setdefault("_built_parts", {*_parts(policy)})


def added_layers(model: BaseAlgorithm) -> dict[str, Any] | None:
    """Layers and parameters by their paths in the policy, and the groups that they form in each optimiser."""
    parts = _parts(model.policy)
    added = {path: part for path, part in parts.items() if path not in vars(model.policy).get("_built_parts", parts)}
    paths, groups = {id(part): path for path, part in added.items()}, {}
    for name, optimizer in _optimizers(model).items():
        found = [[paths[id(one)] for one in group["params"] if id(one) in paths] for group in optimizer.param_groups]
        groups[name] = list(filter(None, found))
    outermost = {path: part for path, part in added.items() if path.rpartition(".")[0] not in added}
    layers = {path: Layer(part) if isinstance(part, nn.Module) else part for path, part in outermost.items()}
    return {"layers": layers, "groups": groups} if layers else None


def restore_additions(source: Source, model: BaseAlgorithm, objects: dict[str, Any], options: dict[str, Any]) -> None:
    """Before the model takes its states. A layer that a subclass has added again stays."""
    for name, state in objects.items():
        try:
            if getattr(model, name, None) is None:
                raise CheckpointError(f"it needs code. Pass custom_objects={{{name!r}: ...}}, or trusted=True")
            if state is not None:
                restore(name, getattr(model, name), state)
        except CheckpointError as error:
            warnings.warn(f"The attribute {name!r} does not come back from {source.name}: {error}", stacklevel=4)
    if "additions.json" not in source.entries:
        return
    stored, reader = source.json("additions.json"), reader_of(source, "additions", device=model.device, **options)
    for path in [path for path in stored["layers"] if path not in _parts(model.policy)]:
        parent, _, name = path.rpartition(".")
        owner, part = model.policy.get_submodule(parent), reader.read(stored["layers"][path], path)
        (owner.add_module if isinstance(part, nn.Module) else owner.register_parameter)(name, part)
    for name, optimizer in _optimizers(model).items():
        present = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
        for paths in stored["groups"].get(name, ()):
            if tensors := [one for one in map(model.policy.get_parameter, paths) if id(one) not in present]:
                optimizer.add_param_group({"params": tensors})


def _parts(policy: nn.Module) -> dict[str, Any]:
    return dict(policy.named_modules(remove_duplicate=False)) | dict(policy.named_parameters(remove_duplicate=False))


def _optimizers(model: BaseAlgorithm) -> dict[str, Optimizer]:
    return {name: one for name, one in modules.own_modules(model).items() if isinstance(one, Optimizer)}
