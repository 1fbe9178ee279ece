"""LLVM instructions on one register of float32 values, for whichever CPU this is.

Numba's own vectoriser keeps no matrix tile in registers and gives up on short rows, so kernels spell vectors out.
An address is an integer that counts float32 values, not bytes.
"""

import math
from collections.abc import Iterator
from functools import partial

from llvmlite import binding, ir
from llvmlite.ir import Value
from numba import config
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features

_FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
REGISTERS = 16 if "+sse2" in _FEATURES and LANES < 16 else 32
HAS_BFLOAT16 = "+avx512bf16" in _FEATURES and LANES == 16 and binding.llvm_version_info >= (16,)

FLOAT, INDEX, INTEGER = ir.FloatType(), ir.IntType(64), ir.IntType(32)
VECTOR, INTEGERS = ir.VectorType(FLOAT, LANES), ir.VectorType(INTEGER, LANES)


class _BFloat(ir.Type):
    """llvmlite lacks it."""

    def __str__(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


def constant(value: float, kind: ir.VectorType = VECTOR) -> Value:
    return kind([kind.element(value)] * kind.count)


class Instructions:
    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def call(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), arguments)

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        return self.call(f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, c)

    def pair(self, low: Value, high: Value) -> Value:
        """Both rounded to bfloat16, which is the upper half of a float32, and put into one lane."""
        builder, number = self.builder, partial(constant, kind=INTEGERS)
        low, high = (builder.add(builder.bitcast(value, INTEGERS), number(0x8000)) for value in (low, high))
        return builder.bitcast(builder.or_(builder.lshr(low, number(16)), builder.and_(high, number(-0x10000))), VECTOR)

    def multiply_add_pairs(self, a: Value, b: Value, c: Value) -> Value:
        """c, plus the two products in each lane of `pair`s. It takes as long as one `multiply_add`."""
        halves = [self.builder.bitcast(value, ir.VectorType(_BFloat(), 2 * LANES)) for value in (a, b)]
        return self.call("llvm.x86.avx512bf16.dpbf16ps.512", VECTOR, c, *halves)

    def offset(self, address: Value, count: Value | int, stride: Value | int) -> Value:
        count, stride = (INDEX(value) if isinstance(value, int) else value for value in (count, stride))
        return self.builder.add(address, self.builder.mul(count, stride))

    def pointer(self, address: Value, target: ir.Type = VECTOR) -> Value:
        return self.builder.inttoptr(self.builder.shl(address, INDEX(2)), target.as_pointer())

    def broadcast(self, scalar: Value) -> Value:
        first = self.builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, INTEGER(0))
        return self.builder.shuffle_vector(first, first, INTEGERS([INTEGER(0)] * LANES))

    def load(self, address: Value, count: Value | None = None) -> Value:
        """A whole vector, or the first `count` values and then zeros, touching no memory beyond them."""
        if count is None:
            return self.builder.load(self.pointer(address), align=4)
        arguments = self.pointer(address), INTEGER(4), self._first(count), constant(0)
        return self.call(f"llvm.masked.load.v{LANES}f32.p0", VECTOR, *arguments)

    def store(self, address: Value, value: Value, count: Value | None = None) -> None:
        if count is None:
            self.builder.store(value, self.pointer(address), align=4)
        else:
            arguments = value, self.pointer(address), INTEGER(4), self._first(count)
            self.call(f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), *arguments)

    def load_each(self, addresses: list[Value], count: Value) -> list[Value]:
        """`count` values from each address. Partial loads are slow on some CPUs, so they are used only if needed."""
        slots = [cgutils.alloca_once(self.builder, VECTOR) for _ in addresses]
        for limit in self.whole_or_ragged(count, LANES):
            for source, slot in zip(addresses, slots, strict=True):
                self.builder.store(self.load(source, limit), slot)
        return [self.builder.load(slot) for slot in slots]

    def whole_or_ragged(self, count: Value, whole: int) -> Iterator[Value | None]:
        """Emit a loop's body twice: with None for when `count` reaches `whole`, and with `count` otherwise."""
        with self.builder.if_else(self.builder.icmp_signed(">=", count, INDEX(whole)), likely=True) as branches:
            for branch, limit in zip(branches, (None, count), strict=True):
                with branch:
                    yield limit

    def unzip(self, vectors: list[Value]) -> tuple[list[Value], list[Value]]:
        """For each pair of vectors, their even lanes and their odd lanes."""
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        lanes = [INTEGERS([INTEGER(2 * lane + first) for lane in range(LANES)]) for first in (0, 1)]
        evens, odds = ([self.builder.shuffle_vector(a, b, chosen) for a, b in pairs] for chosen in lanes)
        return evens, odds

    def replace(self, value: Value, comparison: str, limit: float) -> Value:
        """`limit` in the lanes where `value <comparison> limit` holds. NaN stays NaN."""
        limits = constant(limit, value.type)
        return self.builder.select(self.builder.fcmp_ordered(comparison, value, limits), limits, value)

    def tanh(self, x: Value) -> Value:
        grown = self.expm1(self.builder.fadd(x, x))
        return self.builder.fdiv(grown, self.builder.fadd(grown, constant(2, x.type)))

    def sigmoid(self, x: Value) -> Value:
        shrunk = self.expm1(self.builder.fneg(x))
        return self.builder.fdiv(constant(1, x.type), self.builder.fadd(shrunk, constant(2, x.type)))

    def expm1(self, x: Value) -> Value:
        """exp(x) - 1 to float32 rounding, with x held to ±60."""
        builder, number, integers = self.builder, partial(constant, kind=x.type), ir.VectorType(INTEGER, x.type.count)
        x = self.replace(self.replace(x, ">", 60), "<", -60)
        # x = k ln 2 + r. Adding 1.5 × 2^23 rounds k to an integer and leaves it, with the exponent's bias of 127,
        # in the lowest bits, from where a shift makes 2^k.
        rounder = number(1.5 * 2**23 + 127)
        rounded = self.multiply_add(x, number(1 / math.log(2)), rounder)
        k = builder.fsub(rounded, rounder)
        power = builder.bitcast(builder.shl(builder.bitcast(rounded, integers), constant(23, integers)), x.type)
        coarse = round(math.log(2) * 2**12) / 2**12  # times k, this is exact
        r = self.multiply_add(k, number(coarse - math.log(2)), self.multiply_add(k, number(-coarse), x))
        series = number(1 / math.factorial(7))
        for order in range(6, 0, -1):
            series = self.multiply_add(series, r, number(1 / math.factorial(order)))
        return self.multiply_add(builder.fmul(series, r), power, builder.fsub(power, number(1)))

    def _first(self, count: Value) -> Value:
        lanes = INTEGERS([INTEGER(lane) for lane in range(LANES)])
        return self.builder.icmp_signed("<", lanes, self.broadcast(self.builder.trunc(count, INTEGER)))
