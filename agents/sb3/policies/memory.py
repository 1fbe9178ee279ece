"""The policy with a choice of memory."""

import inspect
from typing import Any, ClassVar, cast

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, MlpExtractor
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from recall_rl.agents.checkpoints.transfer import CORE_INPUT, ENCODER_AXES, Axes
from recall_rl.agents.cores.core import Core
from recall_rl.agents.cores.dual import Dual
from recall_rl.agents.cores.stack import Stack
from recall_rl.agents.networks.encoder import Encoder
from recall_rl.agents.networks.scaled_linear import ScaledLinear
from recall_rl.agents.networks.slots import CELLS, Beside, Scored, Slotted
from recall_rl.agents.networks.states import PairShape
from recall_rl.agents.sb3.policies.actor_critic import ActorCritic
from recall_rl.agents.sb3.policies.extractors import keep_frozen, make_encoder
from recall_rl.agents.sb3.policies.rates import apply_shares, parameter_groups
from recall_rl.base.arguments import check_flag, check_integer, unknown_name
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.base.spaces.slots import Match, match_slots


class MemoryPolicy(ActorCritic):
    """An encoder chosen from the observation space, a memory, and then actor and critic heads.

    :param core: "lstm", "gru", "rnn", "linear", "dual", "attention", "none" (no memory) or a subclass of `Core`.
    :param core_kwargs: Further arguments for a `Core` of your own.
    :param memory_size: The core's width.
    :param memory_horizon: How many steps the core should start out able to hold.
    :param n_lstm_layers: How many layers of the core, whichever it is.
    :param shared_lstm: The critic reads, and trains, the actor's memory instead of having its own.
    :param enable_critic_lstm: With False, and no shared memory, the critic has no memory.
    :param previous_action: The memory also sees the last action.
    :param normalize_observations: Standardise Box observations, images aside, by running statistics.
    :param adapt_units: Those statistics ignore an outlier, follow a lasting change and keep float64's precision, and
        the actor learns in shares of each action's range. `make` sets it.
    :param privileged_size: How many values the critic reads beside its memory: those that a `Team`, or an env with a
        `state_space` and a `state()`, offers. `make` sets it.
    :param full_rate_width: A layer of the heads that has more inputs than this learns more slowly, in proportion.
        With 0, none does.
    :param slots: Give each choice a small memory with shared weights, if the spaces suit that. A dict states which
        axis, or pair of axes, of each observation lines up with the choices.
    :param kwargs: As for SB3's `ActorCriticPolicy`: `net_arch`, `activation_fn`, `features_extractor_class` and so on.
    """

    axes: ClassVar[Axes] = {
        rf"memory_(actor|critic)\.{CORE_INPUT}": (1, ["F A K", "F K"]),
        r"critic\.weight": (1, ["F"]),
        r"(mlp_extractor\.value_net\.0|value_net)\.weight": (1, ["K P"]),
        r"action_net\.(0\.)?\w+": (0, ["C L", "X"]),
        "log_std": (-1, ["C"]),
        **ENCODER_AXES,
    }

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        *,
        core: str | type[Core] = "lstm",
        core_kwargs: dict[str, Any] | None = None,
        memory_size: int = 64,
        memory_horizon: int = 32,
        n_lstm_layers: int = 1,
        shared_lstm: bool = False,
        enable_critic_lstm: bool = True,
        previous_action: bool = False,
        normalize_observations: bool = False,
        adapt_units: bool = False,
        privileged_size: int = 0,
        full_rate_width: int = 0,
        slots: bool | dict[str, int | list[int]] = False,
        **kwargs: Any,
    ) -> None:
        check_policy_arguments(kwargs, MemoryPolicy, ActorCriticPolicy)
        self.core, self.memory_horizon, self.n_lstm_layers = core, memory_horizon, n_lstm_layers
        self.core_kwargs = core_kwargs
        self.memory_size = check_integer("memory_size", memory_size, 1)
        self.shared_lstm = check_flag("shared_lstm", shared_lstm)
        self.enable_critic_lstm = check_flag("enable_critic_lstm", enable_critic_lstm) and not shared_lstm
        self.previous_action = check_flag("previous_action", previous_action)
        self.normalize_observations = check_flag("normalize_observations", normalize_observations)
        self.adapt_units = check_flag("adapt_units", adapt_units)
        self.privileged_size = check_integer("privileged_size", privileged_size, 0)
        self.full_rate_width = check_integer("full_rate_width", full_rate_width, 0)
        if shared_lstm and not kwargs.get("share_features_extractor", True):
            raise ValueError("shared_lstm=True needs share_features_extractor=True")
        extractor = kwargs.get("features_extractor_class", Encoder)
        self.slot_match = match_slots(
            ObservationSpec(observation_space), ActionSpec(action_space), slots, previous_action
        )
        if self.slot_match and (extractor is not Encoder or kwargs.get("use_sde")):
            raise ValueError("slots need the default features extractor, and no gSDE")
        is_users = not getattr(extractor, "__module__", "").startswith(("recall_rl.", "stable_baselines3."))
        self.lstm_output_dim = memory_size + 2 * CELLS * bool(self.slot_match)
        self._keeps_extractor = is_users and "ortho_init" not in kwargs  # its weights may be pretrained
        defaults = {"features_extractor_class": Encoder, "net_arch": [64]}
        super().__init__(observation_space, action_space, lr_schedule, **defaults | kwargs)

    def _build_modules(self, inputs: spaces.Space, outputs: spaces.Space, lr_schedule: Schedule, **kwargs: Any) -> None:
        ActorCriticPolicy.__init__(self, inputs, outputs, lr_schedule, **kwargs)  # builds no LSTM
        actions = self._actions
        action_size = actions.encoded_size if self.previous_action else 0
        sizes = self.features_dim + action_size, self.memory_size, self.memory_horizon, self.n_lstm_layers
        self.memory_actor: Core = Stack(self.core, *sizes, self.core_kwargs)
        self.memory_critic: Core | None = (
            Stack(self.core, *sizes, self.core_kwargs) if self.enable_critic_lstm else None
        )
        for memory in self.memory_actor, self.memory_critic:
            if isinstance(memory, Stack) and isinstance(first := memory.layers[0], Dual):
                first.stores.prefer_first_inputs(self.features_dim)
        if self.slot_match:
            self._add_slots(self.slot_match, action_size)
        has_memory = self.shared_lstm or self.enable_critic_lstm
        self.critic = None if has_memory else nn.Linear(self.features_dim, self.memory_actor.memory_size)
        # The state travels through sb3-contrib as the two halves of a one-layer LSTM's.
        half = max(1, -(-(self.memory_actor.state_size + action_size) // 2))
        self.lstm_actor = PairShape(1, half)  # type: ignore[assignment]
        self.lstm_hidden_state_shape = (1, 1, half)
        if actions.continuous and not self.use_sde:  # explore the whole of the action space, whatever its units
            if self.adapt_units:
                self.action_net = ScaledLinear(self.action_net, actions.radius, actions.centre)  # type: ignore[arg-type]
            else:
                self.get_parameter("action_net.bias").data[: actions.continuous] += torch.from_numpy(actions.centre)
            self.log_std.data += torch.from_numpy(actions.radius).log()
        if self.slot_match:
            self.action_net = Scored(self.action_net, self.slot_match.size, self.slot_match.first)
        heads, width = (self.mlp_extractor, self.action_net, self.value_net), self.full_rate_width
        groups = parameter_groups(self, heads, width) if width else self.parameters()
        self.optimizer = self.optimizer_class(groups, lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]
        apply_shares(self.optimizer)

    def _add_slots(self, match: Match, action_size: int) -> None:
        """Their scores pass beside the heads' layers, to `action_net`."""
        heads, parts = self.mlp_extractor, (match, cast(Encoder, self.features_extractor), self._actions, action_size)
        self.memory_actor = Slotted(self.memory_actor, *parts)
        self.memory_critic = self.memory_critic and Slotted(self.memory_critic, *parts)
        if match.is_joint:
            self.action_net = nn.Linear(heads.latent_dim_pi, match.size)
            self.init_weights(self.action_net, 0.01)
        heads.policy_net, heads.latent_dim_pi = (
            Beside(heads.policy_net, match.size, True),
            heads.latent_dim_pi + match.size,
        )
        heads.value_net = Beside(heads.value_net, match.size, False)

    def init_weights(self, module: nn.Module, gain: float = 1) -> None:  # type: ignore[override]
        extractors = self.pi_features_extractor, self.vf_features_extractor
        if not (self._keeps_extractor and any(module in extractor.modules() for extractor in extractors)):
            super().init_weights(module, gain)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """Weights that were learned on another range of actions keep their meaning as shares of the range."""
        head, count, path = self.action_net, self._actions.continuous, f"{prefix}action_net."
        if isinstance(head, ScaledLinear) and (bias := state.get(f"{path}bias")) is not None:
            radius, centre = head.radius.to(bias), head.centre.to(bias)
            if bias.shape == radius.shape and f"{path}radius" in state:
                state[f"{prefix}log_std"] = state[f"{prefix}log_std"] + (radius / state[f"{path}radius"])[:count].log()
            elif bias.shape == radius.shape:  # learned without `adapt_units`, in the env's own units
                state[f"{path}weight"] = state[f"{path}weight"] / radius[:, None]
                state[f"{path}bias"] = (bias - centre) / radius
            state.update({f"{path}radius": radius, f"{path}centre": centre})
        super()._load_from_state_dict(state, prefix, *others)

    def _build_mlp_extractor(self) -> None:
        super()._build_mlp_extractor()
        if size := self.privileged_size:
            self.privileged_encoder = Encoder(
                spaces.Box(-torch.inf, torch.inf, (size,)), normalize_observations=True, adapt_units=self.adapt_units
            )
            wider = MlpExtractor(self.lstm_output_dim + size, self.net_arch, self.activation_fn, self.device)
            self.mlp_extractor.value_net, self.mlp_extractor.latent_dim_vf = wider.value_net, wider.latent_dim_vf

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        return make_encoder(self) or super().make_features_extractor()

    def set_training_mode(self, mode: bool) -> None:
        super().set_training_mode(mode)
        if mode and self.features_extractor_class is not Encoder:
            keep_frozen(self)


def check_policy_arguments(arguments: dict[str, Any], *classes: type) -> None:
    known = {name for owner in classes for name in inspect.signature(owner).parameters} - {"kwargs"}
    for name in arguments.keys() - known:
        hint = " Its width is memory_size." if name == "lstm_hidden_size" else ""
        raise TypeError(unknown_name("MemoryPolicy argument", name, known) + hint)
