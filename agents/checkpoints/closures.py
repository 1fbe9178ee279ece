"""Recognise the schedule functions that SB3's zips hold as code, and build the same schedule as a class."""

from collections.abc import Callable
from numbers import Real
from typing import Any

from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule

from recall_rl.agents.checkpoints.errors import Refusal
from recall_rl.agents.checkpoints.stubs import Stub

# Up to 2.6, SB3 made closures even of plain numbers. Its three are told apart by the variables that they close over.
_SB3_MODULE = "stable_baselines3.common.utils"
_SB3_CLOSURES: dict[tuple[str, ...], Callable[..., Schedule]] = {
    ("val",): ConstantSchedule,
    ("value_schedule",): FloatSchedule,
    ("end", "end_fraction", "start"): LinearSchedule,
}
# The bytecode of `return progress * initial`, either way round: the `linear_schedule` of SB3's docs and of its zoo.
_PRODUCTS = {
    *("7c00880014005300", "88007c0014005300"),  # Python 3.6 to 3.10
    *("950197007c0089017a0500005300", "9501970089017c007a0500005300"),  # 3.11 and 3.12
    *("3e019500550054012d0500002400", "3e019500540155002d0500002400"),  # 3.13
}


class HoldsCode(Refusal):
    def __init__(self) -> None:
        super().__init__("it holds a function or a class as code")


def schedule_of(function: Stub, build: Callable[[Any], Any]) -> Schedule:
    """`build` makes the values that it closes over."""
    try:
        code, module, values = _parts(function)
        bytecode = next(part for part in code.args if isinstance(part, bytes))
        names = tuple(code.args[-2])
    except (AttributeError, LookupError, TypeError, StopIteration):
        raise HoldsCode from None
    if module == _SB3_MODULE and names in _SB3_CLOSURES:
        return _SB3_CLOSURES[names](**dict(zip(names, build(values), strict=True)))
    if bytecode.hex() in _PRODUCTS and len(values) == 1 and isinstance(initial := build(values[0]), Real):
        return LinearSchedule(float(initial), 0.0, 1.0)
    raise HoldsCode


def _parts(function: Stub) -> tuple[Stub, str, list[Any]]:
    """Its code, its module's name, and the values that it closes over."""
    if function.name == "cloudpickle:_fill_function":  # cloudpickle up to 1.4
        skeleton, state = function.args
        return skeleton.args[0], state["module"], list(state["closure_values"])
    slots = function.state[1]
    return function.args[0], slots["__module__"], [cell.args[0] for cell in slots["__closure__"]]
