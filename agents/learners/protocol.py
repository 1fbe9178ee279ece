"""What a learner is, and what it is told of its run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from recall_rl.agents.acting.actor import Actor
from recall_rl.agents.acting.collector import Collector
from recall_rl.base.normalizer import Normalizer
from recall_rl.base.peers import ALONE, Peers
from recall_rl.base.protocols import Logger, Policy, Stateful
from recall_rl.base.transition import Transition


class _NoLogger:
    def record(self, key: str, value: object, exclude: object = None) -> None: ...


@dataclass(eq=False)
class Context:
    """The run that a learner is in. Whoever drives the learner keeps this up to date."""

    observation_space: spaces.Space
    action_space: spaces.Space
    n_envs: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    env: VecEnv | None = None  # None for a model that was loaded without one
    collector: Collector = field(default_factory=Collector)
    peers: Peers = ALONE
    logger: Logger = field(default_factory=_NoLogger)
    steps: int = 0  # of all the envs together
    total_steps: int = 0  # where this `learn` ends
    progress_remaining: float = 1.0  # of the whole run, from 1 to 0
    is_watched: bool = False  # whether a user's code runs between two steps, and may change anything
    normalizer: Callable[[], Normalizer | None] = lambda: None  # from raw observations to those that are acted on
    normalize_rewards: Callable[[np.ndarray], np.ndarray] = lambda rewards: rewards  # and the same for rewards
    set_learning_rate: Callable[[list[torch.optim.Optimizer]], None] = lambda _: None  # to the schedule's, now


class Learner(Protocol):
    """A plain object that owns its network, its store and its optimisers. It is built from `(settings, context)`.

    It may also have:

    - `decide(obs, state, masks) -> Decision`, to explore in another way than by sampling from `policy()`.
    - `begin()` and `end(is_complete)`, called around each stretch of steps between two updates.
    - `replay_buffer`, a `Stateful` with a `size()`, which is saved only on request.
    - `path`, a `ComputePath` that says what computes its updates.
    - `running`, a dict of what has a row for each env. It comes back only if the saved episodes carry on.
    - `policy_of(actor)`, a static method, if a copy of the actor can play faster than through `ActorPolicy`.
    - `preset(observation_space, action_space)`, a static method: settings for `make`, `steps` and `n_envs`.
    - `pretrain(demos, clone)`, to do more than `clone(self.actor)`, which teaches any `Actor` the demonstrations.
    - `keeps_near_demos = True`, if after `pretrain` it needs no cloning to stay near them.
    - `shares_updates = True`, if all that it learns goes through `context.peers`, so that workers can train it.
    """

    Settings: ClassVar[type]  # a dataclass with defaults. Constructors, configs and checkpoints read its fields.

    @property
    def actor(self) -> Actor:
        """A torch module. It is all that `Agent`, export and cloning see."""

    def policy(self) -> Policy:
        """What acts while it trains. `ActorPolicy(self.actor)` will do."""

    def observe(self, step: Transition) -> bool:
        """Keep a step, and say whether an update is due. A row that `starts` with no `done` before it was reset."""

    def update(self) -> dict[str, float]:
        """Learn, and return figures for the log."""

    def parts(self) -> dict[str, Stateful]:
        """By name, all that learns or counts beside the actor. Checkpoints store these."""
