"""`target="gdscript"`: one script for any edition of Godot 4.

The engine multiplies a Projection by a Vector4 in one instruction, which is forty times as fast as a loop over arrays.
So every layer is unrolled, and its weights are literals.
"""

import json
from pathlib import Path

import numpy as np

from recall_rl.agents.export.engines.godot import is_interleaved
from recall_rl.agents.export.printers.flat import Flat
from recall_rl.agents.export.printers.program import LANES, Cells, Dense, Map, Program, Unprintable, Value, is_run

# Multiplications and other operations for one decision. The script has about 13 bytes for each.
MOST_OPERATIONS = 500_000
_ON_VECTORS = {
    **{"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "div": "{} / {}", "neg": "-{}", "copy": "{}"},
    **{"abs": "{}.abs()", "sign": "{}.sign()", "floor": "{}.floor()"},
    **{"max": "{}.clamp({}, Vector4.INF)", "min": "{}.clamp(-Vector4.INF, {})"},
}
# The others are GDScript's functions of those names.
_ON_NUMBERS = {"equal": "float({} == {})", "less": "float({} < {})", "where": "{1} if {0} else {2}"}
_ON_NUMBERS |= {"pow": "pow({}, {})", "round": "_round({})", "trunc": "int({})"}
_TERMS_A_LINE = 64  # the parser recurses into each


class GDScript(Flat):
    def source(self, program: Program, path: Path) -> str:
        count = sum(one.size * (1 if isinstance(one, Map) else one.rows.shape[1]) for one in program.instructions)
        if count > MOST_OPERATIONS:
            raise Unprintable(f"a network of {count:,} operations a decision (the limit is {MOST_OPERATIONS:,})")
        parts = self.actor.parts
        is_choice = [not part.continuous for part in parts.values() for _ in range(part.width)]
        return self.fill(
            "gdscript.txt",
            observations=json.dumps({key or "obs": size for key, size in self.sizes.items()}),
            actions=json.dumps({key or "action": part.width for key, part in parts.items()}),
            choices=np.flatnonzero(is_choice).tolist(),
            body="\n".join(f"\t{line}" for line in _Printer(program).lines),
        )

    def is_interleaved(self, key: str) -> bool:
        return "2d" in key and is_interleaved(self.raw_shape(key))


class _Printer:
    """The variable `v3` holds the addresses 12 to 15. The input stays in the array `x`."""

    def __init__(self, program: Program) -> None:
        self.lines: list[str] = []
        self._input_size = program.input.addresses.size
        self._gathered: dict[bytes, str] = {}
        for one in program.instructions:
            results = self._map(one) if isinstance(one, Map) else self._dense(one)
            for index, result in enumerate(results):
                self._let(f"v{one.first // LANES + index}", result)
        self.lines.append(f"return PackedFloat32Array([{', '.join(self._numbers(Cells(program.output)))}])")

    def _let(self, name: str, expression: str) -> str:
        self.lines.append(f"var {name}: Vector4 = {expression}")
        return name

    def _numbers(self, value: Value) -> list[str]:
        if not isinstance(value, Cells):
            return list(map(_literal, value))
        cells = value.addresses.tolist()
        return [f"x[{one}]" if one < self._input_size else f"v{one // LANES}.{'xyzw'[one % LANES]}" for one in cells]

    def _vectors(self, value: Value) -> list[str]:
        """The last is filled up with copies of the last number."""
        if not isinstance(value, Cells):
            return _packed(self._numbers(value))
        vectors = []
        for group in np.pad(value.addresses, (0, -value.shape[0] % LANES), "edge").reshape(-1, LANES):
            key = group.tobytes()
            if group[0] >= self._input_size and not group[0] % LANES and is_run(group):
                self._gathered[key] = f"v{group[0] // LANES}"
            elif key not in self._gathered:
                self._gathered[key] = self._let(f"g{len(self.lines)}", *_packed(self._numbers(Cells(group))))
            vectors.append(self._gathered[key])
        return vectors

    def _map(self, one: Map) -> list[str]:
        if form := _ON_VECTORS.get(one.function):
            return list(map(form.format, *map(self._vectors, one.operands)))
        form = _ON_NUMBERS.get(one.function, one.function + "({})")
        return _packed(list(map(form.format, *map(self._numbers, one.operands))))

    def _dense(self, one: Dense) -> list[str]:
        width = len(one.bias)
        weights = np.pad(one.weights, [(0, -side % LANES) for side in one.weights.shape])
        # [groups of outputs][groups of inputs]. A Projection is given by its columns, each the weights of one input.
        columns = [self._vectors(block.ravel()) for block in np.hsplit(weights, weights.shape[1] // LANES)]
        blocks = [_packed(column, "Projection") for column in columns]
        rows = []
        for addresses in one.rows:
            inputs = self._vectors(Cells(addresses))
            terms = [list(map("{}*{}".format, block, inputs)) for block in blocks]
            rows.append([self._sum([bias, *rest]) for bias, rest in zip(self._vectors(one.bias), terms, strict=True)])
        if len(rows) == 1 or not width % LANES:
            return [vector for row in rows for vector in row]
        # The next row's results start in the middle of a vector.
        names = [[self._let(f"g{len(self.lines)}", vector) for vector in row] for row in rows]
        return _packed([f"{row[index // LANES]}.{'xyzw'[index % LANES]}" for row in names for index in range(width)])

    def _sum(self, terms: list[str]) -> str:
        while len(terms) > _TERMS_A_LINE:
            terms = [self._let(f"g{len(self.lines)}", " + ".join(terms[:_TERMS_A_LINE])), *terms[_TERMS_A_LINE:]]
        return " + ".join(terms)


def _packed(items: list[str], kind: str = "Vector4") -> list[str]:
    filled = [*items, *items[-1:] * (-len(items) % LANES)]
    return [f"{kind}({','.join(filled[first : first + LANES])})" for first in range(0, len(filled), LANES)]


def _literal(value: float) -> str:
    """The shortest text that gives the same float32."""
    return str(np.float32(value)).replace("inf", "INF")
