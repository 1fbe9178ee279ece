"""Reward providers beside SAC's replay buffer."""

from copy import deepcopy
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from recall_rl.agents.sac.sampling import Batch, Windows
from recall_rl.base.arrays import map_arrays
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.episodes.sequences import read_sequences
from recall_rl.episodes.store import EpisodeStore
from recall_rl.wrappers.rewards.demonstrations import LONGEST_HISTORY, shortened
from recall_rl.wrappers.rewards.panel import Report, score
from recall_rl.wrappers.rewards.tape import Step, StepReader
from recall_rl.wrappers.rewards.tape import Windows as Stretch

if TYPE_CHECKING:
    from recall_rl.agents.sac.algorithm import RecurrentSAC

UPDATE_INTERVAL = 4  # SAC's gradient steps for each of a provider's
MEAN_RATE = 0.05
# Steps are scored for the log when an episode ends, or else after this many.
LOGGED_STEPS = 64


class QHead(nn.Module):
    """One signal's action values, read from each critic's last hidden layer. Stock loaders never meet it."""

    mean_reward: torch.Tensor

    def __init__(self, critic: Any) -> None:
        super().__init__()
        self.layers = nn.ModuleList(deepcopy(network[-1]) for network in critic.q_networks)
        for tensor in self.layers.parameters():
            nn.init.zeros_(tensor)
        self.targets = deepcopy(self.layers).requires_grad_(False)
        self.register_buffer("mean_reward", torch.zeros(()))
        self.optimizer = torch.optim.Adam(self.layers.parameters())


class ReplaySignals:
    """Scores each sampled batch with the providers as they are now, and trains them on it."""

    def __init__(self, model: "RecurrentSAC") -> None:
        self.providers = list(model.reward_providers)
        self.heads = [QHead(model.critic) for _ in self.providers]
        self._actions = ActionSpec(model.action_space, squashed=True)
        self._reader, self._report = StepReader(model.observation_space, model.action_space), Report()
        # These serve the log alone, so a resumed run need not have them.
        self._steps: list[Step] = []
        self._states = [np.zeros((model.n_envs, one._state_size), np.float32) for one in self.providers]
        self._totals = np.zeros((len(self.providers), model.n_envs))

    def get_modules(self) -> dict[str, Any]:
        modules: dict[str, Any] = {}
        for provider, head in zip(self.providers, self.heads, strict=True):
            modules |= {f"Value:{provider.name}": head, f"Optimizer:Value:{provider.name}": head.optimizer}
        return modules

    def watch(self, obs: Any, starts: np.ndarray, actions: np.ndarray, result: tuple[Any, ...], logger: Any) -> None:
        """Keep count of each signal's return. `result` has the raw observations reached, final ones included."""
        reached, rewards, dones, infos = result
        endings = [info | {"terminal_observation": _row(reached, row)} for row, info in enumerate(infos)]
        taken = self._actions.to_arrays(actions)
        self._steps.append(self._reader.step(obs, starts, taken, (reached, rewards, dones, endings)))
        if len(self._steps) < LOGGED_STEPS and not np.count_nonzero(dones):
            return
        steps, self._steps = self._steps, []
        stretch, flags = Stretch(steps), [np.array([step[field] for step in steps]) for field in ("starts", "done")]
        for index, provider in enumerate(self.providers):
            state = stretch.first_states(self._states[index])
            scores = provider.strength * stretch.by_step(score(provider, stretch.batch, state))
            self._report.add_rewards(provider.name, scores, flags[0], flags[1], self._totals[index])
            self._states[index] = state[stretch.is_last]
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
            if provider._is_centred:
                head.mean_reward += max(MEAN_RATE, 1 / (1 + n_updates)) * (rewards[:, 0].mean() - head.mean_reward)
                rewards -= head.mean_reward.item()
            results.append(provider.strength * rewards * (np.arange(n_steps) < batch.horizons[:, None]))
            if n_updates % UPDATE_INTERVAL == 0:
                self._report.update(provider, sequences | ({"state": state} if provider._state_size else {}))
        return np.array(results, np.float32)

    def _recall(self, provider: Any, store: EpisodeStore, windows: Windows) -> np.ndarray:
        """The provider's memory of what came before each window."""
        state = np.zeros((len(windows.starts), provider._state_size), np.float32)
        history = np.minimum(windows.starts - windows.firsts, LONGEST_HISTORY)
        if provider._state_size and (rows := np.flatnonzero(history)).size:
            recalled, origins = state[rows], windows.starts - history
            score(provider, self._read(store, windows.handles[rows], origins[rows], history[rows]), recalled)
            state[rows] = recalled
        return state

    def _read(self, store: EpisodeStore, handles: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> dict[str, Any]:
        batch = shortened(read_sequences(store, handles, starts, int(sizes.max())), sizes)
        shape = batch["mask"].shape
        taken = self._actions.to_arrays(batch["actions"].reshape(-1, self._actions.width))
        return batch | {"actions": map_arrays(lambda rows: rows.reshape(*shape, *rows.shape[1:]), taken)}


def _row(arrays: Any, row: int) -> Any:
    return map_arrays(lambda rows: rows[row], arrays)
