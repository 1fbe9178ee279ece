"""Tanh and sigmoid over a run of values.

Each is a long chain of steps that wait for one another. Several registers at once keep the CPU's units busy.
"""

from llvmlite import ir
from llvmlite.ir import Value
from numba import types
from numba.core import cgutils

from recall_rl.agents.kernels.compile import routine
from recall_rl.agents.kernels.instructions import FLOAT, INDEX, LANES, Instructions
from recall_rl.agents.kernels.vectors import Operation, instruction

_WIDE = ir.VectorType(FLOAT, 4 * LANES)


def _emit_run(emit: Instructions, function: Operation, source: Value, count: Value, target: Value) -> None:
    builder = emit.builder
    whole = builder.and_(count, INDEX(-_WIDE.count))
    with cgutils.for_range_slice(builder, INDEX(0), whole, INDEX(_WIDE.count)) as (j, _):
        values = builder.load(emit.pointer(builder.add(source, j), _WIDE), align=4)
        builder.store(function(values), emit.pointer(builder.add(target, j), _WIDE), align=4)
    with cgutils.for_range_slice(builder, whole, count, INDEX(LANES)) as (j, _):
        for limit in emit.whole_or_ragged(builder.sub(count, j), LANES):
            emit.store(builder.add(target, j), function(emit.load(builder.add(source, j), limit)), limit)


@instruction(types.void, *[types.int64] * 3)
def _tanh(emit: Instructions, *operands: Value) -> None:
    _emit_run(emit, emit.tanh, *operands)


@instruction(types.void, *[types.int64] * 3)
def _sigmoid(emit: Instructions, *operands: Value) -> None:
    _emit_run(emit, emit.sigmoid, *operands)


@routine
def tanh(source: int, count: int, target: int) -> None:
    _tanh(source, count, target)


@routine
def sigmoid(source: int, count: int, target: int) -> None:
    _sigmoid(source, count, target)
