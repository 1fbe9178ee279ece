"""Everything that learns: find it, check it and put its state back."""

from collections.abc import Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Protocol

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from recall_rl.agents.acting.snapshot import uncompiled
from recall_rl.agents.checkpoints.errors import Refusal
from recall_rl.agents.checkpoints.providers import PROVIDERS, provider_settings
from recall_rl.agents.checkpoints.trees import leaves
from recall_rl.wrappers.rewards.panel import modules_of
from recall_rl.wrappers.vector.vectorize import layers_of

POLICY = "Policy"
MAX_LISTED = 8


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> object: ...


@dataclass(eq=False)
class Variable:
    """A bare tensor, such as SAC's entropy coefficient, as a module."""

    tensor: torch.Tensor

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {"value": self.tensor.detach()}

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        self.tensor.data.copy_(state["value"].detach())


def has_state(value: object) -> bool:
    """By its class, since a VecEnv wrapper passes on the attributes of those inside it."""
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def check_model(model: object) -> None:
    if not isinstance(model, BaseAlgorithm):
        raise TypeError(f"Expected a model of Recall, SB3 or sb3-contrib, not {model!r:.80}")


def sb3_parts(model: BaseAlgorithm) -> tuple[dict[str, Stateful], dict[str, torch.Tensor]]:
    """The modules and the bare tensors that SB3 saves, by their paths from the model."""
    modules, tensors = ({path: attrgetter(path)(model) for path in paths} for paths in model._get_torch_save_params())
    return modules, {path: tensor for path, tensor in tensors.items() if tensor is not None}


def get_modules(model: BaseAlgorithm) -> dict[str, Any]:
    """Everything that learns in the model and its env, by name. Each has `state_dict()` and `load_state_dict()`."""
    check_model(model)
    modules = own_modules(model)
    return modules | {name: module for name, module in env_modules(model.env).items() if name not in modules}


def own_modules(model: BaseAlgorithm) -> dict[str, Stateful]:
    if hasattr(model, "get_modules"):
        return dict(model.get_modules())
    modules, tensors = sb3_parts(model)
    own = {_stock_name(path, module): module for path, module in modules.items()}
    own |= {f"Module:{path}": Variable(tensor) for path, tensor in tensors.items()}
    return own | modules_of(provider_settings(model).get(PROVIDERS) or ())


def _stock_name(path: str, module: Stateful) -> str:
    if isinstance(module, torch.optim.Optimizer):
        return "Optimizer" if path == "policy.optimizer" else f"Optimizer:{path.removesuffix('optimizer')[:-1] or path}"
    return POLICY if path == "policy" else f"Module:{path}"


def env_modules(venv: VecEnv | None) -> dict[str, Stateful]:
    """Those of each layer that has any. Where two layers use one name, the outer one's gets a mark."""
    modules: dict[str, Stateful] = {}
    for layer in reversed(layers_of(venv)):
        for name, module in layer.get_modules().items() if hasattr(type(layer), "get_modules") else ():
            while name in modules:
                name += "'"
            modules[name] = module
    return modules


def state_of(module: Stateful) -> Any:
    return uncompiled(module).state_dict()


def restore(name: str, module: Stateful, state: Any) -> None:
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


def check_finite(name: str, state: object, module: object = None) -> None:
    """A module's state besides weights and optimisers may hold an infinity on purpose, as a mask or a bound."""
    weights = dict(module.named_parameters()) if isinstance(module, torch.nn.Module) else {}
    is_strict = module is None or isinstance(module, torch.optim.Optimizer | Variable)
    for key, part in state.items() if isinstance(state, Mapping) else [("state", state)]:
        for leaf in leaves(part):
            if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and not leaf.sum().isfinite():
                leaf = leaf.detach().cpu().double().numpy()  # only now, as a finite sum is the quickest proof
            is_float = isinstance(leaf, np.ndarray | np.floating) and leaf.dtype.kind == "f"
            if is_float and (np.isnan(leaf).any() or ((is_strict or key in weights) and np.isinf(leaf).any())):
                raise Refusal(f"{name!r} has NaN or infinite (non-finite) values in {key!r}, so training has diverged.")


def is_weights_only(state: object) -> bool:
    """Whether torch's safe loader would take it as it is."""
    plain = (torch.Tensor, torch.nn.Parameter, bool, int, float, str, type(None))
    return all(type(leaf) in plain for leaf in leaves(state))
