"""The predictive learner's settings."""

from dataclasses import dataclass

from pydantic import SkipValidation

from recall_rl.agents.cores.core import Core
from recall_rl.agents.learners.guidance import GuidedSettings
from recall_rl.base.settings import Amount, Count, Flag, Positive, Share


@dataclass(kw_only=True)
class PredictiveSettings(GuidedSettings):
    learning_rate: Amount = 1.2e-3  # of the critics. Every rate falls as the run goes on.
    actor_learning_rate: Amount = 1e-3
    memory_learning_rate: Amount = 3e-3
    buffer_size: Positive = 100_000
    learning_starts: Count = 1_000
    batch_size: Positive = 128
    updates_per_step: Amount = 1.0  # of the critics
    memory_updates_per_step: Amount = 0.2
    gamma: Share | None = None  # None follows the run
    n_steps: Positive = 3
    tau: Share = 0.045  # for each env step
    width: Positive = 128
    core: SkipValidation[str | type[Core]] = "dual"
    memory_size: Positive = 128
    memory_horizon: Positive | None = None  # a hint: how many steps may lie between a cause and its effect
    previous_step: Flag = True  # whether the memory reads the last action, and how the observation has changed
    slots: bool | dict[str, int | list[int]] = False  # as for MemoryPolicy
    novelty: Flag = False  # whether rare observations pay, until the task has done so a few times
    hindsight: Flag = True  # where the env has goals and `compute_reward`
