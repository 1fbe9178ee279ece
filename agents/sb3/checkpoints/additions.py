"""Layers that a user has put on a policy after it was built, and their groups in the model's optimisers."""

from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from torch import nn
from torch.optim import Optimizer

from recall_rl.agents.checkpoints.archive import reader_of
from recall_rl.agents.checkpoints.layers import described
from recall_rl.agents.checkpoints.manifest import Source
from recall_rl.agents.sb3.checkpoints.modules import own_modules

ADDITIONS = "additions"
_BUILT = "_built_parts"


def note_parts(policy: nn.Module) -> None:
    """Call on a policy that has just been built. Whatever joins it later counts as added."""
    vars(policy).setdefault(_BUILT, {*_parts(policy)})


def additions_of(model: BaseAlgorithm) -> dict[str, Any] | None:
    parts = _parts(model.policy)
    added = {path: part for path, part in parts.items() if path not in vars(model.policy).get(_BUILT, parts)}
    outermost = {path: part for path, part in added.items() if path.rpartition(".")[0] not in added}
    paths, groups = {id(part): path for path, part in added.items()}, {}
    for name, optimizer in _optimizers(model).items():
        found = [[paths[id(one)] for one in group["params"] if id(one) in paths] for group in optimizer.param_groups]
        groups[name] = list(filter(None, found))
    layers = {path: described(part) if isinstance(part, nn.Module) else part for path, part in outermost.items()}
    return {"layers": layers, "groups": groups} if layers else None


def restore_additions(source: Source, model: BaseAlgorithm, **options: Any) -> None:
    """Before the model takes its states. What a subclass has added again stays. `options` are `TreeReader`'s."""
    if f"{ADDITIONS}.json" not in source.entries:
        return
    stored, reader = source.json(f"{ADDITIONS}.json"), reader_of(source, ADDITIONS, device=model.device, **options)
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
    return {name: one for name, one in own_modules(model).items() if isinstance(one, Optimizer)}
