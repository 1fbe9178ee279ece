"""PPO's settings. Those before `KW_ONLY` are sb3-contrib's, in its order."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal

from pydantic import Field

from recall_rl.agents.learners.guidance import LossSettings
from recall_rl.base.arguments import check_window
from recall_rl.base.settings import Amount, Limit, Positive, Rate, Schedule, Share

Adaptable = Literal["n_steps", "batch_size", "sequence_length", "gamma", "learning_rate", "ent_coef", "barrier_ratio"]


@dataclass
class PPOSettings(LossSettings):
    learning_rate: Rate = 3e-4
    n_steps: Positive = 128
    batch_size: Positive | None = 128
    n_epochs: Positive = 10
    gamma: Share = 0.99
    gae_lambda: Share = 0.95
    clip_range: Rate = 0.2
    clip_range_vf: Annotated[float, Field(gt=0)] | Schedule | None = None
    normalize_advantage: bool = True
    ent_coef: Annotated[float, Field(allow_inf_nan=False)] | Schedule = 0.0
    vf_coef: Amount = 0.5
    max_grad_norm: Limit = 0.5
    use_sde: bool = False
    sde_sample_freq: int = -1
    target_kl: Limit | None = None
    _: KW_ONLY
    sequence_length: Positive | None = None
    adaptive: list[Adaptable] | None = None
    normalize_reward: bool = False
    adaptive_credit: bool = False
    novelty_bonus: Amount = 0.0
    barrier_ratio: Amount = 0.0
    focus_entropy: bool = False
    rollout_growth: Positive = 1
    center_values: bool = False
    framework: Literal["torch", "tensorflow"] = "torch"

    def __post_init__(self) -> None:
        if self.framework != "torch" and (self.reward_providers or self.cloning or self.loss_terms):
            raise ValueError('reward_providers, cloning and loss_terms need framework="torch"')
        if self.framework != "torch" and (
            self.adaptive_credit or self.barrier_ratio or self.focus_entropy or self.center_values
        ):
            raise ValueError('adaptive_credit, barrier_ratio, focus_entropy and center_values need framework="torch"')
        if "sequence_length" not in (self.adaptive or ()):  # or it is cut to fit
            check_window(self.sequence_length, self.batch_size)
