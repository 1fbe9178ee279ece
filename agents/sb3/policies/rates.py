"""Learning rates by the width of a layer.

Adam moves every weight by about the learning rate, so a layer's output moves in proportion to its inputs. A head on a
wide memory then fits the noise of each rollout, and loses ReLU units, at a rate that suits the memory itself.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

SHARE = "lr_share"  # the key, in a parameter group, of its share of the learning rate


def parameter_groups(policy: nn.Module, heads: Iterable[nn.Module], full_rate_width: int) -> list[dict[str, Any]]:
    """The first group has the full rate."""
    layers = [layer for head in heads for layer in head.modules() if isinstance(layer, nn.Linear)]
    shares = {layer.weight: min(1.0, full_rate_width / layer.in_features) for layer in layers}
    groups: dict[float, list[torch.Tensor]] = {1.0: []}
    for tensor in policy.parameters():
        groups.setdefault(shares.get(tensor, 1.0), []).append(tensor)
    return [{"params": tensors, SHARE: share} for share, tensors in groups.items()]


def apply_shares(optimizer: torch.optim.Optimizer) -> None:
    """Once, after every group was given the full rate."""
    for group in optimizer.param_groups:
        group["lr"] *= group.get(SHARE, 1)
