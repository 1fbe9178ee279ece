"""How a run's rollout and minibatch are shared out among its workers.

Workers that split one process's batch learn just as much from each step, but all pay the fixed costs of every update.
Workers that each take a whole batch are the fastest, but update less often. So the batch grows with the workers only
as far as the run keeps enough updates.
"""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

FEWEST_UPDATES = 250  # about what one process makes of the default budget
MOST_ENVS = 32  # that a worker takes over from those that have gone


class Sharing(NamedTuple):
    workers: int = 1
    steps: int | None = None  # the run's total, if not the preset's
    before: int = 1  # the workers that the settings were chosen for


def shared_out(sharing: Sharing, settings: dict[str, Any], n_envs: int, fixed: Collection[str]) -> dict[str, int]:
    """One worker's `n_envs`, `n_steps` and `batch_size`, unless they are `fixed`."""
    more, n_steps, batch_size = sharing.workers / sharing.before, settings["n_steps"], settings["batch_size"]
    updates = (sharing.steps or 0) / (sharing.before * n_envs * n_steps)
    share, window = max(1, min(more, updates / FEWEST_UPDATES)) / more, settings.get("sequence_length") or n_steps
    envs = n_envs if "n_envs" in fixed else min(math.ceil(n_envs * share - 1e-9), max(n_envs, MOST_ENVS))
    if share < 1:  # what fewer envs cannot do, shorter rollouts do, in whole windows
        n_steps = min(n_steps, window * math.ceil(n_steps * share * n_envs / envs / window - 1e-9))
    elif "n_envs" not in fixed:
        share = envs / n_envs
    chosen = {"n_envs": envs, "n_steps": n_steps}
    if batch_size is not None:
        chosen["batch_size"] = max(min(window, batch_size), round(batch_size * share))
    return {name: value for name, value in chosen.items() if name not in fixed}
