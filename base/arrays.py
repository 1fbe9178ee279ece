"""One array, or a flat dict of them: the form that observations take everywhere."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

Arrays: TypeAlias = np.ndarray | dict[str, np.ndarray]

# The key under which `named` files a lone array.
SINGLE = ""


def map_arrays(function: Callable[[Any], Any], arrays: Any) -> Any:
    """Apply `function` to the array, or to each array of the dict. Tensors work too."""
    if isinstance(arrays, Mapping):
        return {key: function(array) for key, array in arrays.items()}
    return function(arrays)


def named(arrays: Any) -> dict[str, Any]:
    """A dict either way, so that one loop serves both forms."""
    return arrays if isinstance(arrays, dict) else {SINGLE: arrays}


def unnamed(arrays: dict[str, Any]) -> Any:
    """Undo `named`."""
    return arrays[SINGLE] if len(arrays) == 1 and SINGLE in arrays else arrays


def count_rows(arrays: Arrays) -> int:
    return len(next(iter(arrays.values())) if isinstance(arrays, dict) else arrays)
