"""Everything that learns: find it, check it and put its state back."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from recall_rl.agents.acting.snapshot import uncompiled
from recall_rl.agents.checkpoints.errors import Refusal
from recall_rl.agents.checkpoints.providers import provider_modules
from recall_rl.agents.checkpoints.trees import leaves
from recall_rl.wrappers.vectorize import layers_of

POLICY = "Policy"
MAX_LISTED = 8


class Variable:
    """A bare tensor, such as SAC's entropy coefficient, as a module."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {"value": self.tensor.detach()}

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        self.tensor.data.copy_(state["value"].detach())


def check_model(model: Any) -> None:
    if not isinstance(model, BaseAlgorithm):
        raise TypeError(f"Expected a model of Recall, SB3 or sb3-contrib, not {model!r:.80}")


def sb3_parts(model: Any) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The modules and the bare tensors that SB3 saves, by their paths from the model."""
    modules, tensors = ({path: attrgetter(path)(model) for path in paths} for paths in model._get_torch_save_params())
    return modules, {path: tensor for path, tensor in tensors.items() if tensor is not None}


def own_modules(model: Any) -> dict[str, Any]:
    if hasattr(model, "get_modules"):
        return dict(model.get_modules())
    modules, tensors = sb3_parts(model)
    variables = {f"Module:{path}": Variable(tensor) for path, tensor in tensors.items()}
    return {_stock_name(path, module): module for path, module in modules.items()} | variables | provider_modules(model)


def _stock_name(path: str, module: Any) -> str:
    if isinstance(module, torch.optim.Optimizer):
        return "Optimizer" if path == "policy.optimizer" else f"Optimizer:{path.removesuffix('optimizer')[:-1] or path}"
    return POLICY if path == "policy" else f"Module:{path}"


def env_modules(venv: VecEnv | None) -> dict[str, Any]:
    """Those of each layer that has any. Where two layers use one name, the outer one's gets a mark."""
    modules: dict[str, Any] = {}
    for layer in reversed(layers_of(venv)):
        for name, module in layer.get_modules().items() if hasattr(type(layer), "get_modules") else ():
            while name in modules:
                name += "'"
            modules[name] = module
    return modules


def state_of(module: Any) -> Any:
    return uncompiled(module).state_dict()


def restore(name: str, module: Any, state: Any) -> None:
    module = uncompiled(module)
    try:
        module.load_state_dict(state)
    except (RuntimeError, ValueError, LookupError, TypeError, AttributeError) as error:
        problems = misfits(module, state) if isinstance(module, torch.nn.Module) else ""
        raise Refusal(f"its {name!r} does not fit this model: {problems or repr(error)}") from error


def misfits(module: torch.nn.Module, state: Mapping[str, Any]) -> str:
    """The tensors that differ in name or shape, as a phrase. Empty if there are none."""
    here, there = ({key: tuple(getattr(v, "shape", ())) for key, v in s.items()} for s in (state_of(module), state))
    problems = [
        f"{key} is {there.get(key, 'missing')} in the file and {here.get(key, 'missing')} here"
        for key in here | there
        if here.get(key) != there.get(key)
    ]
    rest = len(problems) - MAX_LISTED
    return "; ".join(problems[:MAX_LISTED]) + (f"; and {rest} more" if rest > 0 else "")


def check_finite(name: str, state: Any, module: Any = None) -> None:
    """A module's state besides weights and optimisers may hold an infinity on purpose, as a mask or a bound."""
    weights = dict(module.named_parameters()) if isinstance(module, torch.nn.Module) else {}
    is_strict = module is None or isinstance(module, torch.optim.Optimizer | Variable)
    for key, part in state.items() if isinstance(state, Mapping) else [("state", state)]:
        for leaf in leaves(part):
            if _is_bad(leaf, is_strict or key in weights):
                raise Refusal(f"{name!r} has NaN or infinite (non-finite) values in {key!r}, so training has diverged.")


def _is_bad(leaf: Any, refuses_infinity: bool) -> bool:
    if isinstance(leaf, np.ndarray | np.floating) and leaf.dtype.kind == "f":
        return not np.isfinite(leaf).all() if refuses_infinity else bool(np.isnan(leaf).any())
    if not isinstance(leaf, torch.Tensor) or not leaf.is_floating_point() or leaf.sum().isfinite():
        return False  # a finite sum is the quickest proof
    return not leaf.isfinite().all() if refuses_infinity else bool(leaf.isnan().any())


def is_weights_only(state: Any) -> bool:
    """Whether torch's safe loader would take it as it is."""
    plain = (torch.Tensor, torch.nn.Parameter, bool, int, float, str, type(None))
    return all(type(leaf) in plain for leaf in leaves(state))
