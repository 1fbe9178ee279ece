"""The twin of `TorchUpdate`, on kernels."""

import math
from itertools import pairwise

import numpy as np

from recall_rl.agents.kernels.adam import ClippedStep
from recall_rl.agents.kernels.tower import Heads, Pass
from recall_rl.agents.learners.predictive.acting import KernelActor, heads_of
from recall_rl.agents.learners.predictive.networks import (
    LOG_STD_CENTRE,
    LOG_STD_REACH,
    PREDICTOR_FEATURES,
    Networks,
    value_of,
)
from recall_rl.agents.learners.predictive.torch_update import BARRIER, REWARD_SHARE
from recall_rl.agents.networks.kernel_network import Gradients
from recall_rl.base.protocols import ON_KERNELS


class KernelUpdate:
    """Raises `Obstacle` unless it would do just what `TorchUpdate` does."""

    path = ON_KERNELS

    def __init__(self, networks: Networks, steps: list[ClippedStep]) -> None:
        self.steps, self._spec, self.policy = steps, networks.explorer.memory.choices, KernelActor(networks.explorer)
        self.reader, predictor = self.policy.reader, networks.predictor
        self._scores, self._predictor = networks.actor.memory.scores, Heads([predictor.hidden], [predictor.reward])
        self._critics, self._targets = (list(map(heads_of, own)) for own in (networks.critics, networks.targets))
        self._of_critics, self._of_actor = Gradients([], self._critics), Gradients([], [self.policy.head])

    def critic_inputs(self, beliefs: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inputs, rewards = self._predict(beliefs, actions)
        return inputs, value_of(rewards, actions, self._spec)

    def next_values(self, beliefs: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        actions, _ = self.policy.distribution.relax(*self.policy.parameters(beliefs), masks)
        values = value_of(self._outputs(self._targets, beliefs, actions), actions, self._spec)
        return values.min(axis=0)

    def train_critics(self, inputs: np.ndarray, actions: np.ndarray, targets: np.ndarray) -> float:
        shares, loss = self._shares(actions) * np.float32(2 / len(self._critics)), 0.0
        for critic in self._critics:
            errors = value_of(critic(inputs)[0], actions, self._spec) - targets
            critic.backward([errors[:, None] * shares], to_input=False)
            loss += float(errors @ errors)
        self._of_critics.show([self.steps[1]])
        self.steps[1](math.inf)
        return loss / len(self._critics) / len(targets)

    def train_actor(
        self, beliefs: np.ndarray, masks: np.ndarray | None, ent_coefs: np.ndarray, taken: np.ndarray, pulls: np.ndarray
    ) -> np.ndarray:
        policy, count, share = self.policy, self._spec.continuous, np.float32(1 / len(beliefs))
        outputs, log_std = policy.parameters(beliefs)
        actions, entropies = policy.distribution.relax(outputs, log_std, masks)
        values, d_actions = self._outputs(self._critics, beliefs, actions), np.empty_like(actions)
        if branches := len(self._spec.branches):
            d_actions[:, count:] = values.mean(axis=0) * (-share / branches)
        if count:  # the values reach a critic directly, and through the predictor
            d_values = -self._shares(actions)
            halves = [d_values / np.float32(len(self._critics))]
            d_inputs = np.add.reduce([critic.slopes(halves, count + PREDICTOR_FEATURES) for critic in self._critics])
            through = self._predictor.slopes([REWARD_SHARE * d_values], count, d_inputs[:, count:])
            d_actions[:, :count] = d_inputs[:, :count] + through
        d_actions += (2 * share) * pulls * (actions - taken)
        every_row = np.arange(len(beliefs))
        d_outputs, d_log_std = policy.distribution.relax_backward(every_row, d_actions, -share * ent_coefs)
        for low, high in pairwise(count + self._spec.edges):
            allowed = actions[:, low:high] > 0
            d_outputs[:, low:high] += BARRIER * share * (actions[:, low:high] - allowed / allowed.sum(axis=1)[:, None])
        d_spreads = d_log_std * (LOG_STD_REACH - (log_std - LOG_STD_CENTRE) ** 2 / LOG_STD_REACH)
        policy.head.backward([np.concatenate([d_outputs, d_spreads], axis=1)], to_input=False)
        self._of_actor.show([self.steps[0]])
        self.steps[0](math.inf)
        return entropies.sum(axis=0) * share

    def _outputs(self, critics: list[Heads], beliefs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """[critics, rows, choices], with the predicted reward."""
        inputs, rewards = self._predict(beliefs, actions)
        return np.array([critic(inputs)[0] for critic in critics]) + rewards

    def _predict(self, beliefs: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        known = np.concatenate([beliefs, actions[:, : self._spec.continuous]], axis=1)
        hidden, rewards = self._predictor.wire(Pass(), known)
        return np.concatenate([known, hidden], axis=1), REWARD_SHARE * (rewards + self._scores(beliefs))

    def _shares(self, actions: np.ndarray) -> np.ndarray:
        """The gradient of the mean of `value_of`, for each output."""
        spec, rows = self._spec, len(actions)
        if not spec.branches:
            return np.full((rows, 1), 1 / rows, np.float32)
        return actions[:, spec.continuous :] / np.float32(rows * len(spec.branches))
