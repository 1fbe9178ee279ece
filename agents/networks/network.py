"""A policy's actor and critics in torch: trunks, and the heads on them."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from stable_baselines3.common import distributions
from torch import nn

from recall_rl.agents.cores.core import Core
from recall_rl.agents.cores.recurrent import Recurrence, is_ordinary
from recall_rl.agents.networks.distribution import ActionDistribution, HybridDistribution, encode_actions
from recall_rl.agents.networks.states import PairShape, StateLayout
from recall_rl.agents.networks.timelines import Timeline
from recall_rl.agents.networks.trunk import Trunk
from recall_rl.base.arrays import Rows
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.observations import ObservationSpec

LOG_STD_RANGE = -20.0, 2.0  # SAC's, as in SB3
PLAIN_DISTRIBUTIONS = (
    distributions.DiagGaussianDistribution,
    distributions.CategoricalDistribution,
    distributions.MultiCategoricalDistribution,
    distributions.BernoulliDistribution,
    HybridDistribution,
)
_FORWARD_METHODS = (
    *("forward", "evaluate_actions", "predict_values", "get_distribution", "extract_features"),
    *("_predict", "_process_sequence", "_get_action_dist_from_latent"),
)


class Network:
    """The actor, which is all that acting, cloning and export need."""

    trunk: Trunk
    layout: StateLayout
    own_forward = ""  # the part that a user has replaced, if only the policy's own methods can run it

    def __init__(self, policy: Any, squashed: bool, owner: Any, body: Any, head: nn.Module) -> None:
        """`owner` has the `log_std` and the `action_dist`. `body` and then `head` turn what is seen into outputs."""
        self.policy, self.owner, self.body, self.head = policy, owner, body, head
        self.observations = ObservationSpec(policy.observation_space)
        self.actions = ActionSpec(policy.action_space, squashed)

    def distribution(self, seen: torch.Tensor, masks: torch.Tensor | None = None) -> ActionDistribution:
        latent, source, log_std = self.body(seen), self.owner.action_dist, getattr(self.owner, "log_std", None)
        outputs, noise = self.head(latent), None
        if isinstance(source, distributions.StateDependentNoiseDistribution):
            variance = (latent if source.learn_features else latent.detach()) ** 2 @ source.get_std(log_std) ** 2  # type: ignore[arg-type]
            log_std, noise = 0.5 * (variance + source.epsilon).log(), partial(source.get_noise, latent)
        elif isinstance(log_std, nn.Module):
            log_std = log_std(latent).clamp(*LOG_STD_RANGE)
        return ActionDistribution(self.actions, outputs, log_std, masks, noise)

    def encode(self, actions: torch.Tensor) -> torch.Tensor:
        """As the trunk sees them: with no columns if it does not."""
        return encode_actions(self.actions, actions) if self.trunk.action_size else actions.new_zeros(0)


class Outputs(NamedTuple):
    seen: Rows  # what the actor's heads read, or None without the actor
    values: Rows  # [rows, 1], or None without the critic
    critic_latent: Rows  # what `value_net` read
    core_states: list[torch.Tensor]  # the last, of each trunk that ran and has a memory


class PPONetwork(Network):
    """For sb3-contrib's networks and MemoryPolicy alike."""

    def __init__(self, policy: Any) -> None:
        super().__init__(policy, policy.squash_output, policy, policy.mlp_extractor.forward_actor, policy.action_net)
        lstm, action_size = policy.lstm_actor, 0
        shape = PairShape(lstm.num_layers, lstm.hidden_size)
        self.own_forward = next((name for name in _FORWARD_METHODS if is_overridden(getattr(policy, name))), "")
        self.critic_trains_shared_core = isinstance(lstm, PairShape)  # sb3-contrib keeps the value loss out of it
        self.cores: list[Core] = []  # the actor's, and the critic's if it has its own
        if isinstance(lstm, PairShape):
            self.cores = [core for core in (policy.memory_actor, policy.memory_critic) if core is not None]
            action_size = self.actions.encoded_size if policy.previous_action else 0
            self.layout = StateLayout(shape, self.cores[0].state_size, action_size, len(self.cores) == 2)
        else:
            modules = [module for module in (lstm, policy.lstm_critic) if module is not None]
            if all(type(module) is nn.LSTM and is_ordinary(module) for module in modules):
                self.cores = [Recurrence(module) for module in modules]
            else:
                self.own_forward = "LSTM"
            has_critic = len(modules) == 2 or bool(self.own_forward)
            self.layout = StateLayout(shape, 2 * shape.num_layers * shape.hidden_size, 0, has_critic)
        actor_core, critic_core = [*self.cores, None, None][:2]
        self.trunk = Trunk(policy, policy.pi_features_extractor, actor_core, action_size)
        critic_trunk = Trunk(policy, policy.vf_features_extractor, critic_core, action_size if critic_core else 0)
        self.critic_trunk = None if policy.shared_lstm else critic_trunk
        self.privileged_encoder: Any = getattr(policy, "privileged_encoder", None)
        if self.privileged_encoder is not None and self.own_forward:
            raise ValueError(f"privileged_size cannot reach a policy with its own {self.own_forward}")

    def distribution(self, seen: torch.Tensor, masks: torch.Tensor | None = None) -> Any:
        """One of a user's own is used as it is. It has the methods of SB3's."""
        source = self.policy.action_dist
        if type(source) in (*PLAIN_DISTRIBUTIONS, distributions.StateDependentNoiseDistribution):
            return super().distribution(seen, masks)
        if masks is None:
            return self.policy._get_action_dist_from_latent(self.body(seen))
        masked = super().distribution(seen, masks).logits
        return source.proba_distribution(masked[:, 1::2] - masked[:, ::2] if self.actions.is_binary else masked)

    def run(
        self,
        obs: Rows,
        state: torch.Tensor,
        timeline: Timeline,
        actions: torch.Tensor | None = None,
        *,
        privileged: torch.Tensor | None = None,
        actor: bool = True,
        critic: bool = True,
    ) -> Outputs:
        """`state` is joint when both halves run, and otherwise that half's. `actions` are those taken at each row."""
        policy, size, taken = self.policy, self.layout.size, None if actions is None else self.encode(actions)
        seen = features = values = latent = None
        states = []
        if actor or self.critic_trunk is None:
            features = self.trunk.encode(obs)
            seen, after = self.trunk.recall(features, state[:, :size], timeline, taken)
            states.append(after)
        if critic:
            if self.critic_trunk is None:
                assert seen is not None
                latent = seen if self.critic_trains_shared_core else seen.detach()
            else:
                if features is None or not policy.share_features_extractor:
                    features = self.critic_trunk.encode(obs)
                latent, after = self.critic_trunk.recall(features, state[:, state.shape[1] - size :], timeline, taken)
                if self.critic_trunk.core is None:
                    latent = policy.critic(latent)
                else:
                    states.append(after)
            if (encoder := self.privileged_encoder) is not None:  # SB3's interface has no way to pass them
                known = (
                    latent.new_zeros(len(latent), encoder.features_dim) if privileged is None else encoder(privileged)
                )
                latent = torch.cat([latent, known], dim=1)
            latent = policy.mlp_extractor.forward_critic(latent)
            values = policy.value_net(latent)
        return Outputs(seen, values, latent, states)

    def remember(self, core_states: list[torch.Tensor], actions: torch.Tensor) -> torch.Tensor:
        """The actor's or the joint state, with `actions` as the previous ones."""
        encoded = self.encode(actions)
        return torch.cat([self.trunk.remember(state, encoded) for state in core_states], dim=1)

    def sb3_actions(self, actions: torch.Tensor) -> torch.Tensor:
        """[rows, width] as SB3's distributions take them."""
        return actions if self.actions.shape or self.actions.continuous else actions.long().flatten()


