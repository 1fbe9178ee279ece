"""One array, or a flat dict of them: the form that observations take everywhere."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

Arrays: TypeAlias = np.ndarray | dict[str, np.ndarray]
# One array or tensor, or a flat dict of them, in code that takes NumPy's and torch's alike.
Rows: TypeAlias = Any
# What an env gives or takes, in whatever form its space has: an array, a number, or tuples, dicts and lists of these.
EnvValue: TypeAlias = Any

# The key under which `named` files a lone array.
SINGLE = ""


def map_arrays(function: Callable[[Rows], Rows], arrays: Rows) -> Rows:
    """Apply `function` to the array, or to each array of the dict. Tensors work too."""
    if type(arrays) is not np.ndarray and isinstance(arrays, Mapping):
        return {key: function(array) for key, array in arrays.items()}
    return function(arrays)


def named(arrays: Rows) -> dict[str, Rows]:
    """A dict either way, so that one loop serves both forms."""
    return arrays if isinstance(arrays, dict) else {SINGLE: arrays}


def unnamed(arrays: dict[str, Rows]) -> Rows:
    """Undo `named`."""
    return arrays[SINGLE] if len(arrays) == 1 and SINGLE in arrays else arrays


def count_rows(arrays: Arrays) -> int:
    return len(next(iter(arrays.values())) if isinstance(arrays, dict) else arrays)
