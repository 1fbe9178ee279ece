"""ML-Agents' `environment_parameters` as Recall's `env_parameters`."""

from typing import Any

from recall_rl.base.arguments import unknown_name
from recall_rl.config.ml_agents import schema
from recall_rl.config.ml_agents.reading import Reader


def read_parameter(reader: Reader, given: object, where: str, behavior: str) -> object:
    """For the training of one behaviour."""
    if not (isinstance(given, dict) and "curriculum" in given):
        return _value(reader, given, where)
    lessons: list[dict[str, Any]] = []
    for index, one in enumerate(theirs := reader.read(schema.Curriculum, given, where).curriculum):
        lesson = reader.read(schema.Lesson, one, place := f"{where}.curriculum.{index}")
        named = {} if lesson.name is None else {"name": str(lesson.name)}
        lessons.append(named | {"value": _value(reader, lesson.value, f"{place}.value")})
        place += ".completion_criteria"
        if index == len(theirs) - 1:
            if lesson.completion_criteria is not None:
                reader.unused[place] = "the last lesson never ends"
            break
        if lesson.completion_criteria is None:
            raise ValueError(f"{place} is missing, so no later lesson could begin")
        criteria = reader.read(schema.Criteria, lesson.completion_criteria, place)
        if behavior not in (str(criteria.behavior), "default"):
            reader.unused[place] = f"it waits for {criteria.behavior}, which this run does not train"
            break
        lessons[-1] |= {criteria.measure: criteria.threshold, "episodes": max(criteria.min_lesson_length, 0)}
        lessons[-1] |= {"smoothing": True} if criteria.signal_smoothing and criteria.measure == "reward" else {}
        lessons[-1] |= {"reset": True} if criteria.require_reset else {}
    return {"lessons": lessons} if len(lessons) > 1 else lessons[0]["value"]


def _value(reader: Reader, given: object, where: str) -> object:
    if isinstance(given, int | float):
        return given
    if not isinstance(given, dict):
        raise ValueError(f"{where} should be a number, a sampler or a curriculum, not {given!r:.60}")
    sampler = reader.read(schema.Sampler, given, where)
    kind, numbers = sampler.sampler_type, sampler.sampler_parameters
    for key in sorted(numbers.model_fields_set.difference(schema.SAMPLERS[kind])):
        raise ValueError(f"{where}.sampler_parameters: {unknown_name('setting', key, schema.SAMPLERS[kind])}")
    if kind == "gaussian":
        return {"gaussian": [numbers.mean, abs(numbers.st_dev)]}
    if kind == "constant":
        return numbers.value
    return {"uniform": [numbers.min_value, numbers.max_value] if kind == "uniform" else numbers.intervals}
