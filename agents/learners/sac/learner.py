"""Recurrent SAC: keep every step, and descend three losses over windows that are drawn from them."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol, cast

import numpy as np
import torch

from recall_rl.agents.acting.runners import network_of
from recall_rl.agents.imitation import handover
from recall_rl.agents.kernels.obstacles import Obstacle
from recall_rl.agents.kernels.precision import PRECISION
from recall_rl.agents.learners.guidance import GuidedLearner, Weights, means, noise_draws
from recall_rl.agents.learners.horizon import discount_for
from recall_rl.agents.learners.protocol import Context
from recall_rl.agents.learners.sac.kernel_update import KernelUpdate
from recall_rl.agents.learners.sac.sampling import Batch, draw_windows, read_batch
from recall_rl.agents.learners.sac.settings import SACSettings, pace_of
from recall_rl.agents.learners.sac.signals import QHead, ReplaySignals
from recall_rl.agents.learners.sac.temperature import Temperature, target_entropies
from recall_rl.agents.learners.sac.torch_update import Estimates, TorchUpdate
from recall_rl.agents.learners.sac.update import Parts
from recall_rl.agents.networks.encoder import observe
from recall_rl.agents.networks.network import SACNetwork
from recall_rl.agents.networks.reward_scales import RewardScale
from recall_rl.base.arrays import Arrays, map_arrays
from recall_rl.base.protocols import Decision, Stateful
from recall_rl.base.transition import Transition
from recall_rl.episodes.sequences import generator
from recall_rl.episodes.store import EpisodeStore

DEFAULT_SEQUENCE_LENGTH = 64
HANDOVER = 1000, 2000  # gradient steps after `pretrain`: of the critics alone, and while the actor's rate rises


class Replay(Protocol):
    """`add` is SB3's, and fills the store."""

    add: Callable[..., None]
    store: EpisodeStore


