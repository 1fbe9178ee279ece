"""ML-Agents' `environment_parameters` as Recall's `env_parameters`, with the defaults of ML-Agents 1.1."""

from typing import Annotated, Any

from pydantic import Field

from recall_rl.config.blocks import Block, Number, one_of
from recall_rl.config.ml_agents_leniency import as_ml_agents_reads
from recall_rl.config.ml_agents_schema import Lenient, Unused


class _Sampled(Block):
    seed: int = -1


class _Constant(_Sampled):
    value: Number = 0.0


class _Uniform(_Sampled):
    min_value: Number = 0.0
    max_value: Number = 1.0


class _Gaussian(_Sampled):
    mean: Number = 1.0
    st_dev: Number = 1.0


class _MultiRangeUniform(_Sampled):
    intervals: list[list[Number]] = Field(default_factory=lambda: [[0.0, 1.0]])


_SAMPLERS: dict[str, Any] = {
    "constant": _Constant,
    "uniform": _Uniform,
    "gaussian": _Gaussian,
    "multirangeuniform": _MultiRangeUniform,
}


class _Sampler(Lenient):
    sampler_type: Annotated[str, one_of(*_SAMPLERS)]
    sampler_parameters: dict[str, Any]


class _Criteria(Lenient):
    behavior: Any
    measure: Annotated[str, one_of("reward", "progress")] = "reward"
    threshold: Number = 0.0
    min_lesson_length: int = 0
    signal_smoothing: bool = True
    require_reset: bool = False


class _Lesson(Lenient):
    value: Any
    name: Any = None
    completion_criteria: dict[str, Any] | None = None


class _Curriculum(Block):
    curriculum: Annotated[list[dict[str, Any]], Field(min_length=1)]


class ParameterReader:
    """For the training of one behaviour. It adds to `unused` and `oddities` as it reads."""

    def __init__(self, behavior: str, unused: Unused, oddities: list[str]) -> None:
        self._behavior, self._unused, self._oddities = behavior, unused, oddities

    def read(self, parameters: dict[str, Any]) -> dict[str, Any]:
        return {name: self._parameter(f"environment_parameters.{name}", value) for name, value in parameters.items()}

    def _parameter(self, where: str, given: Any) -> Any:
        if not (isinstance(given, dict) and "curriculum" in given):
            return self._value(where, given)
        lessons, theirs = [], self._block(_Curriculum, given, where).curriculum
        for index, one in enumerate(theirs):
            lesson = self._block(_Lesson, one, place := f"{where}.curriculum.{index}")
            named = {} if lesson.name is None else {"name": str(lesson.name)}
            lessons.append(named | {"value": self._value(f"{place}.value", lesson.value)})
            place += ".completion_criteria"
            if index == len(theirs) - 1:
                if lesson.completion_criteria is not None:
                    self._unused[place] = "the last lesson never ends"
                break
            if lesson.completion_criteria is None:
                raise ValueError(f"{place} is missing, so no later lesson could begin")
            criteria = self._block(_Criteria, lesson.completion_criteria, place)
            if self._behavior not in (str(criteria.behavior), "default"):
                self._unused[place] = f"it waits for {criteria.behavior}, which this run does not train"
                break
            lessons[-1] |= {criteria.measure: criteria.threshold, "episodes": max(criteria.min_lesson_length, 0)}
            lessons[-1] |= {"smoothing": True} if criteria.signal_smoothing and criteria.measure == "reward" else {}
            lessons[-1] |= {"reset": True} if criteria.require_reset else {}
        return {"lessons": lessons} if len(lessons) > 1 else lessons[0]["value"]

    def _value(self, where: str, given: Any) -> Any:
        if isinstance(given, int | float):
            return given
        if not isinstance(given, dict):
            raise ValueError(f"{where} should be a number, a sampler or a curriculum, not {given!r:.60}")
        sampler = self._block(_Sampler, given, where)
        kind, where = sampler.sampler_type, f"{where}.sampler_parameters"
        numbers = self._block(_SAMPLERS[kind], sampler.sampler_parameters, where)
        if numbers.seed != -1:
            self._unused[f"{where}.seed"] = "samplers follow the run's seed"
        if kind == "gaussian":
            return {"gaussian": [numbers.mean, abs(numbers.st_dev)]}
        if kind == "constant":
            return numbers.value
        return {"uniform": [numbers.min_value, numbers.max_value] if kind == "uniform" else numbers.intervals}

    def _block(self, block: Any, given: dict[str, Any], where: str) -> Any:
        return block.read(as_ml_agents_reads(block, given, self._oddities, f"{where}."), where)
