"""An actor-critic policy's forward pass in torch, the same for sb3-contrib's networks and MemoryPolicy."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from stable_baselines3.common.distributions import Distribution
from torch import nn

from recall_rl.agents.cores.core import Core
from recall_rl.agents.cores.recurrent import Recurrence
from recall_rl.agents.cores.timelines import Grid, Packed
from recall_rl.agents.kernels.tower import is_ordinary
from recall_rl.agents.policies.encoder import extract, one_hot
from recall_rl.agents.policies.states import PairShape, StateLayout
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.observations import ObservationSpec

# Its probability is exactly 0 in float32, yet it is finite, so that entropies and gradients stay finite.
FORBIDDEN_LOGIT = -1e30

_FORWARD_METHODS = (
    *("forward", "evaluate_actions", "predict_values", "get_distribution", "extract_features"),
    *("_predict", "_process_sequence", "_get_action_dist_from_latent"),
)


class Outputs(NamedTuple):
    distribution: Any  # an SB3 distribution, or None without the actor
    values: Any  # [rows, 1], or None without the critic
    state: torch.Tensor  # as given, with the cores that ran advanced; previous actions are left to `remember`


class Network:
    """A view of a policy's modules. It owns no weights."""

    def __init__(self, policy: Any) -> None:
        self.policy = policy
        self.observations = ObservationSpec(policy.observation_space)
        self.actions = ActionSpec(policy.action_space, policy.squash_output)
        lstm = policy.lstm_actor
        shape = PairShape(lstm.num_layers, lstm.hidden_size)
        # The actor's, and the critic's if it has its own.
        self.cores: list[Core] = []
        if isinstance(lstm, PairShape):
            self.cores = [core for core in (policy.memory_actor, policy.memory_critic) if core is not None]
            action_size = self.actions.encoded_size if policy.previous_action else 0
            self.layout = StateLayout(shape, self.cores[0].state_size, action_size, len(self.cores) == 2)
        else:
            modules = [module for module in (lstm, policy.lstm_critic) if module is not None]
            if all(type(module) is nn.LSTM and is_ordinary(module) for module in modules):
                self.cores = [Recurrence(module) for module in modules]
            has_critic = len(modules) == 2 or self.is_foreign
            self.layout = StateLayout(shape, 2 * shape.num_layers * shape.hidden_size, 0, has_critic)
        # sb3-contrib keeps the value loss out of a shared LSTM.
        self.critic_trains_shared_core = isinstance(lstm, PairShape)

    @property
    def is_foreign(self) -> bool:
        """Whether a user has changed the forward pass, so that only the policy's own methods can run it."""
        return not self.cores or any(is_overridden(self.policy, name) for name in _FORWARD_METHODS)

    def features(self, obs: Any, critic: bool = False) -> torch.Tensor:
        policy = self.policy
        extractor = policy.vf_features_extractor if critic else policy.pi_features_extractor
        return extract(extractor, obs, policy.observation_space, policy.normalize_images)

    def run(
        self,
        obs: Any,
        state: torch.Tensor,
        timeline: Grid | Packed,
        actions: torch.Tensor | None = None,
        masks: torch.Tensor | None = None,
        *,
        actor: bool = True,
        critic: bool = True,
    ) -> Outputs:
        """`state` is joint when both halves run, and otherwise that half's. `actions` are those taken at each row."""
        policy, size = self.policy, self.layout.size
        encoded = self._encode(actions) if self.layout.action_size and actions is not None else None
        distribution = values = features = None
        states = []
        if actor or policy.shared_lstm:
            features = self.features(obs)
            memory, after = self._recall(self.cores[0], features, state[:, :size], timeline, encoded)
            states.append(after)
        if actor:
            distribution = self._distribution(policy.mlp_extractor.forward_actor(memory), masks)
        if critic:
            if features is None or not policy.share_features_extractor:
                features = self.features(obs, critic=True)
            if len(self.cores) == 2:
                own = state[:, state.shape[1] - size :]
                memory, after = self._recall(self.cores[1], features, own, timeline, encoded)
                states.append(after)
            elif not policy.shared_lstm:
                memory = policy.critic(features)
            elif not self.critic_trains_shared_core:
                memory = memory.detach()
            values = policy.value_net(policy.mlp_extractor.forward_critic(memory))
        return Outputs(distribution, values, torch.cat(states, dim=1) if states else state)

    def remember(self, state: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        """The actor's or the joint state, with `actions` as the previous ones."""
        if not self.layout.action_size:
            return state
        encoded, halves = self._encode(actions), state.split(self.layout.size, dim=1)
        return torch.cat([part for half in halves for part in (half[:, : self.layout.core_size], encoded)], dim=1)

    def sb3_actions(self, actions: torch.Tensor) -> torch.Tensor:
        """[rows, width] as SB3's distributions take them."""
        return actions if self.actions.shape or self.actions.continuous else actions.long().flatten()

    def _recall(
        self, core: Core, features: torch.Tensor, state: torch.Tensor, timeline: Grid | Packed, encoded: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.layout.action_size:
            return timeline.run(core, features, state)
        state, previous = state.split([self.layout.core_size, self.layout.action_size], dim=1)
        memory, state = timeline.run(core, torch.cat([features, timeline.shift(encoded, previous)], dim=1), state)
        return memory, torch.cat([state, previous], dim=1)

    def _distribution(self, latent: torch.Tensor, masks: torch.Tensor | None) -> Distribution:
        if masks is None:
            return self.policy._get_action_dist_from_latent(latent)
        logits = self.policy.action_net(latent)
        if self.actions.continuous:
            allowed = nn.functional.pad(masks, (self.actions.continuous, 0), value=True)
            outputs = logits.masked_fill(~allowed, FORBIDDEN_LOGIT)
            return self.policy.action_dist.proba_distribution(outputs, self.policy.log_std)
        if self.actions.is_binary:  # one logit stands for both values
            logits = logits.masked_fill(~masks[:, 0::2], -FORBIDDEN_LOGIT).masked_fill(~masks[:, 1::2], FORBIDDEN_LOGIT)
        else:
            logits = logits.masked_fill(~masks, FORBIDDEN_LOGIT)
        return self.policy.action_dist.proba_distribution(action_logits=logits)

    def _encode(self, actions: torch.Tensor) -> torch.Tensor:
        return encode_actions(self.actions, actions)


def encode_actions(spec: ActionSpec, actions: torch.Tensor) -> torch.Tensor:
    """`ActionSpec.encode` in torch."""
    values, choices = actions.reshape(-1, spec.width).float().split([spec.continuous, len(spec.branches)], dim=1)
    scaled = values if spec.squashed else (values - values.new_tensor(spec.centre)) / values.new_tensor(spec.radius)
    return torch.cat([scaled.clamp(-1, 1), one_hot(choices, spec.one_hot)], dim=1)


@contextlib.contextmanager
def inputs_of(module: nn.Module) -> Iterator[list[torch.Tensor]]:
    """What the module is called with meanwhile. A torch hook would make the policy's runner be built anew."""
    inputs, forward, own = [], module.forward, vars(module).get("forward")

    def watched(tensor: torch.Tensor) -> torch.Tensor:
        inputs.append(tensor)
        return forward(tensor)

    vars(module)["forward"] = watched
    try:
        yield inputs
    finally:
        vars(module).pop("forward") if own is None else vars(module).update(forward=own)


def is_overridden(policy: Any, method: str) -> bool:
    module = getattr(getattr(policy, method), "__module__", None) or ""
    return not module.startswith(("recall_rl.", "sb3_contrib.", "stable_baselines3."))
