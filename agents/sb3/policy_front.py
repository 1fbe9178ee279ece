"""What RecurrentPPO and RecurrentSAC add to a front: an SB3 policy that holds the weights, and a `loss` to override."""

import inspect
import os
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv

from recall_rl.agents.acting.agent import Agent
from recall_rl.agents.acting.collector import Collector
from recall_rl.agents.acting.runners import choose_anew, network_of
from recall_rl.agents.learners.sac.learner import SAC
from recall_rl.agents.networks.network import is_overridden
from recall_rl.agents.sb3 import guidance
from recall_rl.agents.sb3.checkpoints import carried
from recall_rl.agents.sb3.front import Front
from recall_rl.agents.sb3.own_forward import ContribPPO, runner_for
from recall_rl.agents.sb3.predict import snapshot
from recall_rl.base.arguments import unknown_name
from recall_rl.base.protocols import ComputePath, Policy
from recall_rl.base.spaces.actions import ActionSpec


@dataclass
class FirstArguments:
    """SB3's constructors take these, then the algorithm's settings, and then `LastArguments`."""

    policy: str | type[BasePolicy]
    env: GymEnv | str | None


@dataclass
class LastArguments:
    stats_window_size: int = 100
    tensorboard_log: str | None = None
    policy_kwargs: dict[str, Any] | None = None
    verbose: int = 0
    seed: int | None = None
    device: torch.device | str = "auto"
    _init_setup_model: bool = True
    _: KW_ONLY
    init_path: str | os.PathLike[str] | None = None


Kind = TypeVar("Kind", bound=ContribPPO | SAC)


class Advice(Protocol):
    """Hears how long a run is and how fast it goes, and may say that another learner would suit it."""

    def note_budget(self, steps: float) -> None: ...
    def note_step(self, size: int) -> None: ...


class PolicyFront(Front[Kind]):
    use_kernels: bool
    adaptive: list[Any] | None
    advice: Advice | None = None  # `make` gives PPO one

    def agent(self) -> Agent:
        """A copy of the policy as it is now, which keeps its own memory and takes raw observations."""
        return snapshot(self.policy, carried.normalizer_of(self))

    def compute_path(self) -> ComputePath:
        self._look_again()
        return self.learner.make_update().path

    def log_terms(self, **terms: torch.Tensor | float) -> None:
        """Call in `loss`, to log numbers under "train/". Each is averaged over the gradient steps of an update."""
        self._learner.log_terms(**terms)

    def _runner(self) -> Policy:
        return runner_for(self.policy)

    def _get_policy_from_name(self, policy_name: str) -> type[BasePolicy]:
        if policy_name not in self.policy_aliases:
            raise ValueError(unknown_name("policy", policy_name, self.policy_aliases))
        return self.policy_aliases[policy_name]

    def _build_policy(self, policy_class: Callable[..., BasePolicy], **options: Any) -> None:
        if self.use_sde and ActionSpec(self.action_space).branches:
            raise ValueError("generalized State-Dependent Exploration (gSDE) can only be used with continuous actions.")
        spaces = self.observation_space, self.action_space
        self.policy = self._kept_policy or policy_class(*spaces, self.lr_schedule, **options).to(self.device)
        choose_anew(self.policy, self.use_kernels)
        self.collector = Collector(self.n_envs, network_of(self.policy).layout.joint_size)
        guidance.prepare(self, self._settings)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        self._look_again()
        total, callback = super()._setup_learn(*args, **kwargs)
        if self.advice is not None:
            self.advice.note_budget(self.schedule_end or total)
        return total, callback

    def _adapt(self) -> None:
        """Before a stretch of steps. The model's attributes then show the settings that it has."""
        if (learner := self.learner).adaptation is None:
            return
        rate = learner.adaptation.chosen.get("learning_rate")
        if rate == self.learning_rate != self.lr_schedule(1):  # SB3's users change it there too
            self.learning_rate = vars(learner.settings)["learning_rate"] = self.lr_schedule
        vars(self).update(learner.adapted())
        if rate is not None or "learning_rate" in learner.adaptation.chosen:
            self._setup_lr_schedule()

    def _look_again(self) -> None:
        """Forget every choice between kernels and torch, since a user may have changed anything."""
        choose_anew(self.policy, self.use_kernels)
        vars(self._learner).update(current_update=None, own_loss=self._own_loss())

    def _own_loss(self) -> Callable[..., torch.Tensor] | None:
        """A script may keep a number or a torch criterion in `self.loss`, which is no override."""
        loss = vars(self).get("loss")
        if not (inspect.isroutine(loss) or isinstance(loss, partial)):
            loss = type(self).loss.__get__(self)  # type: ignore[attr-defined]
        return loss if is_overridden(loss) else None
