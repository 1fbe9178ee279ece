"""Distributions over actions, which are float32 [n, width] as `ActionSpec` has them."""

import math

import numpy as np
import tensorflow as tf

from recall_rl.agents.networks.distribution import FORBIDDEN_LOGIT
from recall_rl.base.spaces.actions import ActionSpec

_LOG_SQRT_TAU = math.log(math.tau) / 2


class Gaussian:
    def __init__(self, means: tf.Tensor, log_std: tf.Variable) -> None:
        self._means, self._log_std, self.std = means, log_std, tf.exp(log_std)

    def mode(self) -> tf.Tensor:
        return self._means

    def sample(self, seed: tf.Tensor) -> tf.Tensor:
        return self._means + self.std * tf.random.stateless_normal(tf.shape(self._means), seed)

    def log_prob(self, actions: tf.Tensor) -> tf.Tensor:
        standard = (actions - self._means) / self.std
        return -tf.reduce_sum(tf.square(standard) / 2 + self._log_std + _LOG_SQRT_TAU, axis=1)

    def mean_entropy(self) -> tf.Tensor:
        return tf.reduce_sum(self._log_std + (0.5 + _LOG_SQRT_TAU))


class Choices:
    """All branches at once, as [n, branches, most choices]. A smaller branch is filled up with forbidden choices."""

    def __init__(self, spec: ActionSpec, outputs: tf.Tensor, masks: tf.Tensor) -> None:
        if spec.is_binary:  # one logit, set against zero
            outputs = tf.reshape(tf.stack([tf.zeros_like(outputs), outputs], axis=2), [-1, spec.mask_size])
        self.logits = tf.where(masks, outputs, FORBIDDEN_LOGIT)  # [n, mask size]
        columns = spec.edges[:-1, None] + np.arange(max(spec.branches))
        exists = columns < spec.edges[1:, None]
        table = tf.gather(self.logits, np.where(exists, columns, 0), axis=1)
        self._log_p = tf.nn.log_softmax(tf.where(exists, table, FORBIDDEN_LOGIT))

    def mode(self) -> tf.Tensor:
        return tf.cast(tf.argmax(self._log_p, axis=2), tf.float32)

    def sample(self, seed: tf.Tensor) -> tf.Tensor:
        uniform = tf.random.stateless_uniform(tf.shape(self._log_p), seed, minval=1e-20)
        return tf.cast(tf.argmax(self._log_p - tf.math.log(-tf.math.log(uniform)), axis=2), tf.float32)  # Gumbel-max

    def log_prob(self, actions: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(self._log_p * tf.one_hot(tf.cast(actions, tf.int32), self._log_p.shape[2]), axis=[1, 2])

    def mean_entropy(self) -> tf.Tensor:
        return -tf.reduce_mean(tf.reduce_sum(tf.exp(self._log_p) * self._log_p, axis=[1, 2]))
