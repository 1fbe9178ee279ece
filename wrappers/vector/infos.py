"""A Gymnasium vector env's infos: an array or dict for each key, and under "_key" the rows that have it."""

from typing import Any

import numpy as np

from recall_rl.wrappers.vector.batched import Info


def copied(infos: Info) -> Info:
    """The env may write into its arrays again before a row's info is built."""
    if not isinstance(infos, dict):
        raise TypeError(
            f"A vector env must return its infos as one dict, not as a {type(infos).__name__}. "
            "If it is wrapped in DictInfoToList, leave that out."
        )
    return {
        key: value.copy() if isinstance(value, np.ndarray) else copied(value) if isinstance(value, dict) else value
        for key, value in infos.items()
    }


def rows_with(infos: Info, key: str, n: int) -> np.ndarray:
    """[n] bool. A key with no companion holds for every row."""
    return np.asarray(infos[f"_{key}"], np.bool_) if f"_{key}" in infos else np.full(n, key in infos)


def row_of(infos: Info, row: int, n: int) -> Info:
    """One env's own info."""
    return {key: value_in(value, row, n) for key, value in infos.items() if has(infos, key, row)}


def has(infos: Info, key: Any, row: int) -> bool:
    if key not in infos or (isinstance(key, str) and key[:1] == "_" and key[1:] in infos):
        return False
    return f"_{key}" not in infos or bool(infos[f"_{key}"][row])


def value_in(value: Any, row: int, n: int) -> Any:
    """What has no axis of envs, such as a frame count, is the same for all."""
    if isinstance(value, dict):
        return row_of(value, row, n)
    is_batched = len(value) == n if isinstance(value, list | tuple) else getattr(value, "shape", ())[:1] == (n,)
    return value[row] if is_batched else value
