"""`target="c"`: one C99 header. Its names start with the file's."""

import re
from pathlib import Path

import numpy as np

from recall_rl.agents.export.printers.flat import Flat
from recall_rl.agents.export.printers.program import Cells, Dense, Map, Program, Value, is_run

# The others are libm's, with an "f" after their names. "@" stands for the prefix.
_FORMS = {
    **{"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "div": "{} / {}", "neg": "-{}", "copy": "{}"},
    **{"equal": "{} == {}", "less": "{} < {}", "where": "{} != 0 ? {} : {}", "sign": "({0} > 0) - ({0} < 0)"},
    **{"max": "@_max({}, {})", "min": "@_min({}, {})", "tanh": "@_tanh({})", "abs": "fabsf({})", "round": "rintf({})"},
}
_BLOCK = 16  # outputs, as in the template's dense layer
# Floats of working memory. More would not fit on a thread's stack, so it is static.
MOST_ON_STACK = 100_000


class C(Flat):
    def source(self, program: Program, path: Path) -> str:
        name = re.sub(r"^(?![A-Za-z])", "policy_", re.sub(r"\W", "_", path.stem, flags=re.ASCII))
        printer = _Printer()
        body = "\n".join(f"    {printer.line(one)}" for one in program.instructions)
        output = printer.table(program.output)
        return self.fill(
            "c.txt",
            name=name,
            NAME=name.upper(),
            observations=_listed({key or "obs": self.raw_shape(key) for key in self.sizes}),
            actions=_listed({key or "action": part.shape for key, part in self.actor.parts.items()}),
            storage="/* Too large for a stack: call from one thread at a time. */ static "
            * (program.size > MOST_ON_STACK),
            memory_size=program.size,
            constants="\n".join(printer.tables).replace("@", name),
            body=body.replace("@", name),
            output=output.replace("@", name),
        )


class _Printer:
    def __init__(self) -> None:
        self.tables: list[str] = []

    def line(self, one: Map | Dense) -> str:
        if isinstance(one, Map):
            operands = [self._operand(value) for value in one.operands]
            form = _FORMS.get(one.function, f"{one.function}f({', '.join(['{}'] * len(operands))})")
            return f"for (int i = 0; i < {one.size}; i++) m[{one.first} + i] = {form.format(*operands)};"
        (rows, count), width = one.rows.shape, len(one.bias)
        padded = np.pad(np.vstack([one.bias, one.weights]), [(0, 0), (0, -width % _BLOCK)])
        weights = self.table(padded.reshape(count + 1, -1, _BLOCK).swapaxes(0, 1))
        item = self._cell(one.rows, f"i * {count} + j")
        gather = f"float x[{count}]; for (int j = 0; j < {count}; j++) x[j] = {item};"
        call = f"@_dense(m + {one.first} + i * {width}, {width}, x, {count}, {weights});"
        return f"for (int i = 0; i < {rows}; i++) {{ {gather} {call} }}"

    def table(self, array: np.ndarray) -> str:
        name, is_float = f"@_k{len(self.tables)}", array.dtype.kind == "f"
        items = list(map(_number if is_float else str, array.ravel()))
        lines = (", ".join(items[first : first + 8]) for first in range(0, len(items), 8))
        self.tables.append(
            f"static const {'float' if is_float else 'int32_t'} {name}[] = {{\n" + ",\n".join(lines) + "};"
        )
        return name

    def _cell(self, addresses: np.ndarray, index: str) -> str:
        if (addresses == addresses.flat[0]).all():
            return f"m[{addresses.flat[0]}]"
        return f"m[{addresses.flat[0]} + {index}]" if is_run(addresses) else f"m[{self.table(addresses)}[{index}]]"

    def _operand(self, value: Value) -> str:
        if isinstance(value, Cells):
            return self._cell(value.addresses, "i")
        return f"({_number(value[0])})" if (value == value[0]).all() else f"{self.table(value)}[i]"


def _number(value: float) -> str:
    """The shortest text that gives the same float32."""
    return f"{np.float32(value)!s}f".replace("inff", "INFINITY")


def _listed(shapes: dict[str, tuple[int, ...]]) -> str:
    """For a comment, which no character of a user's key may end."""
    keys = (re.sub(r"[^\w /.-]", "_", key, flags=re.ASCII) for key in shapes)
    return "\n".join(f" *     {key} {list(map(int, shape))}" for key, shape in zip(keys, shapes.values(), strict=True))
