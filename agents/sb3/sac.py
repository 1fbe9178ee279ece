"""The SAC learner as SB3's SAC."""

import io
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import stable_baselines3
import torch
from stable_baselines3 import sac as stock
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq
from stable_baselines3.common.vec_env import VecEnv

from recall_rl.agents.learners.sac.learner import SAC
from recall_rl.agents.learners.sac.sampling import Batch
from recall_rl.agents.learners.sac.settings import SACSettings, pace_of
from recall_rl.agents.learners.sac.torch_update import Estimates
from recall_rl.agents.sb3.policies.memory import MemoryPolicy
from recall_rl.agents.sb3.policies.sac import CnnPolicy, MlpPolicy, MultiInputPolicy, SoftMemoryPolicy
from recall_rl.agents.sb3.policy_front import FirstArguments, LastArguments, PolicyFront
from recall_rl.agents.sb3.replay_buffer import EpisodeReplayBuffer
from recall_rl.base.arguments import check_number
from recall_rl.base.arrays import named
from recall_rl.base.footprint import check_replay, step_bytes
from recall_rl.base.settings import read_settings
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.base.transition import Transition

_FOR_CLASS: dict[type, type] = {
    stock.MlpPolicy: MlpPolicy,
    stock.CnnPolicy: CnnPolicy,
    stock.MultiInputPolicy: MultiInputPolicy,
    MemoryPolicy: SoftMemoryPolicy,
}


