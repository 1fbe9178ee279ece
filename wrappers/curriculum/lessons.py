"""What a user writes as `env_parameters`, checked: for each parameter a value, a distribution or a list of lessons."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field, FiniteFloat, TypeAdapter, ValidationError

from recall_rl.base.arguments import unknown_name
from recall_rl.base.settings import Amount, Count, Share, read_settings, setting_names

_Interval = tuple[FiniteFloat, FiniteFloat]
_FILLED = Field(min_length=1)
# Each kind of sampler's values, as a type and in words.
_FORMS: dict[str, tuple[Any, str]] = {
    "constant": (FiniteFloat | str, "a finite number, a flag, a text or one distribution, such as {uniform: [0, 1]}"),
    "uniform": (_Interval | Annotated[list[_Interval], _FILLED], "uniform in [low, high], or in a list of such"),
    "gaussian": (tuple[FiniteFloat, Amount], "gaussian with [mean, deviation]"),
    "choice": (Annotated[list[FiniteFloat | str], _FILLED], "a choice from a list of finite numbers, flags or texts"),
}


class Sampler(NamedTuple):
    kind: str  # one of _FORMS
    values: Any  # the value; intervals of (low, high); (mean, deviation); or the choices

    def draw(self, rng: np.random.Generator) -> float | str:
        if self.kind == "uniform":
            widths = np.array([high - low for low, high in self.values])
            index = rng.choice(len(widths), p=widths / widths.sum() if widths.sum() else None)
            return float(rng.uniform(*self.values[index]))
        if self.kind == "gaussian":
            return float(rng.normal(*self.values))
        return self.values[rng.integers(len(self.values))] if self.kind == "choice" else self.values


@dataclass(frozen=True)
class Lesson:
    """It ends on `reward` or on `progress`, unless it is the last."""

    value: Sampler
    name: object = ""
    reward: Annotated[float, Field(ge=-math.inf)] | None = None
    progress: Share | None = None
    episodes: Count = 0  # that must end before the lesson can
    smoothing: bool = False
    reset: bool = False  # whether its end cuts the running episodes short


def read_parameters(parameters: object) -> dict[str, list[Lesson]]:
    """A parameter with no lessons gets one. Raises ValueError, naming the place of a mistake."""
    if not isinstance(parameters, Mapping) or not all(isinstance(name, str) and name for name in parameters):
        raise ValueError(f"env_parameters must map each parameter's name to its value, not {parameters!r:.80}")
    return {name: _lessons(f"env_parameters.{name}", value) for name, value in parameters.items()}


def last_lessons(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """The same parameters, each as its last lesson has it."""
    return {name: one["lessons"][-1]["value"] if _has_lessons(one) else one for name, one in parameters.items()}


def _has_lessons(value: object) -> bool:
    return isinstance(value, Mapping) and list(value) == ["lessons"]


def _lessons(place: str, value: Any) -> list[Lesson]:
    if not _has_lessons(value):
        return [Lesson(_sampler(place, value))]
    if not isinstance(lessons := value["lessons"], list | tuple) or not lessons:
        raise ValueError(f"{place}.lessons must be a list that is not empty, not {lessons!r:.80}")
    return [_lesson(f"{place}.lessons[{i}]", one, i == len(lessons) - 1) for i, one in enumerate(lessons)]


def _lesson(place: str, given: object, is_last: bool) -> Lesson:
    if not isinstance(given, Mapping) or "value" not in given:
        raise ValueError(f"{place} needs a value, as in {{value: 2, reward: 0.8}}, not {given!r:.80}")
    for key in given.keys() - setting_names(Lesson):
        raise ValueError(f"In {place}: {unknown_name('key', key, setting_names(Lesson))}")
    sampler, ends = _sampler(f"{place}.value", given["value"]), [key for key in ("reward", "progress") if key in given]
    if is_last and ends:
        raise ValueError(f"{place} is the last lesson and never ends: leave out its {ends[0]}, or add a lesson")
    if is_last:
        return Lesson(sampler)
    if len(ends) != 1 or given[ends[0]] is None:
        raise ValueError(f"{place} needs either reward or progress, to say when it ends")
    settings: dict[str, Any] = {"episodes": 100 if "reward" in given else 0, **given, "value": sampler}
    try:
        return read_settings(Lesson, Lesson(**settings))
    except ValueError as error:
        raise ValueError(f"{place}.{error}") from None


def _sampler(place: str, value: Any) -> Sampler:
    kind, given = next(iter(value.items())) if isinstance(value, Mapping) and len(value) == 1 else ("constant", value)
    if kind not in _FORMS:
        raise ValueError(f"In {place}: {unknown_name('distribution', kind, [*_FORMS, 'lessons'])}")
    try:
        numbers = TypeAdapter(_FORMS[kind][0]).validate_python(given)
    except ValidationError:
        raise ValueError(f"{place} must be {_FORMS[kind][1]}, not {given!r:.80}") from None
    if kind != "uniform":  # an integer or a flag stays one
        return Sampler(kind, given if kind == "constant" else tuple(given) if kind == "choice" else numbers)
    for low, high in (intervals := numbers if isinstance(numbers, list) else [numbers]):
        if low > high:
            raise ValueError(f"In {place}.uniform, the low end {low:g} lies above the high end {high:g}")
    return Sampler(kind, tuple(intervals))
