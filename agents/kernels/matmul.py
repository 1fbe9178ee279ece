"""Matrix products. The right-hand matrix is packed into panels, PANEL columns each, which are read front to back."""

import numpy as np

from recall_rl.agents.kernels.compile import routine
from recall_rl.agents.kernels.instructions import LANES
from recall_rl.agents.kernels.scratch import CACHE_LINE
from recall_rl.agents.kernels.tiles import PANEL, TILE_ROWS, dot_rows, multiply_tile, transpose_tile
from recall_rl.agents.kernels.vectors import address, load, prefetch, store, zeros

# A block of a panel stays in the first-level cache, and a block of the left-hand matrix in the second.
DEPTH_BLOCK = 128
ROW_BLOCK = 40 * TILE_ROWS
FEW_COLUMNS = 4
FAR_AWAY = 2**18  # more values than this do not stay in the second-level cache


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
def pack_transposed(matrix: np.ndarray, panels: int) -> None:
    columns, depth = matrix.shape
    panel_depth = (depth + LANES - 1) // LANES * LANES
    for j in range(0, columns, LANES):
        for k in range(0, depth, LANES):
            target = panels + (j // PANEL * panel_depth + k) * PANEL + j % PANEL
            transpose_tile(address(matrix) + j * depth + k, depth, columns - j, depth - k, target)


@routine
def multiply_at(
    rows: int, columns: int, depth: int, a: int, a_row: int, a_column: int, panels: int, start: int, start_row: int,
    c: int, backwards: bool,
) -> None:  # fmt: skip
    """c[rows, columns] = start + a[rows, depth] @ panels, by addresses and strides.

    A caller that alternates `backwards` finds the panels that it used last still in the cache.
    """
    panel_count, panel_depth = (columns + PANEL - 1) // PANEL, (depth + LANES - 1) // LANES * LANES
    block, row_block = depth if rows <= 2 * TILE_ROWS else DEPTH_BLOCK, ROW_BLOCK
    # Tiles would read a large transposed matrix in strides that no prefetcher follows, so it is fetched ahead.
    fetches = a_row == 1 and a_column == rows and rows * depth > FAR_AWAY
    if fetches:
        block, row_block = DEPTH_BLOCK // 2, rows
    for top in range(0, rows, row_block):
        bottom = top + row_block if top + row_block < rows else rows
        for k in range(0, depth, block):
            for at in range(k * rows, (k + block) * rows if fetches else 0, CACHE_LINE):
                prefetch(a + at)
            first, first_row = (c, columns) if k else (start, start_row)
            for index in range(panel_count):
                panel = panel_count - 1 - index if backwards else index
                i, j = top, panel * PANEL
                width = PANEL if j + PANEL < columns else columns - j
                for tiles_left in range((bottom - top + TILE_ROWS - 1) // TILE_ROWS, 0, -1):
                    height = (bottom - i) // tiles_left
                    multiply_tile(
                        height, width, block if k + block < depth else depth - k,
                        a + i * a_row + k * a_column, a_row, a_column, panels + (panel * panel_depth + k) * PANEL,
                        first + i * first_row + j if first else 0, first_row, c + i * columns + j, columns,
                    )  # fmt: skip
                    i += height


@routine
def multiply(a: np.ndarray, transposed: bool, panels: int, bias: int, c: np.ndarray) -> None:
    """c = bias + (a or its transpose) @ panels. A bias at address 0 is zero."""
    depth, a_row, a_column = (a.shape[0], 1, a.shape[1]) if transposed else (a.shape[1], a.shape[1], 1)
    # Typed constants, or Numba would compile the routine again for these very values.
    rows, columns, same_row, forwards = c.shape[0], c.shape[1], np.int64(0), np.bool_(False)
    multiply_at(rows, columns, depth, address(a), a_row, a_column, panels, bias, same_row, address(c), forwards)


@routine
def multiply_narrow(a: np.ndarray, b: np.ndarray, room: int, c: np.ndarray) -> None:
    """c = a.T @ b, where b has too few columns to fill a vector. So vectors run along a's rows, into c's transpose."""
    (depth, rows), columns = a.shape, b.shape[1]
    for i in range(0, rows * columns, LANES):
        store(room + i, zeros(), LANES)
    for k in range(depth):
        for j in range(columns):
            source, target, factor = address(a) + k * rows, room + j * rows, b[k, j]
            for i in range(0, rows, LANES):
                store(target + i, load(target + i, rows - i) + load(source + i, rows - i) * factor, rows - i)
    for i in range(rows):
        for j in range(columns):
            store(address(c) + i * columns + j, load(room + j * rows + i, 1), 1)


@routine
def add_products(x: int, x_row: int, rows: int, weight: np.ndarray, bias: np.ndarray, y: int, keep: bool) -> None:
    """y = x @ weight.T + bias, plus y itself with `keep`. It reads the weights where they lie, which suits acting."""
    columns, depth = weight.shape
    for j in range(0, columns, LANES):
        count = columns - j
        for i in range(rows):
            target = y + i * columns + j
            value = dot_rows(x + i * x_row, address(weight) + j * depth, count, depth) + load(address(bias) + j, count)
            store(target, value + load(target, count) if keep else value, count)


@routine
def sum_rows(matrix: np.ndarray, sums: np.ndarray) -> None:
    rows, columns = matrix.shape
    for i in range(rows):
        for j in range(0, columns, LANES):
            value, count = load(address(matrix) + i * columns + j, columns - j), columns - j
            store(address(sums) + j, value + load(address(sums) + j, count) if i else value, count)
