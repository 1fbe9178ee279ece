"""Recurrent SAC."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import stable_baselines3
import torch
from stable_baselines3 import sac as stock
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, RolloutReturn, Schedule, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import should_collect_more_steps
from stable_baselines3.common.vec_env import VecEnv

from recall_rl.agents.acting.collector import Transition
from recall_rl.agents.acting.runners import network_of, runner_of
from recall_rl.agents.checkpoints.loading import initialize
from recall_rl.agents.imitation.cloning import Cloning
from recall_rl.agents.kernels.obstacles import Obstacle
from recall_rl.agents.learners.sac.kernel_learner import KernelLearner
from recall_rl.agents.learners.sac.learner import Parts
from recall_rl.agents.learners.sac.sampling import Batch, draw_windows, read_batch
from recall_rl.agents.learners.sac.settings import check_rewards_pass_through, check_settings
from recall_rl.agents.learners.sac.signals import ReplaySignals
from recall_rl.agents.learners.sac.temperature import Temperature, target_entropies
from recall_rl.agents.learners.sac.torch_learner import Estimates, TorchLearner
from recall_rl.agents.networks.encoder import observe
from recall_rl.agents.networks.network import is_overridden
from recall_rl.agents.sb3.guidance import GuidedAlgorithm
from recall_rl.agents.sb3.policies.memory import MemoryPolicy
from recall_rl.agents.sb3.policies.sac import CnnPolicy, MlpPolicy, MultiInputPolicy, SoftMemoryPolicy
from recall_rl.agents.sb3.replay_buffer import EpisodeReplayBuffer
from recall_rl.base.arrays import Arrays, map_arrays
from recall_rl.base.footprint import check_replay, step_bytes
from recall_rl.base.normalizer import Normalizer
from recall_rl.base.protocols import Decision
from recall_rl.episodes.sequences import generator
from recall_rl.wrappers.rewards.provider import RewardProvider
from recall_rl.wrappers.rewards.wrapper import without_bonus

DEFAULT_SEQUENCE_LENGTH = 64
_FOR_CLASS: dict[type, type] = {
    stock.MlpPolicy: MlpPolicy,
    stock.CnnPolicy: CnnPolicy,
    stock.MultiInputPolicy: MultiInputPolicy,
    MemoryPolicy: SoftMemoryPolicy,
}


class RecurrentSAC(GuidedAlgorithm, stable_baselines3.SAC):
    """SB3's SAC, with its arguments and their meanings, for any action space, and with these:

    :param sequence_length: The most steps of an episode that are learnt from together; an episode that fits is taken
        whole. With None, 64 or `batch_size`, whichever is less.
    :param burn_in: How many earlier steps the memory sees before a window that does not begin its episode.
        With None, `sequence_length`.
    :param core_learning_rate: For the memory cores. With None, `learning_rate`.
    :param reward_providers: Sources of reward beside the task's, each with its own strength, discount and value head.
    :param extrinsic_strength: The weight of the task's reward. With 0, it is not learned from.
    :param cloning: Behavioural cloning beside the updates.
    :param init_path: A checkpoint whose weights this new run starts from.
    :param use_masking: With False, training ignores the action masks that the env offers.
    :param use_kernels: With False, everything runs in plain torch.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
        "MemoryPolicy": SoftMemoryPolicy,
    }
    policy: MlpPolicy
    replay_buffer: EpisodeReplayBuffer
    log_ent_coef: torch.Tensor

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 3e-4,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 256,
        tau: float = 0.005,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 1,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[EpisodeReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        ent_coef: str | float = "auto",
        target_update_interval: int = 1,
        target_entropy: str | float = "auto",
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        use_sde_at_warmup: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        sequence_length: int | None = None,
        burn_in: int | None = None,
        core_learning_rate: float | Schedule | None = None,
        reward_providers: Sequence[RewardProvider] | None = None,
        extrinsic_strength: float = 1.0,
        cloning: Cloning | None = None,
        init_path: str | os.PathLike[str] | None = None,
        use_masking: bool = True,
        use_kernels: bool = True,
    ) -> None:
        policy_class: Any = policy
        no_env: Any = None  # SB3 would refuse some of its spaces
        stable_baselines3.SAC.__init__(
            self, policy_class, no_env, learning_rate, buffer_size, learning_starts, batch_size, tau, gamma,
            train_freq, gradient_steps, action_noise, replay_buffer_class, replay_buffer_kwargs, optimize_memory_usage,
            n_steps, ent_coef, target_update_interval, target_entropy, use_sde, sde_sample_freq, use_sde_at_warmup,
            stats_window_size, tensorboard_log, dict(policy_kwargs or {}), verbose, seed, device, False,
        )  # fmt: skip
        self._adopt_env(env, is_required=_init_setup_model)
        self.sequence_length = sequence_length
        self.burn_in = burn_in
        self.core_learning_rate = core_learning_rate
        self.use_masking = use_masking
        self.use_kernels = use_kernels
        self._take_guidance(reward_providers, extrinsic_strength, cloning, new=_init_setup_model)
        if _init_setup_model:
            self._setup_model()
            initialize(self, init_path)

    def loss(self, part: str, batch: Batch, outputs: Estimates) -> torch.Tensor:
        """SAC's three losses, which each update descends in turn: `part` is "ent_coef", "critic" or "actor".

        Override it to change one or add a term; the updates then run in torch.
        """
        if part == "ent_coef":  # a coefficient rises while its entropy is below the target
            return self.log_ent_coef @ (outputs.entropies.detach().mean(dim=0) - batch.target_entropies)

        if part == "critic":  # the soft Bellman error, in which entropy counts as the task's reward
            soft_values = outputs.next_values.clone()
            soft_values[0] += outputs.next_entropies @ outputs.ent_coefs
            targets = batch.returns + batch.discounts * soft_values
            return 0.5 * (outputs.values - targets).square().mean(dim=2).sum()

        lowest_values = outputs.sampled_values.sum(dim=1).amin(dim=0)
        return -(lowest_values + outputs.entropies @ outputs.ent_coefs).mean()

    def _algorithm_modules(self) -> dict[str, Any]:
        modules = {
            "Policy": self.policy,
            "Optimizer:Actor": self.actor.optimizer,
            "Optimizer:Critic": self.critic.optimizer,
            "Module:EntropyCoefficient": self._temperature,
            "Optimizer:EntropyCoefficient": self.ent_coef_optimizer,
        }
        return {name: module for name, module in modules.items() if module is not None}

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: Any,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        if self.policy.training:
            self.policy.set_training_mode(False)
        callback.on_rollout_start()
        if self.use_sde:  # after the callback, so that a checkpoint it saves need not hold the noise
            self.actor.reset_noise(env.num_envs)
        steps, timesteps, episodes, carry_on = 0, 0, 0, True
        context = {"replay_buffer": replay_buffer, "log_interval": log_interval}
        context |= {"train_freq": train_freq, "action_noise": action_noise, "learning_starts": learning_starts}
        while carry_on and should_collect_more_steps(train_freq, steps, episodes):
            if self.use_sde and self.sde_sample_freq > 0 and steps % self.sde_sample_freq == 0:
                self.actor.reset_noise(env.num_envs)
            steps += 1
            counts = {"num_collected_steps": steps, "num_collected_episodes": episodes}
            with without_bonus(env):  # a RewardWrapper's providers are this model's
                step, carry_on = self._take_step(self._decide, self._keep, callback, context | counts)
            timesteps += step.size
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            for row in np.flatnonzero(step.dones).tolist():
                episodes, self._episode_num = episodes + 1, self._episode_num + 1
                if isinstance(action_noise, VectorizedActionNoise):
                    action_noise.reset([row])
                elif action_noise is not None:
                    action_noise.reset()
                if log_interval is not None and self._episode_num % log_interval == 0:
                    self.dump_logs()
        if carry_on:
            callback.on_rollout_end()
        return RolloutReturn(timesteps, episodes, carry_on)

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        # By what the buffer holds, not by the step count: a model loaded without its buffer warms up again.
        store = self.replay_buffer.store
        if len(store) < max(1, min(self.learning_starts, store.capacity or math.inf)):
            return
        self._set_learning_rates()
        if self._learner is None or not self._learner.is_current(self._parts()):
            self._learner = self._make_learner()
        if self._learner.needs_training_mode:
            self.policy.set_training_mode(True)
        history: dict[str, list[float]] = defaultdict(list)
        for _ in range(gradient_steps):
            if self.use_sde:
                self.actor.reset_noise()
            for name, value in self._learner.update(self._sample(batch_size)).items():
                history[name].append(value)
            # Counted over the run. SB3 counts within each call, so its interval does nothing with one step a call.
            if self._n_updates % self.target_update_interval == 0:
                self._learner.update_targets(self.tau)
            self._n_updates += 1
        self._clone(gradient_steps, batch_size)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name, values in history.items():
            self.logger.record(f"train/{name}", sum(values) / len(values))

    def load_replay_buffer(self, path: Any, truncate_last_traj: bool = True) -> None:
        """SB3's, which unpickles: only for files that you trust. `save(include=["replay_buffer"])` runs no code."""
        before = self.replay_buffer
        super().load_replay_buffer(path, truncate_last_traj)
        loaded, self.replay_buffer = self.replay_buffer, before
        if not isinstance(loaded, EpisodeReplayBuffer):
            raise TypeError(f"{path} holds a {type(loaded).__name__}, which does not keep episodes apart")
        before.load_state_dict(loaded.state_dict())
        before.store.close_running()

    def _setup_model(self) -> None:
        self._convert_train_freq()
        if self.replay_buffer_class in (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer):  # SB3's own defaults
            self.replay_buffer_class = None
            self.replay_buffer_kwargs = {
                k: v for k, v in self.replay_buffer_kwargs.items() if k not in ("n_steps", "gamma")
            }
        check_settings(self)
        if self.env is not None:
            check_replay(step_bytes(self.observation_space, self.policy_kwargs), self.buffer_size, self.batch_size)
        policy_class: Any = _FOR_CLASS.get(self.policy_class, self.policy_class)
        if not (isinstance(policy_class, type) and issubclass(policy_class, MlpPolicy)):
            raise ValueError(
                f"RecurrentSAC takes MemoryPolicy or one of SB3's three SAC policies, not {policy_class}. "
                "Pass a Core or features extractor of your own in policy_kwargs instead."
            )
        spaces: Any = self.observation_space, self.action_space
        self._setup_policy(policy_class, **self.policy_kwargs | {"use_sde": self.use_sde})
        self._create_aliases()
        buffer_class: Any = self.replay_buffer_class or EpisodeReplayBuffer
        self.replay_buffer = buffer_class(
            self.buffer_size, *spaces, self.device, self.n_envs, self.optimize_memory_usage, **self.replay_buffer_kwargs
        )
        self._actions = network_of(self.policy).actions
        self._temperature = Temperature(self.ent_coef, self._actions).to(self.device)
        self.log_ent_coef = self._temperature.log_ent_coef
        if self.log_ent_coef.requires_grad:
            self.ent_coef_optimizer = torch.optim.Adam([self.log_ent_coef], lr=self.lr_schedule(1))
        self._setup_guidance()

    def _make_signals(self) -> ReplaySignals:
        return ReplaySignals(self.reward_providers, self.critic, self._actions, self.n_envs)

    def _parts(self) -> Parts:
        heads, tuned = self._heads(), {"ent_coef": [self.ent_coef_optimizer]} if self.ent_coef_optimizer else {}
        critics = [self.policy.critic.optimizer, *(head.optimizer for head in heads)]
        optimizers: dict[str, Any] = tuned | {"critic": critics, "actor": [self.policy.actor.optimizer]}
        return Parts(network_of(self.policy), heads, self.log_ent_coef, optimizers)

    def _make_learner(self) -> KernelLearner | TorchLearner:
        try:
            if not self.use_kernels:
                raise Obstacle("use_kernels is False")
            if is_overridden(self._bound_loss()):
                raise Obstacle("loss is overridden")
            return KernelLearner(self._parts())
        except Obstacle as obstacle:
            return TorchLearner(self._parts(), self._bound_loss(), self.use_kernels, str(obstacle))

    def _decide(self, obs: Arrays, state: np.ndarray, masks: np.ndarray | None) -> Decision:
        # The policy runs during the warm-up too, so that its memory is ready when that ends in mid-episode.
        runner = runner_of(self.policy)
        actions, state = runner.act(obs, state, masks, False)
        if self.num_timesteps < self.learning_starts and not (self.use_sde and self.use_sde_at_warmup):
            actions = self._actions.random(self.n_envs, masks, generator(None))
        if self.action_noise is not None:
            actions = np.clip(actions + self.action_noise(), -1, 1).astype(np.float32)
        runner.network.layout.remember(state, self._actions, actions)
        return Decision(actions, state)

    def _keep(self, step: Transition) -> None:
        """Store a step as it was before any normalisation."""
        feed, (obs, _, masks, active) = self.collector.feed, step.following
        if self._vec_normalize_env is not None and feed.venv is self.env:
            check_rewards_pass_through(self._vec_normalize_env, step.rewards)
        # An ended episode's last mask is unknown: the env has been reset since.
        options = {
            "action_masks": step.masks,
            "next_action_masks": None if masks is None else masks | step.dones[:, None],
        }
        options |= {} if step.size == self.n_envs else {"active": step.active}
        self.replay_buffer.add(
            step.raw_obs, step.raw_final_obs, step.decision.actions, step.raw_rewards, step.dones, step.infos, **options
        )
        if self._signals is not None:
            self._signals.watch(step, self.logger)
        obs = obs if np.count_nonzero(active) == self.n_envs else map_arrays(lambda rows: rows[active], obs)
        feed.warn_if_tiny(step.rewards)
        feed.warn_if_out_of_bounds(obs)
        observe([self.actor.features_extractor, self.critic.features_extractor], obs)

    def _locals(self, step: Transition) -> dict[str, Any]:
        return super()._locals(step) | {"actions": step.env_actions, "buffer_actions": step.decision.actions}

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        check_settings(self)
        assert isinstance(self.train_freq, TrainFreq)
        if self.n_envs > 1 and self.train_freq.unit == TrainFrequencyUnit.EPISODE:
            raise ValueError("train_freq can count episodes only with one env")
        self.policy.set_training_mode(False)  # a module that was added since may be in another mode than the rest
        return super()._setup_learn(*args, **kwargs)

    def _start_episodes(self) -> None:
        self.replay_buffer.store.close_running()  # or a sequence could join two episodes
        super()._start_episodes()

    def _set_learning_rates(self) -> None:
        optimizers = [self.actor.optimizer, self.critic.optimizer]
        others = [self.ent_coef_optimizer, *(head.optimizer for head in self._heads())]
        self._update_learning_rate([*optimizers, *filter(None, others)])
        if (rate := self.core_learning_rate) is not None:
            for group in (group for optimizer in optimizers for group in optimizer.param_groups[1:]):
                group["lr"] = rate(self._current_progress_remaining) if callable(rate) else rate

    def _sample(self, batch_size: int) -> Batch:
        length, burn_in = 1, 0
        if self.policy.actor.memories:
            length = self.sequence_length or min(DEFAULT_SEQUENCE_LENGTH, batch_size)
            burn_in = length if self.burn_in is None else self.burn_in
        store, scaler = self.replay_buffer.store, self._vec_normalize_env
        windows = draw_windows(store, batch_size, length, generator(None))
        batch = read_batch(store, windows, burn_in, self.n_steps)
        rewards = batch.rewards if scaler is None else scaler.normalize_reward(batch.rewards)
        rewards = rewards[None] * np.float32(self.extrinsic_strength)
        if self._signals is not None:
            rewards = np.concatenate([rewards, self._signals.rewards(store, windows, batch, self._n_updates)])
        if normalize := Normalizer.of(scaler):
            batch = batch._replace(observations=normalize(batch.observations))
        masks = None if batch.masks is None else batch.masks[batch.now]
        gammas = [self.gamma, *(provider.gamma for provider in self.reward_providers)]
        return batch.with_targets(rewards, gammas, target_entropies(self._actions, self.target_entropy, masks))

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        tuned = [] if self.ent_coef_optimizer is None else ["ent_coef_optimizer"]
        return ["policy", "actor.optimizer", "critic.optimizer", *tuned], ["log_ent_coef"]

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_temperature", "_actions"]
