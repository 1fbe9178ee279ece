"""Torch's layers in TensorFlow, on weights of the same layout."""

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf
from torch import nn

from recall_rl.agents.kernels.tower import is_ordinary
from recall_rl.agents.networks.scaled_linear import ScaledLinear
from recall_rl.agents.tensorflow.mirror import Mirror
from recall_rl.agents.tensorflow.support import refuse

_ACTIVATIONS: dict[type, Callable[[Any, tf.Tensor], tf.Tensor]] = {
    nn.Identity: lambda _, x: x,
    nn.Tanh: lambda _, x: tf.tanh(x),
    nn.Sigmoid: lambda _, x: tf.sigmoid(x),
    nn.ReLU: lambda _, x: tf.nn.relu(x),
    nn.LeakyReLU: lambda module, x: tf.nn.leaky_relu(x, module.negative_slope),
    nn.ELU: lambda module, x: tf.where(x > 0, x, module.alpha * tf.nn.elu(x)),
    nn.SiLU: lambda _, x: x * tf.sigmoid(x),
    nn.GELU: lambda module, x: tf.nn.gelu(x, approximate=module.approximate == "tanh"),
}


class Affine:
    def __init__(self, mirror: Mirror, module: nn.Module, suffix: str = "") -> None:
        if getattr(module, f"bias{suffix}", None) is None:
            refuse(f"a layer with no bias ({module})")
        self.weight, self.bias = (mirror.attribute(module, name + suffix) for name in ("weight", "bias"))

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return tf.nn.bias_add(tf.matmul(x, self.weight, transpose_b=True), self.bias)


class Recurrent:
    """One layer of torch's LSTM, GRU or tanh RNN. Its state is h, and then any c."""

    def __init__(self, mirror: Mirror, module: nn.RNNBase, index: int) -> None:
        self._input, self._hidden = (Affine(mirror, module, f"_{side}_l{index}") for side in ("ih", "hh"))
        self._mode, self._parts, self._size = module.mode, 1 + (module.mode == "LSTM"), module.hidden_size
        self.state_size = self._parts * self._size

    def __call__(self, x: tf.Tensor, state: tf.Tensor, sizes: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor]:
        """One step; or with `sizes`, all steps of packed pieces, whose last states are of no use and are not found."""
        drive, parts = self._input(x), tf.split(state, self._parts, axis=1)
        if sizes is None:
            parts = self._step(drive, parts)
            return parts[0], tf.concat(parts, axis=1)

        def steps(width: int) -> tf.TensorArray:
            return tf.TensorArray(tf.float32, tf.size(sizes), infer_shape=False, element_shape=[None, width])

        def advance(t: tf.Tensor, parts: list[tf.Tensor], outputs: tf.TensorArray) -> tuple[object, ...]:
            parts = self._step(drives.read(t), [part[: sizes[t]] for part in parts])  # pieces that ended drop out
            return t + 1, parts, outputs.write(t, parts[0])

        drives = steps(drive.shape[1]).split(drive, sizes)
        _, _, outputs = tf.while_loop(lambda t, *_: t < tf.size(sizes), advance, (0, parts, steps(self._size)))
        return outputs.concat(), state

    def _step(self, drive: tf.Tensor, parts: list[tf.Tensor]) -> list[tf.Tensor]:
        feedback = self._hidden(parts[0])
        if self._mode == "LSTM":
            write, keep, candidate, show = tf.split(drive + feedback, 4, axis=1)
            cell = tf.sigmoid(keep) * parts[1] + tf.sigmoid(write) * tf.tanh(candidate)
            return [tf.sigmoid(show) * tf.tanh(cell), cell]
        if self._mode == "GRU":
            drives, feedbacks = tf.split(drive, 3, axis=1), tf.split(feedback, 3, axis=1)
            reset, keep = tf.sigmoid(drives[0] + feedbacks[0]), tf.sigmoid(drives[1] + feedbacks[1])
            candidate = tf.tanh(drives[2] + reset * feedbacks[2])
            return [candidate + keep * (parts[0] - candidate)]
        return [tf.tanh(drive + feedback)]


class Chain:
    """Modules that feed one another. The states of the recurrent ones lie side by side."""

    def __init__(self, mirror: Mirror, modules: Iterable[nn.Module]) -> None:
        self._layers = [layer for module in modules for layer in _translate(mirror, module)]

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        """For a chain with no state."""
        return self.run(x, x[:, :0], None)[0]

    def run(self, x: tf.Tensor, state: tf.Tensor, sizes: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor]:
        column, states = 0, []
        for layer in self._layers:
            if isinstance(layer, Recurrent):
                x, after = layer(x, state[:, column : column + layer.state_size], sizes)
                column += layer.state_size
                states.append(after)
            else:
                x = layer(x)
        return x, tf.concat(states, axis=1) if states else state


def _translate(mirror: Mirror, module: nn.Module) -> list[Recurrent | Callable[[tf.Tensor], tf.Tensor]]:
    if type(module) is nn.Sequential:
        return [layer for part in module for layer in _translate(mirror, part)]
    if type(module) is nn.Linear:
        return [Affine(mirror, module)]
    if type(module) is ScaledLinear:
        radius, centre = module.radius.numpy(force=True), module.centre.numpy(force=True)
        return [Affine(mirror, module), lambda x: x * radius + centre]
    if type(module) in _ACTIVATIONS:
        return [lambda x: _ACTIVATIONS[type(module)](module, x)]
    if isinstance(module, nn.RNNBase) and is_ordinary(module) and not module.dropout:
        return [Recurrent(mirror, module, index) for index in range(module.num_layers)]
    refuse(f"the layer {module!r:.100}")
