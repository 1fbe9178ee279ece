"""A user's policy with a forward pass of its own acts and learns through sb3-contrib's methods, on padded sequences."""

import numpy as np
import torch
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from torch import nn

from recall_rl.agents.acting.actor import NetworkActor, Sequences
from recall_rl.agents.acting.runners import Runner, network_of, runner_of
from recall_rl.agents.acting.torch_runner import TorchRunner, as_array
from recall_rl.agents.learners.ppo.batch import Evaluation, Minibatch
from recall_rl.agents.learners.ppo.learner import PPO
from recall_rl.agents.learners.ppo.torch_update import TorchUpdate
from recall_rl.agents.networks.distribution import ActionDistribution
from recall_rl.agents.networks.network import inputs_of
from recall_rl.agents.networks.trunk import as_tensors
from recall_rl.agents.sb3.rollout_buffer import RolloutBuffer, padded
from recall_rl.base.arrays import Arrays, Rows, map_arrays
from recall_rl.base.protocols import Decision, Update


def runner_for(policy: nn.Module) -> Runner:
    runner = runner_of(policy)
    if isinstance(runner, TorchRunner) and runner.network.own_forward:
        return OwnRunner(runner.network, runner.reason)
    return runner


class ContribPPO(PPO):
    """PPO for any policy of sb3-contrib's, with its kind of buffer."""

    rollout_class = RolloutBuffer

    @property
    def actor(self) -> NetworkActor:
        return OwnActor(self.module) if self.network.own_forward else super().actor

    def policy(self) -> Runner:
        return runner_for(self.module)

    def make_update(self) -> Update[Minibatch]:
        if self.settings.framework != "torch" or not isinstance(runner := self.policy(), OwnRunner):
            return super().make_update()
        if self.terms is not None:
            raise ValueError(f"loss_terms cannot see inside a policy with its own {runner.network.own_forward}")
        return OwnUpdate(self._trained_parts(), self.own_loss or self.loss, self.settings.use_kernels, runner.reason)


class OwnRunner(TorchRunner):
    @torch.no_grad()
    def act(
        self, obs: Arrays, state: np.ndarray, masks: np.ndarray | None, deterministic: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        tensors, states, starts = self._inputs(obs, state, masks)
        actions, pair = self.network.policy._predict(tensors, states.pi, starts, deterministic)
        return self._actions(actions), as_array(self._layout.from_pair(pair))

    @torch.no_grad()
    def explore(self, obs: Arrays, state: np.ndarray, masks: np.ndarray | None, privileged: Rows = None) -> Decision:
        actions, values, log_probs, states = self.network.policy(*self._inputs(obs, state, masks))
        return self._decision(actions, self._layout.from_states(states), log_probs, values)

    @torch.no_grad()
    def values(self, obs: Arrays, state: np.ndarray, privileged: Rows = None) -> np.ndarray:
        tensors, states, starts = self._inputs(obs, state, None)
        return as_array(self.network.policy.predict_values(tensors, states.vf, starts).flatten())

    def critic_latent(self, obs: Arrays, state: np.ndarray, privileged: Rows = None) -> np.ndarray:
        with inputs_of(self.network.policy.value_net) as inputs:
            self.values(obs, state)
        return as_array(inputs[-1])

    def _inputs(self, obs: Arrays, state: np.ndarray, masks: np.ndarray | None) -> tuple[Rows, RNNStates, torch.Tensor]:
        if masks is not None:
            raise ValueError(
                f"An action is forbidden, but masks cannot be applied to {type(self.network.policy).__name__}, which "
                "has its own forward pass. Use MemoryPolicy with a Core or features extractor of your own."
            )
        no_starts = torch.zeros(len(state), device=self._device)  # a fresh episode's state is zero already
        return as_tensors(obs, self._device), self._layout.to_states(state, self._device), no_starts


class OwnUpdate(TorchUpdate):
    def _evaluate(self, batch: Minibatch, arrays: Minibatch) -> Evaluation:
        network, policy = self._network, self._network.policy
        samples = padded(arrays, network.layout, self._device)
        rows = as_tensors(batch.pieces.padded_rows(), self._device)
        with inputs_of(policy.value_net if self._heads else torch.nn.Identity()) as latents:
            values, log_probs, entropies = policy.evaluate_actions(
                samples.observations, network.sb3_actions(samples.actions), samples.lstm_states, samples.episode_starts
            )
        entropies = None if entropies is None else entropies[rows]
        signal_values = [head(latents[-1][rows]) for head in self._heads]
        return Evaluation(values.flatten()[rows], log_probs[rows], entropies, signal_values, None)


class OwnActor(NetworkActor):
    def unroll(self, sequences: Sequences) -> ActionDistribution:
        layout, policy, pieces = network_of(self.policy).layout, network_of(self.policy).policy, sequences.pieces
        obs = map_arrays(lambda rows: pieces.pad(rows if rows.ndim > 1 else rows[:, None]), sequences.observations)
        pair = layout.to_states(torch.zeros(pieces.count, self.state_size), policy.device).pi
        starts, rows = torch.zeros(pieces.count * pieces.longest, device=policy.device), pieces.padded_rows()
        theirs, _ = policy.get_distribution(as_tensors(obs, policy.device), pair, starts)
        whole = ActionDistribution.of(self.actions, theirs)
        return ActionDistribution(self.actions, whole.outputs[rows], whole.log_std.expand_as(whole.mean)[rows])
