"""Matrix products. The right-hand matrix is packed into panels, PANEL columns each, which are read front to back."""

import numpy as np

from recall_rl.agents.kernels.compile import Shared, routine
from recall_rl.agents.kernels.instructions import LANES
from recall_rl.agents.kernels.tiles import PANEL, TILE_ROWS, dot_rows, multiply_tile, transpose_tile
from recall_rl.agents.kernels.vectors import address, load, pair, store

# A block of a panel stays in the first-level cache, and a block of the left-hand matrix in the second.
DEPTH_BLOCK = 128
ROW_BLOCK = 40 * TILE_ROWS
NARROW_ROOM = DEPTH_BLOCK * (PANEL + ROW_BLOCK)
NARROW_SIZE = 24  # with fewer rows, columns or terms, rounding the factors takes as long as it saves


def panels_size(depth: int, columns: int) -> int:
    """Panels lie as [panel, depth rounded up to whole vectors, PANEL]."""
    return -(-columns // PANEL) * -(-depth // LANES) * LANES * PANEL


@routine
def packed(matrix: np.ndarray, panels: int) -> int:
    """The address of the matrix as panels: `panels`, unless it is one panel already."""
    depth, columns = matrix.shape
    if columns == PANEL:
        return address(matrix)
    panel_depth = (depth + LANES - 1) // LANES * LANES
    for k in range(depth):
        for j in range(0, columns, LANES):
            target = panels + (j // PANEL * panel_depth + k) * PANEL + j % PANEL
            store(target, load(address(matrix) + k * columns + j, columns - j), LANES)
    return panels


@routine
def pack_transposed(matrix: int, columns: int, depth: int, panels: int) -> None:
    """The transpose of a [columns, depth] matrix."""
    panel_depth = (depth + LANES - 1) // LANES * LANES
    for j in range(0, columns, LANES):
        for k in range(0, depth, LANES):
            target = panels + (j // PANEL * panel_depth + k) * PANEL + j % PANEL
            transpose_tile(matrix + j * depth + k, depth, columns - j, depth - k, target)


@routine
def _pair_up(lines: int, width: int, source: int, stride: int, is_across: bool, target: int, target_row: int) -> None:
    """Halve a matrix: pair the first half of each line with the second or, `is_across`, that of its lines."""
    own_lines, own_width = ((lines + 1) // 2, width) if is_across else (lines, (width + 1) // 2)
    for i in range(own_lines):
        low = source + i * stride
        high, count = low + own_width, width - own_width
        if is_across:
            high, count = low + own_lines * stride, width if own_lines + i < lines else 0
        for j in range(0, own_width, LANES):
            store(target + i * target_row + j, pair(load(low + j, own_width - j), load(high + j, count - j)), LANES)


@Shared
def product(
    rows: int, columns: int, depth: int, a: int, a_row: int, a_column: int, panels: int, start: int, start_row: int,
    c: int, backwards: int, narrow: int,
) -> None:  # fmt: skip
    """c[rows, columns] = start + a[rows, depth] @ panels, by addresses and strides, one of `a`'s being 1.

    A caller that alternates `backwards` finds the panels that it used last still in the cache. Unless it is 0,
    `narrow` is room for NARROW_ROOM values, in which large factors are rounded to bfloat16. Sums stay float32.
    """
    panel_count, panel_depth = (columns + PANEL - 1) // PANEL, (depth + LANES - 1) // LANES * LANES
    in_pairs = narrow != 0 and rows >= NARROW_SIZE and columns >= NARROW_SIZE and depth >= NARROW_SIZE
    block = depth if rows <= 2 * TILE_ROWS else DEPTH_BLOCK << in_pairs
    for top in range(0, rows, ROW_BLOCK):
        count = ROW_BLOCK if top + ROW_BLOCK < rows else rows - top
        for k in range(0, depth, block):
            first, first_row = (c, columns) if k else (start, start_row)
            left, row, column = a + top * a_row + k * a_column, a_row, a_column
            steps = length = block if k + block < depth else depth - k
            if in_pairs:  # typed constants, or Numba would compile the routine again for each
                source, left, steps = left, narrow + DEPTH_BLOCK * PANEL, (length + 1) // 2
                if a_column == 1:
                    row = (steps + LANES - 1) // LANES * LANES
                    _pair_up(count, length, source, a_row, np.bool_(False), left, row)
                else:
                    column = (count + LANES - 1) // LANES * LANES
                    _pair_up(length, count, source, a_column, np.bool_(True), left, column)
            for index in range(panel_count):
                panel = panel_count - 1 - index if backwards else index
                i, j, right = 0, panel * PANEL, panels + (panel * panel_depth + k) * PANEL
                width = PANEL if j + PANEL < columns else columns - j
                if in_pairs:
                    _pair_up(length, width, right, np.int64(PANEL), np.bool_(True), narrow, np.int64(PANEL))
                for tiles_left in range((count + TILE_ROWS - 1) // TILE_ROWS, 0, -1):
                    height, at = (count - i) // tiles_left, top + i
                    multiply_tile(
                        height, width, in_pairs, steps, left + i * row, row, column, narrow if in_pairs else right,
                        first + at * first_row + j if first else 0, first_row, c + at * columns + j, columns,
                    )  # fmt: skip
                    i += height


multiply_at = product.call


@routine
def multiply(a: np.ndarray, panels: int, bias: int, c: np.ndarray, narrow: int) -> None:
    """c = bias + a @ panels. A bias at address 0 is zero."""
    multiply_at(len(a), c.shape[1], a.shape[1], address(a), a.shape[1], 1, panels, bias, 0, address(c), 0, narrow)


@routine
def add_outer_products(a: np.ndarray, b: np.ndarray, room: int, c: int, is_first: bool, narrow: int) -> None:
    """c += a.T @ b, from zero if `is_first`. `room` is for b's panels."""
    (depth, rows), columns, start = a.shape, b.shape[1], 0 if is_first else c
    multiply_at(rows, columns, depth, address(a), 1, rows, packed(b, room), start, columns, c, 0, narrow)


@routine
def multiply_unpacked(rows: int, columns: int, depth: int, x: int, x_row: int, weight: int, bias: int, y: int) -> None:
    """y = x @ weight.T + bias. It reads the weights where they lie, which suits a few rows."""
    for j in range(0, columns, LANES):
        count = columns - j
        for i in range(rows):
            value = dot_rows(x + i * x_row, weight + j * depth, count, depth) + load(bias + j, count)
            store(y + i * columns + j, value, count)


@routine
def add_rows(matrix: np.ndarray, sums: int, is_first: bool) -> None:
    rows, columns = matrix.shape
    for i in range(rows):
        for j in range(0, columns, LANES):
            value, count = load(address(matrix) + i * columns + j, columns - j), columns - j
            store(sums + j, value + load(sums + j, count) if i or not is_first else value, count)
