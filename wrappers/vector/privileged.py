"""What only the critic sees. It travels beside the observations, so no actor, Agent or export can come to need it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from recall_rl.wrappers.games.members import MemberVecEnv

# A larger state is a picture in all likelihood, which one dense layer would learn little from, and slowly.
LARGEST_STATE = 4096


def flat_state(game: Any) -> np.ndarray | None:
    """A PettingZoo game's `state()` as float32 [size], or None if it has none."""
    try:
        state = game.state()
    except NotImplementedError:
        return None
    except (AttributeError, TypeError):  # PettingZoo's wrappers call the game's, even where that is data
        if callable(getattr(getattr(game, "unwrapped", game), "state", None)):
            raise
        return None
    return None if state is None else _flat(state)


def _flat(state: Any) -> np.ndarray:
    if isinstance(state, Mapping | tuple):
        return np.concatenate([_flat(part) for part in (state.values() if isinstance(state, Mapping) else state)])
    return np.array(state, np.float32).reshape(-1)


def privileged_size(venv: VecEnv) -> int:
    """How many values the env offers the critic. A Gymnasium env does so with a `state_space` and a `state()`."""
    if isinstance(base := venv.unwrapped, MemberVecEnv):
        return base.privileged_size
    if not (isinstance(base, DummyVecEnv) and base.has_attr("state") and callable(base.get_attr("state", 0)[0])):
        return 0
    space = _state_space(venv)
    return size if space is not None and (size := spaces.flatdim(space)) <= LARGEST_STATE else 0


def _state_space(venv: VecEnv) -> spaces.Space | None:
    space = venv.get_attr("state_space", 0)[0] if venv.has_attr("state_space") else None
    return space if isinstance(space, spaces.Space) and space.is_np_flattenable else None


class PrivilegedReader:
    """Gives float32 [n, size], or None if `size` is 0. Call `read` before each step."""

    latest: np.ndarray | None = None

    def __init__(self, size: int = 0) -> None:
        self.size = size
        self._base: Any = None

    def read(self, venv: Any) -> np.ndarray | None:
        if not self.size:
            return None
        if venv.unwrapped is not self._base:
            self._connect(venv.unwrapped)
        if self._space is None:
            values = self._base.privileged()
        else:
            values = np.array([spaces.flatten(self._space, one) for one in self._base.env_method("state")], np.float32)
        self.latest = self._checked(values)
        return values

    def read_final(self, rows: np.ndarray) -> np.ndarray | None:
        """Of some rows that the step just taken has cut short.

        A Gymnasium env has been reset by now, so its state before that step stands in.
        """
        if self.latest is None:
            return None
        return self._checked(self._base.privileged(final=True)[rows]) if self._space is None else self.latest[rows]

    def _connect(self, base: VecEnv) -> None:
        self._space = None if isinstance(base, MemberVecEnv) else _state_space(base)
        offered = privileged_size(base) if self._space is None else spaces.flatdim(self._space)
        if offered != self.size:
            raise ValueError(
                f"This model's critic reads {self.size} privileged values, but the env offers {offered}. "
                "It can play here, but learns only in an env with the same state() or the same kind of team."
            )
        self._base, self.latest = base, None

    def _checked(self, values: np.ndarray) -> np.ndarray:
        if values.shape[1:] != (self.size,):
            raise ValueError(
                f"The env's state() gave {values.shape[1]} privileged values, and not {self.size}. If its size must "
                "change, train with policy_kwargs={'privileged_size': 0}."
            )
        if not np.isfinite(values).all():
            raise ValueError("The env's state() holds a NaN or infinite value. It has not reached the model.")
        return values