class SACNetwork(Network):
    """Each critic, and each target, has a trunk of its own, which always sees the previous action."""

    def __init__(self, policy: Any) -> None:
        actor = policy.actor
        super().__init__(policy, True, actor, actor.latent_pi, actor.mu)
        (self.trunk,) = self._trunks(actor, 1, policy.previous_action)
        self.critic_trunks = self._trunks(policy.critic, policy.critic.n_critics, True)
        self.target_trunks = self._trunks(policy.critic_target, policy.critic.n_critics, True)
        shape = PairShape(1, -(-self.trunk.state_size // 2))
        self.layout = StateLayout(shape, self.trunk.core_size, self.trunk.action_size, False)

    def _trunks(self, half: Any, count: int, sees_actions: bool) -> list[Trunk]:
        size, extractor = self.actions.encoded_size * sees_actions, half.features_extractor
        trunks = [Trunk(self.policy, extractor, core, size, shows_features=True) for core in half.memories]
        return trunks or [Trunk(self.policy, extractor)] * count


@contextlib.contextmanager
def inputs_of(module: nn.Module) -> Iterator[list[torch.Tensor]]:
    """What the module is called with meanwhile, inside a forward pass that is the user's own."""
    inputs: list[torch.Tensor] = []
    with module.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0])):
        yield inputs


def is_overridden(method: object) -> bool:
    """Whether it is a user's, by the module that holds its code: `functools.wraps` would copy `__module__`."""
    module = getattr(method, "__globals__", {}).get("__name__", "")
    return not module.startswith(("recall_rl.", "sb3_contrib.", "stable_baselines3."))


def checked_loss(loss: object) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        raise TypeError(f"loss must return a tensor of one number, not {loss!r:.80}")
    return loss
