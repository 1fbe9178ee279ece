"""The masks for one call of `predict` or `Agent.act`."""

from typing import Any

import numpy as np

from recall_rl.base.arrays import Arrays
from recall_rl.base.protocols import Policy
from recall_rl.base.spaces.actions import mask_in


def masks_for(policy: Policy, obs: Arrays, rows: int, given: Any, required: bool) -> np.ndarray | None:
    if given is None:
        given = mask_in(obs, policy.actions)
    if given is None and required:
        raise ValueError(
            "This model saw actions forbidden in training, so it needs action_masks=. "
            "recall_rl.evaluate and recall_rl.EvalCallback supply them; SB3's own do not."
        )
    return policy.actions.masks(given, rows)
