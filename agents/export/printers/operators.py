"""ONNX's operators, as of opset 15, in terms of a `Program`'s instructions."""

import math
from functools import reduce
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from recall_rl.agents.export.graph import OPSET
from recall_rl.agents.export.printers.program import Cells, Program, Unprintable, Value

# Every printer has these functions, and also "copy" and "trunc".
_FUNCTIONS = {
    *("Abs", "Add", "Cos", "Div", "Equal", "Exp", "Floor", "Less", "Log", "Max", "Min", "Mul", "Neg", "Pow"),
    *("Round", "Sign", "Sin", "Sqrt", "Sub", "Tanh", "Where"),
}
# These only rearrange their first input, or for Concat all inputs, so they run on its addresses.
_MOVES = {
    *("Concat", "Expand", "Flatten", "Gather", "GatherElements", "Identity", "Reshape", "Shape", "Slice", "Split"),
    *("Squeeze", "Tile", "Transpose", "Unsqueeze"),
}


def program_of(graph: onnx.GraphProto) -> Program:
    """For a graph with one input and one output, each [batch, width]."""
    program = Program(graph.input[0].type.tensor_type.shape.dim[1].dim_value)
    values: dict[str, Value] = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    values[graph.input[0].name] = Cells(program.input.addresses[None])
    for node in graph.node:
        values |= zip(node.output, _run(program, node, [values.get(name) for name in node.input]), strict=True)
    program.output = program.cells(values[graph.output[0].name]).addresses.ravel()
    return program


def _run(program: Program, node: onnx.NodeProto, inputs: list[Any]) -> list[Value]:
    if not any(isinstance(one, Cells) for one in inputs):
        return _evaluate(node, inputs)
    moved = len(inputs) if node.op_type == "Concat" else 1
    if node.op_type in _MOVES and not any(isinstance(one, Cells) for one in inputs[moved:]):
        results = _evaluate(node, [program.cells(one).addresses for one in inputs[:moved]] + inputs[moved:])
        return results if node.op_type == "Shape" else [Cells(addresses) for addresses in results]
    options = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    result = _elementwise(program, node.op_type, inputs, options) or _across(program, node.op_type, inputs, options)
    if result is None:
        raise Unprintable(f"the operator {node.op_type} (at {node.name})")
    return [result]


def _evaluate(node: onnx.NodeProto, inputs: list[Any]) -> list[Any]:
    feed = dict(zip(node.input, inputs, strict=True))
    return [np.asarray(one) for one in ReferenceEvaluator(node, opsets={"": OPSET}).run(None, feed)]


def _elementwise(program: Program, operator: str, inputs: list[Any], options: dict) -> Cells | None:
    f, x = program.map, inputs[0]
    match operator:
        case "Where" if not isinstance(x, Cells) and not x.any():  # such as a core's test for an episode's start
            shape = np.broadcast_shapes(*(one.shape for one in inputs))
            return Cells(np.broadcast_to(program.cells(inputs[2]).addresses, shape))
        case "Max" | "Min":
            return reduce(lambda first, second: f(operator.lower(), first, second), inputs)
        case "Pow" if not isinstance(inputs[1], Cells) and (inputs[1] == 2).all():
            return f("mul", x, x)
        case _ if operator in _FUNCTIONS:
            return f(operator.lower(), *inputs)
        case "Cast" if options["to"] == onnx.TensorProto.BOOL:
            return f("less", 0, f("abs", x))
        case "Cast":
            return x if helper.tensor_dtype_to_np_dtype(options["to"]).kind == "f" else f("trunc", x)
        case "Clip":
            for function, bound in zip(("max", "min"), inputs[1:], strict=False):
                x = x if bound is None else f(function, x, bound)
            return x
        case "Greater":
            return f("less", inputs[1], x)
        case "GreaterOrEqual" | "LessOrEqual":
            return f("sub", 1, f("less", *inputs[:: 1 if operator == "GreaterOrEqual" else -1]))
        case "And" | "Or":
            return f("min" if operator == "And" else "max", *inputs)
        case "Not":
            return f("sub", 1, x)
        case "Reciprocal":
            return f("div", 1, x)
        case "Relu":
            return f("max", x, 0)
        case "LeakyRelu":
            return f("add", f("max", x, 0), f("mul", f("min", x, 0), options.get("alpha", 0.01)))
        case "Elu":
            return f("add", f("max", x, 0), f("mul", f("sub", f("exp", f("min", x, 0)), 1), options.get("alpha", 1)))
        case "Sigmoid":
            return f("div", 1, f("add", f("exp", f("neg", x)), 1))
        case "Softplus":
            return f("add", f("max", x, 0), f("log", f("add", f("exp", f("neg", f("abs", x))), 1)))
    return None


