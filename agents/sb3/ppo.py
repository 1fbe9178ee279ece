"""Recurrent PPO: its arguments, its parts and its updates. `collecting.py` gathers the rollouts."""

import os
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import sb3_contrib
import torch
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import FloatSchedule, explained_variance

from recall_rl.agents.acting.kernel_runner import KernelRunner
from recall_rl.agents.acting.runners import network_of, runner_of
from recall_rl.agents.checkpoints.loading import initialize
from recall_rl.agents.imitation.cloning import Cloning
from recall_rl.agents.kernels.obstacles import Obstacle
from recall_rl.agents.learners.ppo.batch import Evaluation, Minibatch, Objective
from recall_rl.agents.learners.ppo.credit import Credit
from recall_rl.agents.learners.ppo.epoch import epoch_of
from recall_rl.agents.learners.ppo.kernel_learner import KernelLearner
from recall_rl.agents.learners.ppo.reward_scale import RewardScale
from recall_rl.agents.learners.ppo.rollout import Rollout
from recall_rl.agents.learners.ppo.search import Search
from recall_rl.agents.learners.ppo.settings import check_settings
from recall_rl.agents.learners.ppo.signals import RolloutSignals
from recall_rl.agents.learners.ppo.torch_learner import TorchLearner
from recall_rl.agents.networks.encoder import observe
from recall_rl.agents.networks.network import is_overridden
from recall_rl.agents.sb3.policies.lstm import FOR_STOCK_CLASS, CnnLstmPolicy, MlpLstmPolicy, MultiInputLstmPolicy
from recall_rl.agents.sb3.policies.memory import MemoryPolicy
from recall_rl.agents.sb3.policies.rates import apply_shares
from recall_rl.agents.sb3.ppo_collecting import Collecting
from recall_rl.base.footprint import check_rollout, step_bytes
from recall_rl.base.protocols import Learner
from recall_rl.wrappers.rewards.provider import RewardProvider
from recall_rl.wrappers.vector.privileged import PrivilegedReader


