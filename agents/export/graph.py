"""Trace one step of an interface to the graph that every target is written from: ONNX, with a batch of any size."""

import builtins
import contextlib
import io
import threading
import warnings
from collections.abc import Callable, Iterator, Sized

import numpy as np
import onnx
import onnxslim
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from recall_rl.agents.export.cells import FUSED, unroll, use_single_steps
from recall_rl.agents.export.interface import Feed, Interface

# The newest that every target reads: Unity takes opsets up to 15, and Godot's onnxruntime 1.15.1 IR versions up to 9.
OPSET, IR_VERSION = 15, 8
BATCH = "batch"
_PREFIX = "recall:"  # sets inner tensors apart from the inputs and outputs, whose names a user's keys decide
_ONE_AT_A_TIME = threading.Lock()  # torch's exporter has global state


class _Positional(nn.Module):
    """Torch's exporter takes and gives tuples. This notes what the outputs were."""

    def __init__(self, interface: Interface, input_names: list[str]) -> None:
        super().__init__()
        self.interface, self.input_names = interface, input_names
        self.outputs: dict[str, tuple[int, ...]] = {}

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with _traced_len(), _BasicOperators():
            outputs = self.interface(dict(zip(self.input_names, inputs, strict=True)))
        self.outputs = {name: tuple(map(int, tensor.shape)) for name, tensor in outputs.items()}
        return tuple(outputs.values())


class _BasicOperators(TorchFunctionMode):
    """Spells out the recurrent layers, and `unflatten`, whose traced batch size the exporter would keep."""

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        if func in FUSED and (results := unroll(FUSED[func], *args)):
            return results
        if func not in (torch.unflatten, torch.Tensor.unflatten):
            return func(*args, **kwargs or {})
        given = dict(zip(("input", "dim", "sizes"), args, strict=False)) | (kwargs or {})
        rows, dim = given["input"], given["dim"] % given["input"].ndim
        return rows.reshape(*rows.shape[:dim], *given["sizes"], *rows.shape[dim + 1 :])


def trace(interface: Interface, example: Feed) -> onnx.ModelProto:
    """This replaces the interface's recurrent cores, so whatever is compared with the result must run first."""
    use_single_steps(interface)
    module, content = _Positional(interface, list(example)).eval(), io.BytesIO()
    numbered = [f"input_{index}" for index in range(len(example))]
    with _ONE_AT_A_TIME, warnings.catch_warnings(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        # The tracer warns of everything that might not generalise. The check finds out whether it does.
        warnings.simplefilter("ignore")
        # The newer exporter takes seconds, needs more packages and starts at opset 18.
        torch.onnx.export(
            module,
            tuple(map(_traceable, example.values())),
            content,  # type: ignore[arg-type]
            input_names=numbered,
            dynamic_axes={name: {0: BATCH} for name in numbered},
            opset_version=OPSET,
            dynamo=False,
        )
        # In a small network, operators that only pass a tensor on take about as long as the real ones.
        model = onnxslim.slim(onnx.load_from_string(content.getvalue()))
    model.ir_version = IR_VERSION
    onnx.compose.add_prefix(model, _PREFIX, inplace=True)
    _declare(model.graph, example, module.outputs, interface.constants)
    onnx.checker.check_model(model)
    return model


def _traceable(array: np.ndarray) -> torch.Tensor:
    """The exporter knows no unsigned type but bytes. The graph casts its inputs, so another integer may stand in."""
    return torch.from_numpy(array.astype(np.int32 if array.dtype.kind == "u" and array.itemsize > 1 else array.dtype))


@contextlib.contextmanager
def _traced_len() -> Iterator[None]:
    """`len(tensor)` is a plain number, which would fix the batch size in the graph. Other threads see no change."""
    plain = builtins.len

    def traced(value: Sized, /) -> int:
        return value.size(0) if isinstance(value, torch.Tensor) and torch.jit.is_tracing() else plain(value)

    builtins.len = traced
    try:
        yield
    finally:
        builtins.len = plain


def _declare(graph: onnx.GraphProto, inputs: Feed, outputs: dict[str, tuple], constants: dict[str, list]) -> None:
    """Torch leaves out inputs that go unused and widths that it cannot infer. The engines need both."""
    helper = onnx.helper
    names = {f"{_PREFIX}input_{index}": name for index, name in enumerate(inputs)}
    for value in graph.input:
        graph.node.insert(0, helper.make_node("Identity", [names[value.name]], [value.name]))
    del graph.input[:], graph.value_info[:]  # the types inside follow from those of the true inputs
    for name, array in inputs.items():
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        graph.input.append(helper.make_tensor_value_info(name, kind, [BATCH, *array.shape[1:]]))
    for value, (name, shape) in zip(graph.output, outputs.items(), strict=True):
        graph.node.append(helper.make_node("Identity", [value.name], [name]))
        value.CopyFrom(helper.make_tensor_value_info(name, value.type.tensor_type.elem_type, [BATCH, *shape[1:]]))
    for name, numbers in constants.items():
        array = np.array(numbers, np.float32)
        graph.initializer.append(onnx.numpy_helper.from_array(array, f"{name}.value"))
        # Unity drops an output that no operator writes.
        graph.node.append(helper.make_node("Identity", [f"{name}.value"], [name]))
        graph.output.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, array.shape))
