"""TensorFlow graphs that are traced once, for every batch size, and called with NumPy arrays."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

Nest: TypeAlias = Any  # arrays or tensors, in any tuples and lists


class Graph:
    """The first call fixes each array's dtype and all its axes but the first. Arguments may be nested."""

    def __init__(self, function: Callable[..., Nest]) -> None:
        self._function = function
        self._traced: tf.types.experimental.ConcreteFunction = None

    def __call__(self, *arguments: Nest) -> Nest:
        # The operations are so small that handing each to a thread pool costs more than running it.
        with tf.device("CPU"), tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
            arrays = tf.nest.flatten(arguments)
            if self._traced is None:
                specs = [tf.TensorSpec((None, *array.shape[1:]), array.dtype) for array in arrays]
                nesting = tf.nest.map_structure(lambda _: None, arguments)
                self._traced = tf.function(
                    lambda *flat: self._function(*tf.nest.pack_sequence_as(nesting, flat)), autograph=False
                ).get_concrete_function(*specs)
            results = self._traced(*map(tf.constant, arrays))
        return tf.nest.map_structure(np.array, results)
