"""Adversarial imitation (Ho and Ermon, 2016), with an optional memory and variational bottleneck."""

from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.functional import softplus

from recall_rl.base.arguments import check_finite, check_flag, check_integer
from recall_rl.episodes.demos.read import Demos, as_buffer
from recall_rl.wrappers.rewards.demonstrations import LONGEST_HISTORY, Demonstrations
from recall_rl.wrappers.rewards.gru import run_gru, step_gru
from recall_rl.wrappers.rewards.networks import (
    FeatureExtractor,
    NeuralProvider,
    Standardizer,
    Steps,
    StepScorer,
    Trainable,
    as_numpy,
    in_numpy,
    mlp,
)
from recall_rl.wrappers.rewards.provider import Batch, Traits
from recall_rl.wrappers.rewards.steps import Step

WINDOW = 32  # with a memory, the expert's steps come this many at a time
# The bottleneck's width, the information in nats that it lets through, and how fast its weight adapts.
LATENT_SIZE, INFORMATION_LIMIT, BETA_RATE = 32, 0.5, 5e-4
BASELINE_RATE = 0.25


class Discriminator(Trainable):
    """The log-odds that a step is the expert's."""

    baseline: torch.Tensor  # their recent mean over the policy's steps
    beta: torch.Tensor

    def __init__(self, width: int, hidden_size: int, memory_size: int | None, use_vail: bool) -> None:
        super().__init__()
        self.memory = nn.GRU(width, memory_size, batch_first=True) if memory_size else None
        self.body = mlp(width + (memory_size or 0), hidden_size, hidden_size).append(nn.ReLU())
        self.latent = nn.Linear(hidden_size, LATENT_SIZE) if use_vail else None
        self.head = nn.Linear(LATENT_SIZE if use_vail else hidden_size, 1)
        self.register_buffer("baseline", torch.zeros(()))
        if use_vail:
            self.log_sigma = nn.Parameter(torch.zeros(LATENT_SIZE))
            self.register_buffer("beta", torch.zeros(()))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        hidden = self.body(inputs)
        return self.head(hidden if self.latent is None else self.latent(hidden))[:, 0]

    def with_noise(self, inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Log-odds through the noisy bottleneck, and the mean information that passed it."""
        assert self.latent is not None
        mean, sigma = self.latent(self.body(inputs)), self.log_sigma.exp()
        divergence = (mean.square() + sigma.square() - 2 * self.log_sigma - 1).sum(dim=1).mean() / 2
        return self.head(mean + sigma * torch.randn_like(mean))[:, 0], divergence


class GAIL(NeuralProvider):
    """Pays for steps that a discriminator takes for the expert's.

    The reward is the discriminator's log-odds less their mean over the policy's recent steps, so a step is worth
    nothing in itself. Whether it ends the episode is one of the discriminator's inputs.

    :param demos: An EpisodeBuffer, or a path that `read_demos` takes.
    :param use_actions: Judge an observation with its action. With False, judge it with the next observation.
    :param use_vail: Pass the discriminator through a noisy bottleneck, which steadies it.
    :param gradient_penalty_weight: Of the penalty on slopes of the log-odds above 1.
    :param memory_size: The width of a memory through which the discriminator sees the episode so far.
    :param hidden_size: The width of its layers.
    """

    _traits = Traits(is_centred=True, learns_first=True, has_baseline=True)

    def __init__(
        self,
        demos: Demos,
        strength: float = 1.0,
        gamma: float = 0.99,
        learning_rate: float = 3e-4,
        name: str | None = None,
        *,
        use_actions: bool = True,
        use_vail: bool = False,
        gradient_penalty_weight: float = 10.0,
        memory_size: int | None = None,
        hidden_size: int = 128,
    ) -> None:
        super().__init__(strength, gamma, learning_rate, name, hidden_size=hidden_size)
        self.use_actions, self.use_vail = check_flag("use_actions", use_actions), check_flag("use_vail", use_vail)
        self.gradient_penalty_weight = check_finite("gradient_penalty_weight", gradient_penalty_weight, 0)
        self.memory_size = None if memory_size is None else check_integer("memory_size", memory_size, 1)
        self._traits = self._traits._replace(state_size=self.memory_size or 0)
        self.demos = as_buffer(demos)  # at once, so that a bad file is reported early

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        return config | {"demos": self.demos} if "demos" in config else config

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> np.ndarray:
        steps = self._steps(batch)
        inputs = self._inputs(batch, steps, learn=False)
        if self.memory_size and "state" in batch:
            lengths = steps.mask.sum(axis=1)
            last = inputs[self._tensor(lengths.cumsum()[lengths > 0] - 1), -self.memory_size :]
            batch["state"][lengths > 0] = as_numpy(last)
        return steps.spread(self._module(inputs) - self._module.baseline)

    @torch.enable_grad()
    def update(self, batch: Batch) -> dict[str, float]:
        module, policy = self._module, self._inputs(batch, self._steps(batch), learn=True)
        expert = self._expert_inputs(len(policy))
        both = torch.cat([policy, expert])
        statistics: dict[str, float] = {}
        logits, divergence = module.with_noise(both) if self.use_vail else (module(both), None)
        of_policy, of_expert = logits.split([len(policy), len(expert)])
        loss = total = softplus(of_policy).mean() + softplus(-of_expert).mean()
        if divergence is not None:
            total = total + module.beta.item() * (divergence - INFORMATION_LIMIT)
            module.beta.add_(BETA_RATE * (divergence.item() - INFORMATION_LIMIT)).clamp_(min=0)
            statistics |= {"kl_loss": divergence.item(), "beta": module.beta.item()}
        penalty = self._penalty(policy, expert) if self.gradient_penalty_weight else loss.new_zeros(())
        module.descend(total + self.gradient_penalty_weight * penalty, self.learning_rate, self.name)
        with torch.no_grad():
            module.baseline.lerp_(module(policy).mean(), BASELINE_RATE)
        return statistics | {
            "discriminator_loss": loss.item(),
            "gradient_penalty": penalty.item(),
            "expert_estimate": of_expert.sigmoid().mean().item(),
            "policy_estimate": of_policy.sigmoid().mean().item(),
        }

    def _build(self) -> Trainable:
        self._expert = Demonstrations(self.demos, self._observations.space, self._actions.space)
        self.demos = self._expert.buffer  # what is saved is what was learned from, whatever becomes of the user's
        senses = FeatureExtractor(self._observations)
        width = senses.width + (self._actions.encoded_size if self.use_actions else senses.width) + 1
        module = Discriminator(width, self.hidden_size, self.memory_size, self.use_vail)
        module.standardize, module.senses = Standardizer(self._observations), senses
        return module

    def _step_scorer(self) -> StepScorer:
        module = self._module
        standardize, baseline = module.standardize.in_numpy(), module.baseline.item()
        judge = in_numpy(*filter(None, [module.body, module.latent, module.head]))
        weights = [as_numpy(weight) for weight in module.memory.parameters()] if module.memory else []

        def score(step: Step, state: np.ndarray) -> np.ndarray:
            taken = self._encoded(step) if self.use_actions else standardize(step["reached"])
            inputs = np.concatenate([standardize(step["obs"]), taken, step["terminated"][:, None]], axis=1)
            if weights:
                state[:] = step_gru(inputs.dot(weights[0].T) + weights[2], state, weights[1], weights[3])[0]
                inputs = np.concatenate([inputs, state], axis=1)
            return judge(inputs)[:, 0] - baseline

        return score

    def _inputs(self, batch: Batch, steps: Steps, learn: bool) -> torch.Tensor:
        """For each step: its observation, its action or outcome, whether it terminated, and any memory after it."""
        module, before = self._module, self._tensor(steps.before)
        seen = module.senses(module.standardize(steps.obs, learn))
        taken = self._tensor(self._actions.encode(steps.actions)) if self.use_actions else seen[before + 1]
        ends = self._tensor(as_numpy(batch["terminated"])[steps.mask].astype(np.float32))
        inputs = torch.cat([seen[before], taken, ends[:, None]], dim=1)
        if module.memory is None:
            return inputs
        mask = self._tensor(steps.mask)
        padded = inputs.new_zeros(*mask.shape, inputs.shape[1]).index_put((mask,), inputs)
        state = self._tensor(batch["state"]) if "state" in batch else inputs.new_zeros(len(mask), self.memory_size or 0)
        memory = run_gru(module.memory, padded, state)
        return torch.cat([inputs, memory[mask]], dim=1)

    def _expert_inputs(self, count: int) -> torch.Tensor:
        """About `count` steps, each as likely as any other whatever its episode's length."""
        episodes, starts, sizes = self._expert.draw(WINDOW if self.memory_size else 1, count)
        history = np.minimum(starts, LONGEST_HISTORY if self.memory_size else 0)
        batch = self._expert.read(episodes, starts - history, history + sizes)
        steps = self._steps(batch)
        judged = np.arange(steps.mask.shape[1]) >= history[:, None]
        return self._inputs(batch, steps, learn=True)[self._tensor(judged[steps.mask])]

    def _penalty(self, policy: torch.Tensor, expert: torch.Tensor) -> torch.Tensor:
        """On points between the two. One-sided, so that it can be flat once the policy matches the expert."""
        partners = expert[torch.randint(len(expert), (len(policy),), device=self.device)]
        between = policy.lerp(partners, torch.rand(len(policy), 1, device=self.device)).detach().requires_grad_()
        (slopes,) = torch.autograd.grad(self._module(between).sum(), between, create_graph=True)
        return ((slopes.square().sum(dim=1) + 1e-12).sqrt() - 1).relu().square().mean()
