"""Which choices of an action get a slot each, and which part of the observation is each one's own.

Stored weights were learned on these matches, so other rules need a new value of the `slots` setting.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from recall_rl.base.arguments import unknown_name
from recall_rl.base.spaces.actions import ActionSpec, mask_keys
from recall_rl.base.spaces.images import SMALLEST_FRAME, has_patches
from recall_rl.base.spaces.observations import SEPARATOR, ObservationSpec, Sensor

FEWEST_LINED_UP, FEWEST, MOST = 6, 9, 400  # choices
SMALLEST_SIDE = 4  # of a grid that no observation shows. Two shorter branches are mostly a game's controls.
WIDEST_ROW = 64

Stated = bool | Mapping[str, int | list[int]]


class Part(NamedTuple):
    """Some of an observation, with a row for each choice or for all but one."""

    label: str
    keys: tuple[str, ...]
    table: np.ndarray  # [rows, width]: columns of those sensors' features, side by side
    grid: tuple[int, ...] = ()


class Match(NamedTuple):
    size: int  # how many choices
    first: int  # the column of the first choice, in an encoded action
    is_joint: bool  # whether two branches name a cell
    grid: tuple[int, ...]  # the height and width, if the choices are cells
    parts: list[Part]
    sees_choices: bool = True  # whether the network is told the previous action

    @property
    def is_shown(self) -> bool:
        """Whether more than a mask lines up."""
        return any(not mask_keys(part.keys) for part in self.parts)

    def describe(self) -> str:
        choices = "the {} x {} cells".format(*self.grid) if self.grid else f"{self.size} choices"
        seen = [f"its part of the {part.label}" for part in self.parts]
        seen += ["what followed when it was last chosen"] * self.sees_choices
        return f"Slots: one for each of {choices}. Each sees {', and '.join(seen) or 'nothing of its own'}."


def match_slots(
    observations: ObservationSpec, actions: ActionSpec, stated: Stated, sees_choices: bool = True
) -> Match | None:
    """`stated` is False for none, True to go by the spaces, or the axis of each sensor that lines up."""
    stated = bool(stated) if stated in (0, 1) else stated
    if not isinstance(stated, bool | Mapping):
        raise ValueError(f'slots must be True, False or a dict such as {{"jobs": 0}}, not {stated!r:.80}')
    sensors, branches, is_free = observations.sensors, actions.branches, stated is True
    sees_frames = any(has_patches(one) and min(one.sides) >= SMALLEST_FRAME for one in sensors.values())
    if stated is False or (is_free and (sees_frames or not branches)):
        return None
    if not branches:
        raise ValueError(f"slots are for discrete choices, and {actions.space} has none")
    candidates = [Match(max(branches), actions.continuous + sum(branches[: np.argmax(branches)]), False, (), [])]
    if len(branches) == 2 and not actions.continuous and min(branches) > 2:
        candidates.insert(0, Match(math.prod(branches), 0, True, branches, []))
    find = _lined_up if isinstance(stated, bool) else partial(_as_stated, stated=stated)
    found = [one._replace(parts=list(find(sensors, one))) for one in candidates if one.size <= MOST]
    for match in sorted(found, key=lambda one: not one.is_shown):
        is_many = min(match.grid) >= SMALLEST_SIDE if match.is_joint else match.size >= FEWEST
        fits = match.size >= FEWEST_LINED_UP if match.is_shown else is_many and sees_choices
        if fits if isinstance(stated, bool) else len(match.parts) == len(stated):
            grids = [part.grid for part in match.parts if not mask_keys(part.keys)] or [()]
            is_list = any(not part.grid and part.table.shape[1] > 1 for part in match.parts)
            return match._replace(grid=match.grid or (() if is_list else max(grids)), sees_choices=sees_choices)
    if is_free:
        return None
    shapes = {key: sensor.shape for key, sensor in sensors.items()}
    raise ValueError(
        f"slots={stated} does not fit: each axis needs a row for every choice of {actions.space}, or for all but one, "
        f"and there can be at most {MOST} choices. The observation has the shapes {shapes}."
    )


def _as_stated(sensors: dict[str, Sensor], match: Match, stated: Mapping[str, int | list[int]]) -> Iterator[Part]:
    for key, axes in stated.items():
        if key not in sensors:
            raise ValueError(unknown_name("observation in slots", key, sensors))
        wanted = [axis + len(sensors[key].shape) * (axis < 0) for axis in np.ravel(axes).tolist()]
        yield from (part for own, part in _ways(key, sensors[key], match) if own == wanted)


def _lined_up(sensors: dict[str, Sensor], match: Match) -> Iterator[Part]:
    """Entries that are alike and as many as the choices, and then one axis, or two, of each other sensor."""
    alike, rest = defaultdict[tuple[str, str], list[str]](list), dict(sensors)
    for key in sorted(sensors, key=lambda key: (len(key), key)):  # so "job10" comes after "job9"
        folders = [folder.rstrip("0123456789") for folder in key.split(SEPARATOR)]
        alike[SEPARATOR.join(folders), repr(sensors[key].space)].append(key)
    for keys in alike.values():
        if match.size - len(keys) in (0, 1) and 0 < (width := sensors[keys[0]].width) <= WIDEST_ROW:
            label = f"observation[{keys[0]!r}] to [{keys[-1]!r}]"
            yield Part(label, tuple(keys), np.arange(len(keys) * width).reshape(-1, width))
            rest = {key: sensor for key, sensor in rest.items() if key not in keys}
    for key, sensor in rest.items():
        parts = [part for _, part in _ways(key, sensor, match) if part.table.shape[1] <= WIDEST_ROW]
        yield from sorted(parts, key=lambda part: -len(part.table))[:1]


def _ways(key: str, sensor: Sensor, match: Match) -> Iterator[tuple[list[int], Part]]:
    """Categories are one-hot along one more axis, which lines up only if there is no other."""
    if not sensor.width or (sensor.counts is not None and len({*sensor.counts}) > 1):
        return
    columns, axes = np.arange(sensor.width).reshape(*sensor.shape, -1), range(len(sensor.shape) or 1)
    for own in [[axis] for axis in axes] + [[axis, axis + 1] for axis in axes[:-1]]:
        sides = tuple(columns.shape[axis] for axis in own)
        grid, rows = sides if len(own) > 1 else (), math.prod(sides)
        fits = rows == match.size and grid in ((), match.grid) if match.is_joint else match.size - rows in (0, 1)
        if fits and min(sides) > 1:
            label = f"{sensor.label} along ax{'ie'[bool(grid)]}s {' and '.join(map(str, own))}"
            yield own, Part(label, (key,), np.moveaxis(columns, own, range(len(own))).reshape(rows, -1), grid)
