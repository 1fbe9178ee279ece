"""What guides a learner beside the task's reward: demonstrations, reward providers and a user's loss."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from pydantic import SkipValidation
from torch import nn

from recall_rl.agents.acting.actor import Actor, NetworkActor
from recall_rl.agents.acting.runners import Runner, runner_of
from recall_rl.agents.imitation import handover
from recall_rl.agents.imitation.cloner import Cloner
from recall_rl.agents.imitation.cloning import Cloning
from recall_rl.agents.kernels.obstacles import Obstacle
from recall_rl.agents.learners.adaptation import Adaptation
from recall_rl.agents.learners.loss_terms import LossTerms
from recall_rl.agents.learners.protocol import Context
from recall_rl.base.arrays import Arrays
from recall_rl.base.protocols import Stateful, Update
from recall_rl.base.settings import Amount
from recall_rl.base.transition import Transition
from recall_rl.wrappers.rewards.demonstrations import Demonstrations
from recall_rl.wrappers.rewards.provider import RewardProvider
from recall_rl.wrappers.rewards.steps import Step, step_of

Batch = TypeVar("Batch")
CLONED_SPREAD = 0.1  # of half an action's range: the most that PPO explores by, straight after `pretrain`


@dataclass(kw_only=True)
class GuidedSettings:
    reward_providers: SkipValidation[Sequence[RewardProvider] | None] = None
    extrinsic_strength: Amount = 1.0
    cloning: SkipValidation[Cloning | None] = None
    use_masking: bool = True
    use_kernels: bool = True
    bfloat16: bool = False  # whether the kernels may round the factors of large products, where the CPU gains by it


@dataclass(kw_only=True)
class LossSettings(GuidedSettings):
    loss_terms: Sequence[nn.Module] | None = None
    adaptive: list[Any] | None = None


class Imitation:
    """`settings.cloning`, beside any learner's own updates. It trains `parameters`, and without one does nothing."""

    def __init__(self, settings: GuidedSettings, context: Context, parameters: Iterable[torch.Tensor]) -> None:
        self._settings, self._context, self._cloner = settings, context, None
        if (cloning := settings.cloning) is not None:
            demos = Demonstrations(cloning.demos, context.observation_space, context.action_space)
            self._cloner = Cloner(demos, parameters, settings)
            cloning.demos = demos.buffer  # a copy, so what is saved is what was learned from

    def parts(self) -> dict[str, Stateful]:
        return {} if self._cloner is None else {"Optimizer:Cloning": self._cloner.optimizer}

    def follow(self, actor: Actor, steps: int, batch_size: int, learning_rate: float) -> dict[str, float]:
        """Call after the learner has taken so many gradient steps of its own. Returns figures for the log."""
        if self._cloner is None or self._settings.cloning is None:
            return {}
        context, rate = self._context, self._settings.cloning.share(self._context.steps) * learning_rate
        if rate <= 0:
            return {"cloning/learning_rate": rate}
        loss = self._cloner.teach(actor, [rate] * steps, batch_size, context.normalizer(), context.peers)
        return {"cloning/loss": loss, "cloning/learning_rate": rate}


class Weights(nn.Module):
    """What PPO and SAC ask of the module that holds their networks. SB3's policies have all of it."""

    optimizer: torch.optim.Optimizer
    set_training_mode: Callable[[bool], None]
    reset_noise: Callable[..., None]  # for gSDE
    value_net: nn.Linear  # PPO's
    features_extractor: nn.Module
    features_extractor_kwargs: dict[str, Any]
    actor: "Weights"  # SAC's
    critic: "Weights"


class GuidedLearner:
    """What PPO and SAC share. `heads` has a value head for each reward provider."""

    heads: Sequence[nn.Module] = ()
    own_loss: Callable[..., torch.Tensor] | None = None  # a user's, in place of `loss`

    def __init__(self, settings: LossSettings, context: Context, module: Weights) -> None:
        self.settings, self.context, self.module, self.n_updates = settings, context, module, 0
        self._logged: dict[str, float] = {}
        self.terms = LossTerms(settings.loss_terms, context.device, self.log_terms) if settings.loss_terms else None
        self._imitation = Imitation(settings, context, getattr(module, "actor", module).parameters())
        self.running: dict[str, Any] = {}
        self.adaptation = None if settings.adaptive is None else Adaptation(settings, context.n_envs)
        if self.adaptation is not None:
            self.running["episodes"] = np.zeros((3, context.n_envs))

    @property
    def actor(self) -> NetworkActor:
        return NetworkActor(self.module)

    def policy(self) -> Runner:
        return runner_of(self.module)

    def parts(self) -> dict[str, Stateful]:
        parts = self._imitation.parts() | ({"Module:Adaptation": self.adaptation} if self.adaptation else {})
        for provider, head in zip(self.settings.reward_providers or (), self.heads, strict=False):
            parts |= {f"Value:{provider.name}": head, f"Optimizer:Value:{provider.name}": vars(head)["optimizer"]}
        return parts if self.terms is None else parts | self.terms.parts()

    def pretrain(self, demos: Demonstrations, clone: Callable[..., None]) -> None:
        clone(self.actor, getattr(self.module, "actor", self.module))
        if isinstance(log_std := getattr(self.module, "log_std", None), nn.Parameter) and log_std.ndim == 1:
            widest = log_std.new_tensor(CLONED_SPREAD * self.actor.actions.radius).log()
            log_std.data.copy_(log_std.data.minimum(widest))  # Adam would need thousands of steps to get there
        handover.begin(self.module)

    def log_terms(self, **terms: torch.Tensor | float) -> None:
        self._logged |= {name: term.item() if torch.is_tensor(term) else term for name, term in terms.items()}

    def descend(self, update: Update[Batch], batch: Batch) -> dict[str, float]:
        """One gradient step's figures, with those that its loss has logged."""
        self._logged = {}
        return update(batch) | self._logged

    def _clone(self, steps: int, batch_size: int, learning_rate: float) -> dict[str, float]:
        return self._imitation.follow(self.actor, steps, batch_size, learning_rate) if self.settings.cloning else {}

    def _check_kernels(self) -> None:
        if not self.settings.use_kernels:
            raise Obstacle("use_kernels is False")
        if self.own_loss is not None:
            raise Obstacle("loss is overridden")


def noise_draws(step: int, every: int) -> range:
    """How often SB3 draws gSDE's noise before this step of a rollout. No checkpoint need then hold it."""
    return range((step == 0) + (every > 0 and step % every == 0))


def for_providers(step: Transition, actions: Arrays) -> Step:
    return step_of(step.raw_obs, step.starts, actions, step.raw_rewards, step.raw_final_obs, step.dones, step.truncated)


def means(history: dict[str, list[float]]) -> dict[str, float]:
    return {name: sum(values) / len(values) for name, values in history.items()}
