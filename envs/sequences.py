"""Watch a sequence, then answer one question about it."""

import numpy as np

from recall_rl.base.arguments import check_integer
from recall_rl.envs.puzzle import FinalAnswer


class Parity(FinalAnswer):
    """Computing on memory: see `bits` values of ±1, then say whether an odd number of them were +1."""

    _state_names = "bits", "answer"

    def __init__(self, bits: int = 5) -> None:
        super().__init__(check_integer("bits", bits, 1) + 1, 2, 2)

    def _begin(self) -> None:
        self.bits = [self._draw(2) for _ in range(self.length - 1)]
        self.answer = sum(self.bits) % 2

    def _show(self, observation: np.ndarray) -> None:
        if self.step_count < len(self.bits):
            observation[0] = 2 * self.bits[self.step_count] - 1
        observation[1] = self._is_last_step


class Lookup(FinalAnswer):
    """Looking up by key: see each key beside its value, in any order, then one key alone, and give its value."""

    _state_names = "order", "values", "answer"

    def __init__(self, keys: int = 4, values: int = 4) -> None:
        self.keys = check_integer("keys", keys, 1)
        super().__init__(self.keys + 1, self.keys + check_integer("values", values, 2), values)

    def _begin(self) -> None:
        self.order = [*self.np_random.permutation(self.keys).tolist(), self._draw(self.keys)]
        self.values = [self._draw(self._choices) for _ in range(self.keys)]
        self.answer = self.values[self.order[-1]]

    def _show(self, observation: np.ndarray) -> None:
        if self.running:
            key = self.order[self.step_count]
            observation[key] = 1
            observation[self.keys + self.values[key]] = not self._is_last_step


class Tally(FinalAnswer):
    """Counting: see up to `most` flashes at random steps, then say how many there were."""

    _state_names = "flashes", "answer"

    def __init__(self, length: int = 20, most: int = 7) -> None:
        most = check_integer("most", most, 1)
        super().__init__(check_integer("length", length, most + 1), 2, most + 1)

    def _begin(self) -> None:
        self.answer = self._draw(self._choices)
        self.flashes = self.np_random.permutation(self.length - 1)[: self.answer].tolist()

    def _show(self, observation: np.ndarray) -> None:
        observation[0], observation[1] = self.step_count in self.flashes, self._is_last_step
