"""Godot RL Agents' expert demos: JSON `[[observations, actions], ...]`, with no rewards, flags or spaces.

godot-native-rl wraps the same list in an object that also describes the actions.
"""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field

from recall_rl.base.arrays import Arrays
from recall_rl.episodes.columns import numbers
from recall_rl.episodes.demos.reading import prefixed, read_json, validated
from recall_rl.episodes.episode import Episode, finished_episode


class ActionPart(BaseModel):
    size: int = Field(ge=1, le=2**31)
    action_type: Literal["discrete", "continuous"]


class Wrapper(BaseModel):
    format_version: Literal["gnrl_v1"]
    action_space: dict[str, ActionPart] = {}


def read_godot(path: Path) -> Iterator[Episode]:
    episodes, action_space = read_json(path), {}
    if isinstance(episodes, dict) and "demo_trajectories" in episodes:
        episodes, action_space = episodes["demo_trajectories"], validated(Wrapper, episodes).action_space
    if not isinstance(episodes, list):
        raise ValueError("it is JSON, but not a list of Godot episodes, [[observations, actions], ...]")
    for index, entry in enumerate(episodes):
        with prefixed(f"episode {index} is not valid"):
            match entry:
                case [[] | [_], []]:  # it ended before its first decision
                    continue
                case [list(obs), list(actions)]:
                    if len(obs) != (length := len(actions)) + 1:
                        raise ValueError(f"{length} actions need {length + 1} observations, but it has {len(obs)}")
                    rows = _typed(_table("actions", actions), action_space)
                    yield finished_episode(_table("observations", obs), rows, np.zeros(length), terminated=True)
                case _:
                    raise ValueError("it must be a pair of lists, [observations, actions]")


def _table(name: str, rows: list[Any]) -> np.ndarray:
    """float64 [rows, width]. Types are checked first, since NumPy would read "1" as a number and null as NaN."""
    rows = [row if isinstance(row, list) else [row] for row in rows]
    if not set(map(type, chain.from_iterable(rows))) <= {int, float, bool}:
        index = next(i for i, row in enumerate(rows) if not all(isinstance(value, int | float) for value in row))
        raise ValueError(f"row {index} of the {name} is not a flat list of numbers")
    for index, row in enumerate(rows):
        if not row:
            raise ValueError(f"row {index} of the {name} is empty")
        if len(row) != len(rows[0]):
            raise ValueError(f"row {index} of the {name} has {len(row)} values, but row 0 has {len(rows[0])}")
    try:
        return numbers(name, np.array(rows, np.float64))
    except OverflowError:
        raise ValueError(f"a number in the {name} is too large") from None


def _typed(rows: np.ndarray, action_space: dict[str, ActionPart]) -> Arrays:
    if not action_space:
        return rows
    widths = [1 if part.action_type == "discrete" else part.size for part in action_space.values()]
    if rows.shape[1] != sum(widths):
        raise ValueError(f"its actions have {rows.shape[1]} values, but the action_space describes {sum(widths)}")
    parts = dict(zip(action_space, np.split(rows, np.cumsum(widths)[:-1], axis=1), strict=True))
    for name, part in action_space.items():
        if part.action_type == "discrete":
            if (wrong := parts[name][(parts[name] % 1 != 0) | (parts[name] < 0) | (parts[name] >= part.size)]).size:
                raise ValueError(f"the action {name!r:.80} is {wrong[0]}, not an index from 0 to {part.size - 1}")
            parts[name] = parts[name].astype(np.int64)
    return parts if len(parts) > 1 else parts.popitem()[1]
