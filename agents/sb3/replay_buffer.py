"""Episode storage behind SB3's replay buffer interface."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from recall_rl.base.arguments import check_flag, check_integer
from recall_rl.base.arrays import Arrays, Rows, map_arrays, unnamed
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.episodes.columns import check_layout, flags, numbers, to_columns
from recall_rl.episodes.sequences import generator
from recall_rl.episodes.store import EpisodeStore


class EpisodeReplayBuffer(ReplayBuffer):
    """A `replay_buffer_class` that stores each observation once and allocates memory as it fills.

    It takes the arguments of SB3's ReplayBuffer and, like it, samples uniformly from the latest
    `buffer_size // n_envs` transitions of each env. Dict observations need no other class.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
    ) -> None:
        if optimize_memory_usage:
            raise ValueError("EpisodeReplayBuffer stores each observation once already: drop optimize_memory_usage")
        buffer_size, n_envs = check_integer("buffer_size", buffer_size, 1), check_integer("n_envs", n_envs, 1)
        self._observations, self._actions = ObservationSpec(observation_space), ActionSpec(action_space)
        # ReplayBuffer's own constructor would allocate the whole capacity.
        row = spaces.Box(-1, 1, (self._actions.width,))  # SB3 cannot measure every action space
        BaseBuffer.__init__(self, max(buffer_size // n_envs, 1), self._observations.space, row, device, n_envs)
        self.action_space = action_space
        self.optimize_memory_usage = False
        self.handle_timeout_termination = check_flag("handle_timeout_termination", handle_timeout_termination)
        self._action_dtype = np.dtype(
            np.float32 if self._actions.continuous or self._actions.parts else action_space.dtype
        )
        self.reset()

    @property
    def store(self) -> EpisodeStore:
        return self._store  # the name that pickled buffers have

    def reset(self) -> None:
        super().reset()
        self._store = EpisodeStore(self.buffer_size * self.n_envs, self.n_envs)

    def add(
        self,
        obs: Arrays,
        next_obs: Arrays,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: Sequence[dict[str, Any]],
        *,
        action_masks: np.ndarray | None = None,
        next_action_masks: np.ndarray | None = None,
        active: np.ndarray | None = None,
    ) -> None:
        """Add one step of each env. The masks, [n_envs, choices], go with `obs` and `next_obs`; None allows all.

        An env that took no step is left out by a False in `active`.
        """
        done = self._per_env("done", flags("done", np.atleast_1d(done)), ())
        if len(infos) != self.n_envs:
            raise ValueError(f"Expected an info dict for each of {self.n_envs} env(s), but got {len(infos)}")
        truncated = np.zeros_like(done)
        for row in np.flatnonzero(done).tolist() if self.handle_timeout_termination else ():
            truncated[row] = infos[row].get("TimeLimit.truncated", False)
        self._store.append(
            self._checked_obs("obs", obs),
            self._per_env("action", numbers("action", action, self._action_dtype), (self._actions.width,)),
            self._per_env("reward", numbers("reward", np.atleast_1d(reward), np.float32), ()),
            self._checked_obs("next_obs", next_obs),
            done & ~truncated,
            truncated,
            self._checked_masks("action_masks", action_masks),
            self._checked_masks("next_action_masks", next_action_masks),
            None if active is None else self._per_env("active", flags("active", active), ()),
        )
        self._follow_store()

    def sample(  # type: ignore[override]
        self, batch_size: int, env: VecNormalize | None = None
    ) -> ReplayBufferSamples | DictReplayBufferSamples:
        """Transitions, normalised by `env` if it is given. The draw follows NumPy's global seed."""
        self.latest_draw = handles, steps, _, _ = tuple(self._store.draw(batch_size, generator(None)))
        actions, rewards, terminated, _ = self._store.transitions(handles, steps)
        samples = DictReplayBufferSamples if self._observations.is_dict else ReplayBufferSamples
        return samples(
            self._obs_tensors(self._store.observations(handles, steps), env),
            map_arrays(self._tensor, actions),
            self._obs_tensors(self._store.observations(handles, steps + 1), env),
            self._tensor(terminated.astype(np.float32)),
            self._tensor(self._normalize_reward(rewards, env)),
        )

    def state_dict(self) -> dict[str, Any]:
        """All that the buffer holds, running episodes included, as nested dicts of NumPy arrays and integers."""
        return self._store.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the state of a buffer with the same spaces, size and number of envs."""
        try:
            if saved := state["steps"]["columns"]:
                layout = to_columns("obs", self._observations.zeros(0))
                layout["actions"] = np.zeros((0, self._actions.width), self._action_dtype)
                layout["action_masks"] = np.zeros((0, self._actions.mask_size), np.bool_)
                check_layout({name: rows[:0] for name, rows in saved.items() if name != "rewards"}, layout)
            self._store.load_state_dict(state)
        except (KeyError, ValueError) as error:
            reason = f"It lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"Cannot load this state into the replay buffer. {reason}") from None
        self._follow_store()

    def _follow_store(self) -> None:
        laps, self.pos = divmod(self._store.steps.tail // self.n_envs, self.buffer_size)
        self.full = laps > 0

    def _per_env(self, name: str, array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        expected = (self.n_envs, *shape)
        if array.shape == expected:
            return array
        if array.size != math.prod(expected) or (len(array) != self.n_envs and self.n_envs > 1):
            raise ValueError(f"{name} must have shape {expected}, a row for each env, not {array.shape}")
        return array.reshape(expected)

    def _checked_obs(self, name: str, obs: Arrays) -> Arrays:
        parts = {}
        for key, value in self._observations.flatten(obs).items():
            sensor = self._observations.sensors[key]
            column = f"{name}/{key}"
            parts[key] = self._per_env(name, sensor.rows(numbers(column, value, sensor.dtype))[0], sensor.shape)
        return unnamed(parts)

    def _checked_masks(self, name: str, masks: np.ndarray | None) -> np.ndarray | None:
        return None if masks is None else self._per_env(name, flags(name, masks), (self._actions.mask_size,))

    def _obs_tensors(self, obs: Arrays, env: VecNormalize | None) -> Rows:
        return map_arrays(self._tensor, self._normalize_obs(obs, env))

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        """SB3 gives a batch of scalars the shape [B, 1]."""
        return self.to_torch(array[:, None] if array.ndim == 1 else array, copy=False)
