"""From `pretrain` to `learn`. The critic knows nothing yet, and following it would undo what the actor was taught.

So the critic first learns alone, from the clone's own play. Then the actor's learning rate rises from 0 to its setting.
The count of gradient steps is a note on the policy, so that it goes wherever the weights do.
"""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import nn

NOTE = "steps_since_cloning"


def begin(policy: nn.Module) -> None:
    vars(policy)[NOTE] = 0


def is_under_way(policy: nn.Module) -> bool:
    return NOTE in vars(policy)


def actor_share(policy: nn.Module, alone: int, rising: int) -> float:
    """Of its learning rate. The two stages take so many gradient steps."""
    if (steps := vars(policy).get(NOTE)) is None:
        return 1.0
    if steps >= alone + rising:
        del vars(policy)[NOTE]
    return min(1.0, max(0.0, (steps - alone) / rising))


def count(policy: nn.Module, gradient_steps: int) -> None:
    if is_under_way(policy):
        vars(policy)[NOTE] += gradient_steps


@contextlib.contextmanager
def frozen(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    trained = [tensor.requires_grad_(False) for tensor in tensors if tensor.requires_grad]
    try:
        yield
    finally:
        for tensor in trained:
            tensor.requires_grad_(True)