class RecurrentPPO(Collecting):
    """sb3-contrib's RecurrentPPO, with its arguments and their meanings, and these:

    :param ent_coef: May be a schedule too.
    :param sequence_length: The most steps that a gradient flows back through. Windows begin with each episode and are
        shuffled. With None, minibatches are cut as sb3-contrib cuts them.
    :param normalize_reward: Divide rewards by the running spread of the discounted return.
    :param adaptive_credit: The actor moves from `gamma` and `gae_lambda` to a lower discount while its data show that
        nothing is lost by that, and to a higher lambda while they show that something is gained.
    :param novelty_bonus: The size of a reward for unfamiliar observations, while episodes pass with no sign of
        the task's own.
    :param barrier_ratio: The weight, as a multiple of `ent_coef`, of a log barrier on discrete choices. Unlike the
        entropy, it still pushes when a choice has become rare.
    :param rollout_growth: The most that `n_steps` and `batch_size` are multiplied by. They double every 100 rollouts.
    :param center_values: After each rollout, shift the critic so that the mean advantage is 0.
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
    ent_coef: Any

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
        ent_coef: float | Schedule = 0.0,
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
        adaptive_credit: bool = False,
        novelty_bonus: float = 0.0,
        barrier_ratio: float = 0.0,
        rollout_growth: int = 1,
        center_values: bool = False,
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
            clip_range_vf, normalize_advantage, 0.0, vf_coef, max_grad_norm, use_sde, sde_sample_freq, target_kl,
            stats_window_size, tensorboard_log, policy_kwargs, verbose, seed, device, _init_setup_model=False,
        )  # fmt: skip
        self._adopt_env(env, is_required=_init_setup_model)
        self.ent_coef = ent_coef
        self.sequence_length = sequence_length
        self.normalize_reward = normalize_reward
        self.adaptive_credit, self.novelty_bonus, self.barrier_ratio = adaptive_credit, novelty_bonus, barrier_ratio
        self.rollout_growth, self.center_values = rollout_growth, center_values
        self.framework = framework
        self.use_masking = use_masking
        self.use_kernels = use_kernels
        self._take_guidance(reward_providers, extrinsic_strength, cloning, new=_init_setup_model)
        if _init_setup_model:
            self._setup_model()
            initialize(self, init_path)
            self._explorer()  # another framework refuses now what it does not support

    def loss(self, batch: Minibatch, outputs: Evaluation) -> torch.Tensor:
        """PPO's loss for a minibatch. Override it to change it or add a term; the updates then run in torch."""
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

        entropy_loss = outputs.log_probs.mean() if outputs.entropies is None else -outputs.entropies.mean()

        self.log_terms(policy_gradient_loss=policy_loss, value_loss=value_loss, entropy_loss=entropy_loss)
        self.log_terms(clip_fraction=(clipped != ratio).float().mean())
        loss = policy_loss + objective.vf_coef * value_loss + objective.ent_coef * entropy_loss
        if outputs.barriers is None:
            return loss
        self.log_terms(barrier_loss=outputs.barriers.mean())
        return loss + objective.barrier_coef * outputs.barriers.mean()

    def train(self) -> None:
        if self._is_foreign(rollout := self.rollout_buffer):
            return super().train()
        pace = np.array([self.n_epochs, self.batch_size or 0, self.target_kl is None])
        *paces, rows = self.peers.sum(np.append(pace, rollout.active.sum()))
        if np.any(paces != self.peers.count * pace):  # they would wait for one another for ever
            raise ValueError("With several workers, a callback cannot change n_epochs, batch_size or target_kl")
        if not rows:
            return
        self.policy.set_training_mode(True)
        self._update_learning_rate([self.policy.optimizer, *(head.optimizer for head in self._heads())])
        objective, self._learner = self._objective(), self._make_learner()
        batch_size = self.batch_size and self.batch_size * rollout.growth
        history: dict[str, list[float]] = defaultdict(list)
        for epoch in range(self.n_epochs):
            history["approx_kl"] = []
            for batch in epoch_of(rollout, batch_size, objective, self.normalize_advantage):
                statistics = self._learner.update(batch)
                for name, value in statistics.items():
                    history[name].append(value)
                if has_diverged := objective.has_diverged(statistics["approx_kl"]):
                    break
            self._n_updates += 1
            if has_diverged:
                if self.verbose >= 1:
                    print(f"Stopped in epoch {epoch}: the KL divergence reached {statistics['approx_kl']:.2f}")
                break
        self._learner = None  # it may hold a thread
        self._clone(len(history["loss"]), batch_size or rollout.active.size)
        # Only now, so that the updates saw the observations just as the policy had when it acted.
        extractors = self.policy.pi_features_extractor, self.policy.vf_features_extractor
        observe(extractors, rollout.real(rollout.observations), self.peers)
        if rollout.privileged is not None:
            observe([network_of(self.policy).privileged_encoder], rollout.real(rollout.privileged), self.peers)
        self._log_training({**history, "loss": history["loss"][-1:]}, objective)

    def _setup_model(self) -> None:
        check_settings(self)
        if self.env is not None:
            step = step_bytes(self.observation_space, self.policy_kwargs)
            check_rollout(step, self.n_steps * self.n_envs, self.batch_size, self.sequence_length, self.rollout_growth)
        policy_class: Any = FOR_STOCK_CLASS.get(self.policy_class, self.policy_class)
        if not (isinstance(policy_class, type) and issubclass(policy_class, RecurrentActorCriticPolicy)):
            raise ValueError(f"The policy must subclass RecurrentActorCriticPolicy, which {policy_class} does not")
        self._setup_policy(policy_class, use_sde=self.use_sde, **self.policy_kwargs)
        self._returns, self._reward_scale, self._last_lstm_states = np.zeros(self.n_envs), RewardScale(), None
        if self.center_values and getattr(self.policy.value_net, "bias", None) is None:
            raise ValueError("center_values needs a policy whose value_net is one layer with a bias")
        network = network_of(self.policy)
        self._credit = Credit(network) if self.adaptive_credit else None
        self._search = Search(network.observations) if self.novelty_bonus else None
        self.rollout_buffer = Rollout(
            self.n_steps, self.n_envs, self.observation_space, self.action_space, network.layout,
            self.sequence_length, self.device, self.gamma, self.gae_lambda, self._credit.width if self._credit else 0,
        )  # fmt: skip
        self._privileged = PrivilegedReader(getattr(self.policy, "privileged_size", 0))
        self.clip_range = FloatSchedule(self.clip_range)
        if self.clip_range_vf is not None:
            self.clip_range_vf = FloatSchedule(self.clip_range_vf)
        self._setup_guidance()

    def _update_learning_rate(self, optimizers: list[torch.optim.Optimizer] | torch.optim.Optimizer) -> None:
        super()._update_learning_rate(optimizers)
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            apply_shares(optimizer)

    def _make_signals(self) -> RolloutSignals:
        width = getattr(self.policy.value_net, "in_features", self.policy.mlp_extractor.latent_dim_vf)
        return RolloutSignals(self.reward_providers, self.rollout_buffer, width, self.normalize_reward)

    def _algorithm_modules(self) -> dict[str, Any]:
        scale = {"Module:RewardScale": self._reward_scale} if self.normalize_reward else {}
        others = {f"Module:{type(part).__name__}": part for part in (self._credit, self._search) if part is not None}
        return {"Policy": self.policy, "Optimizer": self.policy.optimizer, **scale, **others}

    def _objective(self) -> Objective:
        settings: list[Any] = [self.clip_range, self.clip_range_vf, self.ent_coef]
        left = self._current_progress_remaining
        clip_range, clip_range_vf, ent_coef = (value(left) if callable(value) else value for value in settings)
        others = self.vf_coef, self.max_grad_norm, self.target_kl, self.barrier_ratio * ent_coef
        return Objective(clip_range, clip_range_vf, ent_coef, *others)

    def _make_learner(self) -> Learner[Minibatch]:
        if self.framework != "torch":
            self._explorer()
            return self._backend.learner()
        runner = runner_of(self.policy)
        try:
            if not isinstance(runner, KernelRunner):
                raise Obstacle(runner.reason)
            if not isinstance(self.rollout_buffer, Rollout):
                raise Obstacle("the rollout buffer is not Recall's")
            if is_overridden(self._bound_loss()):
                raise Obstacle("loss is overridden")
            return KernelLearner(runner, self._heads(), self.peers)
        except Obstacle as obstacle:
            network, reason = network_of(self.policy), str(obstacle)
            return TorchLearner(network, self._heads(), self._bound_loss(), self.use_kernels, reason, self.peers)

    def _log_training(self, history: dict[str, list[float]], objective: Objective) -> None:
        rollout, record = self.rollout_buffer, self.logger.record
        for name, values in history.items():
            record(f"train/{name}", sum(values) / len(values))
        record(
            "train/explained_variance", explained_variance(rollout.real(rollout.values), rollout.real(rollout.returns))
        )
        if hasattr(self.policy, "log_std"):
            record("train/std", self.policy.log_std.exp().mean().item())
        record("train/n_updates", self._n_updates, exclude="tensorboard")
        record("train/clip_range", objective.clip_range)
        if objective.clip_range_vf is not None:
            record("train/clip_range_vf", objective.clip_range_vf)
        if callable(self.ent_coef):
            record("train/ent_coef", objective.ent_coef)

    def _excluded_save_params(self) -> list[str]:
        built = "_returns", "_reward_scale", "_credit", "_search", "_backend", "_privileged"
        return [*super()._excluded_save_params(), *built]
