"""Carry weights over to spaces that have changed.

A module's `axes` maps patterns for its tensors' names to an axis and the layouts that it may have, such as "F A K":

- F: the encoder's features; S: those of its flat sensors; B: those of its Boxes.
- A: the encoded action; C: its continuous values; M: its choices; L: the same, as logits; X: the cells that two
  branches name together.
- P: the values that only a critic reads.
- K: as many columns as are left, which stay; a number: so many; N: one that starts anew.

A new input gets weights of zero. A new choice gets the mean of its branch, and its logit lies well below that.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import groupby, product
from typing import cast

import torch
from gymnasium import spaces

from recall_rl.base.spaces.changes import Parts, labels, parts_of

Axes = Mapping[str, tuple[int, Sequence[str]]]
Labels = dict[str, list[Hashable]]  # by letter

UNLIKELY = 5.0
_FIRST_LAYER = r"layers\.0\.(rnn\.weight_ih_l0|(stores\.projection|sees\.0|projection|entry|query|layer\.0)\.weight)"
CORE_INPUT = rf"((memory\.)?{_FIRST_LAYER}|shared\.weight)"  # with slots or without
ENCODER_AXES: Axes = {
    r"privileged_encoder\.(mean|variance|standardizer\.units)": (-1, ["P"]),
    r"privileged_encoder\.standardizer\._extra_state": (0, ["N N" + " P" * 40]),
    r".*(extractor|encoder)\.(mean|variance|standardizer\.units)": (-1, ["S"]),
    r".*(extractor|encoder)\.standardizer\._extra_state": (0, ["N N" + " B" * 40]),  # 8 moments and 32 waiting rows
}


def labels_of(old: Sequence[spaces.Space], new: Sequence[spaces.Space], images: Mapping[str, int]) -> list[Labels]:
    """For an observation space and an action space, before and now. `images` has the features of each image."""
    sensors, actions = (parts_of(*pair) for pair in zip(old, new, strict=True))
    return [_of_sensors(seen, images) | _of_actions(parts) for seen, parts in zip(sensors, actions, strict=True)]


def carry_over(
    saved: Mapping[str, torch.Tensor], fresh: Mapping[str, torch.Tensor], axes: Axes, old: Labels, new: Labels
) -> dict[str, torch.Tensor]:
    """`saved`, laid out as `fresh` is wherever `axes` says how. Whatever else differs is left for loading to refuse."""
    state = dict(saved)
    for name in saved.keys() & fresh.keys():
        axis, layouts = next((rule for pattern, rule in axes.items() if re.fullmatch(pattern, name)), (0, ()))
        for layout in layouts:
            had, has = (one.detach().cpu().movedim(axis, 0) for one in (saved[name], fresh[name]))
            before, now = _columns(layout, old, len(had)), _columns(layout, new, len(has))
            stays = [[one for one in columns if one[0] == "K"] for columns in (before, now)]
            if (len(before), len(now), had.shape[1:]) == (len(had), len(has), has.shape[1:]) and stays[0] == stays[1]:
                state[name] = _moved(had, has, before, now, is_input=axis == 1, is_bias="bias" in name).movedim(0, axis)
                break
    return state


def _moved(
    had: torch.Tensor,
    has: torch.Tensor,
    before: list,
    now: list,
    is_input: bool,
    is_bias: bool,
) -> torch.Tensor:
    moved, places = has * (not is_input), {label: index for index, label in enumerate(before) if label[0] != "N"}
    branches = defaultdict(list)
    for index, (letter, _, label) in enumerate(before):
        if letter in "ML":
            branches[letter, label[:2]].append(index)
    kept = [index for index, label in enumerate(now) if label in places]
    moved[kept] = had[[places[now[index]] for index in kept]].to(moved)
    for index, (letter, _, label) in enumerate(now):
        if letter in "ML" and now[index] not in places and (others := branches.get((letter, label[:2]))):
            moved[index] = had[others].mean(dim=0) - UNLIKELY * (letter == "L" and is_bias)
    return moved


def _columns(layout: str, known: Labels, size: int) -> list[tuple[str, int, Hashable]]:
    """Each with its letter, its place in the layout, and its label."""
    words = layout.split()
    groups = [range(int(word)) if word.isdigit() else known.get(word, [0] * (word == "N")) for word in words]
    rest = range(size - sum(map(len, groups)))
    return [(word, at, one) for at, word in enumerate(words) for one in (rest if word == "K" else groups[at])]


def _of_sensors(sensors: Parts, images: Mapping[str, int]) -> Labels:
    flat = {key: part for key, part in sensors.items() if key not in images}
    columns = {key: labels(key, part) for key, part in flat.items()}
    own: list[Hashable] = [label for part in columns.values() for label in part]
    boxes: list[Hashable] = [label for key in flat if isinstance(flat[key].space, spaces.Box) for label in columns[key]]
    return {"S": own, "B": boxes, "F": own + [(key, k) for key in sensors if key in images for k in range(images[key])]}


def _of_actions(parts: Parts) -> Labels:
    values: list[Hashable] = []
    choices: list[Hashable] = []
    for key, part in parts.items():
        if isinstance(part.space, spaces.MultiBinary):
            choices += [(*label, bit) for label in labels(key, part) for bit in (0, 1)]
        else:
            (values if part.one_hot is None else choices).extend(labels(key, part))
    branches = [list(own) for _, own in groupby(choices, key=lambda label: cast(tuple, label)[:2])]
    cells: list[Hashable] = list(product(*branches)) if len(branches) == 2 else []
    return {"X": cells, "C": values, "M": choices, "L": choices, "A": values + choices}
