"""Godot RL Agents' expert demos: JSON `[[observations, actions], ...]`, with no rewards, flags or spaces.

godot-native-rl wraps the same list in an object that also describes the actions.
"""

import gc
import json
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from recall_rl.base.arrays import Arrays
from recall_rl.episodes.columns import numbers
from recall_rl.episodes.demos import limits
from recall_rl.episodes.demos.endings import finished_episode
from recall_rl.episodes.episode import Episode

WRAPPER_VERSION = "gnrl_v1"


def read_godot(path: Path) -> Iterator[Episode]:
    episodes, action_space = _unwrap(read_json(path))
    for index, entry in enumerate(episodes):
        try:
            episode = _episode(entry, action_space)
        except ValueError as error:
            raise ValueError(f"episode {index} is not valid: {error}") from None
        if episode is not None:
            yield episode


def read_json(path: Path) -> Any:
    text = limits.read_file(path, limits.JSON_FILE_BYTES)
    # The cycle collector would scan the rows again and again while they pile up, and JSON holds no cycles.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return json.loads(text, object_pairs_hook=_unique_keys)
    except RecursionError:
        raise ValueError(f"the lists in {path.name} are nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{path.name} is cut short or is not valid JSON: {error}") from None
    finally:
        if was_collecting:
            gc.enable()


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"the key {repeated[0]!r:.80} is repeated")
    return dict(pairs)


def _unwrap(document: Any) -> tuple[list[Any], dict[str, tuple[int, bool]]]:
    """The episodes, and each action's size and whether it is discrete, if the file says."""
    parts = {}
    if isinstance(document, dict) and "demo_trajectories" in document:
        if (version := document.get("format_version")) != WRAPPER_VERSION:
            raise ValueError(f"its format_version is {version!r:.80}, but only {WRAPPER_VERSION!r} is known")
        if not isinstance(space := document.get("action_space", {}), dict):
            raise ValueError(f"its action_space must be an object, not {space!r:.80}")
        for name, part in space.items():
            size, kind = (part.get("size"), part.get("action_type")) if isinstance(part, dict) else (0, None)
            # Godot writes an integer that has been through its own JSON parser as 5.0.
            if kind not in ("discrete", "continuous") or not isinstance(size, int | float) or size % 1 or size < 1:
                raise ValueError(
                    f"the action {name!r:.80} needs a size of 1 or more and an action_type of 'discrete' or "
                    f"'continuous', not {part!r:.80}"
                )
            parts[name] = (min(int(size), 2**31), kind == "discrete")
        document = document["demo_trajectories"]
    if not isinstance(document, list):
        raise ValueError("it is JSON, but not a list of Godot episodes, [[observations, actions], ...]")
    return document, parts


def _episode(entry: Any, action_space: dict[str, tuple[int, bool]]) -> Episode | None:
    if not (isinstance(entry, list) and len(entry) == 2 and all(isinstance(part, list) for part in entry)):
        raise ValueError("it must be a pair of lists, [observations, actions]")
    obs, actions = entry
    if not actions and len(obs) <= 1:  # it ended before its first decision
        return None
    if len(obs) != len(actions) + 1:
        raise ValueError(f"{len(actions)} actions need {len(actions) + 1} observations, but it has {len(obs)}")
    rows = _table("actions", actions)
    return finished_episode(
        _table("observations", obs),
        _typed(rows, action_space) if action_space else rows,
        np.zeros(len(rows), np.float32),
        terminated=True,
    )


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


def _typed(rows: np.ndarray, action_space: dict[str, tuple[int, bool]]) -> Arrays:
    widths = [1 if is_discrete else size for size, is_discrete in action_space.values()]
    if rows.shape[1] != sum(widths):
        raise ValueError(f"its actions have {rows.shape[1]} values, but the action_space describes {sum(widths)}")
    parts = dict(zip(action_space, np.split(rows, np.cumsum(widths)[:-1], axis=1), strict=True))
    for name, (size, is_discrete) in action_space.items():
        if is_discrete:
            choices = parts[name]
            if (wrong := (choices % 1 != 0) | (choices < 0) | (choices >= size)).any():
                raise ValueError(f"the action {name!r:.80} is {choices[wrong][0]}, not an index from 0 to {size - 1}")
            parts[name] = choices.astype(np.int64)
    return parts if len(parts) > 1 else parts.popitem()[1]
