"""A Numba type for one register of float32 values, with arithmetic, and raw loads and stores.

Nothing here checks bounds. Kernels allocate nothing, so each address lies in an array that the caller holds,
and the Python classes that call them check the shapes.
"""

import operator
from collections.abc import Callable

from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core.base import BaseContext
from numba.core.typing.templates import AbstractTemplate, Signature, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

from recall_rl.agents.kernels.instructions import INDEX, LANES, VECTOR, Instructions, constant

Operation = Callable[..., Value]


class Vector(types.Type):
    pass


vector = Vector("recall_rl.vector")
register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, VECTOR))


def instruction(result: types.Type, *parameters: types.Type) -> Callable[[Operation], Operation]:
    """Turn `emit(instructions, *values)` into an operation that kernels call with the values alone."""

    def register(emit: Operation) -> Operation:
        class Typing(AbstractTemplate):
            key = emit

            def generic(self, arguments: tuple[types.Type, ...], keywords: object) -> Signature | None:
                return result(*parameters)

        infer_global(emit, types.Function(Typing))

        @lower_builtin(emit, *parameters)
        def lower(context: BaseContext, builder: IRBuilder, signature: Signature, values: list[Value]) -> Value:
            value = emit(Instructions(builder), *values)
            return context.get_dummy_value() if value is None else value

        return emit

    return register


def _register_operator(function: Operation, emit: str) -> None:
    """Between two vectors, or a vector and a number."""

    @infer_global(function)
    class Typing(AbstractTemplate):
        def generic(self, arguments: tuple[types.Type, ...], keywords: object) -> Signature | None:
            if vector not in arguments:
                return None
            return vector(*(vector if argument == vector else types.float32 for argument in arguments))

    def lower(context: BaseContext, builder: IRBuilder, signature: Signature, values: list[Value]) -> Value:
        operands = [value if value.type == VECTOR else Instructions(builder).broadcast(value) for value in values]
        return getattr(builder, emit)(*operands, flags=["contract"])

    for pair in (vector, vector), (vector, types.float32), (types.float32, vector):
        lower_builtin(function, *pair)(lower)


_register_operator(operator.add, "fadd")
_register_operator(operator.sub, "fsub")
_register_operator(operator.mul, "fmul")
_register_operator(operator.truediv, "fdiv")


@intrinsic
def address(typing: object, array: types.Array) -> tuple[Signature, Operation]:
    if array.dtype != types.float32 or array.layout != "C":
        raise TypeError(f"Kernels take contiguous float32 arrays, not {array}")

    def lower(context: BaseContext, builder: IRBuilder, signature: Signature, values: list[Value]) -> Value:
        data = context.make_array(array)(context, builder, values[0]).data
        return builder.lshr(builder.ptrtoint(data, INDEX), INDEX(2))

    return types.int64(array), lower


@instruction(vector, types.int64, types.int64)
def load(emit: Instructions, source: Value, count: Value) -> Value:
    return emit.load_each([source], count)[0]


@instruction(types.void, types.int64, vector, types.int64)
def store(emit: Instructions, target: Value, value: Value, count: Value) -> None:
    for limit in emit.whole_or_ragged(count, LANES):
        emit.store(target, value, limit)


@instruction(vector)
def zeros(emit: Instructions) -> Value:
    return constant(0)


@instruction(types.float32, vector)
def total(emit: Instructions, x: Value) -> Value:
    for _ in range(LANES.bit_length() - 1):
        (evens,), (odds,) = emit.unzip([x, x])
        x = emit.builder.fadd(evens, odds)
    return emit.builder.extract_element(x, INDEX(0))


@instruction(vector, vector)
def sqrt(emit: Instructions, x: Value) -> Value:
    return emit.call(f"llvm.sqrt.v{LANES}f32", VECTOR, x)


@instruction(vector, vector)
def exp(emit: Instructions, x: Value) -> Value:
    """Exact to within float32's rounding of 1, which is all that a softmax or a sigmoid needs."""
    return emit.builder.fadd(emit.expm1(x), constant(1))


@instruction(vector, vector, vector)
def maximum(emit: Instructions, x: Value, y: Value) -> Value:
    return emit.builder.select(emit.builder.fcmp_ordered(">", x, y), x, y)


@instruction(vector, vector, vector)
def pair(emit: Instructions, low: Value, high: Value) -> Value:
    return emit.pair(low, high)


@instruction(vector, vector)
def relu(emit: Instructions, x: Value) -> Value:
    return emit.replace(x, "<", 0)


@instruction(vector, vector, vector)
def where_positive(emit: Instructions, condition: Value, x: Value) -> Value:
    return emit.builder.select(emit.builder.fcmp_ordered(">", condition, constant(0)), x, constant(0))


@instruction(vector, vector)
def flush(emit: Instructions, x: Value) -> Value:
    """Zero what has decayed almost to the subnormal numbers, which some CPUs multiply a hundred times more slowly."""
    size = emit.call(f"llvm.fabs.v{LANES}f32", VECTOR, x)
    return emit.builder.select(emit.builder.fcmp_ordered("<", size, constant(1e-30)), constant(0), x)
