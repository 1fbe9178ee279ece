"""Steps of a vector env, kept until providers have seen them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from recall_rl.base.arrays import SINGLE, Arrays, Rows, map_arrays, named, unnamed
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.episodes.columns import combine

Step = dict[str, Rows]  # by field, arrays with a row for each env
Nested = Any  # observations or actions as an env has them: arrays, in any nest of dicts and tuples


class StepReader:
    """Copies what a VecEnv took and gave into the form of a provider's batch."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        # An action space flattens to named arrays just as an observation space does.
        self._observations, self._actions = ObservationSpec(observation_space), ObservationSpec(action_space)

    def observations(self, obs: Nested) -> Arrays:
        if not self._observations.is_dict:
            return self._observations.sensors[SINGLE].rows(obs)[0].copy()
        parts, sensors = self._observations.flatten(obs), self._observations.sensors
        return {key: sensor.rows(parts[key])[0].copy() for key, sensor in sensors.items()}

    def actions(self, actions: Nested) -> Arrays:
        spec = self._actions
        if spec.is_dict and not isinstance(actions, Mapping):  # one Dict or Tuple action for each env
            rows = [spec.flatten(action) for action in actions]
            actions = {key: [row[key] for row in rows] for key in spec.sensors}
        parts = spec.flatten(actions)
        return unnamed({key: np.array(parts[key], s.dtype).reshape(-1, *s.shape) for key, s in spec.sensors.items()})

    def step(self, obs: Arrays, starts: np.ndarray, actions: Arrays, result: tuple[Any, ...]) -> Step:
        """`obs` and `actions` come from the methods above, and `result` from the env's `step`."""
        new_obs, rewards, dones, infos = result
        reached, dones = self.observations(new_obs), np.array(dones, np.bool_)
        truncated = np.zeros(len(dones), np.bool_)
        for row in dones.nonzero()[0].tolist():
            final = infos[row].get("terminal_observation")
            # An env that does not tell is taken to have stayed where it was, not to have jumped to its next start.
            final = map_arrays(lambda rows, row=row: rows[row], obs) if final is None else final  # type: ignore[misc]
            for key, part in named(self.observations(final)).items():
                named(reached)[key][row] = part[0]
            truncated[row] = infos[row].get("TimeLimit.truncated", False)
        return step_of(obs, starts, actions, rewards, reached, dones, truncated)

    def find_fault(self, step: Step) -> tuple[int, str] | None:
        # Within an episode, a step begins with what the last one reached.
        first = self._observations.find_fault(step["obs"]) if np.count_nonzero(step["starts"]) else None
        return first or self._observations.find_fault(step["reached"])


def step_of(
    obs: Arrays, starts: np.ndarray, actions: Arrays, rewards: np.ndarray, reached: Arrays, dones: np.ndarray,
    truncated: np.ndarray,
) -> Step:  # fmt: skip
    return {
        "obs": obs, "reached": reached, "actions": actions, "rewards": np.array(rewards, np.float32),
        "terminated": dones > truncated, "truncated": truncated, "done": dones, "starts": np.array(starts, np.bool_),
    }  # fmt: skip


class Stretches:
    """Consecutive steps as a batch: a row for each env, and another wherever an episode starts.

    Only what is `active` [steps, envs] counts; by default, all.
    """

    def __init__(self, steps: list[Step], active: np.ndarray | None = None) -> None:
        fields = {field: combine(np.array, [step[field] for step in steps]) for field in steps[0]}  # [steps, envs, ...]
        starts, obs, reached = fields.pop("starts"), named(fields.pop("obs")), named(fields.pop("reached"))
        self.shape = starts.shape
        envs, times = (np.ones_like(starts) if active is None else active).T.nonzero()
        (heads,) = (starts[times, envs] | (np.diff(envs, prepend=-1) > 0)).nonzero()
        self.envs, firsts, lengths = envs[heads], times[heads], np.diff(heads, append=len(envs))
        self.is_continued, self._sources = ~starts[firsts, self.envs], (times, envs)
        self.mask = np.arange(lengths.max(initial=0)) < lengths[:, None]
        self.batch = {field: map_arrays(self._gather, arrays) for field, arrays in fields.items()}
        self.batch["mask"] = self.mask
        self.batch["obs"] = unnamed(
            {key: np.concatenate([obs[key][firsts, self.envs, None], self._gather(reached[key])], 1) for key in obs}
        )

    def first_states(self, states: np.ndarray) -> np.ndarray:
        """For each row, from each env's state before the first step."""
        return np.where(self.is_continued[:, None], states[self.envs], np.float32(0))

    def last_states(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """For each env, from its state `before` the first step and each row's `after` its last."""
        states, is_last = before.copy(), np.diff(self.envs, append=-1) != 0
        states[self.envs[is_last]] = after[is_last]
        return states

    def by_step(self, values: np.ndarray) -> np.ndarray:
        """[rows, length] as [steps, envs]."""
        result = np.zeros(self.shape, values.dtype)
        result[self._sources] = values[self.mask]
        return result

    def _gather(self, array: np.ndarray) -> np.ndarray:
        result = np.zeros((*self.mask.shape, *array.shape[2:]), array.dtype)
        result[self.mask] = array[self._sources]
        return result
