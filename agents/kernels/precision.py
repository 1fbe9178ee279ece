"""Whether this thread's matrix products may round their factors to bfloat16. It works like `torch.autocast`."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from recall_rl.agents.kernels.instructions import HAS_BFLOAT16
from recall_rl.agents.kernels.matmul import NARROW_ROOM
from recall_rl.agents.kernels.scratch import Scratch

Result = TypeVar("Result")


class _Precision(threading.local):
    narrow = 0  # as for `matmul.product`

    def __init__(self) -> None:
        self._room = Scratch()("room", NARROW_ROOM)

    @contextmanager
    def bfloat16(self, is_wanted: bool) -> Iterator[None]:
        """Products stay exact on a CPU that has no instruction for it."""
        before, self.narrow = self.narrow, self._room.ctypes.data // 4 if is_wanted and HAS_BFLOAT16 else 0
        try:
            yield
        finally:
            self.narrow = before

    def carried(self, function: Callable[[], Result]) -> Callable[[], Result]:
        """For another thread to call, with this one's precision."""
        return self.bfloat16(bool(self.narrow))(function)


PRECISION = _Precision()
