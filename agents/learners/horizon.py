"""How far ahead a learner looks, from the run's own episodes. It needs no probe, and no budget."""

import numpy as np

SHORTEST, LONGEST = 10, 100  # steps that a discount spans


def usual_length(starts: np.ndarray) -> float:
    """Of the episodes in the last third of some steps, given in order by whether each starts an episode."""
    recent = starts[2 * len(starts) // 3 :]
    return len(recent) / max(1, int(recent.sum()))


def discount_for(length: float, hint: int | None = None) -> float:
    """It spans an episode, within limits. A user's hint raises the upper one."""
    return 1 - 1 / min(max(length, SHORTEST), max(LONGEST, hint or 0))
