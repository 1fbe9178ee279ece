"""Recurrent PPO: play a rollout, turn its rewards into advantages, and descend the clipped loss over it."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol, cast

import numpy as np
import torch

from recall_rl.agents.acting.kernel_runner import KernelRunner
from recall_rl.agents.acting.runners import network_of
from recall_rl.agents.imitation import handover
from recall_rl.agents.kernels.helper import HELPER
from recall_rl.agents.kernels.obstacles import Obstacle
from recall_rl.agents.kernels.precision import PRECISION
from recall_rl.agents.learners.guidance import GuidedLearner, Weights, means, noise_draws
from recall_rl.agents.learners.ppo.batch import Evaluation, Minibatch, Objective
from recall_rl.agents.learners.ppo.centering import center_values
from recall_rl.agents.learners.ppo.credit import Credit
from recall_rl.agents.learners.ppo.epoch import epoch_of
from recall_rl.agents.learners.ppo.growth import growth_at
from recall_rl.agents.learners.ppo.kernel_update import KernelUpdate
from recall_rl.agents.learners.ppo.pace import fade, paced
from recall_rl.agents.learners.ppo.reward_scale import RewardScale
from recall_rl.agents.learners.ppo.rollout import Rollout
from recall_rl.agents.learners.ppo.search import Search
from recall_rl.agents.learners.ppo.settings import PPOSettings
from recall_rl.agents.learners.ppo.signals import RolloutSignals, ValueHead
from recall_rl.agents.learners.ppo.torch_update import Parts, TorchUpdate
from recall_rl.agents.learners.protocol import Context
from recall_rl.agents.networks.encoder import observe
from recall_rl.agents.networks.network import PPONetwork
from recall_rl.base.arrays import Arrays, map_arrays
from recall_rl.base.footprint import step_bytes
from recall_rl.base.processes import limit_threads
from recall_rl.base.protocols import Decision, Explorer, Stateful, Update
from recall_rl.base.spaces.images import is_picture
from recall_rl.base.transition import Transition
from recall_rl.wrappers.vector.privileged import PrivilegedReader

HANDOVER = 100, 400  # gradient steps after `pretrain`: of the critic alone, and while the actor's rate rises
CLONED_STEPS = 300_000  # a clone goes on as if it had been learned in so many
LEAST_STAKE = 0.7
_CRITIC = re.compile("value_net|critic|vf_features")  # in sb3-contrib's names. A shared extractor goes by another.


class Backend(Protocol):
    """Acts and updates in a framework other than torch."""

    def runner(self) -> Explorer: ...
    def update(self) -> Update[Minibatch]: ...


class PPO(GuidedLearner):
    Settings: ClassVar[type] = PPOSettings
    rollout_class = Rollout
    shares_updates = True
    settings: PPOSettings
    heads: Sequence[ValueHead]
    signals: RolloutSignals | None = None
    backend: Callable[[], Backend]
    diverged_in: int | None = None  # the epoch in which `target_kl` ended the last update

    def __init__(self, settings: PPOSettings, context: Context, module: Weights) -> None:
        if settings.center_values and getattr(module.value_net, "bias", None) is None:
            raise ValueError("center_values needs a policy whose value_net is one layer with a bias")
        super().__init__(settings, context, module)
        network = self.network
        self._reward_scale, self._privileged = RewardScale(), PrivilegedReader(getattr(module, "privileged_size", 0))
        self._credit = Credit(network) if settings.adaptive_credit else None
        self._search = Search(network.observations) if settings.novelty_bonus else None
        self._explorer: Explorer | None = None
        self.rollout = self.rollout_class(settings, context, network.layout, self._credit.width if self._credit else 0)
        self.running["returns"] = np.zeros(context.n_envs)  # discounted, for the reward's scale
        if providers := settings.reward_providers:
            width = getattr(module.value_net, "in_features", network.policy.mlp_extractor.latent_dim_vf)
            self.signals = RolloutSignals(providers, self.rollout, width, settings.normalize_reward)
            self.heads, self.running["signals"] = self.signals.heads, self.signals.running

    @property
    def network(self) -> PPONetwork:
        return cast(PPONetwork, network_of(self.module))

    def parts(self) -> dict[str, Stateful]:
        own = self._reward_scale if self.settings.normalize_reward else None, self._credit, self._search
        modules = {f"Module:{type(part).__name__}": part for part in own if part is not None}
        return {"Optimizer": self.module.optimizer, **modules, **super().parts()}

    def explorer(self) -> Explorer:
        return self.policy() if self.settings.framework == "torch" else self.backend().runner()

    def adapted(self) -> dict[str, Any]:
        """The settings to change before the next rollout."""
        assert self.adaptation is not None
        if handover.is_under_way(self.module):  # a beginner's pace and exploration would wear away what it was taught
            self.adaptation.horizon.steps = max(self.adaptation.horizon.steps, CLONED_STEPS)
            self.adaptation.first["barrier_ratio"] = 0.0
        context, encoder = self.context, {"features_extractor_kwargs": self.module.features_extractor_kwargs}
        most = step_bytes(context.observation_space, encoder).most(context.n_envs, self.network.layout.size)
        sees_pictures = any(map(is_picture, self.network.observations.sensors.values()))
        return paced(self.settings, self.adaptation, context.n_envs, *most, sees_pictures, self._privileged.size > 0)

    def begin(self) -> None:
        context, rollout, self._explorer = self.context, self.rollout, None
        self.module.set_training_mode(False)
        size = self.settings.n_steps * context.n_envs * context.peers.count
        rollout.resize(self.settings, growth_at(context.steps, context.total_steps, size, self.settings.rollout_growth))
        rollout.reset()
        rollout.peers = context.peers
        if self._privileged.size:
            rollout.privileged = np.zeros((*rollout.rewards.shape, self._privileged.size), np.float32)
        if self.signals is not None:
            self.signals.begin()

    def decide(self, obs: Arrays, state: np.ndarray, masks: np.ndarray | None) -> Decision:
        for _ in noise_draws(self.rollout.pos, self.settings.sde_sample_freq) if self.settings.use_sde else ():
            self.module.reset_noise(self.context.n_envs)
        self._explorer = self._explorer or self.explorer()
        with PRECISION.bfloat16(self.settings.bfloat16):
            return self._explorer.explore(obs, state, masks, self._privileged.read(self.context.env))

    def observe(self, step: Transition) -> bool:
        context, rollout = self.context, self.rollout
        if context.is_watched or self._explorer is None:
            self._explorer = self.explorer()
        if np.count_nonzero(rows := step.truncated):
            final_obs = map_arrays(lambda obs: obs[rows], step.final_obs)
            final = final_obs, step.decision.state[rows], self._privileged.read_final(rows)
            rollout.final_values[rollout.pos, rows] = self._explorer.values(*final)
        if rollout.privileged is not None:
            rollout.privileged[rollout.pos] = self._privileged.latest
        rollout.record(step)
        if self.signals is not None:
            self.signals.record(step, self._explorer, self._privileged)
        if not rollout.full and context.peers.is_lagging(rollout.pos / rollout.buffer_size):
            rollout.cut(context.collector.starts)
        return rollout.full

    def end(self, is_complete: bool) -> None:
        self._explorer = None
        if is_complete:
            torch.get_num_threads()  # which settles this thread's count before it is put aside
            with limit_threads(1):  # the products are small
                self._estimate_advantages()
        elif self.signals is not None:
            self.signals.abandon(self.rollout)

    def update(self) -> dict[str, float]:
        settings, rollout, peers, module = self.settings, self.rollout, self.context.peers, self.module
        pace = np.array([settings.n_epochs, settings.batch_size or 0, settings.target_kl is None])
        *paces, rows = peers.sum(np.append(pace, rollout.active.sum()))
        if np.any(paces != peers.count * pace):  # they would wait for one another for ever
            raise ValueError("With several workers, a callback cannot change n_epochs, batch_size or target_kl")
        self.diverged_in = None
        if not rows:
            return {}
        module.set_training_mode(True)
        self.context.set_learning_rate(self._trained_parts().optimizers())
        objective, batch_size = self.objective(), settings.batch_size and settings.batch_size * rollout.growth
        rate, share = module.optimizer.param_groups[0]["lr"], handover.actor_share(module, *HANDOVER)
        for group in module.optimizer.param_groups if share else ():  # the critic's layers share this optimiser
            group["lr"] *= share
        with handover.frozen(() if share else self._actor_parameters()), PRECISION.bfloat16(settings.bfloat16):
            history = self._run_epochs(objective, batch_size)
        handover.count(module, len(history["loss"]))
        cloned = self._clone(len(history["loss"]), batch_size or rollout.active.size, rate)
        # Only now, so that the updates saw the observations just as the policy had when it acted.
        extractors = [module.get_submodule(f"{half}_features_extractor") for half in ("pi", "vf")]
        starts = int(rollout.real(rollout.episode_starts).sum())
        observe(extractors, rollout.real(rollout.observations), peers, starts)
        if rollout.privileged is not None:
            observe([self.network.privileged_encoder], rollout.real(rollout.privileged), peers, starts)
        return means(history) | {"loss": history["loss"][-1]} | cloned | self._figures(objective)

    def loss(self, batch: Minibatch, outputs: Evaluation) -> torch.Tensor:
        objective = batch.objective

        # The clipped surrogate: an action gains nothing by becoming much likelier than it was in the rollout.
        ratio = (outputs.log_probs - batch.old_log_probs).exp()
        clipped = ratio.clamp(1 - objective.clip_range, 1 + objective.clip_range)
        policy_loss = -torch.minimum(batch.advantages * ratio, batch.advantages * clipped).mean()

        def squared_error(values: torch.Tensor, old_values: torch.Tensor, returns: torch.Tensor) -> torch.Tensor:
            if (limit := objective.clip_range_vf) is not None:
                values = old_values + (values - old_values).clamp(-limit, limit)
            return (returns - values).square().mean()

        value_loss = squared_error(outputs.values, batch.old_values, batch.returns)
        for index, values in enumerate(outputs.signal_values):  # each reward provider has a value of its own
            value_loss = value_loss + squared_error(values, *batch.signals[index])

        entropies, stakes = -outputs.log_probs if outputs.entropies is None else outputs.entropies, batch.stakes()

        self.log_terms(policy_gradient_loss=policy_loss, value_loss=value_loss, entropy_loss=-entropies.mean())
        self.log_terms(clip_fraction=(clipped != ratio).float().mean())
        loss = policy_loss + objective.vf_coef * value_loss - objective.ent_coef * (stakes * entropies).mean()
        if outputs.barriers is None:
            return loss
        self.log_terms(barrier_loss=outputs.barriers.mean())
        return loss + objective.barrier_coef * (stakes * outputs.barriers).mean()

    def objective(self) -> Objective:
        settings, left = self.settings, self.context.progress_remaining
        scheduled: list[Any] = [settings.clip_range, settings.clip_range_vf, settings.ent_coef]
        clip_range, clip_range_vf, ent_coef = (value(left) if callable(value) else value for value in scheduled)
        gap = 1.0 if self.adaptation is None else self.adaptation.horizon.gap
        # A mistake that is made every time surprises nobody, and has no advantage. Exploration must still find it,
        # unless the policy has just been cloned.
        least = 0.0 if handover.is_under_way(self.module) else LEAST_STAKE / math.sqrt(max(gap, 9))
        others = settings.vf_coef, settings.max_grad_norm, settings.target_kl, settings.barrier_ratio * ent_coef
        return Objective(clip_range, clip_range_vf, ent_coef, *others, least if settings.focus_entropy else None)

    def make_update(self) -> Update[Minibatch]:
        """On kernels, unless they would not do just what torch does."""
        if self.settings.framework != "torch":
            return self.backend().update()
        runner = self.policy()
        try:
            if not isinstance(runner, KernelRunner):
                raise Obstacle(runner.reason)
            self._check_kernels()
            return KernelUpdate(runner, self._trained_parts())
        except Obstacle as obstacle:
            loss = self.own_loss or self.loss
            return TorchUpdate(self._trained_parts(), loss, self.settings.use_kernels, str(obstacle))

    def _trained_parts(self) -> Parts:
        return Parts(self.network, self.heads, self.terms, self.context.peers)

    def _actor_parameters(self) -> list[torch.Tensor]:
        """With those that the critic shares."""
        return [tensor for name, tensor in self.module.named_parameters() if not _CRITIC.search(name)]

    def _estimate_advantages(self) -> None:
        settings, context, rollout, explorer = self.settings, self.context, self.rollout, self.explorer()
        collector, rewards, bonus = context.collector, rollout.rewards, np.float32(0)
        left = context.progress_remaining
        if self.adaptation is not None:
            horizon = self.adaptation.horizon
            starts = np.concatenate([rollout.episode_starts > 0, collector.starts[None]])
            horizon.observe(self.running["episodes"], rewards, starts[:-1], starts[1:], rollout.active, context.peers)
            left = fade(horizon) ** 0.5
        if self._search is not None:
            if handover.is_under_way(self.module):  # a clone that never fails gives no clue, and would be lured away
                self._search.call_off()
            bonus = settings.novelty_bonus * self._search(rollout, collector.starts, left)
        if settings.normalize_reward:
            rewards[:] = self._reward_scale(rewards, rollout, self.running["returns"], settings.gamma)
        collector.feed.warn_if_tiny(rewards)
        collector.feed.warn_if_out_of_bounds(rollout.real(rollout.observations))
        rewards *= settings.extrinsic_strength
        earned = rewards + bonus
        rewards[:] = earned + settings.gamma * rollout.final_values
        last = collector.obs, collector.fresh_state(), self._privileged.read(context.env)
        rollout.compute_returns_and_advantage(values := explorer.values(*last), collector.starts)
        if settings.center_values:
            values = center_values(self.module.value_net, rollout, values, collector.starts)
        if self._credit is not None:
            rollout.advantages = self._credit(self.policy(), rollout, earned, values, collector.starts)
            for name, value in zip(("gamma", "gae_lambda"), self._credit.setting(rollout), strict=True):
                context.logger.record(f"train/actor_{name}", value)
        if not settings.extrinsic_strength:  # only the critic's noise is in them
            rollout.advantages = np.zeros_like(rewards)
        if self.signals is not None:
            self.signals.finish(rollout, explorer.critic_latent(*last), collector.starts)
            self.signals.report.write(context.logger)

    def _run_epochs(self, objective: Objective, batch_size: int | None) -> dict[str, list[float]]:
        """Each gradient step's figures, but of `approx_kl` only the last epoch's."""
        update, history = self.make_update(), defaultdict[str, list[float]](list)
        rows = batch_size or self.rollout.active.size
        with HELPER.helping(isinstance(update, KernelUpdate) and update.gains_by_help(rows)):
            for epoch in range(self.settings.n_epochs):
                history["approx_kl"], self.n_updates = [], self.n_updates + 1
                for batch in epoch_of(self.rollout, batch_size, objective, self.settings.normalize_advantage):
                    for name, value in self.descend(update, batch).items():
                        history[name].append(value)
                    if objective.has_diverged(history["approx_kl"][-1]):
                        self.diverged_in = epoch
                        return history
        return history

    def _figures(self, objective: Objective) -> dict[str, float]:
        values, returns = self.rollout.real(self.rollout.values), self.rollout.real(self.rollout.returns)
        spread = np.var(returns)
        figures = {"explained_variance": float(1 - np.var(returns - values) / spread) if spread else np.nan}
        figures["clip_range"] = objective.clip_range
        if isinstance(log_std := getattr(self.module, "log_std", None), torch.Tensor):
            figures["std"] = log_std.exp().mean().item()
        if objective.clip_range_vf is not None:
            figures["clip_range_vf"] = objective.clip_range_vf
        if callable(self.settings.ent_coef):
            figures["ent_coef"] = objective.ent_coef
        return figures
