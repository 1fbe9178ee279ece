"""Each seeded model's own stream of random numbers.

SB3 seeds the global generators and draws from them, so making a second model would change the first one's run. Here
they are lent to one model at a time, and its state is put aside when another takes them. A script with one model
notices nothing, and can still seed them by hand.
"""

from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from stable_baselines3.common.base_class import BaseAlgorithm

from recall_rl.agents.checkpoints.generators import global_generators, set_global_generators

_holder: WeakSet[object] = WeakSet()  # one model at most
_aside: WeakKeyDictionary[object, dict[str, Any]] = WeakKeyDictionary()


def lend(model: BaseAlgorithm) -> None:
    """Call before the model draws anything."""
    if model not in _holder:
        put_aside()
        if model in _aside:
            set_global_generators(_aside.pop(model))
        elif model.seed is None:  # it has no run to repeat
            return
        _holder.add(model)


def put_aside() -> None:
    if _holder:
        _aside[_holder.pop()] = global_generators()


def generators_of(model: object) -> dict[str, Any]:
    """Where its next `learn` would go on from."""
    return _aside.get(model) or global_generators()
