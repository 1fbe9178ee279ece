"""Recurrent PPO."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from importlib import import_module
from typing import Any, ClassVar

import numpy as np
import sb3_contrib
import torch
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import FloatSchedule, explained_variance
from stable_baselines3.common.vec_env import VecEnv

from recall_rl.agents.acting.kernel_runner import KernelRunner
from recall_rl.agents.acting.runners import network_of, runner_of
from recall_rl.agents.imitation.cloning import Cloning
from recall_rl.agents.policies.encoder import Encoder
from recall_rl.agents.policies.lstm import FOR_STOCK_CLASS, CnnLstmPolicy, MlpLstmPolicy, MultiInputLstmPolicy
from recall_rl.agents.policies.memory import MemoryPolicy
from recall_rl.agents.ppo.batch import Minibatch, Objective
from recall_rl.agents.ppo.collect import collect
from recall_rl.agents.ppo.kernel_optimizer import KernelOptimizer
from recall_rl.agents.ppo.reward_scale import RewardScale
from recall_rl.agents.ppo.rollout import Rollout
from recall_rl.agents.ppo.torch_optimizer import TorchOptimizer
from recall_rl.agents.signals.algorithm import GuidedAlgorithm
from recall_rl.agents.signals.on_policy import RolloutSignals
from recall_rl.base.arguments import check_flag, check_integer, check_number, unknown_name
from recall_rl.base.protocols import Optimizer
from recall_rl.wrappers.rewards.provider import RewardProvider
from recall_rl.wrappers.rewards.wrapper import without_bonus

FRAMEWORKS = ("torch", "tensorflow")


class RecurrentPPO(GuidedAlgorithm, sb3_contrib.RecurrentPPO):
    """sb3-contrib's RecurrentPPO, with its arguments and their meanings, and these:

    :param sequence_length: The most steps that a gradient flows back through. Windows begin with each episode and are
        shuffled. With None, minibatches are cut as sb3-contrib cuts them.
    :param normalize_reward: Divide rewards by the running spread of the discounted return.
    :param reward_providers: Sources of reward beside the task's, each with its own strength, discount and value head.
    :param extrinsic_strength: The weight of the task's reward. With 0, it is not learned from.
    :param cloning: Behavioural cloning beside the updates.
    :param init_path: A checkpoint whose weights this new run starts from.
    :param framework: "torch", or "tensorflow" to act and update in TensorFlow.
    :param use_masking: With False, training ignores the action masks that the env offers.
    :param use_kernels: With False, everything runs in plain torch.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpLstmPolicy": MlpLstmPolicy,
        "CnnLstmPolicy": CnnLstmPolicy,
        "MultiInputLstmPolicy": MultiInputLstmPolicy,
        "MemoryPolicy": MemoryPolicy,
    }
    policy: RecurrentActorCriticPolicy
    rollout_buffer: Rollout
    _last_signals: dict[str, dict[str, np.ndarray]]
    _backend: Any = None

    def __init__(
        self,
        policy: str | type[RecurrentActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 3e-4,
        n_steps: int = 128,
        batch_size: int | None = 128,
        n_epochs: int = 10,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: float | Schedule = 0.2,
        clip_range_vf: float | Schedule | None = None,
        normalize_advantage: bool = True,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        target_kl: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        sequence_length: int | None = None,
        normalize_reward: bool = False,
        reward_providers: Sequence[RewardProvider] | None = None,
        extrinsic_strength: float = 1.0,
        cloning: Cloning | None = None,
        init_path: str | os.PathLike[str] | None = None,
        framework: str = "torch",
        use_masking: bool = True,
        use_kernels: bool = True,
    ) -> None:
        no_env: Any = None  # SB3 would refuse some of its spaces
        sb3_contrib.RecurrentPPO.__init__(
            self, policy, no_env, learning_rate, n_steps, batch_size, n_epochs, gamma, gae_lambda, clip_range,
            clip_range_vf, normalize_advantage, ent_coef, vf_coef, max_grad_norm, use_sde, sde_sample_freq, target_kl,
            stats_window_size, tensorboard_log, policy_kwargs, verbose, seed, device, _init_setup_model=False,
        )  # fmt: skip
        self._adopt_env(env, is_required=_init_setup_model)
        self.sequence_length = sequence_length
        self.normalize_reward = normalize_reward
        self.framework = framework
        self.use_masking = use_masking
        self.use_kernels = use_kernels
        self._take_guidance(reward_providers, extrinsic_strength, cloning, new=_init_setup_model)
        if _init_setup_model:
            self._setup_model()
            self._initialize_from(init_path)
            self._runner()  # another framework refuses now what it does not support

    def _algorithm_modules(self) -> dict[str, Any]:
        scale = {"Module:RewardScale": self._reward_scale} if self.normalize_reward else {}
        return {"Policy": self.policy, "Optimizer": self.policy.optimizer, **scale}

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, rollout_buffer: Any, n_rollout_steps: int) -> bool:
        if (n_rollout_steps, self.sequence_length) != (rollout_buffer.buffer_size, rollout_buffer.sequence_length):
            raise ValueError("n_steps and sequence_length cannot change once a model is built. Pass them to load().")
        self.policy.set_training_mode(False)
        rollout_buffer.reset()
        callback.on_rollout_start()
        if self.use_sde:  # after the callback, so that a checkpoint it saves need not hold the noise
            self.policy.reset_noise(env.num_envs)
        if (signals := self._signals) is not None:
            signals.begin()
        with without_bonus(env):  # a RewardWrapper's providers are this model's
            is_complete = collect(self, callback, rollout_buffer, n_rollout_steps)
        if not is_complete:
            if signals is not None:
                signals.abandon(self)
            return False

        rewards, starts = rollout_buffer.rewards, rollout_buffer.episode_starts
        if self.normalize_reward:
            rewards[:] = self._reward_scale(rewards, starts, self._last_returns, self.gamma)
        rewards *= self.extrinsic_strength
        rewards += self.gamma * rollout_buffer.final_values
        last_values = self._runner().values(self._last_obs, self._fresh_state())
        rollout_buffer.compute_returns_and_advantage(last_values, self._last_episode_starts)
        if not self.extrinsic_strength:  # only the critic's noise is in them
            rollout_buffer.advantages = np.zeros_like(rewards)
        if signals is not None:
            signals.finish(self, rollout_buffer)
        self._feed.warn_if_out_of_bounds(rollout_buffer.observations)
        callback.on_rollout_end()
        return True

    def train(self) -> None:
        self.policy.set_training_mode(True)
        self._update_learning_rate([self.policy.optimizer, *(head.optimizer for head in self._heads())])
        objective, optimizer, rollout = self._objective(), self._make_optimizer(), self.rollout_buffer
        history: dict[str, list[float]] = defaultdict(list)
        for epoch in range(self.n_epochs):
            history["approx_kl"] = []
            for batch in rollout.minibatches(self.batch_size, objective):
                statistics = optimizer.update(_standardized(batch) if self.normalize_advantage else batch)
                for name, value in statistics.items():
                    history[name].append(value)
                if has_diverged := objective.has_diverged(statistics["approx_kl"]):
                    break
            self._n_updates += 1
            if has_diverged:
                if self.verbose >= 1:
                    print(f"Stopped in epoch {epoch}: the KL divergence reached {statistics['approx_kl']:.2f}")
                break

        self._clone(len(history["loss"]), self.batch_size or self.n_steps * self.n_envs)

        # Only now, so that the updates saw the observations just as the policy had when it acted.
        for extractor in {self.policy.pi_features_extractor, self.policy.vf_features_extractor}:
            if isinstance(extractor, Encoder):
                extractor.observe(rollout.flat_observations())
        self._log_training({**history, "loss": history["loss"][-1:]}, objective)

    def _setup_model(self) -> None:
        self._check_settings()
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        policy_class: Any = FOR_STOCK_CLASS.get(self.policy_class, self.policy_class)
        if not (isinstance(policy_class, type) and issubclass(policy_class, RecurrentActorCriticPolicy)):
            raise ValueError(f"The policy must subclass RecurrentActorCriticPolicy, which {policy_class} does not")
        self.policy = self._build_policy(policy_class, use_sde=self.use_sde, **self.policy_kwargs)
        layout = network_of(self.policy).layout
        self._last_state = np.zeros((self.n_envs, layout.joint_size), np.float32)
        self._last_returns, self._reward_scale = np.zeros(self.n_envs), RewardScale()
        self.rollout_buffer = Rollout(
            self.n_steps, self.n_envs, self.observation_space, self.action_space, layout, self.sequence_length,
            self.device, self.gamma, self.gae_lambda,
        )  # fmt: skip
        self.clip_range = FloatSchedule(self.clip_range)
        if self.clip_range_vf is not None:
            self.clip_range_vf = FloatSchedule(self.clip_range_vf)
        self._setup_guidance()

    def _make_signals(self) -> RolloutSignals:
        return RolloutSignals(self)

    def _check_settings(self) -> None:
        for name in "n_steps", "n_epochs":
            check_integer(name, getattr(self, name), 1)
        for name, minimum in ("batch_size", 1), ("sequence_length", 1), ("seed", 0):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), minimum)
        for name in "gamma", "gae_lambda":
            check_number(name, getattr(self, name), 0, 1)
        for name in "normalize_reward", "use_masking", "use_kernels":
            check_flag(name, getattr(self, name))
        if self.framework not in FRAMEWORKS:
            raise ValueError(unknown_name("framework", self.framework, FRAMEWORKS))
        if self.framework != "torch" and (self.reward_providers or self.cloning):
            raise ValueError('reward_providers and cloning need framework="torch"')
        check_number("ent_coef", self.ent_coef, -math.inf)
        for name in "learning_rate", "clip_range", "clip_range_vf", "vf_coef", "max_grad_norm", "target_kl":
            value, is_optional = getattr(self, name), name in ("clip_range_vf", "target_kl")
            if not callable(value) and not (value is None and is_optional):
                check_number(name, value, 0, above=name == "clip_range_vf")
        if self.sequence_length and self.batch_size and self.batch_size < self.sequence_length:
            raise ValueError(
                f"batch_size={self.batch_size} cannot hold a window of sequence_length={self.sequence_length}: "
                "batch_size counts steps. Raise it, or shorten the window."
            )

    def _objective(self) -> Objective:
        clip_range, clip_range_vf = (
            schedule(self._current_progress_remaining) if callable(schedule) else schedule
            for schedule in (self.clip_range, self.clip_range_vf)
        )
        assert clip_range is not None
        return Objective(clip_range, clip_range_vf, self.ent_coef, self.vf_coef, self.max_grad_norm, self.target_kl)

    def _runner(self) -> Any:
        """The `ActorCritic` that collects rollouts."""
        if self.framework == "torch":
            return runner_of(self.policy)
        if self._backend is None:
            self._backend = import_module(f"recall_rl.agents.{self.framework}.backend").Backend(self)
        return self._backend.runner()

    def _make_optimizer(self) -> Optimizer[Minibatch]:
        runner = self._runner()
        if self.framework != "torch":
            return self._backend.optimizer()
        if isinstance(runner, KernelRunner):
            return KernelOptimizer(runner.towers, self._heads())
        return TorchOptimizer(runner.network, self.use_kernels, self._heads())

    def _log_training(self, history: dict[str, list[float]], objective: Objective) -> None:
        rollout, record = self.rollout_buffer, self.logger.record
        for name, values in history.items():
            record(f"train/{name}", sum(values) / len(values))
        record("train/explained_variance", explained_variance(rollout.values.flatten(), rollout.returns.flatten()))
        if hasattr(self.policy, "log_std"):
            record("train/std", self.policy.log_std.exp().mean().item())
        record("train/n_updates", self._n_updates, exclude="tensorboard")
        record("train/clip_range", objective.clip_range)
        if objective.clip_range_vf is not None:
            record("train/clip_range_vf", objective.clip_range_vf)

    @property  # type: ignore[override]
    def _last_lstm_states(self) -> RNNStates:
        """sb3-contrib's name for the state, which callbacks read and set."""
        return network_of(self.policy).layout.to_states(self._last_state, self.device)

    @_last_lstm_states.setter
    def _last_lstm_states(self, states: RNNStates | None) -> None:
        if states is not None:
            self._last_state = network_of(self.policy).layout.from_states(states).detach().cpu().numpy()

    def _excluded_save_params(self) -> list[str]:
        return [
            *super()._excluded_save_params(),
            "_last_state",
            "_last_returns",
            "_last_signals",
            "_reward_scale",
            "_backend",
        ]


def _standardized(batch: Minibatch) -> Minibatch:
    """One advantage has no spread, and is left as it is."""
    count = len(batch.advantages)
    if count == 1:
        return batch
    centred = batch.advantages.astype(np.float64)
    centred -= np.add.reduce(centred) / count
    centred /= math.sqrt(centred.dot(centred) / (count - 1)) + 1e-8
    return batch._replace(advantages=centred.astype(np.float32))
