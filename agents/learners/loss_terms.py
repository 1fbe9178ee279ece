"""Terms that a user adds to a learner's loss. They run in torch, and their gradients join the kernels' too."""

from collections.abc import Callable, Sequence
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from recall_rl.agents.networks.distribution import ActionDistribution
from recall_rl.agents.networks.network import checked_loss
from recall_rl.agents.networks.trunk import as_tensors
from recall_rl.base.arrays import Rows
from recall_rl.base.protocols import Stateful
from recall_rl.base.spaces.actions import ActionSpec


class Outputs:
    """What the network makes of each row of a batch. What a term does not read is not computed."""

    def __init__(
        self,
        memory: torch.Tensor,
        distribution: Callable[[], ActionDistribution],
        actions: torch.Tensor,
        values: torch.Tensor | None = None,
    ) -> None:
        self.memory = memory  # [rows, width]: what the actor's heads read
        self.values = values  # [rows], for PPO
        self._distribution, self._actions = distribution, actions

    @cached_property
    def distribution(self) -> ActionDistribution:
        return self._distribution()

    @cached_property
    def log_probs(self) -> torch.Tensor:
        """[rows], of the actions that were taken."""
        return self.distribution.log_prob(self._actions)

    @cached_property
    def entropies(self) -> torch.Tensor:
        """[rows]. Squashed values have no formula, so theirs is a sampled estimate."""
        exact = self.distribution.entropy()
        return self.distribution.relax()[1].sum(dim=1) if exact is None else exact


class LossTerms:
    """Each term is a module from `(batch, outputs)` to one number. Their own parameters share one Adam."""

    def __init__(self, terms: Sequence[nn.Module], device: torch.device, log: Callable[..., None]) -> None:
        self.terms, self._log = nn.ModuleList(terms).to(device), log
        self._parameters = parameters = list(self.terms.parameters())
        if any(map(nn.parameter.is_lazy, parameters)):
            raise ValueError("A loss term cannot have lazy layers, since a checkpoint needs their sizes")
        self.optimizers = [torch.optim.Adam(parameters)] if parameters else []
        kinds = [type(term).__name__ for term in terms]
        self._names = [kind if kinds.count(kind) == 1 else f"{kind}_{index}" for index, kind in enumerate(kinds)]

    def parts(self) -> dict[str, Stateful]:
        parts: dict[str, Stateful] = {f"Loss:{name}": term for name, term in zip(self._names, self.terms, strict=True)}
        return parts | {"Optimizer:Loss": self.optimizers[0]} if self.optimizers else parts

    def loss(self, batch: NamedTuple, outputs: Outputs) -> torch.Tensor:
        for tensor in self._parameters:
            tensor.grad = None
        losses = [checked_loss(term(batch, outputs)).reshape(()) for term in self.terms]
        self._log(**dict(zip(self._names, losses, strict=True)))
        return sum(losses[1:], losses[0])

    def backward(self, batch: NamedTuple, spec: ActionSpec, *arrays: np.ndarray) -> tuple[float, list[Rows]]:
        """The loss, and its gradient for each of `arrays`: the memory, the head's outputs, `log_std` and any values."""
        batch = batch._make(map(as_tensors, batch))
        masks, actions = attrgetter("masks", "actions")(batch)
        memory, outputs, log_std, *values = leaves = [torch.from_numpy(array).requires_grad_() for array in arrays]
        seen = Outputs(memory, lambda: ActionDistribution(spec, outputs, log_std, masks), actions, *values)
        if (loss := self.loss(batch, seen)).requires_grad:
            loss.backward()
        return loss.item(), [0.0 if leaf.grad is None else leaf.grad.numpy() for leaf in leaves]
