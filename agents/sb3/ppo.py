"""The PPO learner as sb3-contrib's RecurrentPPO."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from importlib import import_module
from typing import Any, ClassVar, cast

import numpy as np
import sb3_contrib
import torch
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import FloatSchedule
from stable_baselines3.common.vec_env import VecEnv

from recall_rl.agents.acting.runners import network_of
from recall_rl.agents.learners.ppo.batch import Evaluation, Minibatch
from recall_rl.agents.learners.ppo.learner import Backend
from recall_rl.agents.learners.ppo.rollout import Rollout
from recall_rl.agents.learners.ppo.settings import PPOSettings
from recall_rl.agents.networks.trunk import as_tensors
from recall_rl.agents.sb3.own_forward import ContribPPO
from recall_rl.agents.sb3.policies.lstm import FOR_STOCK_CLASS, CnnLstmPolicy, MlpLstmPolicy, MultiInputLstmPolicy
from recall_rl.agents.sb3.policies.memory import MemoryPolicy
from recall_rl.agents.sb3.policies.rates import apply_shares
from recall_rl.agents.sb3.policy_front import FirstArguments, LastArguments, PolicyFront
from recall_rl.base.footprint import check_rollout, step_bytes
from recall_rl.base.protocols import ComputePath
from recall_rl.base.transition import Transition


@dataclass(eq=False, repr=False)
class RecurrentPPO(PolicyFront[ContribPPO], sb3_contrib.RecurrentPPO, LastArguments, PPOSettings, FirstArguments):  # type: ignore[misc]
    """sb3-contrib's RecurrentPPO, with its arguments and their meanings. `ent_coef` may be a schedule too.

    It also takes these keywords:

    - `sequence_length=None`: The most steps that a gradient flows back through. Windows begin with each episode and are
      shuffled. With None, minibatches are cut as sb3-contrib cuts them.
    - `adaptive=None`: A list of settings that start from their values and then follow the run, with no budget known:
      any of "n_steps", "batch_size", "sequence_length", "gamma", "learning_rate" and "ent_coef". "barrier_ratio"
      rises to its value instead. One that you change later stays as you set it.
    - `normalize_reward=False`: Divide rewards by the running spread of the discounted return.
    - `adaptive_credit=False`: The actor moves from `gamma` and `gae_lambda` to a lower discount while its data show
      that nothing is lost by that, and to a higher lambda while they show that something is gained.
    - `novelty_bonus=0`: The size of a reward for unfamiliar observations, while episodes pass with no sign of the
      task's own.
    - `barrier_ratio=0`: The weight, as a multiple of `ent_coef`, of a log barrier on discrete choices. Unlike the
      entropy, it still pushes when a choice has become rare.
    - `focus_entropy=False`: The entropy and the barrier count for each step by the size of its advantage.
    - `rollout_growth=1`: The most that `n_steps` and `batch_size` are multiplied by. They double every 100 rollouts.
    - `center_values=False`: After each rollout, shift the critic so that the mean advantage is 0.
    - `reward_providers`: Sources of reward beside the task's, each with its own strength, discount and value head.
    - `extrinsic_strength=1`: The weight of the task's reward. With 0, it is not learned from.
    - `cloning`: Behavioural cloning beside the updates.
    - `loss_terms`: Torch modules from `(batch, outputs)` to a number that is added to the loss.
    - `init_path`: A checkpoint whose weights this new run starts from.
    - `framework="torch"`: Or "tensorflow", to act and update in TensorFlow.
    - `use_masking=True`: With False, training ignores the action masks that the env offers.
    - `use_kernels=True`: With False, everything runs in plain torch.
    - `bfloat16=False`: While training, large matrix products round their factors to bfloat16, on a CPU where that is
      faster. Weights, sums, `predict` and exports stay float32.
    """

    Learner = ContribPPO
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpLstmPolicy": MlpLstmPolicy,
        "CnnLstmPolicy": CnnLstmPolicy,
        "MultiInputLstmPolicy": MultiInputLstmPolicy,
        "MemoryPolicy": MemoryPolicy,
    }
    _shared: ClassVar[dict[str, str]] = {"policy": "module", "rollout_buffer": "rollout", "_n_updates": "n_updates"}
    # sb3-contrib's tensors of the memory are copies of the Collector's. They are lent out, and then taken back.
    _lent = _shown = _backend = cast(Any, None)

    def __post_init__(self) -> None:
        self.policy_kwargs = {} if self.policy_kwargs is None else self.policy_kwargs
        self._construct(sb3_contrib.RecurrentPPO.__init__, _init_setup_model=False)
        if hasattr(self, "_learner"):
            self.learner.explorer()  # another framework refuses now what it does not support

    def loss(self, batch: Minibatch, outputs: Evaluation) -> torch.Tensor:
        """PPO's loss for a minibatch. Override it to change it; the updates then run in torch."""
        return self._learner.loss(batch, outputs)

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        if not isinstance(rollout_buffer, Rollout):
            self._check_plain(rollout_buffer)
            return super().collect_rollouts(env, callback, rollout_buffer, n_rollout_steps)
        self._adapt()
        self.learner.rollout = rollout_buffer
        return self._collect(callback, {}).goes_on

    def train(self) -> None:
        if not isinstance(self.rollout_buffer, Rollout):
            self._check_plain(self.rollout_buffer)
            return super().train()
        learner = self.learner
        learner.own_loss = self._own_loss()
        figures, self._n_updates = learner.update(), learner.n_updates
        self._log(figures)
        if learner.diverged_in is not None and self.verbose >= 1:
            print(f"Stopped in epoch {learner.diverged_in}, as the KL divergence went beyond target_kl")

    def compute_path(self) -> ComputePath:
        is_own = isinstance(self.rollout_buffer, Rollout)
        return super().compute_path() if is_own else ComputePath("torch", "the rollout buffer is not Recall's")

    def episodes_state(self) -> dict[str, Any] | None:
        self._take_back_states()
        return super().episodes_state()

    def load_episodes_state(self, state: Mapping[str, Any]) -> None:
        self._take_back_states()
        super().load_episodes_state(state)

    def _build_learner(self) -> ContribPPO:
        if self.env is not None:
            step = step_bytes(self.observation_space, self.policy_kwargs)
            check_rollout(step, self.n_steps * self.n_envs, self.batch_size, self.sequence_length, self.rollout_growth)
        policy_class: Any = FOR_STOCK_CLASS.get(self.policy_class, self.policy_class)
        if not (isinstance(policy_class, type) and issubclass(policy_class, RecurrentActorCriticPolicy)):
            raise ValueError(f"The policy must subclass RecurrentActorCriticPolicy, which {policy_class} does not")
        self._build_policy(policy_class, use_sde=self.use_sde, **self.policy_kwargs)
        self.clip_range = FloatSchedule(self.clip_range)
        if self.clip_range_vf is not None:
            self.clip_range_vf = FloatSchedule(self.clip_range_vf)
        learner = ContribPPO(self._settings, self._context, self.policy)
        learner.backend, self._lent = self._other_framework, None
        self.rollout_buffer = cast(RolloutBuffer, learner.rollout)
        return learner

    def _other_framework(self) -> Backend:
        self._backend = self._backend or import_module(f"recall_rl.agents.{self.framework}.backend").Backend(self)
        return self._backend

    def _update_learning_rate(self, optimizers: list[torch.optim.Optimizer] | torch.optim.Optimizer) -> None:
        super()._update_learning_rate(optimizers)
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            apply_shares(optimizer)

    def _check_plain(self, buffer: object) -> None:
        """A buffer of sb3-contrib's, or of a user's, is filled and learned from by sb3-contrib's own loops."""
        ours = [one for one in fields(PPOSettings) if one.kw_only and one.name not in ("use_masking", "use_kernels")]
        needs = [one.name for one in ours if getattr(self, one.name) not in (one.default, [])]
        if needs := needs + ["action masks"] * (self.collector.masks is not None):
            kind = type(buffer).__name__
            raise ValueError(f"With a {kind} as the rollout buffer, there can be no {', '.join(needs)}")

    @property  # type: ignore[override]
    def _last_lstm_states(self) -> RNNStates:
        if self._lent is None:
            self._lent = network_of(self.policy).layout.to_states(self.collector.state, self.device)
        return self._lent

    @_last_lstm_states.setter
    def _last_lstm_states(self, states: RNNStates) -> None:
        self._lent = states

    def _take_back_states(self) -> None:
        if self._lent is not None:
            states, self._lent = self._lent, None
            self.collector.state = network_of(self.policy).layout.from_states(states).detach().cpu().numpy()

    def _ensure_episodes(self) -> None:
        self._take_back_states()
        super()._ensure_episodes()

    def _step_locals(self, step: Transition) -> dict[str, Any]:
        network, decision, rollout = network_of(self.policy), step.decision, self._learner.rollout
        self._shown = network.layout, network.layout.to_states(decision.state, self.device)
        arrays = {"obs_tensor": step.obs, "episode_starts": step.starts.astype(np.float32)}
        arrays |= {"values": decision.values[:, None], "log_probs": decision.log_probs}
        spec = network.actions
        names = {"actions": decision.actions.reshape(-1, *spec.shape) if spec.continuous else step.env_actions}
        names |= {"clipped_actions": step.env_actions, "lstm_states": self._shown[1]}
        names |= {"rollout_buffer": rollout, "n_rollout_steps": rollout.buffer_size, "n_steps": rollout.pos}
        return names | {name: as_tensors(array, self.device) for name, array in arrays.items()}

    def _after_callback(self, step: Transition) -> None:
        """As in sb3-contrib, a step goes on from the `lstm_states` of its locals, whatever became of the last ones."""
        if self._shown is not None:
            layout, states = self._shown
            np.copyto(step.decision.state, layout.from_states(states).cpu().numpy(), where=step.active[:, None])
        self._lent = self._shown = None
        self._sync()

    def _after_step(self, step: Transition, log_interval: int | None) -> None:
        """sb3-contrib's `learn` follows the progress, and logs, between two rollouts."""
        if self.advice is not None:
            self.advice.note_step(step.size)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "advice", "_backend", "_lent", "_shown"]
