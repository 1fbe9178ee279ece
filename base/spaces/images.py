"""Which sensors are images or grids, and how they are cut into patches.

Stored weights were learned on these patches, so another way to cut them needs a new setting of the encoder.
"""

import math

import numpy as np
from gymnasium import spaces

from recall_rl.base.spaces.layout import stated_layout
from recall_rl.base.spaces.observations import Sensor

SMALLEST_IMAGE = 8  # a smaller one is flattened
SMALLEST_GRID = 3  # the same for codes and bytes
SMALLEST_FRAME = 36  # from here on it is a camera's picture, in which no single pixel matters
MOST_CODES = 32  # more values than this are a quantity
UNDECLARED_CODES = 16  # where the space allows more than the grid holds
_PATCHES_A_SIDE, _GROUPS_A_SIDE = 12, 7


def has_convolutions(sensor: Sensor) -> bool:
    return sensor.counts is None and len(sensor.shape) == 3 and min(sensor.sides) >= SMALLEST_IMAGE


def has_patches(sensor: Sensor, holds_codes: bool = False) -> bool:
    if sensor.counts is not None or not 2 <= len(sensor.shape) <= 4 or not sensor.width:
        return False
    side = min(sensor.sides)
    if sensor.is_pixels or _declares_codes(sensor) or (holds_codes and _is_grid(sensor)):
        return side >= SMALLEST_GRID
    is_table = len(sensor.shape) == 2 and sensor.dtype.itemsize > 1  # of measurements, unless it is large
    return side >= (SMALLEST_FRAME if is_table else SMALLEST_IMAGE)


def is_picture(sensor: Sensor) -> bool:
    """Whether it is too large for a board that is read cell by cell. Every camera's frame is one."""
    return has_patches(sensor) and min(sensor.sides) >= SMALLEST_IMAGE


def may_hold_codes(sensor: Sensor) -> bool:
    """Whether it could be a grid of codes whose space allows more values than it holds."""
    return has_patches(sensor, True) and _is_grid(sensor) and sensor.low.min() >= 0 and sensor.high.max() >= MOST_CODES


def _is_grid(sensor: Sensor) -> bool:
    is_whole = sensor.dtype.kind in "iu" and isinstance(sensor.space, spaces.Box)
    return is_whole and min(sensor.sides) < SMALLEST_FRAME


def _declares_codes(sensor: Sensor) -> bool:
    return _is_grid(sensor) and 1 < int(sensor.high.max()) - int(sensor.low.min()) < MOST_CODES


class Tiling:
    """A frame as [groups, patches in a group, values in a patch], flattened: value k is element `table[k]`.

    In a grid of codes, value k is whether that element equals `codes[k]`.
    """

    def __init__(self, sensor: Sensor, holds_codes: bool = False) -> None:
        cells, self.frame_size = _cells(sensor), math.prod(sensor.shape)
        sides, ranges = cells.shape[:2], _code_ranges(sensor, cells, holds_codes)
        if ranges:
            cells = np.repeat(cells, list(map(len, ranges)), axis=2)
        if min(sides) >= SMALLEST_FRAME:
            size = stride = 4 * max(1, round(math.sqrt(math.prod(sides)) / (4 * _PATCHES_A_SIDE)))
        else:
            size, stride = (2, 1) if ranges or min(sides) < SMALLEST_IMAGE else (4, 2) if min(sides) >= 16 else (3, 1)
        rows, columns = (_windows(side, min(size, side), stride) for side in sides)
        self.groups, self.group_size = len(rows) * len(columns), rows.shape[1] * columns.shape[1]
        table = cells[rows[:, None, :, None, :, None], columns[None, :, None, :, None, :]]
        patches = table.reshape(self.groups * self.group_size, -1)
        order = patches[0].argsort(kind="stable")  # as the values lie in memory, so that runs are copied whole
        self.table, self.patch_size = patches[:, order].ravel(), len(order)
        self.codes = np.tile(np.resize(np.concatenate(ranges), len(order))[order], len(patches)) if ranges else None


def _cells(sensor: Sensor) -> np.ndarray:
    """Flat indices, as [height, width, channels]. A cube that states no layout has them last, as most grids do."""
    index, shape = np.arange(math.prod(sensor.shape)).reshape(sensor.shape), sensor.shape
    is_bare_cube = len(shape) > 2 and len(set(shape[-3:])) == 1 and stated_layout(sensor.space) is None
    if is_bare_cube or not sensor.channels_first:
        index = np.moveaxis(index, -1, 0)
    return np.moveaxis(index.reshape(-1, *sensor.sides), 0, -1)


def _code_ranges(sensor: Sensor, cells: np.ndarray, holds_codes: bool) -> list[np.ndarray]:
    """The codes of each channel, or none if the values are quantities or only 0 and 1."""
    if _declares_codes(sensor):
        lows, highs = sensor.low.take(cells).min(axis=(0, 1)), sensor.high.take(cells).max(axis=(0, 1))
        return [np.arange(int(low), int(high) + 1) for low, high in zip(lows, highs, strict=True)]
    return [np.arange(UNDECLARED_CODES)] * cells.shape[2] if holds_codes else []


def _windows(side: int, size: int, stride: int) -> np.ndarray:
    """Positions along one side, as [groups, patches in a group, size]. What would overhang moves back inside."""
    count = -(-(side - size) // stride) + 1
    group = -(-count // _GROUPS_A_SIDE)
    starts = np.minimum(np.arange(0, count, group), count - group)[:, None] + np.arange(group)
    return np.minimum(starts * stride, side - size)[..., None] + np.arange(size)
