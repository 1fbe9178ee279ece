"""SB3's SAC policy for every space, alone and with memory."""

from typing import Any, ClassVar

import torch
from gymnasium import spaces
from stable_baselines3 import sac as stock
from stable_baselines3.common.policies import ContinuousCritic
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.sac.policies import Actor, SACPolicy
from torch import nn

from recall_rl.agents.checkpoints.transfer import CORE_INPUT, ENCODER_AXES, Axes
from recall_rl.agents.cores.core import Core
from recall_rl.agents.cores.stack import Stack
from recall_rl.agents.networks.encoder import Encoder
from recall_rl.agents.sb3.checkpoints.parameters import SavablePolicy
from recall_rl.agents.sb3.policies.extractors import keep_frozen, make_encoder, stand_in
from recall_rl.agents.sb3.policies.memory import check_policy_arguments
from recall_rl.agents.sb3.predict import Predicts
from recall_rl.base.arguments import check_flag, check_integer
from recall_rl.base.spaces.actions import ActionSpec


class MlpPolicy(SavablePolicy, Predicts, SACPolicy):
    """For Box actions, SB3's modules and initialisation.

    The actor's `mu` gives the means and then each branch's logits. Each critic takes the continuous values as input,
    and gives one value, or one for each choice of each branch. Both have `memories`, which are empty here.
    """

    actor: Any
    critic: Any
    critic_target: Any
    previous_action = False

    def _build(self, lr_schedule: Schedule) -> None:
        self._actions = ActionSpec(self.action_space, squashed=True)
        self._n_critics = check_integer("n_critics", self.critic_kwargs["n_critics"], 1)
        super()._build(lr_schedule)
        self.critic_target.requires_grad_(False)
        for half in self.actor, self.critic:
            if cores := list(half.memories.parameters()):  # a group of their own, for their own learning rate
                others = [tensor for tensor in half.optimizer.param_groups[0]["params"] if tensor not in set(cores)]
                groups = [{"params": others}, {"params": cores}]
                half.optimizer = self.optimizer_class(groups, lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        return stand_in(self) or super().make_features_extractor()

    def make_actor(self, features_extractor: BaseFeaturesExtractor | None = None) -> Actor:
        spec = self._actions
        arguments, memories = self._arguments(
            self.actor_kwargs, features_extractor, spec.encoded_size, 1, self.previous_action
        )
        actor: Any = Actor(**arguments)
        actor.memories = memories
        if spec.branches:
            actor.log_std = nn.Linear(actor.mu.in_features, spec.continuous) if spec.continuous else None
        return actor

    def make_critic(self, features_extractor: BaseFeaturesExtractor | None = None) -> ContinuousCritic:
        spec, count = self._actions, self._n_critics
        # A critic always sees past actions. Without them, one whose effect is hidden would seem to change nothing.
        arguments, memories = self._arguments(self.critic_kwargs, features_extractor, spec.continuous, count, True)
        critic: Any = ContinuousCritic(**arguments)
        critic.memories = memories
        for network in critic.q_networks if spec.branches else ():
            network[-1] = nn.Linear(network[-1].in_features, spec.mask_size)
        return critic

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> torch.Tensor:
        if self.actor.memories or self._actions.branches:
            raise TypeError("This policy takes a state or masks: call predict() instead")
        return super()._predict(observation, deterministic)

    def _make_core(self, input_size: int) -> Core | None:
        return None

    def _arguments(
        self, base: dict[str, Any], shared: BaseFeaturesExtractor | None, actions: int, count: int, sees_actions: bool
    ) -> tuple[dict[str, Any], nn.ModuleList]:
        """SB3's arguments for an actor or critic, whose heads read the memory beside the features; and its cores."""
        arguments = self._update_features_extractor(base, shared)
        width = int(arguments["features_dim"])
        input_size = width + (self._actions.encoded_size if sees_actions else 0)
        cores = [core for _ in range(count) if (core := self._make_core(input_size))]
        arguments["features_dim"] = width + (cores[0].memory_size if cores else 0)
        return arguments | {"action_space": spaces.Box(-1, 1, (actions,))}, nn.ModuleList(cores)


class CnnPolicy(MlpPolicy, stock.CnnPolicy):
    pass


class MultiInputPolicy(MlpPolicy, stock.MultiInputPolicy):
    pass


class SoftMemoryPolicy(MlpPolicy):
    """What `MemoryPolicy` means to RecurrentSAC: the same arguments for the memory, and then SB3's SACPolicy's."""

    axes: ClassVar[Axes] = {
        rf".*memories\.\d+\.{CORE_INPUT}": (1, ["F A K", "F K"]),
        r"actor\.latent_pi\.0\.weight": (1, ["K F"]),
        r"actor\.mu\.\w+": (0, ["C L"]),
        r"actor\.log_std\.\w+": (0, ["C"]),
        r"critic\w*\.qf\d+\.0\.weight": (1, ["K F C"]),
        r"critic\w*\.qf\d+\.[1-9]\d*\.\w+": (0, ["M"]),
        **ENCODER_AXES,
    }

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        lr_schedule: Schedule,
        *,
        core: str | type[Core] = "lstm",
        core_kwargs: dict[str, Any] | None = None,
        memory_size: int = 64,
        memory_horizon: int = 32,
        n_lstm_layers: int = 1,
        previous_action: bool = False,
        normalize_observations: bool = False,
        adapt_units: bool = False,
        **kwargs: Any,
    ) -> None:
        for name in kwargs.keys() & {"shared_lstm", "enable_critic_lstm"}:
            raise TypeError(f"{name} is for RecurrentPPO. In RecurrentSAC each critic has a memory of its own.")
        check_policy_arguments(kwargs, SoftMemoryPolicy, SACPolicy)
        self.core, self.memory_size, self.memory_horizon = core, memory_size, memory_horizon
        self.n_lstm_layers, self.core_kwargs = n_lstm_layers, core_kwargs
        self.adapt_units = check_flag("adapt_units", adapt_units)
        self.previous_action = check_flag("previous_action", previous_action) and core != "none"
        self.normalize_observations = check_flag("normalize_observations", normalize_observations)
        kwargs.setdefault("features_extractor_class", Encoder)
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        return make_encoder(self) or super().make_features_extractor()

    def set_training_mode(self, mode: bool) -> None:
        super().set_training_mode(mode)
        if mode and self.features_extractor_class is not Encoder:
            keep_frozen(self)

    def _make_core(self, input_size: int) -> Core | None:
        if self.core == "none":
            return None
        return Stack(self.core, input_size, self.memory_size, self.memory_horizon, self.n_lstm_layers, self.core_kwargs)
