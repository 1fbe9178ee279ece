"""One provider's reward, step by step."""

from typing import Any

import numpy as np

from recall_rl.episodes.sequences import read_sequences
from recall_rl.episodes.store import EpisodeStore
from recall_rl.wrappers.rewards.networks import StepScorer, is_untrained, step_scorer, version_of
from recall_rl.wrappers.rewards.provider import RewardProvider, empty_states, traits_of
from recall_rl.wrappers.rewards.steps import Step, Stretches
from recall_rl.wrappers.rewards.training import Report, checked_rewards, context_of, score

# The mean that is subtracted follows about this many steps in all, and at least this many of each env.
MEAN_STEPS, MEAN_STEPS_EACH = 256, 32


class Signal:
    """Scores each step of a vector env as it comes, and keeps what that needs of the running episodes."""

    def __init__(self, provider: RewardProvider, n_envs: int) -> None:
        self.provider, self.state, self.total = provider, empty_states(provider, n_envs), np.zeros(n_envs)
        self.window_states: list[np.ndarray] = []  # before each window of the steps that are still to be learned from
        self.mean, self.count = 0.0, 0
        self._horizon = max(MEAN_STEPS // n_envs, MEAN_STEPS_EACH)
        self._context = 0 if self.state.size else context_of(provider)
        self._history = EpisodeStore((self._context + 1) * n_envs, n_envs)
        self._scorer: StepScorer | None = None
        self._version: object = None
        self._is_untrained = False

    def pay(self, step: Step, report: Report, centers: bool) -> np.ndarray:
        """[envs], times the provider's strength."""
        provider = self.provider
        if np.count_nonzero(step["starts"]):
            self.state[step["starts"]] = 0
        rewards = self._score(step)
        report.add_rewards(provider.name, [provider.strength * rewards], [step["starts"]], [step["done"]], self.total)
        if centers and traits_of(provider).is_centred:
            if self._is_untrained:  # its scale is not known yet, and the mean would take long to forget a wrong one
                return np.zeros_like(rewards)
            self.count = min(self.count + 1, self._horizon)
            self.mean += (sum(rewards.tolist()) / len(rewards) - self.mean) / self.count
            rewards = rewards - self.mean
        return provider.strength * rewards

    def state_dict(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("state", "total", "window_states", "mean", "count")}
        return own | ({"history": self._history.state_dict()} if len(self._history) else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """What `state` lacks stays as it is."""
        vars(self).update({name: state[name] for name in self.state_dict().keys() & state.keys() - {"history"}})
        if "history" in state and state["history"]["capacity"] == self._history.capacity:
            self._history.load_state_dict(state["history"])

    def _score(self, step: Step) -> np.ndarray:
        if (version := version_of(self.provider)) is not self._version:
            self._version, self._scorer = version, step_scorer(self.provider)
            self._is_untrained = is_untrained(self.provider)
        if self._scorer is not None:
            return checked_rewards(self.provider, self._scorer(step, self.state))
        if not self._context:
            return score(self.provider, Stretches([step]).batch, self.state)[:, 0]
        history = self._history
        seen = step["obs"], step["actions"], step["rewards"], step["reached"]
        handles = history.append(*seen, step["terminated"], step["truncated"], starts=step["starts"])
        lengths = history.lengths(handles)
        sizes = np.minimum(lengths, self._context + 1)
        batch = read_sequences(history, handles, lengths - sizes, sizes)
        return score(self.provider, batch)[np.arange(len(sizes)), sizes - 1]
