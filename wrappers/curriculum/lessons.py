"""What a user writes as `env_parameters`, checked: for each parameter a value, a distribution or a list of lessons."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from recall_rl.base.arguments import check_flag, check_integer, check_number, unknown_name

DISTRIBUTIONS = "uniform", "gaussian", "choice"
MEASURES = "reward", "progress"
_LESSON_KEYS = "value", "name", *MEASURES, "episodes", "smoothing", "reset"


class Sampler(NamedTuple):
    kind: str  # "constant", or one of DISTRIBUTIONS
    values: Any  # the value; intervals of (low, high); (mean, deviation); or the choices

    def draw(self, rng: np.random.Generator) -> Any:
        if self.kind == "uniform":
            widths = np.array([high - low for low, high in self.values])
            index = rng.choice(len(widths), p=widths / widths.sum() if widths.sum() else None)
            return float(rng.uniform(*self.values[index]))
        if self.kind == "gaussian":
            return float(rng.normal(*self.values))
        return self.values[rng.integers(len(self.values))] if self.kind == "choice" else self.values


class Lesson(NamedTuple):
    sampler: Sampler
    name: str = ""
    measure: str | None = None  # one of MEASURES; None in the last lesson
    threshold: float = 0.0
    episodes: int = 0  # that must end before the lesson can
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
    lessons = _items(f"{place}.lessons", value["lessons"])
    return [_lesson(f"{place}.lessons[{i}]", one, i == len(lessons) - 1) for i, one in enumerate(lessons)]


def _lesson(place: str, given: object, is_last: bool) -> Lesson:
    if not isinstance(given, Mapping) or "value" not in given:
        raise ValueError(f"{place} needs a value, as in {{value: 2, reward: 0.8}}, not {given!r:.80}")
    for key in given.keys() - set(_LESSON_KEYS):
        raise ValueError(f"In {place}: {unknown_name('key', key, _LESSON_KEYS)}")
    lesson = Lesson(_sampler(f"{place}.value", given["value"]), str(given.get("name", "")))
    measures = [key for key in MEASURES if key in given]
    if is_last:
        if measures:
            raise ValueError(f"{place} is the last lesson and never ends: leave out its {measures[0]}, or add a lesson")
        return lesson
    if len(measures) != 1:
        raise ValueError(f"{place} needs either reward or progress, to say when it ends")
    (measure,), is_reward = measures, measures == ["reward"]
    threshold = check_number(f"{place}.{measure}", given[measure], *(-math.inf, math.inf) if is_reward else (0, 1))
    episodes = check_integer(f"{place}.episodes", given.get("episodes", 100 if is_reward else 0), 0)
    smoothing, reset = (check_flag(f"{place}.{key}", given.get(key, False)) for key in ("smoothing", "reset"))
    return lesson._replace(measure=measure, threshold=threshold, episodes=episodes, smoothing=smoothing, reset=reset)


def _sampler(place: str, value: Any) -> Sampler:
    if not isinstance(value, Mapping):
        return Sampler("constant", _constant(place, value))
    if len(value) != 1:
        raise ValueError(f"{place} takes exactly one of {', '.join(DISTRIBUTIONS)} or lessons, not {list(value)!r:.80}")
    ((kind, given),) = value.items()
    if kind not in DISTRIBUTIONS:
        raise ValueError(f"In {place}: {unknown_name('distribution', kind, [*DISTRIBUTIONS, 'lessons'])}")
    items = _items(place := f"{place}.{kind}", given)
    if kind == "choice":
        return Sampler(kind, tuple(_constant(place, item) for item in items))
    if kind == "gaussian":
        mean, deviation = _pair(place, items, "[mean, deviation]")
        return Sampler(kind, (mean, check_number(f"The deviation in {place}", deviation, 0)))
    intervals = [_pair(place, one, "[low, high]") for one in (items if isinstance(items[0], list | tuple) else [items])]
    for low, high in intervals:
        if low > high:
            raise ValueError(f"In {place}, the low end {low:g} lies above the high end {high:g}")
    return Sampler(kind, tuple(intervals))


def _constant(place: str, value: Any) -> Any:
    if not (isinstance(value, str) or _is_finite(value)):
        raise ValueError(
            f"{place} must be a finite number, a flag, a text or a distribution such as {{uniform: [0, 1]}}, "
            f"not {value!r:.80}"
        )
    return value


def _items(place: str, value: object) -> list[Any]:
    if not isinstance(value, list | tuple) or not value:
        raise ValueError(f"{place} must be a list that is not empty, not {value!r:.80}")
    return list(value)


def _pair(place: str, value: Any, form: str) -> tuple[float, float]:
    if not (isinstance(value, list | tuple) and len(value) == 2 and all(map(_is_finite, value))):
        raise ValueError(f"{place} takes two finite numbers, {form}, not {value!r:.80}")
    return float(value[0]), float(value[1])


def _is_finite(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)
