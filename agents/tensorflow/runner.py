"""Acting in TensorFlow."""

import numpy as np
import tensorflow as tf

from recall_rl.agents.networks.kernel_distribution import NOT_FINITE
from recall_rl.agents.tensorflow.graphs import Graph
from recall_rl.agents.tensorflow.twin import Twin
from recall_rl.base.arrays import Arrays, Rows
from recall_rl.base.protocols import Decision

_NO_SEED = np.zeros(2, np.int64)


class TensorFlowRunner:
    """The `Explorer` protocol."""

    def __init__(self, twin: Twin) -> None:
        self._twin, self.layout = twin, twin.layout
        self.observations, self.actions = twin.network.observations, twin.actions
        self.state_size = twin.layout.size
        self._explore = Graph(self._explore_step)
        self._act = {
            True: Graph(lambda obs, masks, state, _: self._act_step(obs, masks, state, None)),
            False: Graph(self._act_step),
        }

    def act(
        self, obs: Arrays, state: np.ndarray, masks: np.ndarray | None, deterministic: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        seed = _NO_SEED if deterministic else _seed()
        actions, log_probs, after = self._act[bool(deterministic)](*self._twin.inputs(obs, masks), state, seed)
        _check(log_probs)
        return actions, after

    def explore(self, obs: Arrays, state: np.ndarray, masks: np.ndarray | None, privileged: Rows = None) -> Decision:
        decision = self._explore(*self._twin.inputs(obs, masks), state, _seed())
        _check(decision.log_probs)
        return decision

    def values(self, obs: Arrays, state: np.ndarray, privileged: Rows = None) -> np.ndarray:
        # Needed too seldom to repay the tracing of a graph without the actor.
        return self._explore(*self._twin.inputs(obs, None), state, _NO_SEED).values

    def _act_step(self, obs: list[tf.Tensor], masks: tf.Tensor, state: tf.Tensor, seed: tf.Tensor | None) -> Rows:
        distribution, states = self._twin.act(obs, state, self._twin.previous(state), masks)
        actions = distribution.mode() if seed is None else distribution.sample(tf.ensure_shape(seed, [2]))
        return actions, distribution.log_prob(actions), self._twin.remember(states, actions)

    def _explore_step(self, obs: list[tf.Tensor], masks: tf.Tensor, state: tf.Tensor, seed: tf.Tensor) -> Decision:
        distribution, values, states = self._twin.run(obs, state, self._twin.previous(state), masks)
        actions = distribution.sample(tf.ensure_shape(seed, [2]))
        log_probs, no_latents = distribution.log_prob(actions), values[:0]
        return Decision(actions, self._twin.remember(states, actions), log_probs, values, no_latents)


def _seed() -> np.ndarray:
    """From NumPy's global generator, which `seed=` sets and checkpoints restore. TensorFlow's own is never used."""
    return np.random.randint(2**63 - 1, size=2, dtype=np.int64)


def _check(log_probs: np.ndarray) -> None:
    if not np.isfinite(log_probs).all():
        raise FloatingPointError(NOT_FINITE)
