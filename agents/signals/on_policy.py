"""Reward providers beside a PPO rollout."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from recall_rl.agents.ppo.reward_scale import RewardScale
from recall_rl.agents.ppo.rollout import Rollout, estimate_advantages
from recall_rl.base.arrays import Arrays
from recall_rl.wrappers.originals import originals, unnormalized
from recall_rl.wrappers.rewards.networks import shapes_of
from recall_rl.wrappers.rewards.panel import Report, joined, score, train
from recall_rl.wrappers.rewards.tape import Step, StepReader, Windows

if TYPE_CHECKING:
    from recall_rl.agents.ppo.algorithm import RecurrentPPO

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

    def __init__(self, model: "RecurrentPPO") -> None:
        self.providers = list(model.reward_providers)
        width = getattr(model.policy.value_net, "in_features", model.policy.mlp_extractor.latent_dim_vf)
        self.heads = [ValueHead(width, model.device) for _ in self.providers]
        self._reader, self._report = StepReader(model.observation_space, model.action_space), Report()
        # For each provider and env: its memory, the episode's return so far, and that return discounted.
        model._last_signals = {
            one.name: {
                "state": np.zeros((model.n_envs, one._state_size), np.float32),
                "total": np.zeros(model.n_envs),
                "discounted": np.zeros(model.n_envs),
            }
            for one in self.providers
        }
        self._fresh, self._shapes = model._last_signals, shapes_of(model.observation_space)
        self._checked: tuple[Any, bool] | None = None
        self.begin()

    def get_modules(self) -> dict[str, Any]:
        modules: dict[str, Any] = {}
        for provider, head in zip(self.providers, self.heads, strict=True):
            modules |= {f"Value:{provider.name}": head, f"Optimizer:Value:{provider.name}": head.optimizer}
        return modules

    def begin(self) -> None:
        self._steps: list[Step] = []
        self._latents: list[np.ndarray] = []
        self._cut_short: list[tuple[int, list[int], np.ndarray]] = []

    def step(self, model: "RecurrentPPO", runner: Any, state: np.ndarray, env_actions: Any) -> tuple[Any, ...]:
        """The feed's step, recorded as it was before VecNormalize."""
        scaler, reader = model._vec_normalize_env, self._reader
        # Frames stacked outside VecNormalize have no original, so providers then see what the policy sees.
        normalizer = scaler if scaler is not None and self._keeps_shapes(scaler) else None
        last_obs: Any = model._last_obs
        latent = runner.critic_latent(last_obs, state)
        obs = reader.observations(unnormalized(normalizer, last_obs, model._last_original_obs))
        actions = reader.actions(env_actions)
        with originals(normalizer) as seen:
            result = new_obs, rewards, dones, infos = model._feed.step(env_actions, model.num_timesteps + model.n_envs)
        if scaler is not None:
            model._last_original_obs, rewards = scaler.get_original_obs(), scaler.get_original_reward()
        if normalizer is not None:
            new_obs = unnormalized(normalizer, new_obs, model._last_original_obs)
            finals, infos = iter(seen[1:]), list(infos)
            for row in np.flatnonzero(dones):
                if (final := infos[row].get("terminal_observation")) is not None:
                    infos[row] = infos[row] | {"terminal_observation": unnormalized(normalizer, final, next(finals))}
        starts: Any = model._last_episode_starts
        self._steps.append(reader.step(obs, starts, actions, (new_obs, rewards, dones, infos)))
        self._latents.append(latent)
        return result

    def note_time_limits(self, runner: Any, rows: list[int], finals: Arrays, state: np.ndarray) -> None:
        self._cut_short.append((len(self._steps) - 1, rows, runner.critic_latent(finals, state)))

    def abandon(self, model: "RecurrentPPO") -> None:
        """Nothing is learned from a rollout that was stopped, but its episodes go on."""
        self._rewards(model, learn=False)
        self.begin()

    def finish(self, model: "RecurrentPPO", rollout: Rollout) -> None:
        """Once `rollout` has the advantages of the task's reward."""
        starts = rollout.episode_starts
        dones: Any = model._last_episode_starts
        latents = np.stack([*self._latents, model._runner().critic_latent(model._last_obs, model._fresh_state())])
        targets = []
        for provider, head, rewards in zip(self.providers, self.heads, self._rewards(model, learn=True), strict=True):
            if provider._is_centred:
                rewards = rewards - rewards.mean()
            if model.normalize_reward:
                rewards = head.scale(rewards, starts, model._last_signals[provider.name]["discounted"], provider.gamma)
            for step, rows, latent in self._cut_short:
                rewards[step, rows] += provider.gamma * head.values(latent)
            values = head.values(latents)
            advantages = estimate_advantages(rewards, values, starts, dones, provider.gamma, rollout.gae_lambda)
            rollout.advantages = rollout.advantages + np.float32(provider.strength) * advantages
            targets.append([values[:-1], values[:-1] + advantages])
        rollout.signals = np.array(targets, np.float32).reshape(len(targets), 2, -1)
        self._report.write(model.logger)
        self.begin()

    def _keeps_shapes(self, normalizer: Any) -> bool:
        if self._checked is None or self._checked[0] is not normalizer:
            self._checked = normalizer, shapes_of(normalizer.observation_space) == self._shapes
        return self._checked[1]

    def _rewards(self, model: "RecurrentPPO", learn: bool) -> list[np.ndarray]:
        """[steps, envs] from each provider."""
        steps, window = self._steps, max(WINDOW, model.sequence_length or 0)
        cut = [Windows(steps[first : first + window]) for first in range(0, len(steps), window)]
        batch = joined([windows.batch for windows in cut])
        starts, dones = (np.array([step[field] for step in steps]) for field in ("starts", "done"))
        results = []
        for provider in self.providers:
            # A checkpoint from before this provider was added has nothing for it.
            running = model._last_signals.setdefault(provider.name, self._fresh[provider.name])
            if learn and provider._learns_first:
                if provider._state_size:
                    firsts = _score(provider, cut, running["state"])[1]
                else:
                    firsts = np.zeros((len(batch["mask"]), 0), np.float32)
                train(provider, batch, firsts, self._report)
            rewards, firsts, running["state"] = _score(provider, cut, running["state"])
            if learn and not provider._learns_first:
                train(provider, batch, firsts, self._report)
            self._report.add_rewards(provider.name, provider.strength * rewards, starts, dones, running["total"])
            results.append(rewards)
        return results


def _score(provider: Any, cut: list[Windows], state: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rewards [steps, envs], the provider's state before each row of `cut`, and each env's after the last step."""
    rewards, firsts = [], []
    for windows in cut:
        firsts.append(windows.first_states(state))
        state = firsts[-1].copy()
        rewards.append(windows.by_step(score(provider, windows.batch, state)))
        state = state[windows.is_last]
    return np.concatenate(rewards), np.concatenate(firsts), state
