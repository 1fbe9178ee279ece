"""`target="python"`: one module that needs only NumPy. It computes in float64."""

import base64
import io
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from recall_rl.agents.export.description import describe_space
from recall_rl.agents.export.printers.flat import Flat
from recall_rl.agents.export.printers.program import Cells, Map, Program, Value, is_run

# The others have NumPy's names.
_NAMES = {"sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negative", "pow": "power"}
_NAMES |= {"max": "maximum", "min": "minimum", "round": "rint"}


class Python(Flat):
    takes_float64 = True

    def source(self, program: Program, path: Path) -> str:
        body, constants = _print(program)
        np.savez_compressed(content := io.BytesIO(), *constants)
        return self.fill(
            "python.txt",
            observations=ascii({key: tuple(map(int, self.raw_shape(key))) for key in self.sizes}),
            action_space=ascii(describe_space(self.actor.actions.space)),
            branches=list(pairwise(map(int, self.actor.actions.edges))),
            memory_size=program.size,
            body=body,
            constants=base64.encodebytes(content.getvalue()).decode(),
        )


def as_function(interface: Flat, program: Program) -> Callable[[np.ndarray], np.ndarray]:
    """The program on one row, for the check of any source file."""
    module: dict[str, Any] = {}
    exec(Python(interface.actor).source(program, Path()), module)
    return np.errstate(over="ignore")(module["_step"])


def _print(program: Program) -> tuple[str, list[np.ndarray]]:
    constants: list[np.ndarray] = []

    def constant(array: np.ndarray) -> str:
        constants.append(array)
        return f"K[{len(constants) - 1}]"

    def read(addresses: np.ndarray) -> str:
        if not is_run(addresses):
            return f"m[{constant(addresses)}]"
        run = f"m[{addresses.flat[0]}:{addresses.flat[-1] + 1}]"
        return run if addresses.ndim == 1 else f"{run}.reshape{addresses.shape}"

    def operand(value: Value) -> str:
        if isinstance(value, Cells):
            return read(value.addresses)
        return str(value[0]) if (value == value[0]).all() and np.isfinite(value[0]) else constant(value)

    lines = []
    for one in program.instructions:
        if isinstance(one, Map):
            result = f"np.{_NAMES.get(one.function, one.function)}({', '.join(map(operand, one.operands))})"
        else:
            result = f"({read(one.rows)} @ {constant(one.weights)} + {constant(one.bias)}).ravel()"
        lines.append(f"m[{one.first}:{one.first + one.size}] = {result}")
    return "\n".join(f"    {line}" for line in [*lines, f"return {read(program.output)}"]), constants
