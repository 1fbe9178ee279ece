"""Any VecEnv's steps as arrays, checked: nothing that would poison a network gets past."""

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, unwrap_vec_normalize

from recall_rl.base.arrays import Arrays, map_arrays, named, unnamed
from recall_rl.base.protocols import Decision
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.base.transition import Observed, Transition
from recall_rl.wrappers.vector.batched import BatchedVecEnv, Info, active_rows, pending_rows
from recall_rl.wrappers.vector.masks import MaskReader

# Rewards that all stay below this size for this many steps are lost in a critic's noise, unless they are normalised.
TINY_REWARD, STEPS_BEFORE_DOUBT = 1e-5, 1000
_NO_TAP = contextlib.nullcontext()


class Feed:
    """It hands out no array that the env will overwrite. `squashed` is as for `ActionSpec`."""

    def __init__(self, venv: VecEnv, squashed: bool = False) -> None:
        self.venv, self.use_masking, self._normalizer = venv, True, unwrap_vec_normalize(venv)
        self.actions, self._spec = ActionSpec(venv.action_space, squashed), ObservationSpec(venv.observation_space)
        self._raw_spec = self._normalizer and ObservationSpec(self._normalizer.venv.observation_space)
        self.pending: np.ndarray | None = None  # the rows whose last action has no outcome yet
        self._reader: MaskReader | None = None
        self._everyone = np.ones(venv.num_envs, np.bool_)
        self.may_idle = isinstance(venv.unwrapped, BatchedVecEnv)
        self._batched = venv if isinstance(venv, BatchedVecEnv) else None
        self._has_warned, self._largest_reward, self._rewards_seen = False, 0.0, 0

    def reset(self, step: int) -> Observed:
        statistics = self._statistics()
        obs = map_arrays(np.array, self.venv.reset())
        self._raise_on(self._find_fault(obs, None, None), statistics, f"on its reset at step {step}")
        return self._observed(obs, None, ())

    def step(self, actions: Any, step: int, obs: Arrays, raw_obs: Arrays) -> Transition:
        nothing = np.zeros(0)
        now = Observed(obs, raw_obs, None, self._everyone)
        return self.take(now, nothing, nothing, Decision(self.actions.from_env(actions), nothing), step)

    def take(self, now: Observed, starts: np.ndarray, state: np.ndarray, decision: Decision, steps: int) -> Transition:
        """Step the envs with `decision`'s actions. `steps` is the run's count so far, for messages."""
        (obs, raw_obs, masks, active), actions = now, self.actions.to_env(decision.actions)
        statistics, episodes, tap, size = self._statistics(), None, None, int(np.count_nonzero(active))
        infos: Sequence[Info]
        if self._batched is not None:
            next_obs, rewards, terminated, truncated, final, infos, episodes = self._batched.step_batch(actions)
            dones = terminated | truncated
        else:
            with _NO_TAP if self._normalizer is None else _Tap(self._normalizer, raw_obs) as tap:
                next_obs, rewards, dones, infos = self.venv.step(actions)  # type: ignore[assignment]
            if type(self.venv) is not DummyVecEnv:  # which returns copies, of the right types
                next_obs, dones = map_arrays(np.array, next_obs), np.array(dones, np.bool_)
                rewards = rewards if (rewards := np.asarray(rewards)).dtype.kind == "f" else rewards.astype(np.float32)
            final, truncated = _endings(obs, next_obs, dones, infos)
        if fault := self._find_fault(next_obs, rewards, None if final is next_obs else final):
            self._raise_on(fault, statistics, f"at step {steps + size}")
        raw_rewards, raw_final = rewards, final
        if self._normalizer is not None and tap is not None:
            raw_rewards, raw_final = self._normalizer.get_original_reward(), self.unnormalized(final, tap.final_obs)
        following = self._observed(next_obs, dones, infos)
        self.pending = pending_rows(self.venv) if self.may_idle else None
        if self.pending is not None:
            active = active & ~self.pending
            size = int(np.count_nonzero(active))
        return Transition(
            obs, raw_obs, starts, state, masks, active, size, decision, actions,
            rewards, raw_rewards, dones, truncated, final, raw_final, infos, episodes, following,
        )  # fmt: skip

    def unnormalized(self, obs: Arrays, original: Arrays) -> Arrays:
        """`obs` with the parts that VecNormalize changed put back. Frames stacked outside it have no original."""
        if self._normalizer is None or not self._normalizer.norm_obs:
            return obs
        parts = {key: named(original)[key] for key in named(self._normalizer.obs_rms)}
        fits = all(key in named(obs) and named(obs)[key].shape == part.shape for key, part in parts.items())
        return unnamed(named(obs) | parts) if fits else obs

    def warn_if_out_of_bounds(self, observations: Arrays) -> None:
        """Once, for a batch of observations."""
        if self._has_warned or (self._normalizer and self._normalizer.norm_obs):
            return
        for key, rows in named(observations).items():
            sensor = self._spec.sensors[key]
            if isinstance(sensor.space, spaces.Box) and not sensor.is_pixels and sensor.width:
                rows = rows.reshape(-1, *sensor.shape)
                if np.count_nonzero(rows < sensor.low) or np.count_nonzero(rows > sensor.high):
                    self._has_warned = True
                    warnings.warn(f"The env returned an {sensor.label} outside its space, {sensor.space}", stacklevel=2)

    def warn_if_tiny(self, rewards: np.ndarray) -> None:
        """Once, for rewards as they will be learned from."""
        if self._largest_reward >= TINY_REWARD:
            return
        self._largest_reward = max(self._largest_reward, float(np.abs(rewards).max()))
        self._rewards_seen += rewards.size
        if 0 < self._largest_reward < TINY_REWARD and self._rewards_seen >= STEPS_BEFORE_DOUBT:
            warnings.warn(
                f"No reward has been larger than {self._largest_reward:.1g}, which is too small to learn from. "
                "Scale them to about 1, or with PPO set normalize_reward=True.",
                stacklevel=2,
            )
            self._largest_reward = TINY_REWARD

    def _observed(self, obs: Arrays, dones: np.ndarray | None, infos: Sequence[Info]) -> Observed:
        masks = None
        if self.use_masking:  # not before the first reset: an env's `action_masks()` may need a running episode
            self._reader = self._reader or MaskReader(self.venv)
            masks = self._reader.read(obs, dones, infos)
        raw_obs = obs if self._normalizer is None else self.unnormalized(obs, self._normalizer.get_original_obs())
        active = active_rows(self.venv) if self.may_idle else None
        return Observed(obs, raw_obs, masks, self._everyone if active is None else active)

    def _find_fault(self, obs: Arrays, rewards: np.ndarray | None, final: Arrays | None) -> tuple[int, str] | None:
        # One env's NaN spreads to all through VecNormalize's statistics, so what it was given is checked first.
        if self._normalizer and self._raw_spec:
            raw: Any = self._normalizer.old_obs
            raw_rewards = None if rewards is None else np.asarray(self._normalizer.old_reward, np.float64)
            if fault := self._raw_spec.find_fault(raw) or _find_bad_reward(raw_rewards):
                return fault
        if fault := self._spec.find_fault(obs) or _find_bad_reward(rewards):
            return fault
        fault = None if final is None else self._spec.find_fault(final)
        return fault and (fault[0], f"{fault[1]} at the end of an episode")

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