@dataclass(eq=False, repr=False)
class RecurrentSAC(PolicyFront[SAC], stable_baselines3.SAC, LastArguments, SACSettings, FirstArguments):  # type: ignore[misc]
    """SB3's SAC, with its arguments and their meanings, for any action space.

    It also takes these keywords:

    - `sequence_length=None`: The most steps of an episode that are learnt from together; an episode that fits is taken
      whole. With None, 64 or `batch_size`, whichever is less.
    - `adaptive=None`: As for `RecurrentPPO`, but only "sequence_length" and "gamma".
    - `burn_in=None`: How many earlier steps the memory sees before a window that does not begin its episode. With
      None, `sequence_length`.
    - `core_learning_rate=None`: For the memory cores. With None, `learning_rate`.
    - `reward_providers`, `extrinsic_strength`, `cloning`, `loss_terms`, `init_path`, `use_masking`, `use_kernels` and
      `bfloat16`: As for `RecurrentPPO`. The terms join the actor's loss.
    """

    Learner = SAC
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
        "MemoryPolicy": SoftMemoryPolicy,
    }
    _shared: ClassVar[dict[str, str]] = {"policy": "module", "_n_updates": "n_updates"} | {
        name: name for name in ("replay_buffer", "log_ent_coef", "ent_coef_optimizer")
    }

    def __post_init__(self) -> None:
        self.policy_kwargs = (self.policy_kwargs or {}) | {"use_sde": self.use_sde}
        self.replay_buffer_kwargs = self.replay_buffer_kwargs or {}
        self._construct(stable_baselines3.SAC.__init__, _init_setup_model=False)

    def loss(self, part: str, batch: Batch, outputs: Estimates) -> torch.Tensor:
        """SAC's three losses, which each update descends in turn: `part` is "ent_coef", "critic" or "actor".

        Override it to change one; the updates then run in torch.
        """
        return self._learner.loss(part, batch, outputs)

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        self._adapt()
        learner = self.learner
        learner.settings.train_freq = train_freq  # type: ignore[assignment]
        names = {"replay_buffer": replay_buffer, "log_interval": log_interval, "train_freq": train_freq}
        collected = self._collect(callback, names | {"action_noise": action_noise, "learning_starts": learning_starts})
        return RolloutReturn(collected.steps, learner.episodes_collected, collected.goes_on)

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        learner = self.learner
        figures, self._n_updates = learner.update(gradient_steps, batch_size), learner.n_updates
        self._log(figures)

    def load_replay_buffer(self, path: str | Path | io.BufferedIOBase, truncate_last_traj: bool = True) -> None:
        """SB3's, which unpickles: only for files that you trust. `save(include=["replay_buffer"])` runs no code."""
        before: Any = self.replay_buffer
        super().load_replay_buffer(path, truncate_last_traj)
        loaded, self.replay_buffer = self.replay_buffer, before
        if not isinstance(loaded, EpisodeReplayBuffer):
            raise TypeError(f"{path} holds a {type(loaded).__name__}, which does not keep episodes apart")
        before.load_state_dict(loaded.state_dict())
        before.store.close_running()

    def _build_learner(self) -> SAC:
        self._convert_train_freq()
        if self.replay_buffer_class in (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer):  # SB3's own defaults
            self.replay_buffer_class = None
            self.replay_buffer_kwargs = {
                k: v for k, v in self.replay_buffer_kwargs.items() if k not in ("n_steps", "gamma")
            }
        buffer_class: Any = self.replay_buffer_class or EpisodeReplayBuffer
        if not issubclass(buffer_class, EpisodeReplayBuffer):
            raise TypeError(f"RecurrentSAC needs an EpisodeReplayBuffer, not a {buffer_class.__name__}")
        self._check_against_env()
        if self.env is not None:
            check_replay(step_bytes(self.observation_space, self.policy_kwargs), self.buffer_size, self.batch_size)
        policy_class: Any = _FOR_CLASS.get(self.policy_class, self.policy_class)
        if not (isinstance(policy_class, type) and issubclass(policy_class, MlpPolicy)):
            raise ValueError(
                f"RecurrentSAC takes MemoryPolicy or one of SB3's three SAC policies, not {policy_class}. "
                "Pass a Core or features extractor of your own in policy_kwargs instead."
            )
        self._build_policy(policy_class, **self.policy_kwargs | {"use_sde": self.use_sde})
        self._create_aliases()
        sizes = self.buffer_size, self.observation_space, self.action_space, self.device, self.n_envs
        self.replay_buffer = buffer_class(*sizes, self.optimize_memory_usage, **self.replay_buffer_kwargs)
        learner = SAC(self._settings, self._context, self.policy, self.replay_buffer)
        self.log_ent_coef, self.ent_coef_optimizer = learner.log_ent_coef, learner.ent_coef_optimizer
        return learner

    def _check_against_env(self) -> None:
        spec, normalizer = ActionSpec(self.action_space), self._vec_normalize_env
        if self.action_noise is not None and spec.branches:
            raise ValueError("action_noise can only be used with continuous actions")
        if self.target_entropy != "auto":
            limits = (-math.inf, math.inf) if spec.continuous else (0, sum(map(math.log, spec.branches)))
            check_number("target_entropy", self.target_entropy, *limits)
        sensors = ObservationSpec(self.observation_space).sensors
        for key, moments in named(normalizer.obs_rms).items() if normalizer and normalizer.norm_obs else ():
            if key not in sensors or sensors[key].shape != moments.mean.shape:
                raise ValueError(
                    "A wrapper outside VecNormalize changes the observations. SAC stores those that VecNormalize "
                    "was given, so put that wrapper inside VecNormalize."
                )

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        read_settings(SACSettings, self)
        self._check_against_env()
        if self.n_envs > 1 and pace_of(self.train_freq)[1]:
            raise ValueError("train_freq can count episodes only with one env")
        self.policy.set_training_mode(False)  # a module that was added since may be in another mode than the rest
        return super()._setup_learn(*args, **kwargs)

    def _start_episodes(self) -> None:
        self.learner.replay_buffer.store.close_running()  # or a sequence could join two episodes
        super()._start_episodes()

    def _step_locals(self, step: Transition) -> dict[str, Any]:
        steps, episodes = self._learner.steps_collected, self._learner.episodes_collected
        counts = {"num_collected_steps": steps, "num_collected_episodes": episodes}
        return counts | {"actions": step.env_actions, "buffer_actions": step.decision.actions}

    def _after_step(self, step: Transition, log_interval: int | None) -> None:
        normalizer, noise = self._vec_normalize_env, self.action_noise
        is_normalized = normalizer is not None and self.collector.feed.venv is self.env
        if is_normalized and not np.allclose(step.rewards, self._normalize_rewards(step.raw_rewards), rtol=1e-4):
            raise ValueError(
                "A wrapper outside VecNormalize changes the reward. SAC stores the reward that VecNormalize was given, "
                "so the change would be lost: put that wrapper inside VecNormalize."
            )
        if noise is not None and step.dones.any():
            rows = {"indices": np.flatnonzero(step.dones).tolist()} if isinstance(noise, VectorizedActionNoise) else {}
            noise.reset(**rows)
        super()._after_step(step, log_interval)

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        tuned = [] if self.ent_coef_optimizer is None else ["ent_coef_optimizer"]
        return ["policy", "actor.optimizer", "critic.optimizer", *tuned], ["log_ent_coef"]
