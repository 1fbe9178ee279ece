"""One rollout, and the ways to cut it into minibatches."""

from collections.abc import Iterator

import numpy as np
import torch

from recall_rl.agents.learners.ppo.batch import Minibatch, Objective, slices, windows
from recall_rl.agents.learners.ppo.settings import PPOSettings
from recall_rl.agents.learners.protocol import Context
from recall_rl.agents.networks.states import StateLayout
from recall_rl.base.arrays import Arrays, Rows, map_arrays, named, unnamed
from recall_rl.base.peers import ALONE, Peers
from recall_rl.base.pieces import Pieces
from recall_rl.base.protocols import Decision
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.base.transition import Transition


class Rollout:
    """Arrays but `latents` are [steps, envs, ...], and stay so. A flat index is step × envs + env."""

    observations: Rows
    peers: Peers = ALONE  # who hold the other parts of the run's rollout
    _sizes: tuple[int, int | None] | None = None

    def __init__(self, settings: PPOSettings, context: Context, layout: StateLayout, latent_size: int = 0) -> None:
        self.n_envs, self.device, self.gae_lambda = context.n_envs, context.device, settings.gae_lambda
        self.observation_space, self.action_space = context.observation_space, context.action_space
        self._observations, self._actions = ObservationSpec(self.observation_space), ActionSpec(self.action_space)
        self.layout, self._latent_size = layout, latent_size
        self.resize(settings, 1)
        self.reset()

    def resize(self, settings: PPOSettings, growth: int) -> None:
        """Hold so many times `n_steps`, from the next `reset` on."""
        self.growth, self.gamma, sizes = growth, settings.gamma, (growth * settings.n_steps, settings.sequence_length)
        if sizes == self._sizes:
            return
        self.buffer_size, self.sequence_length = self._sizes = sizes
        # States are kept only where a piece can begin. Row 0 is a fresh episode's.
        kept = -(-self.buffer_size // (self.sequence_length or 1))
        self.states = np.zeros((1 + kept * self.n_envs, self.layout.joint_size), np.float32)
        # For `Credit`, which has a use for the first column: env after env, each `Decision`'s.
        self.latents = np.zeros((self.n_envs, self.buffer_size, 1 + self._latent_size), np.float32)

    def reset(self) -> None:
        shape = self.buffer_size, self.n_envs
        self.observations = self._observations.zeros(*shape)
        self.actions = np.zeros((*shape, self._actions.width), np.float32)
        self.rewards, self.returns, self.advantages = (np.zeros(shape, np.float32) for _ in range(3))
        self.episode_starts, self.values, self.log_probs = (np.zeros(shape, np.float32) for _ in range(3))
        self.active = np.ones(shape, np.bool_)  # the real steps; the rest are in no minibatch
        self.action_masks: np.ndarray | None = None  # until something is forbidden
        self.final_values = np.zeros(shape, np.float32)  # of the last observation, where a time limit cut an episode
        self.signals: np.ndarray | None = None  # as in a minibatch, by flat index
        self.privileged: np.ndarray | None = None  # [steps, envs, size], if the critic reads any
        self._state_rows, self._states_kept = np.zeros(shape, np.int64), 1
        self._window_ends = np.zeros(self.n_envs, np.int64)
        self.pos, self.full = 0, False

    def record(self, step: Transition) -> None:
        active = None if step.size == self.n_envs else step.active
        self._write(step.obs, step.starts, step.state, step.decision, step.rewards, step.masks, active)

    def _write(
        self, obs: Arrays, starts: np.ndarray, state: np.ndarray, decision: Decision, rewards: np.ndarray,
        masks: np.ndarray | None = None, active: np.ndarray | None = None,
    ) -> None:  # fmt: skip
        """None allows every action, and makes every row a real step."""
        step, self.pos = self.pos, self.pos + 1
        self.rewards[step], self.full = rewards, self.pos == self.buffer_size
        for key, rows in named(self.observations).items():
            rows[step] = named(obs)[key]
        self.episode_starts[step], self.actions[step] = starts, decision.actions
        self.values[step], self.log_probs[step] = decision.values, decision.log_probs
        if decision.latents.shape == (self.n_envs, self._latent_size):
            self.latents[:, step, 1:] = decision.latents
        if masks is not None:
            if self.action_masks is None:
                self.action_masks = np.ones((self.buffer_size, self.n_envs, masks.shape[1]), np.bool_)
            self.action_masks[step] = masks
        if active is not None:
            self.active[step] = active
            self._window_ends += ~active
        if self.sequence_length is None:
            self.states[1 + step * self.n_envs : 1 + (step + 1) * self.n_envs] = state
            return
        # A window begins with each episode and each rollout, and again whenever one is full.
        self._window_ends[starts] = step + self.sequence_length
        (due,) = (self._window_ends == step).nonzero()
        if len(due):
            rows = self._state_rows[step, due] = self._states_kept + np.arange(len(due))
            self.states[rows], self._window_ends[due] = state[due], step + self.sequence_length
            self._states_kept += len(due)

    def cut(self, starts: np.ndarray) -> None:
        """End it here: the rest are no real steps. `starts` says which envs are about to begin an episode."""
        self.active[self.pos :], self.episode_starts[self.pos :], self.full = False, starts, True

    def compute_returns_and_advantage(self, last_values: np.ndarray | torch.Tensor, dones: np.ndarray) -> None:
        """`rewards` must already include what truncated episodes had to come."""
        last = last_values.cpu().numpy() if isinstance(last_values, torch.Tensor) else last_values
        values = np.concatenate([self.values, last.reshape(1, -1)])
        advantages = self.estimate_advantages(self.rewards, values, dones, self.gamma)
        self.advantages, self.returns = advantages, advantages + self.values

    def estimate_advantages(
        self, rewards: np.ndarray, values: np.ndarray, dones: np.ndarray, gamma: Rows, lam: Rows = None
    ) -> np.ndarray:
        """Generalised advantage estimation. `values` has a row more than `rewards`, and `dones` is the last step's.

        For several estimates at once, the others have a further first axis.
        """
        discounts = gamma * (1 - np.concatenate([self.episode_starts[1:], dones[None]], dtype=np.float32))
        carried = discounts * (self.gae_lambda if lam is None else lam)
        if not self.active.all():  # a row that is no step passes on what comes after it
            steps = np.arange(len(self.active) + 1)[:, None]
            steps = np.where(np.pad(self.active, [(0, 1), (0, 0)]), steps, len(self.active))
            values = values[..., np.minimum.accumulate(steps[::-1])[::-1], np.arange(self.n_envs)]
            carried = np.where(self.active, carried, 1)
        advantages = np.where(self.active, rewards + discounts * values[..., 1:, :] - values[..., :-1, :], 0)
        # Each pass doubles the number of later steps that have been summed.
        for reach in (2**power for power in range((len(self.active) - 1).bit_length())):
            advantages[..., :-reach, :] += carried[..., :-reach, :] * advantages[..., reach:, :]
            carried[..., :-reach, :] = carried[..., :-reach, :] * carried[..., reach:, :]
        return advantages * self.active

    def real(self, arrays: Arrays) -> Rows:
        """The rows that are real steps, with one first axis."""
        return map_arrays(_flat if self.active.all() else lambda array: array[self.active], arrays)

    def minibatches(self, batch_size: int | None, objective: Objective) -> Iterator[Minibatch]:
        """One epoch, every real step once."""
        envs, steps = self.active.T.nonzero()
        order = steps * self.n_envs + envs  # the real steps' flat indices, env after env
        if not len(order):
            return
        begins = self.episode_starts.take(order) > 0
        begins[0], begins[1:] = True, begins[1:] | (envs[1:] != envs[:-1])
        size, observations = batch_size or len(order), named(map_arrays(_flat, self.observations))
        if self.sequence_length is not None:
            begins |= self._state_rows.take(order) > 0
        for firsts, lengths in (slices if self.sequence_length is None else windows)(begins, size):
            pieces = Pieces(lengths)
            rows = order[pieces.indices(firsts)]
            heads = rows[: pieces.count]
            yield Minibatch(
                pieces,
                self.states[heads + 1 if self.sequence_length is None else self._state_rows.take(heads)],
                unnamed({key: array.take(rows, axis=0) for key, array in observations.items()}),
                _flat(self.actions).take(rows, axis=0),
                None if self.action_masks is None else _flat(self.action_masks).take(rows, axis=0),
                self.values.take(rows),
                self.log_probs.take(rows),
                np.asarray(self.advantages.take(rows), np.float32),  # a callback may have replaced these two
                np.asarray(self.returns.take(rows), np.float32),
                objective,
                None if self.signals is None else self.signals.take(rows, axis=2),
                None if self.privileged is None else _flat(self.privileged).take(rows, axis=0),
            )


def _flat(array: np.ndarray) -> np.ndarray:
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])
