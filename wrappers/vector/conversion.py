"""Copy what an env returned, refusing what NumPy would silently broadcast or cast."""

from copy import deepcopy
from functools import cache
from typing import Any

import numpy as np

from recall_rl.base.spaces.observations import Sensor

_IMMUTABLE = frozenset({bool, int, float, str, type(None), np.bool_, np.int64, np.float32, np.float64})


def copy_info(info: dict[str, Any]) -> dict[str, Any]:
    return {key: value if type(value) in _IMMUTABLE else copy_value(value) for key, value in info.items()}


def copy_value(value: Any) -> Any:
    """As `deepcopy`, but quicker for what envs usually return."""
    if type(value) is dict:
        return copy_info(value)
    if type(value) is tuple and _IMMUTABLE.issuperset(map(type, value)):
        return value
    return value.copy() if type(value) is np.ndarray and not value.dtype.hasobject else deepcopy(value)


def converted(sensor: Sensor, value: Any, index: int) -> np.ndarray:
    """One env's value, in the sensor's shape."""
    array = np.asarray(value)
    if array.shape == sensor.shape and _always_fits(array.dtype, sensor.dtype):
        return array
    return _checked(sensor, value, sensor.shape, f"Env {index}", "its space has the shape")


def converted_rows(sensor: Sensor, value: Any, n: int) -> np.ndarray:
    """A copy of a vector env's values, as [n, *shape] of the sensor's dtype."""
    shape = (n, *sensor.shape)
    if type(value) is not np.ndarray or value.shape != shape or value.dtype != sensor.dtype:
        value = _checked(sensor, value, shape, "The vector env", f"{n} envs of its space have the shape")
    return value.astype(sensor.dtype, order="C")


@cache
def _always_fits(given: np.dtype[Any], wanted: np.dtype[Any]) -> bool:
    return given.kind in "fiub" and (wanted.kind == "f" or np.can_cast(given, wanted))


def _checked(sensor: Sensor, value: Any, shape: tuple[int, ...], source: str, expectation: str) -> np.ndarray:
    array, returned = np.asarray(value), f"{source} returned an {sensor.label}"
    if array.dtype.kind not in "fiub":
        raise ValueError(f"{returned} that does not hold numbers: {value!r:.80}")
    if array.shape != shape and array.squeeze().shape != tuple(side for side in shape if side != 1):
        raise ValueError(f"{returned} of shape {array.shape}, but {expectation} {shape}")
    if sensor.dtype.kind != "f" and array.dtype != sensor.dtype:
        with np.errstate(invalid="ignore"):
            if (array.astype(sensor.dtype) != array).any():
                raise ValueError(f"{returned} that {sensor.dtype} cannot hold: {value!r:.80}")
    return array.reshape(shape)
