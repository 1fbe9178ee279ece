"""TensorFlow variables that follow torch tensors."""

from collections.abc import Callable
from functools import partial

import numpy as np
import tensorflow as tf
import torch
from torch import nn

from recall_rl.agents.tensorflow.graphs import Graph


class Mirror:
    """Torch holds the master copy, since that is what loading, saving and callbacks touch."""

    def __init__(self) -> None:
        # All three by the tensor that was first found. A load may replace it, so it is looked up anew each time.
        self.variables: dict[torch.Tensor, tf.Variable] = {}
        self._finders: dict[torch.Tensor, Callable[[], torch.Tensor]] = {}
        self._known: dict[torch.Tensor, np.ndarray] = {}  # what each variable holds
        # One call for all, as reading a variable from Python costs far more than copying it.
        self._read = Graph(lambda: tf.concat([tf.reshape(one, [-1]) for one in self.variables.values()], axis=0))

    def follow(self, find: Callable[[], torch.Tensor]) -> tf.Variable:
        tensor = find()
        if tensor not in self.variables:
            self._finders[tensor], self._known[tensor] = find, tensor.numpy(force=True).copy()
            with tf.device("CPU"):
                self.variables[tensor] = tf.Variable(self._known[tensor])
        return self.variables[tensor]

    def attribute(self, module: nn.Module, name: str) -> tf.Variable:
        return self.follow(partial(getattr, module, name))

    def pull(self) -> None:
        """Take up what changed in torch. Values are compared, as an edit through `.data` leaves no other trace."""
        for key, find in self._finders.items():
            values = find().numpy(force=True)
            if key not in self._known or not np.array_equal(values, self._known[key]):
                self._known.pop(key, None)
                self.variables[key].assign(values.copy())
                self._known[key] = values.copy()

    def forget(self) -> None:
        """Call before TensorFlow changes the variables, so that `pull` restores them if `push` is never reached."""
        self._known = {}

    def push(self) -> None:
        """Write the variables to torch. No more can be followed after this."""
        values, known, end = self._read(), {}, 0
        for key, find in self._finders.items():
            first, end = end, end + key.numel()
            known[key] = values[first:end].reshape(key.shape)
            find().detach().copy_(torch.from_numpy(known[key]))
        self._known = known
