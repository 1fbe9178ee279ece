"""Fast twins of torch modules, chosen by the module's type, and chains of them.

A twin that is made of others says once, in `wire`, how they connect. A `Pass` runs that wiring for training,
and a `Route` records it for acting.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol, cast

import numpy as np
import torch
from torch import nn

from recall_rl.agents.cores.dual import Dual
from recall_rl.agents.cores.linear import LinearRecurrence
from recall_rl.agents.cores.recurrent import is_ordinary
from recall_rl.agents.cores.stack import chained
from recall_rl.agents.kernels.dense import IDENTITY, RELU, TANH, Dense
from recall_rl.agents.kernels.linear import Averages
from recall_rl.agents.kernels.obstacles import Obstacle, check_modules, check_untied
from recall_rl.agents.kernels.recurrent import Recurrent
from recall_rl.agents.kernels.scratch import Scratch

_ACTIVATIONS: dict[type, int] = {nn.Tanh: TANH, nn.ReLU: RELU}


class Layer(Protocol):
    """Arrays are contiguous float32. The next call of a method overwrites what the last one returned."""

    input_size: int
    output_size: int
    state_end: int  # the column after its own in the state, or 0 if it has none

    @property
    def affines(self) -> list[Dense]:
        """What holds its weights and their gradients."""

    def forward(self, x: np.ndarray, state: np.ndarray, sizes: np.ndarray, /) -> np.ndarray:
        """All steps of packed pieces, [sum(sizes), input_size], from each piece's first state."""

    def backward(self, d_y: np.ndarray, to_input: bool, to_weights: bool) -> np.ndarray:
        """Once, straight after `forward`. The input's gradient is empty unless asked for. The state gets none."""


class Wiring(Protocol):
    def through(self, layers: Iterable[Layer], x: np.ndarray) -> np.ndarray: ...
    def joined(self, *parts: np.ndarray) -> np.ndarray: ...


class Pass(NamedTuple):
    """Runs layers over packed pieces, from each piece's first state. Dense layers need neither."""

    state: np.ndarray = np.zeros(0)
    sizes: np.ndarray = np.zeros(0)

    def through(self, layers: Iterable[Layer], x: np.ndarray) -> np.ndarray:
        for layer in layers:
            x = layer.forward(x, *self)
        return x

    def joined(self, *parts: np.ndarray) -> np.ndarray:
        return np.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]


