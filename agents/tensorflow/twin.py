"""A policy's forward pass in TensorFlow: the twin of `Network`."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import tensorflow as tf
from torch import nn

from recall_rl.agents.cores.stack import chained
from recall_rl.agents.networks.network import PPONetwork
from recall_rl.agents.networks.standardizer import LIMIT
from recall_rl.agents.tensorflow.distributions import Choices, Gaussian
from recall_rl.agents.tensorflow.layers import Chain
from recall_rl.agents.tensorflow.mirror import Mirror
from recall_rl.base.arrays import Arrays, Rows, named
from recall_rl.base.moments import ROUNDING, SMALLEST_VARIANCE
from recall_rl.base.spaces.one_hot import OneHot


class Twin:
    """Observations are a list of [rows, *shape] tensors, in the order of the sensors.

    Rows are one step of each env, or with `sizes`, the steps of packed pieces. `previous` is each row's encoded
    previous action, with no columns if the policy does not see it.
    """

    def __init__(self, network: PPONetwork, with_critic: bool = True) -> None:
        self.network, self.layout, self.actions, policy = network, network.layout, network.actions, network.policy
        self.mirror = mirror = Mirror()
        extractors = [policy.pi_features_extractor, policy.vf_features_extractor][: 1 + with_critic]
        self._units = [_units_of(mirror, extractor) for extractor in extractors]
        self._cores = [Chain(mirror, list(chained([core]))) for core in network.cores[: 1 + with_critic]]
        self._actor = Chain(mirror, [policy.mlp_extractor.policy_net, policy.action_net])
        self._log_std = mirror.attribute(policy, "log_std") if self.actions.continuous else None
        if with_critic:
            stand_in = [] if policy.critic is None else [policy.critic]  # for a memory that the critic lacks
            self._critic = Chain(mirror, [*stand_in, policy.mlp_extractor.value_net, policy.value_net])

    def inputs(self, obs: Arrays, masks: np.ndarray | None) -> tuple[list[np.ndarray], np.ndarray]:
        """Observations and masks in the one form that the graphs take."""
        arrays = [
            np.asarray(named(obs)[key], np.float32 if sensor.one_hot is None else np.int64)
            for key, sensor in self.network.observations.sensors.items()
        ]
        return arrays, np.ones((len(arrays[0]), self.actions.mask_size), np.bool_) if masks is None else masks

    def previous(self, state: Rows) -> Rows:
        return state[:, self.layout.core_size : self.layout.size]

    def act(
        self, obs: list[tf.Tensor], state: tf.Tensor, previous: tf.Tensor, masks: tf.Tensor
    ) -> tuple[Gaussian | Choices, list[tf.Tensor]]:
        """The distribution, and the state of the actor's core in a list of one."""
        memory, after = self._recall(0, obs, state, previous, None)
        return self._distribution(memory, masks), [after]

    def run(
        self,
        obs: list[tf.Tensor],
        state: tf.Tensor,
        previous: tf.Tensor,
        masks: tf.Tensor,
        sizes: tf.Tensor = None,
    ) -> tuple[Gaussian | Choices, tf.Tensor, list[tf.Tensor]]:
        """The distribution, the values [rows] and each core's state, from the joint state."""
        recalled = [self._recall(index, obs, state, previous, sizes) for index in range(len(self._cores))]
        memory = recalled[-1][0]
        if self.network.policy.shared_lstm:
            memory = memory if self.network.critic_trains_shared_core else tf.stop_gradient(memory)
        elif not self.layout.has_critic:
            memory = self._features(1, obs)
        return self._distribution(recalled[0][0], masks), self._critic(memory)[:, 0], [after for _, after in recalled]

    def remember(self, states: list[tf.Tensor], actions: tf.Tensor) -> tf.Tensor:
        """The cores' states as one, each followed by `actions` if the policy sees them."""
        encoded = [self.encode(actions)] if self.layout.action_size else []
        return tf.concat([part for state in states for part in (state, *encoded)], axis=1)

    def encode(self, actions: tf.Tensor) -> tf.Tensor:
        spec = self.actions
        if spec.continuous:
            return tf.clip_by_value((actions - spec.centre) / spec.radius, -1, 1)
        return _one_hot(actions, spec.one_hot)

    def _features(self, half: int, obs: list[tf.Tensor]) -> tf.Tensor:
        parts = []
        for sensor, rows in zip(self.network.observations.sensors.values(), obs, strict=True):
            if sensor.width:
                flat = tf.reshape(rows, [-1, math.prod(sensor.shape)])
                parts.append(tf.cast(flat, tf.float32) if sensor.one_hot is None else _one_hot(flat, sensor.one_hot))
        features, units = tf.concat(parts, axis=1), self._units[half]
        if units is None:
            return features
        mean, remainder, deviation = units()
        return tf.clip_by_value((features - mean - remainder) / deviation, -LIMIT, LIMIT)

    def _recall(
        self, half: int, obs: list[tf.Tensor], state: tf.Tensor, previous: tf.Tensor, sizes: tf.Tensor | None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        inputs, column = self._features(half, obs), half * self.layout.size
        if self.layout.action_size:
            inputs = tf.concat([inputs, previous], axis=1)
        return self._cores[half].run(inputs, state[:, column : column + self.layout.core_size], sizes)

    def _distribution(self, memory: tf.Tensor, masks: tf.Tensor) -> Gaussian | Choices:
        outputs = self._actor(memory)
        return Gaussian(outputs, self._log_std) if self.actions.continuous else Choices(self.actions, outputs, masks)


def _units_of(mirror: Mirror, extractor: nn.Module) -> Callable[[], Sequence[tf.Tensor]] | None:
    """A function that gives the extractor's `Standardizer.units` as they are now, if it standardises."""
    if standardizer := getattr(extractor, "standardizer", None):
        return partial(tf.unstack, mirror.attribute(standardizer, "units"))
    if not hasattr(extractor, "variance"):
        return None
    mean, variance = (mirror.attribute(extractor, name) for name in ("mean", "variance"))

    def units() -> Sequence[tf.Tensor]:
        is_constant = variance <= SMALLEST_VARIANCE + (ROUNDING * mean) ** 2  # as in `deviation_of`
        return mean, 0.0, tf.where(is_constant, tf.maximum(tf.abs(mean), 1), tf.sqrt(variance + 1e-8))

    return units


def _one_hot(categories: tf.Tensor, table: OneHot) -> tf.Tensor:
    return tf.cast(tf.gather(tf.cast(categories, tf.int64), table.columns, axis=1) == table.values, tf.float32)
