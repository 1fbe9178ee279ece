"""One rollout, and the ways to cut it into minibatches."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib.common.recurrent.type_aliases import RecurrentRolloutBufferSamples
from stable_baselines3.common.buffers import RolloutBuffer

from recall_rl.agents.policies.states import StateLayout
from recall_rl.agents.ppo.batch import Minibatch, Objective
from recall_rl.base.arrays import Arrays, map_arrays, named, unnamed
from recall_rl.base.pieces import Pieces
from recall_rl.base.protocols import Decision
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.observations import ObservationSpec


class Rollout(RolloutBuffer):
    """Arrays are [steps, envs, ...] under SB3's names, and stay so. A flat index is step × envs + env."""

    observations: Any

    def __init__(
        self,
        buffer_size: int,
        n_envs: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        layout: StateLayout,
        sequence_length: int | None,
        device: torch.device,
        gamma: float,
        gae_lambda: float,
    ) -> None:
        self.buffer_size, self.n_envs, self.device = buffer_size, n_envs, device
        self.gamma, self.gae_lambda = gamma, gae_lambda
        self.observation_space, self.action_space = observation_space, action_space
        self._observations, self._actions = ObservationSpec(observation_space), ActionSpec(action_space)
        self._layout, self.sequence_length = layout, sequence_length
        # States are kept only where a piece can begin. Row 0 is a fresh episode's.
        kept = buffer_size if sequence_length is None else -(-buffer_size // sequence_length)
        self._states = np.zeros((1 + kept * n_envs, layout.joint_size), np.float32)
        if sequence_length is None:
            self._twice_around = np.tile(np.arange(buffer_size * n_envs).reshape(-1, n_envs).T.reshape(-1), 2)
        self.reset()

    def reset(self) -> None:
        shape = self.buffer_size, self.n_envs
        self.observations = self._observations.zeros(*shape)
        self.actions = np.zeros((*shape, self._actions.width), np.float32)
        self.rewards, self.returns, self.advantages = (np.zeros(shape, np.float32) for _ in range(3))
        self.episode_starts, self.values, self.log_probs = (np.zeros(shape, np.float32) for _ in range(3))
        self.action_masks: np.ndarray | None = None  # until something is forbidden
        self.final_values = np.zeros(shape, np.float32)  # of the last observation, where a time limit cut an episode
        self.signals: np.ndarray | None = None  # as in a minibatch, by flat index
        self._state_rows, self._states_kept = np.zeros(shape, np.int64), 1
        self._window_ends = np.zeros(self.n_envs, np.int64)
        self.pos, self.full = 0, False

    def record(self, obs: Arrays, starts: np.ndarray, state: np.ndarray, masks: Any, decision: Decision) -> None:
        """A step's inputs and decision. `advance` completes it."""
        step = self.pos
        for key, rows in named(self.observations).items():
            rows[step] = named(obs)[key]
        self.episode_starts[step], self.actions[step] = starts, decision.actions
        self.values[step], self.log_probs[step] = decision.values, decision.log_probs
        if masks is not None:
            if self.action_masks is None:
                self.action_masks = np.ones((self.buffer_size, self.n_envs, masks.shape[1]), np.bool_)
            self.action_masks[step] = masks
        if self.sequence_length is None:
            self._states[1 + step * self.n_envs : 1 + (step + 1) * self.n_envs] = state
            return
        # A window begins with each episode and each rollout, and again whenever one is full.
        self._window_ends[starts] = step + self.sequence_length
        (due,) = (self._window_ends == step).nonzero()
        if len(due):
            rows = self._state_rows[step, due] = self._states_kept + np.arange(len(due))
            self._states[rows], self._window_ends[due] = state[due], step + self.sequence_length
            self._states_kept += len(due)

    def advance(self, rewards: np.ndarray) -> None:
        self.rewards[self.pos] = rewards
        self.pos += 1
        self.full = self.pos == self.buffer_size

    def compute_returns_and_advantage(self, last_values: Any, dones: np.ndarray) -> None:
        """`rewards` must already include what truncated episodes had to come."""
        last = last_values.cpu().numpy() if isinstance(last_values, torch.Tensor) else last_values
        values = np.concatenate([self.values, last.reshape(1, -1)])
        advantages = estimate_advantages(self.rewards, values, self.episode_starts, dones, self.gamma, self.gae_lambda)
        self.advantages, self.returns = advantages, advantages + self.values

    def flat_observations(self) -> Arrays:
        return map_arrays(_flat, self.observations)

    def minibatches(self, batch_size: int | None, objective: Objective) -> Iterator[Minibatch]:
        """One epoch, every step once."""
        size = batch_size or self.buffer_size * self.n_envs
        observations = named(self.flat_observations())
        for firsts, lengths in self._slices(size) if self.sequence_length is None else self._windows(size):
            pieces = Pieces(lengths)
            rows = pieces.indices(firsts, self.n_envs)
            heads = rows[: pieces.count]
            yield Minibatch(
                pieces,
                self._states[heads + 1 if self.sequence_length is None else self._state_rows.take(heads)],
                unnamed({key: array.take(rows, axis=0) for key, array in observations.items()}),
                _flat(self.actions).take(rows, axis=0),
                None if self.action_masks is None else _flat(self.action_masks).take(rows, axis=0),
                self.values.take(rows),
                self.log_probs.take(rows),
                np.asarray(self.advantages.take(rows), np.float32),  # a callback may have replaced these two
                np.asarray(self.returns.take(rows), np.float32),
                objective,
                None if self.signals is None else self.signals.take(rows, axis=2),
            )

    def get(self, batch_size: int | None = None) -> Iterator[RecurrentRolloutBufferSamples]:  # type: ignore[override]
        """Minibatches in sb3-contrib's padded form, for a subclass with a `train` of its own."""
        for batch in self.minibatches(batch_size, Objective(0, None, 0, 0, 0, None)):
            yield padded(batch, self._layout, self.device)

    def _slices(self, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """sb3-contrib's way: env after env, rotated at random, cut every `size` steps and at episode starts."""
        total = self.buffer_size * self.n_envs
        offset = np.random.randint(total)
        indices = self._twice_around[offset : offset + total + 1]  # and one more, to end the last piece
        cuts = (self.episode_starts.take(indices) > 0) | (indices < self.n_envs)
        cuts[::size] = cuts[-1] = True
        (positions,) = cuts.nonzero()
        firsts, lengths = indices[positions[:-1]], positions[1:] - positions[:-1]
        edges = [*positions.searchsorted(np.arange(0, total, size)).tolist(), len(lengths)]
        for low, high in pairwise(edges):
            yield firsts[low:high], lengths[low:high]

    def _windows(self, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Whole windows, shuffled, in minibatches of about `size` steps."""
        total = self.buffer_size * self.n_envs
        (positions,) = ((self.episode_starts > 0) | (self._state_rows > 0)).T.reshape(-1).nonzero()
        order = np.random.permutation(len(positions))
        envs, steps = np.divmod(positions[order], self.buffer_size)
        firsts, lengths = steps * self.n_envs + envs, np.diff(positions, append=total)[order]
        groups = (lengths.cumsum() - lengths / 2) * -(-total // size) // total
        edges = [0, *(np.flatnonzero(np.diff(groups)) + 1).tolist(), len(groups)]
        for low, high in pairwise(edges):
            yield firsts[low:high], lengths[low:high]


def estimate_advantages(
    rewards: np.ndarray, values: np.ndarray, starts: np.ndarray, dones: np.ndarray, gamma: float, gae_lambda: float
) -> np.ndarray:
    """Generalised advantage estimation for [steps, envs]. `values` has a row more, and `dones` is the last step's."""
    discounts = gamma * (1 - np.concatenate([starts[1:], dones[None]], dtype=np.float32))
    advantages = rewards + discounts * values[1:] - values[:-1]
    discounts *= gae_lambda
    # Each pass doubles the number of later steps that have been summed.
    for reach in (2**power for power in range((len(rewards) - 1).bit_length())):
        advantages[:-reach] += discounts[:-reach] * advantages[reach:]
        discounts[:-reach] = discounts[:-reach] * discounts[reach:]
    return advantages


def padded(batch: Minibatch, layout: StateLayout, device: torch.device) -> RecurrentRolloutBufferSamples:
    def pad(rows: np.ndarray) -> torch.Tensor:
        return torch.as_tensor(batch.pieces.pad(rows), device=device)

    mask = pad(np.ones_like(batch.returns))
    return RecurrentRolloutBufferSamples(
        map_arrays(lambda rows: pad(rows if rows.ndim > 1 else rows[:, None]), batch.observations),
        pad(batch.actions),
        pad(batch.old_values),
        pad(batch.old_log_probs),
        pad(batch.advantages),
        pad(batch.returns),
        layout.to_states(batch.state, device),
        torch.zeros_like(mask),  # a fresh episode's state is zero already
        mask,
    )


def _flat(array: np.ndarray) -> np.ndarray:
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])
