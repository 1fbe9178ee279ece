"""Find the action masks that an env offers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, unwrap_vec_normalize

from recall_rl.base.spaces.actions import MASK_KEY, ActionSpec, mask_in, mask_keys
from recall_rl.wrappers.vector.batched import BatchedVecEnv, Info, active_rows, mask_of
from recall_rl.wrappers.vector.gymnasium_vector import GymnasiumVecEnv
from recall_rl.wrappers.vector.pool import WorkerVecEnv
from recall_rl.wrappers.vectorize import layers_of

METHOD = "action_masks"


class MaskReader:
    """Looks in the observation's "action_mask", then for `action_masks()`, and then in the info.

    Rows that are not active allow everything, as an ended episode's mask may allow nothing.
    """

    def __init__(self, venv: VecEnv) -> None:
        self.spec, self._rows, self._base = ActionSpec(venv.action_space), venv.num_envs, venv.unwrapped
        self._batched = venv if isinstance(venv, BatchedVecEnv) else None  # a wrapper may add masks to the infos
        space, self._may_idle = venv.observation_space, isinstance(self._base, BatchedVecEnv)
        self._in_observation = isinstance(space, spaces.Dict) and bool(mask_keys(space.spaces))
        self._ask = find_mask_method(venv) if self.spec.branches and not self._in_observation else None
        # Whether the env has been seen to offer masks, even if only such as allow everything.
        self.is_offered = bool(self.spec.branches) and (self._in_observation or self._ask is not None)
        normalizer = unwrap_vec_normalize(venv)
        if self.spec.branches and normalizer and normalizer.norm_obs and mask_keys(normalizer.norm_obs_keys or ()):
            raise ValueError(f"VecNormalize would distort the action mask: leave {MASK_KEY!r} out of norm_obs_keys")

    def read(self, obs: Any, dones: np.ndarray | None = None, infos: Sequence[Info] = ()) -> np.ndarray | None:
        """Masks [n, mask_size] for `obs`, or None if they allow everything.

        Give `dones` and `infos` after a step. A BatchedVecEnv needs neither.
        """
        if not self.spec.branches:
            return None
        if self._in_observation or self._ask is not None:
            value = mask_in(obs, self.spec) if self._ask is None else self._ask()
            return self.spec.masks(value, self._rows, self._active())
        found = self._in_infos(dones, infos) if self._batched is None else self._batched.info_masks()
        if found is None:
            return None
        self.is_offered = True
        rows, value = found
        masks, active = np.ones((self._rows, self.spec.mask_size), np.bool_), self._active()
        masks[rows] = self.spec.mask_rows(value, len(rows))
        return self.spec.masks(masks, self._rows, active)

    def _active(self) -> np.ndarray | None:
        return active_rows(self._base) if self._may_idle else None

    def _in_infos(self, dones: np.ndarray | None, infos: Sequence[Info]) -> tuple[np.ndarray, list[Any]] | None:
        reset_infos = getattr(self._base, "reset_infos", None) or [{}] * self._rows
        found = [mask_of(info) for info in (reset_infos if dones is None else infos)]
        if dones is not None and dones.any():
            # An ended episode's info describes its last state, unless the env resets by some means of its own.
            is_stale = isinstance(self._base, DummyVecEnv | SubprocVecEnv | BatchedVecEnv)
            for row in np.flatnonzero(dones):
                fresh = mask_of(reset_infos[row])
                if fresh is not None or is_stale:
                    found[row] = fresh
        rows = [row for row, mask in enumerate(found) if mask is not None]
        return (np.array(rows), [found[row] for row in rows]) if rows else None


def find_mask_method(venv: VecEnv) -> Callable[[], Any] | None:
    """What returns the masks of all the envs, if they offer `action_masks`."""
    for layer in layers_of(venv):
        if hasattr(type(layer), METHOD):
            return getattr(layer, METHOD)
    try:
        if not venv.has_attr(METHOD):
            return None
        if isinstance(layer, GymnasiumVecEnv):
            return _vector_method(layer)
        if isinstance(layer, WorkerVecEnv):
            return lambda: _unless_missing([mask for masks in layer.in_workers(_masks_in_worker) for mask in masks])
        if isinstance(layer, DummyVecEnv):
            methods = layer.get_attr(METHOD)
            if all(map(callable, methods)):
                return lambda: [method() for method in methods]
            return None if any(mask is None for mask in methods) else lambda: layer.get_attr(METHOD)
        # Some VecEnvs claim to have every attribute.
        return None if venv.env_method(METHOD) is None else lambda: venv.env_method(METHOD)
    except (NotImplementedError, AttributeError):
        return None
    except EOFError as error:
        raise RuntimeError("An env's process ended when its action_masks() was called. Is that a method?") from error


def _vector_method(venv: GymnasiumVecEnv) -> Callable[[], Any]:
    owner, base = venv.owner_of(METHOD), venv.env.unwrapped
    if owner is not None:
        return lambda: masks() if callable(masks := getattr(owner, METHOD)) else masks
    assert isinstance(base, SyncVectorEnv | AsyncVectorEnv)
    return lambda: _unless_missing(list(base.call(METHOD)))  # a method's result, or an attribute


def _masks_in_worker(venv: VecEnv) -> list[Any]:
    return [masks() if callable(masks) else masks for masks in venv.get_attr(METHOD)]


def _unless_missing(masks: list[Any]) -> list[Any] | None:
    return None if masks[0] is None else masks
