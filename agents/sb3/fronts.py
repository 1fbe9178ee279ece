"""The front of a learner that has no counterpart in SB3, and the way from a name or a class to a front."""

import os
from dataclasses import KW_ONLY, dataclass
from functools import cache
from pkgutil import resolve_name
from typing import Self

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback

from recall_rl.agents.acting.actor import ActorPolicy
from recall_rl.agents.acting.agent import Agent
from recall_rl.agents.acting.collector import Collector
from recall_rl.agents.acting.snapshot import frozen_copy, plays_sampled, requires_masks
from recall_rl.agents.learners import protocol
from recall_rl.agents.learners.registry import LEARNERS
from recall_rl.agents.sb3 import guidance
from recall_rl.agents.sb3.checkpoints.carried import normalizer_of
from recall_rl.agents.sb3.checkpoints.modules import policy_notes
from recall_rl.agents.sb3.front import Front
from recall_rl.base.arguments import unknown_name


@dataclass
class _Arguments:
    env: GymEnv | str | None = None
    _: KW_ONLY
    seed: int | None = None
    device: torch.device | str = "auto"
    verbose: int = 0
    tensorboard_log: str | None = None
    stats_window_size: int = 100
    init_path: str | os.PathLike[str] | None = None
    _init_setup_model: bool = True


@dataclass(eq=False, repr=False)
class LearnerFront(Front[protocol.Learner], _Arguments):  # type: ignore[misc]
    """`policy` is the learner's actor. To name one, derive a dataclass from this and the settings, with `Learner`."""

    def __post_init__(self) -> None:
        self._construct(BaseAlgorithm.__init__, learning_rate=0.0)

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """As in SB3. `log_interval` counts episodes."""
        name = tb_log_name or type(self).__name__
        total, callback = self._setup_learn(total_timesteps, callback, reset_num_timesteps, name, progress_bar)
        self._update_current_progress_remaining(self.num_timesteps, max(total, 1))
        callback.on_training_start({"self": self, "total_timesteps": total, "log_interval": log_interval}, {})
        while self.num_timesteps < total:
            self._sync()
            _, is_due, goes_on = self._collect(callback, {"log_interval": log_interval}, until=total)
            if not goes_on:
                break
            if is_due:
                self.train()
        callback.on_training_end()
        return self

    def train(self) -> None:
        figures = self.learner.update()
        self._n_updates += bool(figures)
        self._log(figures)

    def agent(self) -> Agent:
        policy = getattr(self.Learner, "policy_of", ActorPolicy)(frozen_copy(self.policy))
        return Agent(policy, normalizer_of(self), requires_masks(self.policy), plays_sampled(self.policy))

    def dump_logs(self) -> None:
        self.logger.record("time/episodes", self._episode_num, exclude="tensorboard")
        OnPolicyAlgorithm.dump_logs(self)  # type: ignore[arg-type]

    def _build_learner(self) -> protocol.Learner:
        guidance.prepare(self, self._settings)
        learner = self.Learner(self._settings, self._context)
        self.policy, self.replay_buffer = learner.actor, getattr(learner, "replay_buffer", None)
        if self._kept_policy is not None:
            vars(self.policy).update(policy_notes(vars(self._kept_policy)))
        self.collector = Collector(self.n_envs, learner.policy().state_size)
        return learner


def front_of(algo: str | type) -> type[Front]:
    """For a name in the registry, a learner's class, a front, or a user's subclass of either."""
    found = resolve_name(LEARNERS[algo]) if isinstance(algo, str) and algo in LEARNERS else algo
    if isinstance(found, type) and issubclass(found, Front):
        return found
    if isinstance(found, type) and hasattr(found, "Settings"):
        return _front_around(found)
    raise ValueError(unknown_name("algo", getattr(algo, "__name__", algo), LEARNERS))


def name_of(algo: str | type) -> str | None:
    """The registry's name for anything that `front_of` takes. A subclass has its parent's."""
    front, names = front_of(algo), {path: name for name, path in LEARNERS.items()}
    paths = (f"{one.__module__}:{one.__qualname__}" for one in (*front.__mro__, *front.Learner.__mro__))
    return next((names[path] for path in paths if path in names), None)


@cache
def _front_around(learner: type[protocol.Learner]) -> type[Front]:
    """It goes by the learner's name, which is how a checkpoint finds it again."""
    members = {"Learner": learner, "__module__": learner.__module__, "__qualname__": learner.__qualname__}
    return dataclass(eq=False, repr=False)(type(learner.__name__, (LearnerFront, learner.Settings), members))
