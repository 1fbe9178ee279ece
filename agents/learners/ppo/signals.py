"""Reward providers beside a PPO rollout."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from recall_rl.agents.learners.guidance import for_providers
from recall_rl.agents.learners.ppo.reward_scale import RewardScale
from recall_rl.agents.learners.ppo.rollout import Rollout
from recall_rl.base.arrays import map_arrays
from recall_rl.base.moments import moments_of
from recall_rl.base.protocols import Explorer
from recall_rl.base.transition import Transition
from recall_rl.wrappers.rewards.provider import RewardProvider, empty_states, traits_of
from recall_rl.wrappers.rewards.steps import Step, StepReader, Stretches
from recall_rl.wrappers.rewards.training import Report, joined, score, train_together
from recall_rl.wrappers.vector.privileged import PrivilegedReader

WINDOW = 32


class ValueHead(nn.Module):
    """One signal's value, read from what the policy's `value_net` reads. Stock loaders never meet it."""

    def __init__(self, width: int, device: torch.device) -> None:
        super().__init__()
        self.weight, self.bias = (nn.Parameter(torch.zeros(shape, device=device)) for shape in (width, 1))
        self.scale = RewardScale()
        self.optimizer = torch.optim.Adam(self.parameters(), eps=1e-5)

    def forward(self, latent: torch.Tensor) -> torch.Tensor:
        return latent @ self.weight + self.bias

    def values(self, latent: np.ndarray) -> np.ndarray:
        return latent @ self.weight.detach().cpu().numpy() + self.bias.item()


class RolloutSignals:
    """Records a rollout's raw steps. At its end, scores them, trains the providers and adds to the advantages."""

    def __init__(self, providers: Sequence[RewardProvider], rollout: Rollout, width: int, is_scaled: bool) -> None:
        """`width` is that of what the policy's `value_net` reads."""
        self.providers, self._is_scaled, count = list(providers), is_scaled, rollout.n_envs
        self.heads = [ValueHead(width, rollout.device) for _ in providers]
        self._reader, self.report = StepReader(rollout.observation_space, rollout.action_space), Report()
        # For each provider and env: its memory, the episode's return so far, and that return discounted.
        self.running = {
            one.name: {"state": empty_states(one, count), "total": np.zeros(count), "discounted": np.zeros(count)}
            for one in providers
        }
        self.begin()

    def begin(self) -> None:
        self._steps: list[Step] = []
        self._latents: list[np.ndarray] = []
        self._cut_short: list[tuple[int, np.ndarray, np.ndarray]] = []

    def record(self, step: Transition, explorer: Explorer, privileged: PrivilegedReader) -> None:
        if np.count_nonzero(rows := step.truncated):
            finals = map_arrays(lambda obs: obs[rows], step.final_obs)
            latent = explorer.critic_latent(finals, step.decision.state[rows], privileged.read_final(rows))
            self._cut_short.append((len(self._steps), rows, latent))
        self._latents.append(explorer.critic_latent(step.obs, step.state, privileged.latest))
        self._steps.append(for_providers(step, self._reader.actions(step.env_actions)))

    def abandon(self, rollout: Rollout) -> None:
        """Nothing is learned from a rollout that was stopped, but its episodes go on."""
        self._rewards(rollout, learn=False)
        self.begin()

    def finish(self, rollout: Rollout, last_latent: np.ndarray, dones: np.ndarray) -> None:
        """Once `rollout` has the advantages of the task's reward."""
        missing, targets = rollout.buffer_size - len(self._steps), []  # from a rollout that was cut
        latents = np.stack([*self._latents, *[last_latent] * (1 + missing)])
        for provider, head, rewards in zip(self.providers, self.heads, self._rewards(rollout, learn=True), strict=True):
            rewards = np.pad(rewards, [(0, missing), (0, 0)])
            if traits_of(provider).is_centred:
                rewards = (rewards - np.float32(moments_of(rollout.real(rewards), rollout.peers)[0])) * rollout.active
            if self._is_scaled:
                rewards = head.scale(rewards, rollout, self.running[provider.name]["discounted"], provider.gamma)
            for step, rows, latent in self._cut_short:
                rewards[step, rows] += provider.gamma * head.values(latent)
            values = head.values(latents)
            advantages = rollout.estimate_advantages(rewards, values, dones, provider.gamma)
            rollout.advantages = rollout.advantages + np.float32(provider.strength) * advantages
            targets.append([values[:-1], values[:-1] + advantages])
        rollout.signals = np.array(targets, np.float32).reshape(len(targets), 2, -1)
        self.begin()

    def _rewards(self, rollout: Rollout, learn: bool) -> list[np.ndarray]:
        """[steps, envs] from each provider."""
        steps, active = self._steps, rollout.active[: len(self._steps)]
        window = max(WINDOW, rollout.sequence_length or 0)
        parts = [slice(first, first + window) for first in range(0, len(steps), window)]
        cut = [Stretches(steps[part], active[part]) for part in parts]
        batch = joined([stretches.batch for stretches in cut])
        starts, dones = (np.array([step[field] for step in steps]) for field in ("starts", "done"))
        results = []
        for provider in self.providers:
            running, traits = self.running[provider.name], traits_of(provider)
            if learn and traits.learns_first:
                firsts = empty_states(provider, len(batch["mask"]))
                if traits.state_size:
                    firsts = _score(provider, cut, running["state"])[1]
                train_together(provider, batch, firsts, self.report, rollout.peers)
            rewards, firsts, running["state"] = _score(provider, cut, running["state"])
            if learn and not traits.learns_first:
                train_together(provider, batch, firsts, self.report, rollout.peers)
            self.report.add_rewards(provider.name, provider.strength * rewards, starts, dones, running["total"])
            results.append(rewards)
        return results


def _score(provider: RewardProvider, cut: list[Stretches], state: np.ndarray) -> tuple[np.ndarray, ...]:
    """Rewards [steps, envs], the provider's state before each row of `cut`, and each env's after the last step."""
    rewards, firsts = [], []
    for stretches in cut:
        firsts.append(stretches.first_states(state))
        advanced = firsts[-1].copy()
        rewards.append(stretches.by_step(score(provider, stretches.batch, advanced)))
        state = stretches.last_states(state, advanced)
    return np.concatenate(rewards), np.concatenate(firsts), state
