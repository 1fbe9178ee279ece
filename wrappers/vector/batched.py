"""A VecEnv that reports each step as arrays, and says which of its rows are real steps."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from recall_rl.base.arrays import Arrays, map_arrays
from recall_rl.base.spaces.actions import MASK_KEYS

Info: TypeAlias = dict[str, Any]


class BatchStep(NamedTuple):
    obs: Arrays  # flat; what the next step acts on, and never an array that the env will overwrite
    rewards: np.ndarray  # [n] float32, 0 in rows that were not active
    terminated: np.ndarray  # [n] bool
    truncated: np.ndarray  # [n] bool, False where terminated
    final_obs: Arrays  # what each action led to: `obs`, except where a row ended and was reset at once
    infos: Sequence[Info]  # in SB3's form
    episodes: list[Info]  # Monitor's "r", "l" and "t", and any "is_success", for each episode that has just ended


class BatchedVecEnv(VecEnv):
    """`active` [n] marks the rows whose next step is a real one. It is replaced, never edited.

    A row that is not active ignores its action, and returns a reward of 0 and neither ending. After an episode's end,
    that step brings the next episode's first observation.

    `pending` [n] marks the active rows that have acted and still wait for the outcome, as members of a team do while
    others move. Such a row ignores further actions and keeps its observation. Its real step is the one that brings the
    outcome, and belongs to the action that it took first. It is None while no row waits.
    """

    pending: np.ndarray | None = None

    def __init__(self, num_envs: int, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.active = np.ones(num_envs, np.bool_)
        VecEnv.__init__(self, num_envs, observation_space, action_space)

    @abstractmethod
    def step_batch(self, actions: Any) -> BatchStep:
        """`actions` are as `ActionSpec.to_env` gives them, or `to_arrays`, which spares hybrid ones a loop."""

    @abstractmethod
    def info_masks(self) -> tuple[np.ndarray, Any] | None:
        """The action masks in the infos that came with the latest observations: which rows have one, and theirs."""

    def step_async(self, actions: Any) -> None:
        self.actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        step = self.step_batch(self.actions)
        return step.obs, step.rewards, step.terminated | step.truncated, list(step.infos)


def active_rows(venv: VecEnv) -> np.ndarray | None:
    """[n] bool, the rows whose next step is a real one, through any wrappers. None if all are."""
    base = venv.unwrapped
    if not isinstance(base, BatchedVecEnv) or np.count_nonzero(base.active) == base.num_envs:
        return None
    return base.active


def pending_rows(venv: VecEnv) -> np.ndarray | None:
    """`BatchedVecEnv.pending`, through any wrappers."""
    base = venv.unwrapped
    return base.pending if isinstance(base, BatchedVecEnv) else None


class LazyInfos(Sequence[Info]):
    """One info for each env, built when it is first read."""

    def __init__(self, n: int, build: Callable[[int], Info]) -> None:
        self._rows, self._build = range(n), build
        self._built: dict[int, Info] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[row] for row in self._rows[index]]
        row = self._rows[index]
        if row not in self._built:
            self._built[row] = self._build(row)
        return self._built[row]

    def __setitem__(self, index: int, info: Info) -> None:
        self._built[self._rows[index]] = info

    def __eq__(self, other: object) -> bool:
        return self[:] == other

    def __reduce__(self) -> tuple[type, tuple[list[Info]]]:
        return list, (self[:],)

    def __repr__(self) -> str:
        return repr(self[:])


def step_infos(own: Callable[[int], Info], terminated: np.ndarray, truncated: np.ndarray, final: Arrays) -> LazyInfos:
    """Each row's `own` info, with the keys that SB3 adds."""

    def build(row: int) -> Info:
        info = own(row)
        info["TimeLimit.truncated"] = bool(truncated[row])
        if terminated[row] or truncated[row]:
            info["terminal_observation"] = map_arrays(lambda rows: rows[row].copy(), final)
        return info

    return LazyInfos(len(terminated), build)


def mask_of(info: Info) -> Any:
    return info.get(MASK_KEYS[0], info.get(MASK_KEYS[1]))
