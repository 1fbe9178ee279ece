"""PPO's rollout as sb3-contrib's buffer, for callbacks and for subclasses with loops of their own."""

from collections.abc import Iterator

import numpy as np
import torch
from sb3_contrib.common.recurrent.buffers import RecurrentRolloutBuffer
from sb3_contrib.common.recurrent.type_aliases import RecurrentRolloutBufferSamples, RNNStates
from stable_baselines3.common.preprocessing import get_obs_shape

from recall_rl.agents.learners.ppo.batch import Minibatch, Objective
from recall_rl.agents.learners.ppo.rollout import Rollout
from recall_rl.agents.learners.ppo.settings import PPOSettings
from recall_rl.agents.networks.states import StateLayout
from recall_rl.agents.networks.trunk import as_tensors
from recall_rl.base.arrays import Arrays, map_arrays
from recall_rl.base.protocols import Decision


def _states_view(half: int, part: int) -> property:
    """sb3-contrib's [steps, layers, envs, hidden]."""

    def read(rollout: Rollout) -> np.ndarray:
        if rollout.sequence_length is not None:
            raise AttributeError("With a sequence_length, states are kept only where a window begins")
        layout, shape = rollout.layout, rollout.rewards.shape
        states = rollout.states[1:, layout.size * (half and layout.has_critic) :][:, : layout.size]
        return layout.to_pair(states)[part].reshape(-1, *shape, layout.shape.hidden_size).swapaxes(0, 1)

    return property(read)


class RolloutBuffer(Rollout, RecurrentRolloutBuffer):
    generator_ready = False
    hidden_states_pi, cell_states_pi = _states_view(0, 0), _states_view(0, 1)
    hidden_states_vf, cell_states_vf = _states_view(1, 0), _states_view(1, 1)

    def resize(self, settings: PPOSettings, growth: int) -> None:
        super().resize(settings, growth)
        self.obs_shape, self.action_dim = get_obs_shape(self._observations.space), self._actions.width  # type: ignore[assignment]
        self.hidden_state_shape = self.buffer_size, self.layout.shape.num_layers, self.n_envs, self.layout.shape[1]

    def add(  # type: ignore[override]
        self, obs: Arrays, action: np.ndarray, reward: np.ndarray, episode_start: np.ndarray, value: torch.Tensor,
        log_prob: torch.Tensor, lstm_states: RNNStates,
    ) -> None:  # fmt: skip
        starts = np.asarray(episode_start, np.bool_)
        state = self.layout.from_states(lstm_states).detach().cpu().numpy() * ~starts[:, None]
        log_probs, values = (tensor.detach().cpu().numpy().reshape(-1) for tensor in (log_prob, value))
        decision = Decision(np.reshape(action, (self.n_envs, -1)), state, log_probs, values)
        self._write(self._observations.batch(obs)[0], starts, state, decision, reward)

    def get(self, batch_size: int | None = None) -> Iterator[RecurrentRolloutBufferSamples]:  # type: ignore[override]
        for batch in self.minibatches(batch_size, Objective(0, None, 0, 0, 0, None)):
            yield padded(batch, self.layout, self.device)


def padded(batch: Minibatch, layout: StateLayout, device: torch.device) -> RecurrentRolloutBufferSamples:
    def pad(rows: np.ndarray) -> torch.Tensor:
        return as_tensors(batch.pieces.pad(rows), device)

    obs = map_arrays(lambda rows: pad(rows if rows.ndim > 1 else rows[:, None]), batch.observations)
    columns = map(pad, (batch.actions, batch.old_values, batch.old_log_probs, batch.advantages, batch.returns))
    mask = pad(np.ones_like(batch.returns))
    no_starts = torch.zeros_like(mask)  # a fresh episode's state is zero already
    return RecurrentRolloutBufferSamples._make([obs, *columns, layout.to_states(batch.state, device), no_starts, mask])
