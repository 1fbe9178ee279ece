"""Fill an episode buffer from a vector env while any algorithm runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from recall_rl.base.arrays import Arrays, count_rows, named, unnamed
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.episodes.buffer import EpisodeBuffer
from recall_rl.episodes.catalogue import check_split
from recall_rl.wrappers.rewards.steps import StepReader
from recall_rl.wrappers.vector.batched import active_rows, pending_rows
from recall_rl.wrappers.vector.masks import find_mask_method
from recall_rl.wrappers.vectorize import vectorize

Row = dict[str, np.ndarray]


@dataclass
class _Recording:
    obs: list[Row]
    actions: list[Row] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    masks: list[np.ndarray] = field(default_factory=list)
    extras: list[Row] = field(default_factory=list)


class RecordEpisodes(VecEnvWrapper):
    """Add each episode to `buffer` as it ends, with its true final observation and any `action_masks()`.

    It records what passes through it, so put it inside VecNormalize for raw values. An episode that is cut short by
    `reset` or `close`, or that reaches the buffer's `capacity_steps`, is added as truncated. The step that a vector env
    spends on a reset is left out.

    :param split: Where its episodes go. By default, their ids decide.
    :param info_keys: Numbers or arrays in each step's info, to keep as the episodes' `extras`.
    """

    def __init__(
        self,
        venv: VecEnv | VectorEnv,
        buffer: EpisodeBuffer,
        *,
        split: str | None = None,
        info_keys: Sequence[str] = (),
    ) -> None:
        venv = vectorize(venv) if isinstance(venv, VectorEnv) else venv
        if not isinstance(venv, VecEnv):
            raise TypeError(f"RecordEpisodes wraps a vector env, not a {type(venv).__name__}: use make_vec_env")
        if not isinstance(buffer, EpisodeBuffer):
            raise TypeError(f"RecordEpisodes fills an EpisodeBuffer, not {buffer!r:.80}")
        super().__init__(venv)
        self.buffer, self.split = buffer, None if split is None else check_split(split)
        self._info_keys = [info_keys] if isinstance(info_keys, str) else list(info_keys)
        self._reader = StepReader(self.observation_space, self.action_space)
        parts = ObservationSpec(self.action_space).sensors.values()
        is_discrete = any(not isinstance(part.space, spaces.Box) for part in parts)
        self._masked = ActionSpec(self.action_space) if is_discrete and venv.has_attr("action_masks") else None
        self._recordings: list[_Recording] = []
        self._pending_actions: list[Row] = []
        self._pending_masks: np.ndarray | None = None
        self._active: np.ndarray | None = None
        self._ask_masks: Callable[[], Any] | None = None

    def reset(self) -> VecEnvObs:
        self._end_all()
        obs = self.venv.reset()
        self._recordings = [_Recording([row]) for row in _split(self._reader.observations(obs))]
        return obs

    def step_async(self, actions: np.ndarray) -> None:
        earlier = self._pending_actions
        if not self._recordings:
            raise RuntimeError("Call reset() on RecordEpisodes before step(), so that it sees the first observation")
        self._pending_actions = _split(self._reader.actions(actions))
        if (waiting := pending_rows(self.venv)) is not None:  # such a row's step belongs to its first action
            self._pending_actions = [earlier[i] if waiting[i] else new for i, new in enumerate(self._pending_actions)]
        self._active = active_rows(self.venv)
        if self._masked is not None:
            # Not before the first reset: an env's `action_masks()` may need a running episode.
            self._ask_masks = self._ask_masks or find_mask_method(self.venv) or (lambda: None)
            masks = self._masked.masks(self._ask_masks(), self.num_envs, self._active)
            self._pending_masks = np.ones((self.num_envs, self._masked.mask_size), np.bool_) if masks is None else masks
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, dones, infos = self.venv.step_wait()
        ended, waiting = [], pending_rows(self.venv)
        for index, row in enumerate(_split(self._reader.observations(obs))):
            if waiting is not None and waiting[index]:
                continue
            if self._active is not None and not self._active[index]:
                self._recordings[index].obs[-1] = row
                continue
            recording, done, info = self._recordings[index], bool(dones[index]), infos[index]
            if done and info.get("terminal_observation") is None:
                raise ValueError(f"Env {index} ended an episode with no 'terminal_observation' in its info")
            if missing := [key for key in self._info_keys if key not in info]:
                raise ValueError(f"info_keys names {missing}, but env {index} gave an info with only {list(info)}")
            if self._info_keys:
                recording.extras.append({key: np.array(info[key]) for key in self._info_keys})
            recording.obs.append(_split(self._reader.observations(info["terminal_observation"]))[0] if done else row)
            recording.actions.append(self._pending_actions[index])
            recording.rewards.append(float(rewards[index]))
            if self._pending_masks is not None:
                recording.masks.append(self._pending_masks[index])
            if done or len(recording.rewards) == self.buffer.capacity_steps:
                ended.append((recording, done and not info.get("TimeLimit.truncated", False)))
                self._recordings[index] = _Recording([row])
        # Every env has moved on by now, so an episode that the buffer refuses cannot run into the next one.
        for recording, terminated in ended:
            self._add(recording, terminated)
        return obs, rewards, dones, infos

    def state_dict(self) -> dict[str, Any]:
        """The running episodes, for a checkpoint. The buffer has its own `save`."""
        return {"recordings": [asdict(recording) for recording in self._recordings]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._recordings = [_Recording(**recording) for recording in state["recordings"]]

    def close(self) -> None:
        try:
            self._end_all()
        finally:
            self.venv.close()

    def _end_all(self) -> None:
        recordings, self._recordings = self._recordings, []
        for recording in recordings:
            if recording.rewards:
                self._add(recording, terminated=False)

    def _add(self, recording: _Recording, terminated: bool) -> None:
        last = np.arange(len(recording.rewards)) == len(recording.rewards) - 1
        self.buffer.add_episode(
            _stack(recording.obs),
            _stack(recording.actions),
            recording.rewards,
            last & terminated,
            last & (not terminated),
            action_masks=recording.masks or None,
            extras=recording.extras or None,
            split=self.split,
        )


def _split(arrays: Arrays) -> list[Row]:
    return [{key: part[row].copy() for key, part in named(arrays).items()} for row in range(count_rows(arrays))]


def _stack(rows: list[Row]) -> Arrays:
    return unnamed({key: np.array([row[key] for row in rows]) for key in rows[0]})
