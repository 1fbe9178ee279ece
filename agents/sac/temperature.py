"""The entropy coefficients."""

from typing import Any

import torch
from torch import nn

from recall_rl.base.arguments import check_number
from recall_rl.base.spaces.actions import ActionSpec


class Temperature(nn.Module):
    """One for the continuous values, if there are any, and one for each branch. `ent_coef` is as in SB3."""

    def __init__(self, ent_coef: Any, spec: ActionSpec) -> None:
        super().__init__()
        is_tuned = isinstance(ent_coef, str) and ent_coef.split("_")[0] == "auto"
        first = ent_coef.partition("_")[2] or 1.0 if is_tuned else ent_coef
        try:
            first = float(first)
        except (TypeError, ValueError):
            raise ValueError(f'ent_coef must be a number, "auto" or such as "auto_0.1", not {ent_coef!r}') from None
        check_number("ent_coef", first, 0, above=is_tuned)
        count = bool(spec.continuous) + len(spec.branches)
        self.log_ent_coef = nn.Parameter(torch.full((count,), first).log(), requires_grad=is_tuned)
