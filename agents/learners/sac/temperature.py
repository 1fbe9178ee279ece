"""The entropy coefficients."""

import numpy as np
import torch
from torch import nn

from recall_rl.base.arguments import check_number
from recall_rl.base.spaces.actions import ActionSpec

# The automatic target for a branch, as a share of its greatest possible entropy.
DISCRETE_ENTROPY_SHARE = 0.2


class Temperature(nn.Module):
    """One for the continuous values, if there are any, and one for each branch. `ent_coef` is as in SB3."""

    def __init__(self, ent_coef: str | float, spec: ActionSpec) -> None:
        super().__init__()
        is_tuned = isinstance(ent_coef, str) and ent_coef.split("_")[0] == "auto"
        first = str(ent_coef).partition("_")[2] or 1.0 if is_tuned else ent_coef
        try:
            first = float(first)
        except (TypeError, ValueError):
            raise ValueError(f'ent_coef must be a number, "auto" or such as "auto_0.1", not {ent_coef!r}') from None
        check_number("ent_coef", first, 0, above=is_tuned)
        count = bool(spec.continuous) + len(spec.branches)
        self.log_ent_coef = nn.Parameter(torch.full((count,), first).log(), requires_grad=is_tuned)


def target_entropies(spec: ActionSpec, wanted: str | float, masks: np.ndarray | None) -> np.ndarray:
    """One for each coefficient. `wanted` is SB3's `target_entropy`, and `masks` are a batch's."""
    greatest = np.log(spec.branches)
    if masks is not None:
        greatest = np.log(np.add.reduceat(masks, spec.edges[:-1], axis=1)).mean(axis=0)
    if spec.continuous:
        first = -spec.continuous if wanted == "auto" else wanted
        return np.array([first, *DISCRETE_ENTROPY_SHARE * greatest], np.float32)
    share = DISCRETE_ENTROPY_SHARE if wanted == "auto" else float(wanted) / max(np.log(spec.branches).sum(), 1e-8)
    return (share * greatest).astype(np.float32)
