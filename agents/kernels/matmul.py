"""Matrix products. The right-hand matrix is packed into panels, PANEL columns each, which are read front to back.

Unless `narrow` is 0, factors are rounded to bfloat16, and it is the address of room for NARROW_ROOM values. Sums stay
float32. Two terms then share a lane: in each run of 2 × LANES terms, the first half is paired with the second.
"""

import numpy as np
from numba.extending import register_jitable

from recall_rl.agents.kernels.compile import Shared, routine
from recall_rl.agents.kernels.instructions import LANES
from recall_rl.agents.kernels.tiles import PANEL, TILE_ROWS, dot_rows, multiply_tile, transpose_tile
from recall_rl.agents.kernels.vectors import load, pair, store

# A block of a panel stays in the first-level cache, and a block of the left-hand matrix in the second.
DEPTH_BLOCK = 128
ROW_BLOCK = 32 * TILE_ROWS
NARROW_ROOM = DEPTH_BLOCK * ROW_BLOCK
NARROW_SIZE = 24  # with fewer rows, columns or terms, rounding the factors takes as long as it saves


@register_jitable
def panels_size(depth: int, columns: int) -> int:
    """Panels lie as [panel, depth rounded up to whole vectors, PANEL]."""
    return (columns + PANEL - 1) // PANEL * PANEL * ((depth + LANES - 1) // LANES * LANES)


@routine
def rounding(narrow: int, part: int, rows: int, columns: int, depth: int) -> int:
    """`narrow` for one thread's product of this size. Packing and multiplying must be given the same."""
    is_large = rows >= NARROW_SIZE and columns >= NARROW_SIZE and depth >= NARROW_SIZE
    return narrow + part * NARROW_ROOM if narrow and is_large else 0


@routine
def _lay_out(
    source: int, stride: int, lines: int, width: int, target: int, target_row: int, target_panel: int, narrow: int
) -> None:
    """Copy lines, or pairs of them, PANEL columns at a time. It may be done in place."""
    line = target
    for k in range(lines):
        if narrow and k & LANES:
            continue
        low, paired = source + k * stride, width if k + LANES < lines else 0
        for j in range(0, width, LANES):
            value = load(low + j, width - j)
            if narrow:
                value = pair(value, load(low + LANES * stride + j, paired - j))
            store(line + j // PANEL * target_panel + j % PANEL, value, LANES)
        line += target_row


@Shared
def pack(depth: int, columns: int, b: int, b_row: int, b_column: int, panels: int, narrow: int) -> None:
    """b[depth, columns], by its address and strides, one of which is 1."""
    size, line = (depth + LANES - 1) // LANES * LANES * PANEL, np.int64(PANEL)  # a bare constant would compile it anew
    if b_column == 1:
        _lay_out(b, b_row, depth, columns, panels, line, size, narrow)
        return
    for j in range(0, columns, LANES):
        for k in range(0, depth, LANES):
            target = panels + j // PANEL * size + k * PANEL + j % PANEL
            transpose_tile(b + j * b_column + k, b_column, columns - j, depth - k, target)
    for panel in range(panels, panels + (columns + PANEL - 1) // PANEL * size if narrow else 0, size):
        _lay_out(panel, line, depth, line, panel, line, size, narrow)


@Shared
def product(
    rows: int, columns: int, depth: int, a: int, a_row: int, a_column: int, panels: int, start: int, start_row: int,
    c: int, backwards: int, narrow: int,
) -> None:  # fmt: skip
    """c[rows, columns] = start + a[rows, depth] @ panels, by addresses and strides, one of `a`'s being 1.

    A start at address 0 is zero. A caller that alternates `backwards` finds the panels that it used last still in the
    cache.
    """
    panel_count, panel_depth = (columns + PANEL - 1) // PANEL, (depth + LANES - 1) // LANES * LANES
    in_pairs = narrow != 0
    block = depth if rows <= 2 * TILE_ROWS and not in_pairs else DEPTH_BLOCK << in_pairs
    for top in range(0, rows, ROW_BLOCK):
        count = ROW_BLOCK if top + ROW_BLOCK < rows else rows - top
        for k in range(0, depth, block):
            first, first_row = (c, columns) if k else (start, start_row)
            left, row, column = a + top * a_row + k * a_column, a_row, a_column
            steps = length = block if k + block < depth else depth - k
            if in_pairs:
                source, left, rest = left, narrow, length % (2 * LANES)
                steps = (length - rest) // 2 + (rest if rest < LANES else LANES)
                if a_column == 1:
                    row = (steps + LANES - 1) // LANES * LANES
                    for i in range(count):
                        for j in range(0, length, 2 * LANES):
                            low = source + i * a_row + j
                            value = pair(load(low, length - j), load(low + LANES, length - j - LANES))
                            store(left + i * row + j // 2, value, LANES)
                else:
                    column = (count + LANES - 1) // LANES * LANES
                    _lay_out(source, a_column, length, count, left, column, np.int64(PANEL), narrow)
            for index in range(panel_count):
                panel = panel_count - 1 - index if backwards else index
                i, j, right = 0, panel * PANEL, panels + (panel * panel_depth + (k >> in_pairs)) * PANEL
                width = PANEL if j + PANEL < columns else columns - j
                for tiles_left in range((count + TILE_ROWS - 1) // TILE_ROWS, 0, -1):
                    height, at = (count - i) // tiles_left, top + i
                    multiply_tile(
                        height, width, in_pairs, steps, left + i * row, row, column, right,
                        first + at * first_row + j if first else 0, first_row, c + at * columns + j, columns,
                    )  # fmt: skip
                    i += height


pack_at, multiply_at = pack.call, product.call


@routine
def multiply_unpacked(rows: int, columns: int, depth: int, x: int, x_row: int, weight: int, bias: int, y: int) -> None:
    """y = x @ weight.T + bias. It reads the weights where they lie, which suits a few rows."""
    for j in range(0, columns, LANES):
        count = columns - j
        for i in range(rows):
            value = dot_rows(x + i * x_row, weight + j * depth, count, depth) + load(bias + j, count)
            store(y + i * columns + j, value, count)
