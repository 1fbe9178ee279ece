"""The second core. Kernels release the GIL, and results do not depend on which thread ran them."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import torch

from recall_rl.agents.kernels.precision import PRECISION

Result = TypeVar("Result")


class SecondThread:
    """Used if torch may use more than one. Each lives for one `train`, so none is ever inherited by a fork."""

    def __init__(self) -> None:
        self.is_on = torch.get_num_threads() > 1
        self._pool = ThreadPoolExecutor(1) if self.is_on else None

    def both(self, first: Callable[[], Result], second: Callable[[], Result]) -> tuple[Result, Result]:
        if self._pool is None:
            return first(), second()
        future = self._pool.submit(PRECISION.carried(second))
        try:
            return first(), future.result()
        finally:
            wait([future])  # even after Ctrl-C, nothing may still be writing to the weights
