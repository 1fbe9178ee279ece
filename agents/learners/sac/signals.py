"""Reward providers beside SAC's replay buffer."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import nn

from recall_rl.agents.learners.guidance import for_providers
from recall_rl.agents.learners.sac.sampling import Batch, Windows
from recall_rl.base.arrays import map_arrays
from recall_rl.base.protocols import Logger
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.transition import Transition
from recall_rl.episodes.sequences import read_sequences
from recall_rl.episodes.store import EpisodeStore
from recall_rl.wrappers.rewards.demonstrations import LONGEST_HISTORY
from recall_rl.wrappers.rewards.provider import RewardProvider, empty_states, traits_of
from recall_rl.wrappers.rewards.steps import Step, Stretches
from recall_rl.wrappers.rewards.training import Report, score

UPDATE_INTERVAL = 4  # SAC's gradient steps for each of a provider's
MEAN_RATE = 0.05
# Steps are scored for the log when an episode ends, or else after this many.
LOGGED_STEPS = 64


class QHead(nn.Module):
    """One signal's action values, read from each critic's last hidden layer. Stock loaders never meet it."""

    mean_reward: torch.Tensor

    def __init__(self, networks: Sequence[nn.Sequential]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(deepcopy(network[-1]) for network in networks)
        for tensor in self.layers.parameters():
            nn.init.zeros_(tensor)
        self.targets = deepcopy(self.layers).requires_grad_(False)
        self.register_buffer("mean_reward", torch.zeros(()))
        self.optimizer = torch.optim.Adam(self.layers.parameters())


class ReplaySignals:
    """Scores each sampled batch with the providers as they are now, and trains them on it."""

    def __init__(
        self, providers: Sequence[RewardProvider], networks: Sequence[nn.Sequential], actions: ActionSpec, n_envs: int
    ) -> None:
        self.providers, self.heads = list(providers), [QHead(networks) for _ in providers]
        self._actions, self._report = actions, Report()
        # These serve the log alone, so a resumed run need not have them.
        self._steps: list[tuple[Step, np.ndarray]] = []
        self._states = [empty_states(provider, n_envs) for provider in providers]
        self._totals = np.zeros((len(providers), n_envs))

    def watch(self, step: Transition, logger: Logger) -> None:
        """Keep count of each signal's return."""
        self._steps.append((for_providers(step, self._actions.to_arrays(step.decision.actions)), step.active))
        if len(self._steps) < LOGGED_STEPS and not np.count_nonzero(step.dones):
            return
        (steps, active), self._steps = zip(*self._steps, strict=True), []
        stretches = Stretches(list(steps), np.array(active))
        starts, dones = (np.array([one[field] for one in steps]) for field in ("starts", "done"))
        for index, provider in enumerate(self.providers):
            state = stretches.first_states(self._states[index])
            scores = provider.strength * stretches.by_step(score(provider, stretches.batch, state))
            self._report.add_rewards(provider.name, scores, starts, dones, self._totals[index])
            self._states[index] = stretches.last_states(self._states[index], state)
        self._report.write(logger)

    def rewards(self, store: EpisodeStore, windows: Windows, batch: Batch, n_updates: int) -> np.ndarray:
        """[providers, steps, n_steps], as `batch.rewards`, and each times its strength."""
        n_steps = batch.rewards.shape[1]
        sizes = np.minimum(windows.ends + n_steps - 1, windows.lengths) - windows.starts
        sequences = self._read(store, windows.handles, windows.starts, sizes)
        ahead = np.minimum(np.arange(n_steps), batch.horizons[:, None] - 1)
        places = batch.windows[:, None], batch.offsets[:, None] + ahead
        results = []
        for provider, head in zip(self.providers, self.heads, strict=True):
            state = self._recall(provider, store, windows)
            rewards = score(provider, sequences, state.copy())[places]
            if traits_of(provider).is_centred:
                head.mean_reward += max(MEAN_RATE, 1 / (1 + n_updates)) * (rewards[:, 0].mean() - head.mean_reward)
                rewards -= head.mean_reward.item()
            results.append(provider.strength * rewards * (np.arange(n_steps) < batch.horizons[:, None]))
            if n_updates % UPDATE_INTERVAL == 0:
                self._report.update(provider, sequences | ({"state": state} if state.size else {}))
        return np.array(results, np.float32)

    def _recall(self, provider: RewardProvider, store: EpisodeStore, windows: Windows) -> np.ndarray:
        """The provider's memory of what came before each window."""
        state = empty_states(provider, len(windows.starts))
        history = np.minimum(windows.starts - windows.firsts, LONGEST_HISTORY)
        if state.size and (rows := np.flatnonzero(history)).size:
            recalled, origins = state[rows], windows.starts - history
            score(provider, self._read(store, windows.handles[rows], origins[rows], history[rows]), recalled)
            state[rows] = recalled
        return state

    def _read(self, store: EpisodeStore, handles: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> dict[str, Any]:
        batch = read_sequences(store, handles, starts, sizes)
        shape = batch["mask"].shape
        taken = self._actions.to_arrays(batch["actions"].reshape(-1, self._actions.width))
        return batch | {"actions": map_arrays(lambda rows: rows.reshape(*shape, *rows.shape[1:]), taken)}
