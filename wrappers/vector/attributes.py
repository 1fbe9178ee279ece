"""SB3's access to each env's attributes, for a Gymnasium vector env."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from stable_baselines3.common import env_util
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from recall_rl.wrappers.vector.batched import BatchedVecEnv
from recall_rl.wrappers.vector.task_rewards import VectorTaskRewards

_SINGLE = {"observation_space": "single_observation_space", "action_space": "single_action_space"}


def vector_layers(env: VectorEnv) -> list[VectorEnv]:
    """The user's vector env and those inside it, outermost first."""
    inner = vector_layers(env.env) if isinstance(env, VectorWrapper) else []
    return inner if isinstance(env, VectorTaskRewards) else [env, *inner]


class VectorAttributes(BatchedVecEnv):
    """Looks in the separate envs of a SyncVectorEnv or AsyncVectorEnv, and then in the vector env and its wrappers.

    A value of the vector env itself is split among the rows if it is an array with one for each, and else repeated.
    """

    env: VectorEnv

    def has_attr(self, attr_name: str) -> bool:
        return self._members_have(attr_name) or self.owner_of(attr_name) is not None

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if self._members_have(attr_name):
            # Gymnasium's own get_attr calls whatever is callable.
            return self._pick(self._call("get_wrapper_attr", attr_name), indices)
        name = _SINGLE.get(attr_name, attr_name)
        return self._pick(self._split(getattr(self.owner_of(name) or self.env, name)), indices)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        base, rows, owner = self.env.unwrapped, list(self._get_indices(indices)), self.owner_of(attr_name)
        is_for_members = owner is None or self._members_have(attr_name)
        if is_for_members and isinstance(base, SyncVectorEnv):
            for row in rows:
                base.envs[row].set_wrapper_attr(attr_name, value)
        elif is_for_members and isinstance(base, AsyncVectorEnv):
            values = [value] * self.num_envs if indices is None else self.get_attr(attr_name)
            base.set_attr(attr_name, [value if row in rows else old for row, old in enumerate(values)])
        elif self._has_rows(getattr(owner, attr_name, None)):
            getattr(owner, attr_name)[rows] = value
        else:
            self._require_all(rows, f"set {attr_name}")
            setattr(owner or base, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        base, rows = self.env.unwrapped, list(self._get_indices(indices))
        is_for_members = self._members_have(method_name)
        if is_for_members and isinstance(base, SyncVectorEnv):
            return [base.envs[row].get_wrapper_attr(method_name)(*args, **kwargs) for row in rows]
        self._require_all(rows, f"call {method_name}")
        if is_for_members:
            return self._pick(self._call(method_name, *args, **kwargs), rows)
        method = getattr(self.owner_of(method_name) or self.env, method_name)
        return self._pick(self._split(method(*args, **kwargs)), rows)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        base, layers = self.env.unwrapped, vector_layers(self.env)
        # SB3 asks for Monitor to learn whether infos report episodes, which they do.
        if wrapper_class is Monitor or any(isinstance(layer, wrapper_class) for layer in layers):
            found = [True] * self.num_envs
        elif isinstance(base, SyncVectorEnv):
            found = [env_util.is_wrapped(env, wrapper_class) for env in base.envs]
        elif isinstance(base, AsyncVectorEnv):  # Gymnasium prints an env as <Wrapper<Wrapper<Env<id>>>>
            found = [f"<{wrapper_class.__name__}<" in text for text in base.call("__str__")]
        else:
            found = [False] * self.num_envs
        return self._pick(found, indices)

    def owner_of(self, name: str) -> VectorEnv | None:
        """The outermost of the vector env's layers that has this attribute."""
        return next((layer for layer in vector_layers(self.env) if hasattr(layer, name)), None)

    def _members_have(self, name: str) -> bool:
        """Asked first, because an AsyncVectorEnv's process ends on an AttributeError."""
        has_members = isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        return has_members and all(self._call("has_wrapper_attr", name))

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Sequence[Any]:
        base = self.env.unwrapped
        assert isinstance(base, SyncVectorEnv | AsyncVectorEnv)
        return base.call(name, *args, **kwargs)

    def _has_rows(self, value: Any) -> bool:
        return isinstance(value, np.ndarray) and value.shape[:1] == (self.num_envs,)

    def _split(self, value: Any) -> Sequence[Any]:
        return value if self._has_rows(value) else [value] * self.num_envs

    def _pick(self, values: Sequence[Any], indices: VecEnvIndices) -> list[Any]:
        return [values[row] for row in self._get_indices(indices)]

    def _require_all(self, rows: list[int], action: str) -> None:
        if len(set(rows)) < self.num_envs:
            kind = type(self.env.unwrapped).__name__
            raise NotImplementedError(f"{kind} can {action} only for all of its envs at once: leave out indices")