def _across(program: Program, operator: str, inputs: list[Any], options: dict) -> Cells | None:
    """The operators whose results each read many numbers."""
    f, x = program.map, inputs[0]
    has_weights = isinstance(x, Cells) and not any(isinstance(one, Cells) for one in inputs[1:])
    match operator:
        case "Gemm" if has_weights and not options.get("transA"):
            weights = options.get("alpha", 1) * (inputs[1].T if options.get("transB") else inputs[1])
            return program.dense(x, weights, options.get("beta", 1) * sum(inputs[2:]))
        case "MatMul" if has_weights and inputs[1].ndim == 2:
            return program.dense(x, inputs[1])
        case "MatMul" if min(len(one.shape) for one in inputs) >= 2:
            left, right = (program.cells(one).addresses for one in inputs)
            return _reduce(program, "add", f("mul", Cells(left[..., None]), Cells(right[..., None, :, :])), [-2], False)
        case "Conv" if has_weights and options.get("group", 1) == 1 and set(options.get("dilations", [1])) == {1}:
            return _convolve(program, x, inputs[1], sum(inputs[2:]), options)
        case "BatchNormalization" if has_weights:
            scale, shift, mean, variance = (one.reshape(-1, *[1] * (len(x.shape) - 2)) for one in inputs[1:])
            return f(
                "add", f("mul", f("sub", x, mean), scale / np.sqrt(variance + options.get("epsilon", 1e-5))), shift
            )
        case "Gather" if not isinstance(x, Cells) and x.ndim == 2 and not options.get("axis"):  # an embedding
            return program.dense(f("equal", Cells(inputs[1].addresses[..., None]), np.arange(len(x))), x)
        case "ArgMax":  # the lowest index among those that hold the maximum
            axis = options.get("axis", 0)
            is_top = f("equal", x, _reduce(program, "max", x, [axis]))
            ranks = f("where", is_top, np.indices(x.shape)[axis], x.shape[axis] - 1)
            return _reduce(program, "min", ranks, [axis], options.get("keepdims", True))
        case "ReduceSum" | "ReduceMean" | "ReduceMax":
            axes = list(inputs[1] if len(inputs) > 1 else options.get("axes", range(len(x.shape))))
            total = _reduce(program, "max" if operator == "ReduceMax" else "add", x, axes, options.get("keepdims", 1))
            return f("div", total, math.prod(x.shape[axis] for axis in axes)) if operator == "ReduceMean" else total
        case "Softmax" | "LogSoftmax":
            axes = [options.get("axis", -1)]
            shifted = f("sub", x, _reduce(program, "max", x, axes))
            total = _reduce(program, "add", powers := f("exp", shifted), axes)
            return f("div", powers, total) if operator == "Softmax" else f("sub", shifted, f("log", total))
    return None


def _reduce(program: Program, function: str, x: Cells, axes: list[int], keeps_axes: bool = True) -> Cells:
    """`function` of one half and the other, and so on, since printers work on several numbers at a time."""
    shape = x.addresses.sum(tuple(axes), keepdims=bool(keeps_axes)).shape
    rows = np.moveaxis(x.addresses, axes, range(-len(axes), 0)).reshape(math.prod(shape), -1)
    while half := rows.shape[1] // 2:
        first, second, odd = np.hsplit(rows, [half, 2 * half])
        rows = np.hstack([program.map(function, Cells(first), Cells(second)).addresses, odd])
    return Cells(rows.reshape(shape))


def _convolve(program: Program, image: Cells, kernel: np.ndarray, bias: np.ndarray | float, options: dict) -> Cells:
    """As a dense layer on each window. `image` is [1, channels, *sides]."""
    sides = tuple(range(2, kernel.ndim))
    pads = np.reshape(options.get("pads", [0, 0] * len(sides)), (2, -1)).T
    padded = np.pad(image.addresses, [(0, 0), (0, 0), *pads], constant_values=program.map("copy", 0).addresses)
    windows = np.lib.stride_tricks.sliding_window_view(padded, kernel.shape[2:], sides)
    windows = np.moveaxis(windows[:, :, *(np.s_[::step] for step in options.get("strides", []))], 1, sides[-1])
    rows = Cells(windows.reshape(*windows.shape[: sides[-1]], -1))
    return Cells(np.moveaxis(program.dense(rows, kernel.reshape(len(kernel), -1).T, bias).addresses, -1, 1))
