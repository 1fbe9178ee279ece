"""A log with a row for each step, as episodes."""

from collections.abc import Iterator, Mapping
from operator import itemgetter
from pathlib import Path

import numpy as np
import pandas as pd

from recall_rl.base.arrays import Arrays, map_arrays, named, unnamed
from recall_rl.episodes.demos.reading import prefixed
from recall_rl.episodes.demos.table_columns import Names, all_of, find_places
from recall_rl.episodes.demos.table_files import Table, read_table
from recall_rl.episodes.episode import Episode, finished_episode

_FLAGS = {"true": "1", "false": "0", "yes": "1", "no": "0"}


def read_log(source: Path | pd.DataFrame, given: Mapping[str, Names]) -> Iterator[Episode]:
    """An episode ends at a flag, or with the last of its rows.

    Its final observation is its last "next_observations", or a last row that has no action. Failing both, the
    observation before it is repeated.
    """
    log = _Log(read_table(source, given) if isinstance(source, Path) else Table.of(source), given)
    episodes = log.episode_numbers()
    log.rows, episodes = log.rows[order := np.argsort(episodes, kind="stable")], episodes[order]
    acts = ~np.all([log.is_empty(place) for place in log.places_of("actions")], axis=0)
    terminated, truncated, done, is_first = map(log.flags, ("terminated", "truncated", "done", "first"))
    terminated |= done & ~truncated & ("terminated" not in log.places)
    is_last = _last_rows(terminated | truncated | done, acts) | (np.diff(episodes, append=-1) != 0)
    is_last[:-1] |= is_first[1:]
    rewards = np.zeros(len(acts))
    if "reward" in log.places:
        place = log.places_of("reward")[0]
        rewards = log.numbers(place, acts | ~log.is_empty(place)).ravel()
    acts |= ~is_last | (rewards != 0)  # there, a missing action is a fault

    obs, actions = log.vectors("observations"), log.vectors("actions", acts)
    following = log.vectors("next_observations", acts) if "next_observations" in log.places else obs
    masks = np.hstack([*named(log.vectors("action_masks", acts)).values()]) if "action_masks" in log.places else None
    shapes = [unnamed({key: part.shape[1:] for key, part in named(one).items()}) for one in (obs, following)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"its observations have the shape {shapes[0]}, and the next ones {shapes[1]}")
    actions = map_arrays(_as_actions, actions)
    ends = np.flatnonzero(is_last) + 1
    for first, end in zip([0, *ends[:-1].tolist()], ends.tolist(), strict=False):
        steps, final = slice(first, end - 1 + int(acts[end - 1])), named(following if acts[end - 1] else obs)
        if steps.stop > first:
            seen = {key: np.concatenate([part[steps], final[key][end - 1 : end]]) for key, part in named(obs).items()}
            taken, allowed = map_arrays(itemgetter(steps), actions), None if masks is None else masks[steps]
            is_terminated, is_cut = (bool(flags[steps.stop - 1 : end].any()) for flags in (terminated, truncated))
            with prefixed(f"the episode from row {log.number_of(first)}"):
                yield finished_episode(unnamed(seen), taken, rewards[steps], is_terminated, is_cut, allowed)


def _last_rows(is_flagged: np.ndarray, acts: np.ndarray) -> np.ndarray:
    """A flag's own row, or the next if that holds only the final observation."""
    is_followed = is_flagged & acts & np.append(~acts[1:], False)
    return (is_flagged & ~is_followed) | np.roll(is_followed, 1)


