"""Which values of one space are which of another: parts by their names, and the values in a part by their places."""

from collections.abc import Hashable, Mapping

import numpy as np
from gymnasium import spaces

from recall_rl.base.arrays import SINGLE
from recall_rl.base.spaces.observations import ObservationSpec, Sensor

Parts = Mapping[str, Sensor]


def parts_of(old: spaces.Space, new: spaces.Space) -> tuple[dict[str, Sensor], dict[str, Sensor]]:
    """A lone old space takes the name of the one new part that has its shape, and the other way round."""
    before, now = ObservationSpec(old).sensors, ObservationSpec(new).sensors
    before, now = dict(before), dict(now)
    for lone, others in (before, now), (now, before):
        if SINGLE in lone and SINGLE not in others:
            alike = [key for key, part in others.items() if part.shape == lone[SINGLE].shape]
            if len(alike) == 1:
                lone[alike[0]] = lone.pop(SINGLE)
    return before, now


def labels(key: str, part: Sensor) -> list[tuple[Hashable, ...]]:
    """For each column that the part has in a network: its key, its place and, for a category, its value."""
    places = [place or (0,) for place in np.ndindex(part.shape)]
    if part.one_hot is None:
        return [(key, place) for place in places]
    pairs = zip(part.one_hot.columns.tolist(), part.one_hot.values.tolist(), strict=True)
    return [(key, places[column], value) for column, value in pairs]


def describe_changes(kind: str, old: spaces.Space, new: spaces.Space) -> str | None:
    """None if every value is where it was. Raises ValueError if the two have none in common."""
    before, now = ({key: set(labels(key, part)) for key, part in parts.items()} for parts in parts_of(old, new))
    is_rescaled = kind == "action" and _is_rescaled(old, new)
    note = " The bounds differ, and each action keeps its share of the range." * is_rescaled
    if before == now:
        return note.strip() or None
    groups: dict[str, dict[str, int]] = {"kept": {}, "added": {}, "dropped": {}}
    for key in before | now:
        had, has = before.get(key, set()), now.get(key, set())
        for counts, values in zip(groups.values(), (had & has, has - had, had - has), strict=True):
            counts |= {key: len(values)} if values else {}
    if not groups["kept"]:
        raise ValueError(
            f"Nothing of the older agent's {kind} fits: it had {old}, and this env has {new}. Give a Dict's parts "
            "their earlier names and append new values after the old ones, or start without init_path."
        )
    listed = {
        verb: ", ".join(f"{count} of {key!r}" if key else str(count) for key, count in counts.items())
        for verb, counts in groups.items()
    }
    changes = "; ".join(f"{verb} {text}" for verb, text in listed.items() if text)
    return f"From the older agent's {kind}: {changes}.{note}"


def _is_rescaled(old: spaces.Space, new: spaces.Space) -> bool:
    before, now = (
        {
            label: bounds
            for key, part in parts.items()
            if isinstance(part.space, spaces.Box)
            for label, *bounds in zip(labels(key, part), part.low.flat, part.high.flat, strict=True)
        }
        for parts in parts_of(old, new)
    )
    return any(before[label] != now[label] for label in before.keys() & now.keys())
