"""Find the action masks that an env offers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, unwrap_vec_normalize

from recall_rl.base.spaces.actions import MASK_KEY, ActionSpec, mask_in, mask_keys
from recall_rl.wrappers.vectorize import layers_of

METHOD = "action_masks"


class MaskReader:
    """Looks in the observation's "action_mask", then for `action_masks()`, and then in the info."""

    def __init__(self, venv: VecEnv) -> None:
        self.spec, self._rows, self._base = ActionSpec(venv.action_space), venv.num_envs, venv.unwrapped
        space = venv.observation_space
        self._in_observation = isinstance(space, spaces.Dict) and bool(mask_keys(space.spaces))
        self._ask = _find_method(venv) if self.spec.branches and not self._in_observation else None
        # Whether the env has been seen to offer masks, even if only such as allow everything.
        self.is_offered = bool(self.spec.branches) and (self._in_observation or self._ask is not None)
        normalizer = unwrap_vec_normalize(venv)
        if self.spec.branches and normalizer and normalizer.norm_obs and mask_keys(normalizer.norm_obs_keys or ()):
            raise ValueError(f"VecNormalize would distort the action mask: leave {MASK_KEY!r} out of norm_obs_keys")

    def read(self, obs: Any, dones: np.ndarray | None = None, infos: Sequence[dict[str, Any]] = ()) -> Any:
        """Masks [n, mask_size] for `obs`, or None if they allow everything. Give `dones` and `infos` after a step."""
        if not self.spec.branches:
            return None
        if self._in_observation:
            return self.spec.masks(mask_in(obs), self._rows)
        if self._ask is not None:
            return self.spec.masks(self._ask(), self._rows)
        reset_infos = getattr(self._base, "reset_infos", None) or [{}] * self._rows
        found = [info.get(MASK_KEY, info.get(METHOD)) for info in (reset_infos if dones is None else infos)]
        if dones is not None and dones.any():
            # An ended episode's info describes its last state, unless the env resets by some means of its own.
            is_stale = isinstance(self._base, DummyVecEnv | SubprocVecEnv)
            for row in np.flatnonzero(dones):
                fresh = reset_infos[row].get(MASK_KEY, reset_infos[row].get(METHOD))
                if fresh is not None or is_stale:
                    found[row] = fresh
        if all(mask is None for mask in found):
            return None
        self.is_offered = True
        everything = np.ones(self.spec.mask_size, np.bool_)
        return self.spec.masks([everything if mask is None else mask for mask in found], self._rows)


def _find_method(venv: VecEnv) -> Callable[[], Any] | None:
    for layer in layers_of(venv):
        if hasattr(type(layer), METHOD):
            return getattr(layer, METHOD)
    try:
        if not venv.has_attr(METHOD):
            return None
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
