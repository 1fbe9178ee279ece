"""A Numba type for one register of float32 values, with arithmetic, and raw loads and stores.

Nothing here checks bounds. Kernels allocate nothing, so each address lies in an array that the caller holds,
and the Python classes that call them check the shapes.
"""

import operator
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

from recall_rl.agents.kernels.instructions import INDEX, LANES, VECTOR, Instructions, constant


class Vector(types.Type):
    pass


vector = Vector("recall_rl.vector")
register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, VECTOR))


def instruction(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(instructions, *values)` into an operation that kernels call with the values alone."""

    def register(emit: Callable[..., Any]) -> Any:
        class Typing(AbstractTemplate):
            key = emit

            def generic(self, arguments: Any, keywords: Any) -> Any:
                return result(*parameters)

        infer_global(emit, types.Function(Typing))

        @lower_builtin(emit, *parameters)
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            value = emit(Instructions(builder), *values)
            return context.get_dummy_value() if value is None else value

        return emit

    return register


def _register_operator(function: Any, emit: str) -> None:
    """Between two vectors, or a vector and a number."""

    @infer_global(function)
    class Typing(AbstractTemplate):
        def generic(self, arguments: Any, keywords: Any) -> Any:
            if vector not in arguments:
                return None
            return vector(*(vector if argument == vector else types.float32 for argument in arguments))

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = [value if value.type == VECTOR else Instructions(builder).broadcast(value) for value in values]
        return getattr(builder, emit)(*operands, flags=["contract"])

    for pair in (vector, vector), (vector, types.float32), (types.float32, vector):
        lower_builtin(function, *pair)(lower)


_register_operator(operator.add, "fadd")
_register_operator(operator.sub, "fsub")
_register_operator(operator.mul, "fmul")
_register_operator(operator.truediv, "fdiv")


@intrinsic
def _address(typing: Any, array: Any) -> Any:
    if array.dtype != types.float32 or array.layout != "C":
        raise TypeError(f"Kernels take contiguous float32 arrays, not {array}")

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(array)(context, builder, values[0]).data
        return builder.lshr(builder.ptrtoint(data, INDEX), INDEX(2))

    return types.int64(array), lower


address: Any = _address


@instruction(vector, types.int64, types.int64)
def load(emit: Instructions, source: Any, count: Any) -> Any:
    return emit.load_each([source], count)[0]


@instruction(types.void, types.int64, vector, types.int64)
def store(emit: Instructions, target: Any, value: Any, count: Any) -> None:
    for limit in emit.whole_or_ragged(count, LANES):
        emit.store(target, value, limit)


@instruction(vector)
def zeros(emit: Instructions) -> Any:
    return constant(0)


@instruction(types.float32, vector)
def total(emit: Instructions, x: Any) -> Any:
    for _ in range(LANES.bit_length() - 1):
        (evens,), (odds,) = emit.unzip([x, x])
        x = emit.builder.fadd(evens, odds)
    return emit.builder.extract_element(x, INDEX(0))


@instruction(vector, vector)
def sqrt(emit: Instructions, x: Any) -> Any:
    return emit.call(f"llvm.sqrt.v{LANES}f32", VECTOR, x)


@instruction(vector, vector)
def relu(emit: Instructions, x: Any) -> Any:
    return emit.replace(x, "<", 0)


@instruction(vector, vector, vector)
def where_positive(emit: Instructions, condition: Any, x: Any) -> Any:
    return emit.builder.select(emit.builder.fcmp_ordered(">", condition, constant(0)), x, constant(0))


@instruction(vector, vector)
def flush(emit: Instructions, x: Any) -> Any:
    """Zero what has decayed almost to the subnormal numbers, which some CPUs multiply a hundred times more slowly."""
    size = emit.call(f"llvm.fabs.v{LANES}f32", VECTOR, x)
    return emit.builder.select(emit.builder.fcmp_ordered("<", size, constant(1e-30)), constant(0), x)
