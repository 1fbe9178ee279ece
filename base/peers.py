"""The workers that train one run together, as the algorithm sees them.

Whatever a run learns from its data goes through `Peers`, so that it stays the same on every worker. Each call waits for
the others: every worker must make the same calls in the same order, even one whose rollout has no real step. So branch
only on what has been summed.
"""

from collections.abc import Iterable
from typing import TypeVar

import numpy as np

from recall_rl.base.arrays import Rows

Value = TypeVar("Value")


class Peers:
    """This one is a worker alone, for which every call changes nothing. `recall_rl.workers.group` has the other."""

    rank, count = 0, 1

    def sum(self, array: np.ndarray) -> np.ndarray:
        """Over the workers, with the same bits on each. They all give one shape and type."""
        return array

    def gather(self, value: Value) -> list[Value]:
        """Each worker's, by rank."""
        return [value]

    def sum_gradients(self, parameters: Iterable[Rows], share: float) -> None:
        """In place. `share` is this worker's part of the rows that the gradients are a mean over."""

    def average(self, tensors: Iterable[Rows]) -> None:
        """In place."""

    def before_update(self) -> None:
        """After the callbacks of a rollout, and before the learner is told of the settings that they changed."""

    def is_lagging(self, done: float) -> bool:
        """Whether to cut this rollout short, with that share of it done, because the others are waiting."""
        return False

    def end_rollout(self, steps: int, goes_on: bool) -> tuple[int, bool]:
        """The steps that all have taken in it, and whether all want to go on."""
        return steps, goes_on


ALONE = Peers()
