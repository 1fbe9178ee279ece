"""Whether this thread's matrix products may round their factors to bfloat16. It works like `torch.autocast`."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from recall_rl.agents.kernels.instructions import HAS_BFLOAT16
from recall_rl.agents.kernels.matmul import NARROW_ROOM
from recall_rl.agents.kernels.scratch import Scratch


class _Precision(threading.local):
    narrow = 0  # as for `matmul.product`

    def __init__(self) -> None:
        self._room = Scratch()("room", 2 * NARROW_ROOM)  # the second half is the helper's
        self._address = self._room.ctypes.data // 4

    @contextmanager
    def bfloat16(self, is_wanted: bool) -> Iterator[None]:
        """Products stay exact on a CPU that has no instruction for it."""
        before, self.narrow = self.narrow, self._address if is_wanted and HAS_BFLOAT16 else 0
        try:
            yield
        finally:
            self.narrow = before


PRECISION = _Precision()
