"""Checks of users' arguments, with messages that name the argument."""

import difflib
import math
from collections.abc import Iterable
from numbers import Integral, Real

import numpy as np


def check_integer(name: str, value: object, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}")
    return int(value)


def check_steps(name: str, value: object, minimum: int) -> int:
    """Takes 5e5 too, as `learn` does."""
    return check_integer(name, int(value) if isinstance(value, float) and value.is_integer() else value, minimum)


def check_number(name: str, value: object, low: float, high: float = math.inf, *, above: bool = False) -> float:
    """`value` as a float within [low, high], or within (low, high] with `above`."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not low <= number <= high or (above and number == low):
        limits = [f"{'above' if above else 'at least'} {low:g}"] if low > -math.inf else []
        limits += [f"at most {high:g}"] if high < math.inf else []
        raise ValueError(f"{name} must be a number {' and '.join(limits)}".rstrip() + f", not {value!r}")
    return number


def check_finite(name: str, value: object, low: float) -> float:
    number = check_number(name, value, low)
    if not math.isfinite(number):
        raise ValueError(f"{name} must be finite, not {value!r}")
    return number


def check_window(sequence_length: int | None, batch_size: int | None) -> None:
    if sequence_length and batch_size and batch_size < sequence_length:
        raise ValueError(
            f"batch_size={batch_size} cannot hold a window of sequence_length={sequence_length}: "
            "batch_size counts steps. Raise it, or shorten the window."
        )


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    """The message for a name that is not among the known ones, with the nearest if there is one."""
    choices = sorted(known)
    nearest = [one for text in (str(name).lower(), str(name)) for one in difflib.get_close_matches(text, choices)]
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."
    return f"Unknown {kind} {name!r}. {hint}"