class SAC(GuidedLearner):
    Settings: ClassVar[type] = SACSettings
    settings: SACSettings
    heads: Sequence[QHead]
    signals: ReplaySignals | None = None
    ent_coef_optimizer: torch.optim.Adam | None = None
    current_update: KernelUpdate | TorchUpdate | None = None  # kept while the parts stay the same objects

    def __init__(self, settings: SACSettings, context: Context, module: Weights, replay_buffer: Replay) -> None:
        super().__init__(settings, context, module)
        self.replay_buffer, self._actions = replay_buffer, network_of(module).actions
        self._temperature = Temperature(settings.ent_coef, self._actions).to(context.device)
        self.log_ent_coef: torch.Tensor = self._temperature.log_ent_coef
        self._reward_scale = RewardScale()
        if self.log_ent_coef.requires_grad:
            self.ent_coef_optimizer = torch.optim.Adam([self.log_ent_coef], module.actor.optimizer.defaults["lr"])
        if settings.reward_providers:
            critics = network_of(module).policy.critic.q_networks
            self.signals = ReplaySignals(settings.reward_providers, critics, self._actions, context.n_envs)
            self.heads = self.signals.heads
        self.steps_collected = self.episodes_collected = 0  # since the last update; a step is one of every env

    def parts(self) -> dict[str, Stateful]:
        parts: dict[str, Stateful | None] = {
            "Optimizer:Actor": self.module.actor.optimizer,
            "Optimizer:Critic": self.module.critic.optimizer,
            "Module:EntropyCoefficient": self._temperature,
            "Optimizer:EntropyCoefficient": self.ent_coef_optimizer,
            "Module:RewardScale": self._reward_scale if self.settings.normalize_reward else None,
        }
        return {name: part for name, part in parts.items() if part is not None} | super().parts()

    def adapted(self) -> dict[str, Any]:
        """A window reaches from a reward back to its cause, as far as a batch holds."""
        assert self.adaptation is not None
        horizon, first = self.adaptation.horizon, self.adaptation.first
        reach = max(math.ceil(horizon.gap), first.get("sequence_length", self.settings.sequence_length) or 0)
        values = {
            "sequence_length": min(reach, self.settings.batch_size),
            "gamma": max(first.get("gamma", 0), discount_for(horizon.length, horizon.gap)),
        }
        return self.adaptation.choose(self.settings, values)

    def begin(self) -> None:
        if self.module.training:
            self.module.set_training_mode(False)
        self._pace, self.steps_collected, self.episodes_collected = pace_of(self.settings.train_freq), 0, 0

    def decide(self, obs: Arrays, state: np.ndarray, masks: np.ndarray | None) -> Decision:
        settings, n_envs = self.settings, self.context.n_envs
        for _ in noise_draws(self.steps_collected, settings.sde_sample_freq) if settings.use_sde else ():
            self.module.actor.reset_noise(n_envs)
        # The policy runs during the warm-up too, so that its memory is ready when that ends in mid-episode.
        runner, self.steps_collected = self.policy(), self.steps_collected + 1
        actions, state = runner.act(obs, state, masks, False)
        is_early = self.context.steps < settings.learning_starts and not handover.is_under_way(self.module)
        if is_early and not (settings.use_sde and settings.use_sde_at_warmup):
            actions = self._actions.random(n_envs, masks, generator(None))
        if settings.action_noise is not None:
            actions = np.clip(actions + settings.action_noise(), -1, 1).astype(np.float32)
        runner.network.layout.remember(state, self._actions, actions)
        return Decision(actions, state)

    def observe(self, step: Transition) -> bool:
        """Stores the step as it was before any normalisation."""
        feed, n_envs, (obs, _, masks, active) = self.context.collector.feed, self.context.n_envs, step.following
        ended = int(np.count_nonzero(step.dones))
        # An ended episode's last mask is unknown: the env has been reset since.
        options = {
            "action_masks": step.masks,
            "next_action_masks": None if masks is None else masks | step.dones[:, None],
        }
        options |= {} if step.size == n_envs else {"active": step.active}
        if not self.settings.normalize_reward:
            feed.warn_if_tiny(step.rewards)
        elif len(self.replay_buffer.store):
            self._reward_scale.observe(step.rewards, ended)
        else:  # the scale is that of the rewards in the buffer, and a loaded model may have come without them
            self._reward_scale.restart(step.rewards)
        self.replay_buffer.add(
            step.raw_obs, step.raw_final_obs, step.decision.actions, step.raw_rewards, step.dones, step.infos, **options
        )
        if self.signals is not None:
            self.signals.watch(step, self.context.logger)
        obs = obs if np.count_nonzero(active) == n_envs else map_arrays(lambda rows: rows[active], obs)
        feed.warn_if_out_of_bounds(obs)
        if self.adaptation is not None:
            rows = step.raw_rewards[None], step.starts[None], step.dones[None], step.active[None]
            self.adaptation.horizon.observe(self.running["episodes"], *rows)
        observe([half.features_extractor for half in (self.module.actor, self.module.critic)], obs, starts=ended)
        self.episodes_collected += ended
        count, counts_episodes = self._pace
        return (self.episodes_collected if counts_episodes else self.steps_collected) >= count

    def update(self, gradient_steps: int = 1, batch_size: int | None = None) -> dict[str, float]:
        # By what the buffer holds, not by the step count: a model loaded without its buffer warms up again.
        settings, store = self.settings, self.replay_buffer.store
        if len(store) < max(1, min(settings.learning_starts, store.capacity or math.inf)):
            return {}
        self._set_learning_rates()
        if self.current_update is None or not self.current_update.is_current(self._trained_parts()):
            self.current_update = self.make_update()
        update, batch_size = self.current_update, batch_size or settings.batch_size
        if update.needs_training_mode:
            self.module.set_training_mode(True)
        history: dict[str, list[float]] = defaultdict(list)
        for _ in range(gradient_steps):
            if settings.use_sde:
                self.module.actor.reset_noise()
            with PRECISION.bfloat16(settings.bfloat16):
                for name, value in self.descend(update, self.sample(batch_size)).items():
                    history[name].append(value)
            # Counted over the run. SB3 counts within each call, so its interval does nothing with one step a call.
            if self.n_updates % settings.target_update_interval == 0:
                update.update_targets(settings.tau)
            self.n_updates += 1
        handover.count(self.module, gradient_steps)
        rate = self.module.actor.optimizer.param_groups[0]["lr"]
        return means(history) | self._clone(gradient_steps, batch_size, rate)

    def loss(self, part: str, batch: Batch, outputs: Estimates) -> torch.Tensor:
        if part == "ent_coef":  # a coefficient rises while its entropy is below the target
            return self.log_ent_coef @ (outputs.entropies.detach().mean(dim=0) - batch.target_entropies)

        if part == "critic":  # the soft Bellman error, in which entropy counts as the task's reward
            soft_values = outputs.next_values.clone()
            soft_values[0] += outputs.next_entropies @ outputs.ent_coefs
            targets = batch.returns + batch.discounts * soft_values
            return 0.5 * (outputs.values - targets).square().mean(dim=2).sum()

        lowest_values = outputs.sampled_values.sum(dim=1).amin(dim=0)
        return -(lowest_values + outputs.entropies @ outputs.ent_coefs).mean()

    def make_update(self) -> KernelUpdate | TorchUpdate:
        """On kernels, unless they would not do just what torch does."""
        parts, use_kernels = self._trained_parts(), self.settings.use_kernels
        try:
            self._check_kernels()
            return KernelUpdate(parts)
        except Obstacle as obstacle:
            return TorchUpdate(parts, self.own_loss or self.loss, use_kernels, str(obstacle))

    def sample(self, batch_size: int) -> Batch:
        settings, store, length, burn_in = self.settings, self.replay_buffer.store, 1, 0
        if self.module.actor.memories:
            length = settings.sequence_length or min(DEFAULT_SEQUENCE_LENGTH, batch_size)
            burn_in = length if settings.burn_in is None else settings.burn_in
        windows = draw_windows(store, batch_size, length, generator(None))
        batch = read_batch(store, windows, burn_in, settings.n_steps)
        rewards = self.context.normalize_rewards(batch.rewards)[None]
        rewards = self._reward_scale(rewards) if settings.normalize_reward else rewards
        rewards = rewards * np.float32(settings.extrinsic_strength)
        if self.signals is not None:
            rewards = np.concatenate([rewards, self.signals.rewards(store, windows, batch, self.n_updates)])
        if normalize := self.context.normalizer():
            batch = batch._replace(observations=normalize(batch.observations))
        masks = None if batch.masks is None else batch.masks[batch.now]
        gammas = [settings.gamma, *(provider.gamma for provider in settings.reward_providers or ())]
        return batch.with_targets(rewards, gammas, target_entropies(self._actions, settings.target_entropy, masks))

    def _optimizers(self) -> dict[str, list[torch.optim.Optimizer]]:
        """By the part of the loss that they descend."""
        critics = [self.module.critic.optimizer, *(head.optimizer for head in self.heads)]
        actors = [self.module.actor.optimizer, *(self.terms.optimizers if self.terms else ())]
        tuned = self.ent_coef_optimizer
        return {**({"ent_coef": [tuned]} if tuned else {}), "critic": critics, "actor": actors}

    def _trained_parts(self) -> Parts:
        network = cast(SACNetwork, network_of(self.module))
        return Parts(network, self.heads, self.log_ent_coef, self._optimizers(), self.terms)

    def _set_learning_rates(self) -> None:
        optimizers, actor = self._optimizers(), self.module.actor.optimizer
        self.context.set_learning_rate([one for own in optimizers.values() for one in own])
        if (rate := self.settings.core_learning_rate) is not None:
            for group in *actor.param_groups[1:], *self.module.critic.optimizer.param_groups[1:]:
                group["lr"] = rate(self.context.progress_remaining) if callable(rate) else rate
        if (share := handover.actor_share(self.module, *HANDOVER)) < 1:
            for group in (group for one in (actor, *optimizers.get("ent_coef", ())) for group in one.param_groups):
                group["lr"] *= share