class _Tap:
    """Lies inside VecNormalize for one step, which would keep final observations only clipped."""

    final_obs: Arrays

    def __init__(self, normalizer: VecEnvWrapper, raw_obs: Arrays) -> None:
        self._normalizer, self._before = normalizer, raw_obs

    def __enter__(self) -> "_Tap":
        self._venv, self._normalizer.venv = self._normalizer.venv, self  # type: ignore[assignment]
        return self

    def __exit__(self, *_: object) -> None:
        self._normalizer.venv = self._venv

    def __getattr__(self, name: str) -> Any:
        return getattr(self._venv, name)

    def step_wait(self) -> Any:
        result = obs, _, dones, infos = self._venv.step_wait()
        self.final_obs = _endings(self._before, map_arrays(np.array, obs), dones, infos)[0]
        return result


def _endings(before: Arrays, obs: Arrays, dones: np.ndarray, infos: Sequence[Info]) -> tuple[Arrays, np.ndarray]:
    """Final observations and `truncated`, from SB3's infos. An env that gives none has stayed where it was."""
    truncated = np.zeros(len(dones), np.bool_)
    if not np.count_nonzero(dones):
        return obs, truncated
    final = map_arrays(np.array, obs)
    for row in np.flatnonzero(dones).tolist():
        given = infos[row].get("terminal_observation")
        truncated[row] = given is not None and infos[row].get("TimeLimit.truncated", False)
        for key, rows in named(final).items():
            if given is not None:
                rows[row] = named(given)[key]
            elif np.shape(named(before).get(key, ())) == rows.shape:
                rows[row] = named(before)[key][row]
    return final, truncated


def _find_bad_reward(rewards: np.ndarray | None) -> tuple[int, str] | None:
    if rewards is None:
        return None
    good = np.isfinite(rewards)
    return None if np.count_nonzero(good) == good.size else (int(good.argmin()), "a NaN, infinite or missing reward")
