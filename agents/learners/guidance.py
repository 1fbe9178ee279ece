"""What PPO and SAC share: a network that users may edit, reward providers, cloning and a loss that may be replaced."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import SkipValidation
from torch import nn

from recall_rl.agents.acting.actor import NetworkActor
from recall_rl.agents.acting.runners import Runner, runner_of
from recall_rl.agents.imitation.cloner import Cloner
from recall_rl.agents.imitation.cloning import Cloning
from recall_rl.agents.learners.loss_terms import LossTerms
from recall_rl.agents.learners.protocol import Context
from recall_rl.base.arrays import Arrays
from recall_rl.base.protocols import Stateful
from recall_rl.base.settings import Amount
from recall_rl.base.transition import Transition
from recall_rl.wrappers.rewards.demonstrations import Demonstrations
from recall_rl.wrappers.rewards.provider import RewardProvider
from recall_rl.wrappers.rewards.steps import Step, step_of


@dataclass(kw_only=True)
class GuidedSettings:
    reward_providers: SkipValidation[Sequence[RewardProvider] | None] = None
    extrinsic_strength: Amount = 1.0
    cloning: SkipValidation[Cloning | None] = None
    use_masking: bool = True
    use_kernels: bool = True


@dataclass(kw_only=True)
class LossSettings(GuidedSettings):
    loss_terms: Sequence[nn.Module] | None = None


class GuidedLearner:
    """`module` holds the weights of the actor and the critics."""

    signals: Any = None  # the reward providers' part of the learner, if there are any
    own_loss: Callable[..., torch.Tensor] | None = None  # a user's, in place of `loss`

    def __init__(self, settings: Any, context: Context, module: Any) -> None:
        self.settings, self.context, self.module = settings, context, module
        self.cloner: Cloner | None = None
        self._logged: dict[str, float] = {}
        terms = getattr(settings, "loss_terms", None)
        self.terms = LossTerms(terms, context.device, self.log_terms) if terms else None
        if (cloning := settings.cloning) is not None:
            demos = Demonstrations(cloning.demos, context.observation_space, context.action_space)
            self.cloner = Cloner(demos, getattr(module, "actor", module).parameters(), settings)
            cloning.demos = demos.buffer  # a copy, so what is saved is what was learned from

    @property
    def actor(self) -> NetworkActor:
        return NetworkActor(self.module)

    @property
    def heads(self) -> list[Any]:
        """A value head for each reward provider."""
        return [] if self.signals is None else self.signals.heads

    def policy(self) -> Runner:
        return runner_of(self.module)

    def parts(self) -> dict[str, Stateful]:
        parts: dict[str, Stateful] = {} if self.cloner is None else {"Optimizer:Cloning": self.cloner.optimizer}
        for provider, head in zip(self.signals.providers if self.signals else (), self.heads, strict=True):
            parts |= {f"Value:{provider.name}": head, f"Optimizer:Value:{provider.name}": head.optimizer}
        return parts if self.terms is None else parts | self.terms.parts()

    def other_optimizers(self) -> list[torch.optim.Optimizer]:
        """Those that follow the learning rate, beside the network's."""
        return [*(head.optimizer for head in self.heads), *(self.terms.optimizers if self.terms else ())]

    def log_terms(self, **terms: torch.Tensor | float) -> None:
        self._logged |= {name: term.item() if torch.is_tensor(term) else term for name, term in terms.items()}

    def descend(self, update: Callable[[Any], dict[str, float]], batch: Any) -> dict[str, float]:
        """One gradient step's figures, with those that its loss has logged."""
        self._logged = {}
        return update(batch) | self._logged

    def _clone(self, gradient_steps: int, batch_size: int, learning_rate: float) -> dict[str, float]:
        """Call after as many gradient steps of the learner's own."""
        if self.cloner is None or self.settings.cloning is None:
            return {}
        context, rate = self.context, self.settings.cloning.share(self.context.steps) * learning_rate
        if rate <= 0:
            return {"cloning/learning_rate": rate}
        loss = self.cloner.teach(self.actor, [rate] * gradient_steps, batch_size, context.normalizer(), context.peers)
        return {"cloning/loss": loss, "cloning/learning_rate": rate}


def for_providers(step: Transition, actions: Arrays) -> Step:
    return step_of(step.raw_obs, step.starts, actions, step.raw_rewards, step.raw_final_obs, step.dones, step.truncated)


def means(history: dict[str, list[float]]) -> dict[str, float]:
    return {name: sum(values) / len(values) for name, values in history.items()}
