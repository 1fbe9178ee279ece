"""An algorithm's access to its env: nothing that would poison a network gets past it."""

import warnings
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from recall_rl.base.arrays import Arrays, map_arrays, named
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.wrappers.masks import MaskReader


class Feed:
    use_masking = True

    def __init__(self, venv: VecEnv) -> None:
        self.venv, self._normalizer = venv, unwrap_vec_normalize(venv)
        self._spec = ObservationSpec(venv.observation_space)
        self._raw_spec = self._normalizer and ObservationSpec(self._normalizer.venv.observation_space)
        self._reader: MaskReader | None = None
        self._has_warned = False

    def reset(self, step: int) -> tuple[Arrays, np.ndarray | None]:
        """The first observations and their masks."""
        statistics = self._statistics()
        obs: Any = self.venv.reset()
        self._raise_on(self._find_fault(obs, None, []), statistics, f"on its reset at step {step}")
        return obs, self.masks(obs)

    def step(self, actions: Any, step: int) -> tuple[Arrays, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        """`step` is the step count that this step will reach."""
        statistics = self._statistics()
        obs: Any
        obs, rewards, dones, infos = self.venv.step(actions)
        rewards, dones = np.asarray(rewards), np.array(dones, np.bool_)
        if rewards.dtype.kind != "f":
            rewards = rewards.astype(np.float32)
        if fault := self._find_fault(obs, rewards, infos if np.count_nonzero(dones) else []):
            self._raise_on(fault, statistics, f"at step {step}")
        return obs, rewards, dones, infos

    def masks(self, obs: Arrays, dones: np.ndarray | None = None, infos: Any = ()) -> np.ndarray | None:
        if not self.use_masking:
            return None
        # Not before the first reset: an env's `action_masks()` may need a running episode.
        self._reader = self._reader or MaskReader(self.venv)
        return self._reader.read(obs, dones, infos)

    def warn_if_out_of_bounds(self, observations: Arrays) -> None:
        """Once, for a batch of observations."""
        if self._has_warned or (self._normalizer and self._normalizer.norm_obs):
            return
        for key, rows in named(observations).items():
            sensor = self._spec.sensors[key]
            if isinstance(sensor.space, spaces.Box) and not sensor.is_pixels:
                rows = rows.reshape(-1, *sensor.shape)
                if (rows < sensor.low).any() or (rows > sensor.high).any():
                    self._has_warned = True
                    warnings.warn(f"The env returned an {sensor.label} outside its space, {sensor.space}", stacklevel=2)

    def _find_fault(self, obs: Arrays, rewards: Any, infos: list[dict[str, Any]]) -> tuple[int, str] | None:
        # One env's NaN spreads to all through VecNormalize's statistics, so what it was given is checked first.
        if self._normalizer and self._raw_spec:
            raw: Any = self._normalizer.old_obs
            raw_rewards = None if rewards is None else np.asarray(self._normalizer.old_reward, np.float64)
            if fault := self._raw_spec.find_fault(raw) or _find_bad_reward(raw_rewards):
                return fault
        if fault := self._spec.find_fault(obs) or _find_bad_reward(rewards):
            return fault
        for row, info in enumerate(infos):
            final = info.get("terminal_observation")
            if final is not None and (fault := self._spec.find_fault(map_arrays(lambda a: np.asarray(a)[None], final))):
                return row, f"{fault[1]} at the end of an episode"
        return None

    def _statistics(self) -> list[tuple[Any, dict[str, Any]]]:
        """VecNormalize replaces its arrays and never edits them, so these references are a snapshot."""
        if self._normalizer is None:
            return []
        owners = [self._normalizer.ret_rms, *named(self._normalizer.__dict__.get("obs_rms", {})).values()]
        return [(owner, dict(vars(owner))) for owner in owners]

    def _raise_on(self, fault: tuple[int, str] | None, statistics: list[tuple[Any, dict[str, Any]]], when: str) -> None:
        if fault is not None:
            for owner, values in statistics:
                vars(owner).update(values)
            raise ValueError(f"Env {fault[0]} returned {fault[1]} {when}. It has not reached the model.")


def _find_bad_reward(rewards: np.ndarray | None) -> tuple[int, str] | None:
    if rewards is None:
        return None
    good = np.isfinite(rewards)
    return None if np.count_nonzero(good) == good.size else (int(good.argmin()), "a NaN, infinite or missing reward")
