"""sb3-contrib's policy interface, for every space and with masks."""

from typing import Any, cast

import torch
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import nn

from recall_rl.agents.acting.runners import network_of
from recall_rl.agents.networks.distribution import HybridDistribution
from recall_rl.agents.networks.encoder import Encoder
from recall_rl.agents.networks.network import Outputs, PPONetwork
from recall_rl.agents.networks.timelines import Grid
from recall_rl.agents.sb3.checkpoints.parameters import SavablePolicy
from recall_rl.agents.sb3.policies.extractors import stand_in
from recall_rl.agents.sb3.predict import Predicts
from recall_rl.base.arrays import Rows
from recall_rl.base.spaces.actions import ActionSpec

Pair = tuple[torch.Tensor, ...]


class ActorCritic(SavablePolicy, Predicts, RecurrentActorCriticPolicy):
    """Tensors of actions count from zero, whatever the space's `start`. `predict` returns what the env takes."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, *args: Any, **kwargs: Any) -> None:
        self._actions = ActionSpec(action_space)
        self._build_modules(observation_space, self._actions.flat_space, *args, **kwargs)
        self.action_space = action_space

    def _build(self, lr_schedule: Schedule) -> None:
        if self._actions.continuous and self._actions.branches:
            self.action_dist = HybridDistribution(self._actions)
        super()._build(lr_schedule)

    def init_weights(self, module: nn.Module, gain: float = 1) -> None:  # type: ignore[override]
        """SB3's `ortho_init`, but not of frozen layers, which would stay random for good."""
        if all(tensor.requires_grad for tensor in module.parameters(recurse=False)):
            super().init_weights(module, gain)

    def _build_modules(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        extractor = stand_in(self) or super().make_features_extractor()
        extractor._features_dim = int(extractor.features_dim)  # a NumPy integer for MultiDiscrete, which LSTM refuses
        return extractor

    def extract_features(self, obs: PyTorchObs, features_extractor: BaseFeaturesExtractor | None = None) -> Rows:
        if not isinstance(self.features_extractor, Encoder):
            return super().extract_features(obs, features_extractor)
        if self.share_features_extractor:
            return self.features_extractor(obs)
        return self.pi_features_extractor(obs), self.vf_features_extractor(obs)

    def forward(  # type: ignore[override]
        self, obs: PyTorchObs, lstm_states: RNNStates, episode_starts: torch.Tensor, deterministic: bool = False
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, RNNStates]:
        network, outputs = self._run(obs, lstm_states, episode_starts)
        distribution = self._distribution(outputs.seen)
        actions = distribution.get_actions(deterministic=deterministic)
        states = network.layout.to_states(network.remember(outputs.core_states, actions), actions.device)
        return actions.reshape(-1, *network.actions.shape), outputs.values, distribution.log_prob(actions), states

    def get_distribution(  # type: ignore[override]
        self, obs: PyTorchObs, lstm_states: Pair, episode_starts: torch.Tensor
    ) -> tuple[Distribution, Pair]:
        """The state that it returns still has the earlier action as the previous one."""
        network, outputs = self._run(obs, lstm_states, episode_starts, critic=False)
        previous = network.layout.from_pair(lstm_states)[:, network.layout.core_size :]
        state = network.trunk.remember(outputs.core_states[0], previous)
        return self._distribution(outputs.seen), network.layout.to_pair(state)

    def predict_values(self, obs: PyTorchObs, lstm_states: Pair, episode_starts: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return self._run(obs, lstm_states, episode_starts, actor=False)[1].values

    def evaluate_actions(  # type: ignore[override]
        self, obs: PyTorchObs, actions: torch.Tensor, lstm_states: RNNStates, episode_starts: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        actions = actions.reshape(-1, self._actions.width).float()
        network, outputs = self._run(obs, lstm_states, episode_starts, actions)
        distribution = self._distribution(outputs.seen)
        return outputs.values, distribution.log_prob(network.sb3_actions(actions)), distribution.entropy()

    def _predict(  # type: ignore[override]
        self, observation: PyTorchObs, lstm_states: Pair, episode_starts: torch.Tensor, deterministic: bool = False
    ) -> tuple[torch.Tensor, Pair]:
        distribution, pair = self.get_distribution(observation, lstm_states, episode_starts)
        network, actions = network_of(self), distribution.get_actions(deterministic=deterministic)
        core_state = network.layout.from_pair(pair)[:, : network.layout.core_size]
        return actions, network.layout.to_pair(network.trunk.remember(core_state, network.encode(actions)))

    def _run(
        self, obs: PyTorchObs, states: Rows, starts: torch.Tensor, actions: torch.Tensor | None = None, **halves: Any
    ) -> tuple[PPONetwork, Outputs]:
        """From one half's pair of states if `halves` leaves the other out, and otherwise from both."""
        network = cast(PPONetwork, network_of(self))
        state = network.layout.from_pair(states) if halves else network.layout.from_states(states)
        return network, network.run(obs, state, Grid(starts, len(state)), actions, **halves)

    def _distribution(self, seen: torch.Tensor) -> Distribution:
        if getattr(vars(self).get("slot_match"), "is_joint", False):  # SB3 has no such distribution
            return cast(Distribution, network_of(self).distribution(seen))
        return self._get_action_dist_from_latent(self.mlp_extractor.forward_actor(seen))