class Branches:
    """A `Dual`, whose state lies in the columns from `column` on."""

    def __init__(self, core: Dual, column: int) -> None:
        stores = layers_for([core.stores], column)
        parts = [*stores, *layers_for([core.sees, core.computes], column + core.stores.state_size)]
        if [type(part) for part in parts] != [Averages, Dense, Recurrent]:
            raise Obstacle("the dual core's parts have been replaced")
        self.stores, self.sees, self.computes = cast(tuple[Averages, Dense, Recurrent], parts)
        self.affines = [affine for part in parts for affine in part.affines]
        self.input_size, self.output_size = core.input_size, sum(part.output_size for part in parts)
        self.state_end, self._scratch = self.computes.state_end, Scratch()

    def wire(self, wiring: Wiring, x: np.ndarray) -> np.ndarray:
        seen = wiring.through([self.sees], x)
        return wiring.joined(wiring.through([self.stores], x), wiring.through([self.computes], seen), seen)

    def forward(self, x: np.ndarray, state: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """As `wire`, but the cores write side by side, which saves copying their wide outputs."""
        y = self.stores.forward(x, state, sizes, self._scratch("y", len(x), self.output_size))
        y[:, -self.sees.output_size :] = seen = self.sees.forward(x)
        return self.computes.forward(seen, state, sizes, y, self.stores.output_size)

    def backward(self, d_y: np.ndarray, to_input: bool, to_weights: bool) -> np.ndarray:
        d_x = self.stores.backward(d_y, to_input, to_weights)
        d_seen = self.computes.backward(d_y, True, to_weights, self.stores.output_size)
        d_seen += d_y[:, -self.sees.output_size :]
        return d_x + self.sees.backward(d_seen, to_input, to_weights)


class Weights:
    """Those of some layers, and views of the gradients that `backward` writes, in the same order."""

    def __init__(self, layers: list[Layer]) -> None:
        self.layers, self.affines = layers, [affine for layer in layers for affine in layer.affines]
        self.parameters = [tensor for affine in self.affines for tensor in affine.parameters]
        check_untied(self.parameters)

    def gradients(self) -> list[torch.Tensor]:
        return [gradient for affine in self.affines for gradient in affine.gradients()]


class Tower(Weights):
    """A `Layer` made of others, each feeding the next. It checks shapes, which kernels do not."""

    def __init__(self, layers: list[Layer]) -> None:
        if not layers or any(below.output_size != above.input_size for below, above in pairwise(layers)):
            raise Obstacle("the layers' sizes do not fit together")
        super().__init__(layers)
        self.input_size, self.output_size = layers[0].input_size, layers[-1].output_size
        self.state_end = max(layer.state_end for layer in layers)

    @classmethod
    def of(cls, modules: Sequence[nn.Module], column: int = 0) -> "Tower":
        """Raises `Obstacle` unless kernels do just what the modules do. Their state lies from `column` on."""
        return cls(layers_for(modules, column))

    def forward(self, x: np.ndarray, state: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        expected = (int(sizes.sum()), self.input_size), (int(sizes[0]), max(self.state_end, state.shape[1]))
        if (x.shape, state.shape) != expected:
            raise ValueError(f"Expected inputs and states of the shapes {expected}, not {x.shape, state.shape}")
        self._output_shape = len(x), self.output_size
        return self.wire(Pass(state, sizes), x)

    def wire(self, wiring: Wiring, x: np.ndarray) -> np.ndarray:
        return wiring.through(self.layers, x)

    def backward(self, d_y: np.ndarray, to_input: bool, to_weights: bool = True) -> np.ndarray:
        if d_y.shape != self._output_shape:
            raise ValueError(f"Expected a gradient of shape {self._output_shape}, not {d_y.shape}")
        return _back(self.layers, d_y, to_weights, to_input)


class Heads(Weights):
    """A body of layers with no state, and tips that each read its output."""

    def __init__(self, body: Sequence[nn.Module], tips: Sequence[nn.Module | Dense]) -> None:
        self.body = layers_for(body)
        self.tips: list[list[Layer]] = [[tip] if isinstance(tip, Dense) else layers_for([tip]) for tip in tips]
        towers = [Tower([*self.body, *tip]) for tip in self.tips]
        self.input_size, self.output_sizes = towers[0].input_size, [tower.output_size for tower in towers]
        if any(tower.input_size != self.input_size or tower.state_end for tower in towers) or not all(self.tips):
            raise Obstacle("the heads' sizes do not fit together, or a head has a recurrent layer")
        super().__init__([layer for part in (self.body, *self.tips) for layer in part])

    def __call__(self, x: np.ndarray) -> list[np.ndarray]:
        """Each tip's output."""
        if x.shape[1] != self.input_size:
            raise ValueError(f"Expected {self.input_size} inputs, not {x.shape[1]}")
        return self.wire(Pass(), x)[1:]

    def wire(self, wiring: Wiring, x: np.ndarray) -> list[np.ndarray]:
        """The body's output, and then each tip's."""
        latent = wiring.through(self.body, x)
        return [latent, *(wiring.through(tip, latent) for tip in self.tips)]

    def backward(self, d_outputs: Iterable[np.ndarray], to_weights: bool = True, to_input: bool = True) -> np.ndarray:
        """The input's gradient, from a contiguous one for each output. With a body, it can be left out."""
        parts = [_back(tip, d_y, to_weights) for tip, d_y in zip(self.tips, d_outputs, strict=True)]
        return _back(self.body, sum(parts[1:], parts[0]), to_weights, to_input)

    def slopes(self, d_outputs: Iterable[np.ndarray], count: int, *d_latent: np.ndarray) -> np.ndarray:
        """As `backward`, but only for the last `count` inputs, and not for the weights.

        `d_latent` comes from whatever else reads the body's output.
        """
        if not self.body:
            return self.backward(d_outputs, False)[:, -count:]
        first, parts = self.affines[0], [_back(tip, d, False) for tip, d in zip(self.tips, d_outputs, strict=True)]
        _back(self.body, sum([*parts[1:], *d_latent], parts[0]), False, False)
        return first.d_sums @ first.weight[:, -count:]


def _recurrent(module: nn.RNNBase, column: int) -> list[Layer]:
    layers: list[Layer] = []
    for index in range(module.num_layers if is_ordinary(module) and module.bias and not module.dropout else 0):
        layers.append(Recurrent(module, index, layers[-1].state_end if layers else column))
    return layers


# From a module of just this type and the first column of its state, to its twins. An empty list is none.
TWINS: dict[type, Callable[..., list[Layer]]] = {
    nn.Linear: lambda module, _: [Dense(module.weight, module.bias)],
    **dict.fromkeys([nn.LSTM, nn.GRU, nn.RNN], _recurrent),
    LinearRecurrence: lambda core, column: [Averages(core, column)] if type(core.projection) is nn.Linear else [],
    Dual: lambda core, column: [Branches(core, column)],
}


def layers_for(modules: Sequence[nn.Module], column: int = 0) -> list[Layer]:
    check_modules(part for module in modules for part in module.modules())
    layers: list[Layer] = []
    for module in chained(modules):
        last = layers[-1] if layers else None
        if type(module) in _ACTIVATIONS and isinstance(last, Dense) and last.activation == IDENTITY:
            last.activation = _ACTIVATIONS[type(module)]
        elif type(module) in TWINS and (twins := TWINS[type(module)](module, column)):
            layers, column = layers + twins, max(column, twins[-1].state_end)
        else:
            raise Obstacle(f"there is no kernel for {type(module).__name__}({module.extra_repr():.80})")
    return layers


def _back(layers: list[Layer], d_y: np.ndarray, to_weights: bool, to_input: bool = True) -> np.ndarray:
    for layer in reversed(layers):
        d_y = layer.backward(d_y, to_input or layer is not layers[0], to_weights)
    return d_y
