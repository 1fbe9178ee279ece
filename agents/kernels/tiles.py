"""The innermost loops of matrix products, unrolled so that every partial sum stays in a register."""

from llvmlite.ir import Value
from numba import types
from numba.core import cgutils

from recall_rl.agents.kernels.instructions import FLOAT, HAS_BFLOAT16, INDEX, LANES, REGISTERS, Instructions, constant
from recall_rl.agents.kernels.vectors import instruction, vector

TILE_ROWS = 6
_WIDTHS = (1, 2, 4) if REGISTERS == 32 else (1, 2)  # in vectors
PANEL = _WIDTHS[-1] * LANES


@instruction(types.void, *[types.int64] * 12)
def multiply_tile(emit: Instructions, rows: Value, columns: Value, *operands: Value) -> None:
    """c = start + a @ panel, for at most TILE_ROWS rows and PANEL columns. A start at address 0 is zero.

    With `in_pairs`, each value of `a` and `panel` is a pair of bfloat16s.
    """
    builder = emit.builder
    vectors = INDEX(_WIDTHS[-1])
    for width in reversed(_WIDTHS[:-1]):
        vectors = builder.select(builder.icmp_signed("<=", columns, INDEX(width * LANES)), INDEX(width), vectors)
    end = builder.append_basic_block()
    shapes = builder.switch(emit.offset(vectors, rows, 8), end)
    for height in range(1, TILE_ROWS + 1):
        for width in _WIDTHS:
            block = builder.append_basic_block()
            shapes.add_case(INDEX(height * 8 + width), block)
            builder.position_at_end(block)
            _emit_tile(emit, height, width, columns, *operands)
            builder.branch(end)
    builder.position_at_end(end)


def _emit_tile(emit: Instructions, height: int, width: int, columns: Value, *operands: Value) -> None:
    in_pairs, depth, a, a_row, a_column, panel, *results = operands
    builder = emit.builder
    sums = {(i, j): cgutils.alloca_once_value(builder, constant(0)) for i in range(height) for j in range(width)}
    for kind, add in enumerate([emit.multiply_add, emit.multiply_add_pairs][: 1 + HAS_BFLOAT16]):
        with (
            builder.if_then(builder.icmp_signed("==", in_pairs, INDEX(kind))),
            cgutils.for_range(builder, depth) as loop,
        ):
            panel_row, a_values = emit.offset(panel, loop.index, PANEL), emit.offset(a, loop.index, a_column)
            b = [emit.load(emit.offset(panel_row, j, LANES)) for j in range(width)]
            for i in range(height):
                factor = emit.broadcast(builder.load(emit.pointer(emit.offset(a_values, i, a_row), FLOAT)))
                for j in range(width):
                    builder.store(add(factor, b[j], builder.load(sums[i, j])), sums[i, j])
    for limit in emit.whole_or_ragged(columns, width * LANES):
        _emit_results(emit, sums, limit, *results)


def _emit_results(emit: Instructions, sums: dict[tuple[int, int], Value], columns: Value, *operands: Value) -> None:
    start, start_row, c, c_row = operands
    builder = emit.builder
    with builder.if_then(builder.icmp_unsigned("!=", start, INDEX(0))):
        for (i, j), partial in sums.items():
            source = emit.offset(emit.offset(start, i, start_row), j, LANES)
            first = emit.load(source, None if columns is None else emit.offset(columns, -j, LANES))
            builder.store(builder.fadd(builder.load(partial), first), partial)
    for (i, j), partial in sums.items():
        target = emit.offset(emit.offset(c, i, c_row), j, LANES)
        emit.store(target, builder.load(partial), None if columns is None else emit.offset(columns, -j, LANES))


def _row_addresses(emit: Instructions, first: Value, stride: Value, rows: Value) -> list[Value]:
    """LANES rows, repeating the last where there are fewer."""
    builder, last = emit.builder, emit.builder.sub(rows, INDEX(1))
    indices = [builder.select(builder.icmp_signed("<", INDEX(i), rows), INDEX(i), last) for i in range(LANES)]
    return [emit.offset(first, index, stride) for index in indices]


@instruction(types.void, *[types.int64] * 5)
def transpose_tile(emit: Instructions, source: Value, stride: Value, rows: Value, columns: Value, panel: Value) -> None:
    """Write up to LANES × LANES values, transposed, as LANES rows of a panel."""
    vectors = emit.load_each(_row_addresses(emit, source, stride, rows), columns)
    for _ in range(LANES.bit_length() - 1):
        evens, odds = emit.unzip(vectors)
        vectors = evens + odds
    for row, value in enumerate(vectors):
        emit.store(emit.offset(panel, row, PANEL), value)


@instruction(vector, *[types.int64] * 4)
def dot_rows(emit: Instructions, x: Value, matrix: Value, rows: Value, depth: Value) -> Value:
    """The dot products of x with up to LANES rows of a matrix, each `depth` long."""
    builder = emit.builder
    addresses = [x, *_row_addresses(emit, matrix, depth, rows)]
    sums = [cgutils.alloca_once_value(builder, constant(0)) for _ in range(LANES)]
    with cgutils.for_range_slice(builder, INDEX(0), depth, INDEX(LANES)) as (k, _):
        factor, *values = emit.load_each([builder.add(row, k) for row in addresses], builder.sub(depth, k))
        for value, partial in zip(values, sums, strict=True):
            builder.store(emit.multiply_add(factor, value, builder.load(partial)), partial)
    vectors = [builder.load(partial) for partial in sums]
    while len(vectors) > 1:
        vectors = [builder.fadd(even, odd) for even, odd in zip(*emit.unzip(vectors), strict=True)]
    return vectors[0]
