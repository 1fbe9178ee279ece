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

from recall_rl.agents.acting.runners import network_of
from recall_rl.agents.imitation.cloning import Cloning
from recall_rl.agents.policies.memory import MemoryPolicy
from recall_rl.agents.replay.buffer import EpisodeReplayBuffer
from recall_rl.agents.sac.collect import take_step
from recall_rl.agents.sac.optimizer import SoftOptimizer
from recall_rl.agents.sac.policies import CnnPolicy, MlpPolicy, MultiInputPolicy, SoftMemoryPolicy
from recall_rl.agents.sac.sampling import Batch, draw_windows, read_batch
from recall_rl.agents.sac.settings import check_settings
from recall_rl.agents.sac.temperature import Temperature
from recall_rl.agents.signals.algorithm import GuidedAlgorithm
from recall_rl.agents.signals.off_policy import ReplaySignals
from recall_rl.base.normalizer import Normalizer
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
    _optimizer: SoftOptimizer | None = None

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
            self._initialize_from(init_path)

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
        steps, episodes, carry_on = 0, 0, True
        context = {"self": self, "env": env, "callback": callback, "replay_buffer": replay_buffer}
        context |= {"train_freq": train_freq, "action_noise": action_noise, "learning_starts": learning_starts}
        while carry_on and should_collect_more_steps(train_freq, steps, episodes):
            if self.use_sde and self.sde_sample_freq > 0 and steps % self.sde_sample_freq == 0:
                self.actor.reset_noise(env.num_envs)
            steps += 1
            counts = {"num_collected_steps": steps, "num_collected_episodes": episodes}
            with without_bonus(env):  # a RewardWrapper's providers are this model's
                dones, carry_on = take_step(self, callback, context | counts)
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            for row in np.flatnonzero(dones).tolist():
                episodes, self._episode_num = episodes + 1, self._episode_num + 1
                if action_noise is not None:
                    action_noise.reset([row]) if isinstance(
                        action_noise, VectorizedActionNoise
                    ) else action_noise.reset()
                if log_interval is not None and self._episode_num % log_interval == 0:
                    self.dump_logs()
        if carry_on:
            callback.on_rollout_end()
        return RolloutReturn(steps * env.num_envs, episodes, carry_on)

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        # By what the buffer holds, not by the step count: a model loaded without its buffer warms up again.
        store = self.replay_buffer._store
        if len(store) < max(1, min(self.learning_starts, store.capacity or math.inf)):
            return
        self._set_learning_rates()
        network = network_of(self.policy)
        if self._optimizer is None or not self._optimizer.is_current(network):
            self._optimizer = SoftOptimizer(self, network)
        if self._optimizer.needs_training_mode:
            self.policy.set_training_mode(True)
        history: dict[str, list[float]] = defaultdict(list)
        for _ in range(gradient_steps):
            if self.use_sde:
                self.actor.reset_noise()
            for name, value in self._optimizer.update(self._sample(batch_size)).items():
                history[name].append(value)
            # Counted over the run. SB3 counts within each call, so its interval does nothing with one step a call.
            if self._n_updates % self.target_update_interval == 0:
                self._optimizer.update_targets(self.tau)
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
        before._store.close_running()

    def _setup_model(self) -> None:
        self._convert_train_freq()
        if self.replay_buffer_class in (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer):  # SB3's own defaults
            self.replay_buffer_class = None
            self.replay_buffer_kwargs = {
                k: v for k, v in self.replay_buffer_kwargs.items() if k not in ("n_steps", "gamma")
            }
        check_settings(self)
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        policy_class: Any = _FOR_CLASS.get(self.policy_class, self.policy_class)
        if not (isinstance(policy_class, type) and issubclass(policy_class, MlpPolicy)):
            raise ValueError(
                f"RecurrentSAC takes MemoryPolicy or one of SB3's three SAC policies, not {policy_class}. "
                "Pass a Core or features extractor of your own in policy_kwargs instead."
            )
        spaces: Any = self.observation_space, self.action_space
        self.policy = self._build_policy(policy_class, **self.policy_kwargs | {"use_sde": self.use_sde})
        self._create_aliases()
        buffer_class: Any = self.replay_buffer_class or EpisodeReplayBuffer
        self.replay_buffer = buffer_class(
            self.buffer_size, *spaces, self.device, self.n_envs, self.optimize_memory_usage, **self.replay_buffer_kwargs
        )
        network = network_of(self.policy)
        self._last_state = np.zeros((self.n_envs, network.layout.size), np.float32)
        self._temperature = Temperature(self.ent_coef, network.actions).to(self.device)
        self.log_ent_coef = self._temperature.log_ent_coef
        if self.log_ent_coef.requires_grad:
            self.ent_coef_optimizer = torch.optim.Adam([self.log_ent_coef], lr=self.lr_schedule(1))
        self._setup_guidance()

    def _make_signals(self) -> ReplaySignals:
        return ReplaySignals(self)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        check_settings(self)
        assert isinstance(self.train_freq, TrainFreq)
        if self.n_envs > 1 and self.train_freq.unit == TrainFrequencyUnit.EPISODE:
            raise ValueError("train_freq can count episodes only with one env")
        return super()._setup_learn(*args, **kwargs)

    def _start_episodes(self) -> None:
        self.replay_buffer._store.close_running()  # or a sequence could join two episodes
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
        store, scaler = self.replay_buffer._store, self._vec_normalize_env
        windows = draw_windows(store, batch_size, length, generator(None))
        batch = read_batch(store, windows, burn_in, self.n_steps)
        if self._signals is not None:
            batch = batch._replace(signals=self._signals.rewards(store, windows, batch, self._n_updates))
        if normalize := Normalizer.of(scaler):
            batch = batch._replace(observations=normalize(batch.observations))
        rewards = batch.rewards if scaler is None else scaler.normalize_reward(batch.rewards)
        return batch._replace(rewards=rewards * np.float32(self.extrinsic_strength))

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        tuned = [] if self.ent_coef_optimizer is None else ["ent_coef_optimizer"]
        return ["policy", "actor.optimizer", "critic.optimizer", *tuned], ["log_ent_coef"]

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_last_state", "_temperature", "_optimizer"]
