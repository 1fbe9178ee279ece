"""SAC's settings. Those before `KW_ONLY` are SB3's, in its order."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, SkipValidation

from recall_rl.agents.learners.guidance import LossSettings
from recall_rl.base.arguments import check_integer, check_window
from recall_rl.base.settings import Count, Limit, Positive, Rate, Share


@dataclass
class SACSettings(LossSettings):
    learning_rate: Rate = 3e-4
    buffer_size: Positive = 1_000_000
    learning_starts: Limit = 100
    batch_size: Positive = 256
    tau: Share = 0.005
    gamma: Share = 0.99
    train_freq: SkipValidation[int | tuple[int, str]] = 1
    gradient_steps: Annotated[int, Field(ge=-1)] = 1
    action_noise: SkipValidation[Callable[[], np.ndarray] | None] = None
    replay_buffer_class: SkipValidation[type | None] = None
    replay_buffer_kwargs: dict[str, Any] | None = None
    optimize_memory_usage: bool = False
    n_steps: Positive = 1
    ent_coef: SkipValidation[str | float] = "auto"
    target_update_interval: Positive = 1
    target_entropy: SkipValidation[str | float] = "auto"
    use_sde: bool = False
    sde_sample_freq: int = -1
    use_sde_at_warmup: bool = False
    _: KW_ONLY
    sequence_length: Positive | None = None
    adaptive: list[Literal["sequence_length", "gamma"]] | None = None
    burn_in: Count | None = None
    core_learning_rate: Rate | None = None
    normalize_reward: bool = False

    def __post_init__(self) -> None:
        check_integer("train_freq", pace_of(self.train_freq)[0], 1)
        if "sequence_length" not in (self.adaptive or ()):  # or it is cut to fit
            check_window(self.sequence_length, self.batch_size)


def pace_of(train_freq: int | tuple[int, object]) -> tuple[int, bool]:
    """How many steps of each env lie between two updates, and whether it is episodes that are counted instead."""
    count, unit = train_freq if isinstance(train_freq, tuple) else (train_freq, "step")
    return count, getattr(unit, "value", unit) == "episode"
