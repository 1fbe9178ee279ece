"""Matrix products. The right-hand matrix is packed into panels, PANEL columns each, which are read front to back."""

import numpy as np

from recall_rl.agents.kernels.compile import routine
from recall_rl.agents.kernels.instructions import LANES
from recall_rl.agents.kernels.tiles import PANEL, TILE_ROWS, dot_rows, multiply_tile, transpose_tile
from recall_rl.agents.kernels.vectors import address, load, store

# A block of a panel stays in the first-level cache, and a block of the left-hand matrix in the second.
DEPTH_BLOCK = 128
ROW_BLOCK = 40 * TILE_ROWS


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
def multiply_at(
    rows: int, columns: int, depth: int, a: int, a_row: int, a_column: int, panels: int, start: int, start_row: int,
    c: int, backwards: bool,
) -> None:  # fmt: skip
    """c[rows, columns] = start + a[rows, depth] @ panels, by addresses and strides.

    A caller that alternates `backwards` finds the panels that it used last still in the cache.
    """
    panel_count, panel_depth = (columns + PANEL - 1) // PANEL, (depth + LANES - 1) // LANES * LANES
    block = depth if rows <= 2 * TILE_ROWS else DEPTH_BLOCK
    for top in range(0, rows, ROW_BLOCK):
        bottom = top + ROW_BLOCK if top + ROW_BLOCK < rows else rows
        for k in range(0, depth, block):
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
def multiply(a: np.ndarray, panels: int, bias: int, c: np.ndarray) -> None:
    """c = bias + a @ panels. A bias at address 0 is zero."""
    # Typed constants, or Numba would compile the routine again for these very values.
    (rows, depth), one, same_row, forwards = a.shape, np.int64(1), np.int64(0), np.bool_(False)
    multiply_at(rows, c.shape[1], depth, address(a), depth, one, panels, bias, same_row, address(c), forwards)


@routine
def add_outer_products(a: np.ndarray, b: np.ndarray, room: int, c: int, is_first: bool) -> None:
    """c += a.T @ b, from zero if `is_first`. `room` is for b's panels."""
    (depth, rows), columns, start = a.shape, b.shape[1], 0 if is_first else c
    panels = packed(b, room)
    multiply_at(rows, columns, depth, address(a), np.int64(1), rows, panels, start, columns, c, np.bool_(False))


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
