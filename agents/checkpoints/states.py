"""The state of anything that learns: take it, check it and put it back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from recall_rl.agents.acting.snapshot import uncompiled
from recall_rl.agents.checkpoints.errors import CheckpointError
from recall_rl.agents.checkpoints.trees import leaves
from recall_rl.base.protocols import Stateful

MAX_LISTED = 8  # of the tensors that do not fit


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


def state_of(module: Stateful) -> Any:
    return uncompiled(module).state_dict()


def restore(name: str, module: Stateful, state: Any, keeps_options: bool = False) -> None:
    """With `keeps_options`, an optimiser keeps its own learning rate, weight decay and so on."""
    module = uncompiled(module)
    try:
        if keeps_options and isinstance(module, torch.optim.Optimizer):
            state = {**state, "param_groups": module.state_dict()["param_groups"]}
        module.load_state_dict(state)
    except (RuntimeError, ValueError, LookupError, TypeError, AttributeError) as error:
        problems = misfits(module, state) if isinstance(module, torch.nn.Module) else ""
        cause = problems or (error if isinstance(error, ValueError) else repr(error))
        raise CheckpointError(f"the saved {name!r} does not fit this model: {cause}") from error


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
                raise CheckpointError(f"{name!r} has NaN or infinite (non-finite) values in {key!r}: it has diverged.")
