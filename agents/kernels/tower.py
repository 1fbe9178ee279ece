"""A chain of torch modules, run forward and backward by kernels."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import nn

from recall_rl.agents.cores.linear import LinearRecurrence
from recall_rl.agents.kernels.dense import IDENTITY, RELU, TANH, Dense
from recall_rl.agents.kernels.linear import Averages
from recall_rl.agents.kernels.recurrent import KINDS, Recurrent

_ACTIVATIONS: dict[type, int] = {nn.Tanh: TANH, nn.ReLU: RELU}
Layer = Dense | Recurrent | Averages


class Tower:
    """Arrays are contiguous float32. The next call of a method overwrites what the last one returned."""

    def __init__(self, layers: list[Layer]) -> None:
        self.layers = layers
        self.input_size, self.output_size = layers[0].input_size, layers[-1].output_size
        self.state_end = max(layer.state_end for layer in layers)
        self.parameters = [tensor for layer in layers for affine in layer.affines for tensor in affine.parameters]

    @classmethod
    def of(cls, modules: Iterable[nn.Module], column: int = 0) -> "Tower | None":
        """None unless kernels do exactly what the modules do. Recurrent layers use the state from `column` on."""
        layers: list[Layer] = []
        for module in _leaves(modules):
            last = layers[-1] if layers else None
            if is_hooked(module) or not all(map(_is_plain, module.parameters())) or not _has_its_shapes(module):
                return None
            if type(module) is nn.Linear and module.bias is not None:
                layers.append(Dense(module))
            elif type(module) in _ACTIVATIONS and isinstance(last, Dense) and last.activation == IDENTITY:
                last.activation = _ACTIVATIONS[type(module)]
            elif isinstance(module, nn.RNNBase) and is_ordinary(module) and module.bias and not module.dropout:
                for index in range(module.num_layers):
                    layers.append(Recurrent(module, index, column))
                    column = layers[-1].state_end
            elif type(module) is LinearRecurrence and not is_hooked(module.projection):
                layers.append(Averages(module, column))
                column = layers[-1].state_end
            else:
                return None
        fits = all(below.output_size == above.input_size for below, above in pairwise(layers))
        return cls(layers) if layers and fits else None

    def step(self, x: np.ndarray, state: np.ndarray, next_state: np.ndarray) -> np.ndarray:
        """One step for [n, input_size]. Writes this tower's columns of `next_state`."""
        self._check(x, len(state), state)
        if next_state.shape != state.shape:
            raise ValueError(f"The next state has the shape {next_state.shape}, and the state {state.shape}")
        for layer in self.layers:
            x = layer.step(x, state, next_state)
        return x

    def forward(self, x: np.ndarray, state: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """All steps of packed pieces, [sum(sizes), input_size], from each piece's first state."""
        self._check(x, int(sizes.sum()), state)
        if sizes[0] != len(state):
            raise ValueError(f"Got {len(state)} states for {sizes[0]} pieces")
        self._output_shape = len(x), self.output_size
        for layer in self.layers:
            x = layer.forward(x, state, sizes)
        return x

    def backward(self, d_y: Any, to_input: bool, to_weights: bool = True) -> np.ndarray | None:
        """Once, straight after `forward`. Returns the input's gradient if asked; the first state gets none."""
        if d_y.shape != self._output_shape:
            raise ValueError(f"Expected a gradient of shape {self._output_shape}, not {d_y.shape}")
        for layer in reversed(self.layers):
            d_y = layer.backward(d_y, to_input or layer is not self.layers[0], to_weights)
        return d_y

    def gradients(self) -> list[np.ndarray]:
        """What `backward` found, in the order of `parameters`."""
        return [d for layer in self.layers for affine in layer.affines for d in (affine.d_weight, affine.d_bias)]

    def _check(self, x: np.ndarray, rows: int, state: np.ndarray) -> None:
        if x.shape != (rows, self.input_size) or state.shape[1] < self.state_end:
            raise ValueError(
                f"Expected inputs of shape {(rows, self.input_size)} and at least {self.state_end} state values, "
                f"not {x.shape} and {state.shape[1]}"
            )


def is_ordinary(module: nn.RNNBase) -> bool:
    """Whether it is one of torch's three, running one way over [time, batch] with no projection."""
    unusual = module.bidirectional or module.batch_first or module.proj_size
    return type(module) in (nn.LSTM, nn.GRU, nn.RNN) and module.mode in KINDS and not unusual


def _leaves(modules: Iterable[nn.Module]) -> Iterable[nn.Module]:
    for module in modules:
        if type(module) is nn.Sequential and not is_hooked(module):
            yield from _leaves(module)
        else:
            yield module


def is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def _has_its_shapes(module: nn.Module) -> bool:
    """A user may have replaced a parameter by one that torch broadcasts, and that a kernel would read beyond."""
    for part in module.modules():
        if isinstance(part, nn.Linear) and part.bias is not None:
            if part.weight.ndim != 2 or part.bias.shape != part.weight.shape[:1]:
                return False
        elif isinstance(part, nn.RNNBase):
            width = part.hidden_size * {"LSTM": 4, "GRU": 3}.get(part.mode, 1)
            for name, tensor in part.named_parameters():
                columns = (part.input_size if name == "weight_ih_l0" else part.hidden_size,) * name.startswith("weight")
                if tensor.shape != (width, *columns):
                    return False
    return True


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous() and not tensor._backward_hooks