class _Log:
    """`rows` are those of the table that hold anything, in the order in which they are read."""

    def __init__(self, table: Table, given: Mapping[str, Names]) -> None:
        self._table, self.places = table, find_places(table.names, given)
        used = all_of(self.places)
        lengths = {table.names[place]: len(np.atleast_1d(table.columns[place])) for place in used}
        if len(set(lengths.values())) > 1 or not all(table.columns[place].ndim for place in used):
            raise ValueError(f"each of its columns must have a row for each step, but their lengths are {lengths}")
        self.rows = np.arange(len(table.columns[used[0]]))
        self.rows = np.flatnonzero(~np.all([self.is_empty(place) for place in used], axis=0))

    def places_of(self, role: str) -> list[int]:
        return all_of({role: self.places[role]})

    def number_of(self, row: int) -> int:
        return int(self.rows[row]) + self._table.first_row

    def is_empty(self, place: int) -> np.ndarray:
        cells = self._table.columns[place][self.rows]
        return np.all(pd.isna(cells) | (cells.dtype == object and _is_blank(cells)), axis=tuple(range(1, cells.ndim)))

    def episode_numbers(self) -> np.ndarray:
        """In the order in which they first appear. An empty cell goes on with the episode above it."""
        if "episode" not in self.places:
            return np.zeros(len(self.rows), np.int64)
        place = self.places_of("episode")[0]
        names = pd.Series(self._table.columns[place][self.rows].ravel()).mask(self.is_empty(place)).ffill()
        return pd.factorize(names.astype(str).str.strip(), use_na_sentinel=False)[0]

    def flags(self, role: str) -> np.ndarray:
        """An empty cell is False."""
        if role not in self.places:
            return np.zeros(len(self.rows), np.bool_)
        place = self.places_of(role)[0]
        values = self._parsed(place).ravel()
        self._refuse(place, ~np.isin(values, (0, 1)) & ~self.is_empty(place), "true, false, 1 or 0")
        return values == 1

    def vectors(self, role: str, is_needed: np.ndarray | bool = True) -> Arrays:
        """A column whose cells are arrays keeps their shape, if it stands alone."""
        found = {}
        for key, places in self.places[role].items():
            parts = [self.numbers(place, is_needed) for place in places]
            is_whole = len(parts) == 1 and parts[0].ndim > 1
            found[key] = parts[0] if is_whole else np.column_stack([p.reshape(len(p), p[:1].size) for p in parts])
        return unnamed(found)

    def numbers(self, place: int, is_needed: np.ndarray | bool = True) -> np.ndarray:
        """With 0 where none is needed."""
        values = self._parsed(place)
        is_sound = np.isfinite(values).all(axis=tuple(range(1, values.ndim)))
        self._refuse(place, is_needed & ~is_sound, "a number" + " with a decimal comma" * (self._table.decimal == ","))
        return np.nan_to_num(values, posinf=0, neginf=0)

    def _parsed(self, place: int) -> np.ndarray:
        """With NaN for what is no number."""
        values = self._table.columns[place][self.rows]
        if values.dtype == object and len(values) and (shape := np.shape(values[0])):  # each cell is an array
            values = np.array([cell if np.shape(cell) == shape else np.full(shape, np.nan) for cell in values])
        if values.dtype.kind not in "fiub":
            texts = pd.Series(values.ravel()).astype(str).str.strip().str.lower().replace(_FLAGS)
            texts = texts.str.replace("\N{MINUS SIGN}", "-")
            texts = texts.str.translate(str.maketrans(",.", ".?")) if self._table.decimal == "," else texts
            values = pd.to_numeric(texts, errors="coerce").to_numpy(np.float64).reshape(values.shape)
        return values

    def _refuse(self, place: int, is_wrong: np.ndarray, wanted: str) -> None:
        if is_wrong.any():
            cell = self._table.columns[place][self.rows[row := int(is_wrong.argmax())]]
            found = "is empty" if self.is_empty(place)[row] else f"holds {str(cell)!r:.60}"
            name = self._table.names[place]
            raise ValueError(f"row {self.number_of(row)}, column {name!r} {found}, and must be {wanted}")


def _is_blank(cells: np.ndarray) -> np.ndarray:
    return np.frompyfunc(lambda cell: isinstance(cell, str) and not cell.strip(), 1, 1)(cells).astype(np.bool_)


def _as_actions(actions: np.ndarray) -> np.ndarray:
    """A table does not tell 2 from 2.0, so actions are floats, which fit either kind of space."""
    is_choice = actions.shape[1:] == (1,) and not (actions % 1).any()
    return (actions[:, 0] if is_choice else actions).astype(np.float64)
