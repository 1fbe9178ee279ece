"""A second thread that takes half of each large kernel.

It stays in compiled code and watches a desk in memory, so a job reaches it within a microsecond, and without the GIL.
A job that it has not taken in time is done by the thread that offered it. So a busy machine holds nobody up, and
results never depend on who did the work.
"""

import ctypes
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from llvmlite.ir import Value
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from recall_rl.agents.kernels.compile import kernel, routine
from recall_rl.agents.kernels.instructions import INDEX, Instructions
from recall_rl.agents.kernels.vectors import instruction

LEAST_WORK = 1_000_000  # multiply-adds. Less is not worth moving to another core's cache.
STATE, FUNCTION, ARGUMENTS, PAUSE = range(4)  # a desk's fields
IDLE, OFFERED, TAKEN, CLOSED = range(4)
SECOND = -1  # what the second part is given for a desk
_JOB = ir.FunctionType(ir.VoidType(), [INDEX])  # of the address of its arguments
# Whoever waits lets any other thread have the core.
_PAUSE = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield


class _Helper(threading.local):
    desk = 0  # its address, or 0 if this thread works alone

    @contextmanager
    def helping(self, is_wanted: bool = True) -> Iterator[None]:
        """If torch may use more than one thread."""
        if self.desk or not is_wanted or torch.get_num_threads() < 2:
            yield
            return
        desk = np.array([IDLE, 0, 0, ctypes.cast(_PAUSE, ctypes.c_void_p).value], np.int64)
        thread = threading.Thread(target=lambda: _serve(desk.ctypes.data // 4), daemon=True)
        try:
            self.desk = desk.ctypes.data // 4
            thread.start()
            yield
        finally:
            self.desk, desk[STATE] = 0, CLOSED
            if thread.is_alive():
                thread.join()


HELPER = _Helper()


@intrinsic
def fork(typing: Any, desk: Any, work: Any) -> tuple[Any, Any]:
    """The first call of a kernel whose first argument is `desk`. It returns which part of how many to do.

    With a desk and enough `work`, the kernel is run a second time beside this one, for the other part.
    """

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: list[Value]) -> Value:
        (desk, work), whole, emit = values, builder.function, Instructions(builder)
        own = context.call_conv.get_arguments(whole)[0]
        # The kernel's own arguments stay on its stack until `join`. A job is a function that calls it with them.
        others = cgutils.make_anonymous_struct(builder, [INDEX(SECOND) if one is own else one for one in whole.args])
        held, job = cgutils.alloca_once_value(builder, others), ir.Function(builder.module, _JOB, f"{whole.name}.job")
        inner = ir.IRBuilder(job.append_basic_block())
        inner.call(whole, cgutils.unpack_tuple(inner, inner.load(inner.inttoptr(job.args[0], held.type))))
        inner.ret_void()
        is_second = builder.icmp_signed("==", desk, INDEX(SECOND))
        is_large = builder.icmp_signed(">=", work, INDEX(LEAST_WORK))
        is_first = builder.and_(builder.icmp_signed(">", desk, INDEX(0)), is_large)
        with builder.if_then(is_first):
            for field, value in (FUNCTION, builder.ptrtoint(job, INDEX)), (ARGUMENTS, builder.ptrtoint(held, INDEX)):
                _write(emit, desk, field, value)
            _write(emit, desk, STATE, INDEX(OFFERED))
        parts = builder.select(builder.or_(is_first, is_second), INDEX(2), INDEX(1))
        return cgutils.pack_array(builder, [builder.zext(is_second, INDEX), parts])

    return types.UniTuple(types.int64, 2)(types.int64, types.int64), lower


@routine
def pause(desk: int) -> None:
    _call(_read(desk, PAUSE), 0)


@routine
def join(desk: int) -> None:
    """Before a kernel that forked returns. The first part waits here until the second is done."""
    if desk > 0:
        if _claim(desk, IDLE):
            _call(_read(desk, FUNCTION), _read(desk, ARGUMENTS))
        while _read(desk, STATE) == TAKEN:
            pause(desk)


@kernel
def _serve(desk: int) -> None:
    while _read(desk, STATE) != CLOSED:
        if _read(desk, STATE) == OFFERED and _claim(desk, TAKEN):
            _call(_read(desk, FUNCTION), _read(desk, ARGUMENTS))
            _write(desk, STATE, IDLE)
        else:
            pause(desk)


def _field(emit: Instructions, desk: Value, field: Value | int) -> Value:
    return emit.pointer(emit.offset(desk, field, 2), INDEX)


@instruction(types.int64, types.int64, types.int64)
def _read(emit: Instructions, desk: Value, field: Value) -> Value:
    return emit.builder.load_atomic(_field(emit, desk, field), "acquire", 8)


@instruction(types.void, *[types.int64] * 3)
def _write(emit: Instructions, desk: Value, field: Value | int, value: Value) -> None:
    emit.builder.store_atomic(value, _field(emit, desk, field), "release", 8)


@instruction(types.boolean, types.int64, types.int64)
def _claim(emit: Instructions, desk: Value, state: Value) -> Value:
    """Whether the job was still on offer. Only one thread can find that it was."""
    outcome = emit.builder.cmpxchg(_field(emit, desk, STATE), INDEX(OFFERED), state, "seq_cst")
    return emit.builder.extract_value(outcome, 1)


@instruction(types.void, types.int64, types.int64)
def _call(emit: Instructions, function: Value, *arguments: Value) -> None:
    emit.builder.call(emit.builder.inttoptr(function, _JOB.as_pointer()), arguments)


@routine
def pieces_of(part: int, parts: int, sizes: np.ndarray) -> tuple[int, int]:
    """The range of packed pieces that is this part's, with about its share of the rows."""
    middle, length, left = 0, len(sizes), 0  # the next piece and its length, and the second part's lead in rows
    for t in range(length):
        left += sizes[t]
    while length and (parts == 1 or left > length):
        left, middle = left - 2 * length, middle + 1
        while length and sizes[length - 1] <= middle:
            length -= 1
    return (middle, sizes[0]) if part else (0, middle)
