"""The fields of an episode as named columns, and the checks that keep bad values out of them.

A lone array is the column "obs" or "actions"; the parts of a dict are "obs/camera", "actions/discrete" and so on.
"""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from recall_rl.base.arrays import Arrays, Rows
from recall_rl.episodes.ring import Columns

MASKS, EXTRAS = "action_masks", "extras"


def to_columns(field: str, arrays: Rows) -> Columns:
    if isinstance(arrays, Mapping):
        return {f"{field}/{key}": array for key, array in arrays.items()}
    return {field: arrays}


def names_of(field: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if name.partition("/")[0] == field]


def from_columns(field: str, columns: Columns) -> Arrays:
    if field in columns:
        return columns[field]
    return {name.partition("/")[2]: columns[name] for name in names_of(field, columns)}


def combine(function: Callable[[list[np.ndarray]], np.ndarray], rows: list[Rows]) -> Rows:
    """`function`, such as `np.concatenate`, of the arrays, or of those that the dicts have under each key."""
    if isinstance(rows[0], dict):
        return {key: function([row[key] for row in rows]) for key in rows[0]}
    return function(rows)


def label(name: str) -> str:
    """A column as the user wrote it: obs['camera']."""
    field, _, key = name.partition("/")
    return f"{field}[{key!r}]" if key else field


def numbers(name: str, value: object, dtype: type[np.generic] | np.dtype | None = None) -> np.ndarray:
    """`value` as an array of finite numbers with at least one axis."""
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"The rows of {label(name)} differ in shape") from None
    if array.dtype.kind not in "fiub" or not array.ndim:
        raise ValueError(f"{label(name)} must be an array of numbers with a row for each step, not {value!r:.80}")
    check_finite(name, array)
    if dtype is not None and array.dtype != dtype:
        with np.errstate(over="ignore"):
            array = array.astype(dtype)
        check_finite(name, array)
    return array


def flags(name: str, value: object) -> np.ndarray:
    array = numbers(name, value)
    if array.dtype != np.bool_ and not ((array == 0) | (array == 1)).all():
        raise ValueError(f"{name} holds only True and False, or 1 and 0, not {value!r:.80}")
    return array.astype(np.bool_, copy=False)


def check_finite(name: str, array: np.ndarray) -> None:
    if array.dtype.kind == "f" and np.count_nonzero(finite := np.isfinite(array)) < array.size:
        row = np.argmin(finite.reshape(len(array), -1).all(axis=1))
        raise ValueError(f"{label(name)} has a NaN or infinite value in row {row}")


def check_layout(columns: Columns, layout: Columns) -> None:
    """Refuse columns that those of `layout` cannot hold unchanged. Either side may lack masks."""
    given, held = (sorted(map(label, names.keys() - {MASKS})) for names in (columns, layout))
    if given != held:
        raise ValueError(f"The episode has {', '.join(given)}, but the buffer's episodes have {', '.join(held)}")
    for name, array in columns.items():
        stored = layout.get(name, array)
        if array.shape[1:] != stored.shape[1:]:
            raise ValueError(
                f"Each step of {label(name)} has shape {array.shape[1:]}, but the buffer holds shape {stored.shape[1:]}"
            )
        if array.dtype != stored.dtype and not _survives(array, stored.dtype):
            raise ValueError(
                f"{label(name)} has dtype {array.dtype}, but the buffer holds {stored.dtype}: convert it with astype"
            )


def _survives(array: np.ndarray, dtype: np.dtype) -> bool:
    if (array.dtype.kind == "f") != (dtype.kind == "f"):
        return False
    with np.errstate(over="ignore"):
        return np.array_equal(array.astype(dtype), array)
