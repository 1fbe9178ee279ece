"""What a run logs of its envs: the returns, the reward of a step, and the numbers in `info`."""

import math
import warnings
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

from recall_rl.agents.acting.episodes import WAS_CUT
from recall_rl.base.transition import Transition
from recall_rl.runs.files.progress import HIGH_REWARD, INFO, INFO_PER_STEP, LOW_REWARD, RECENT_EPISODES, STEP_REWARD

MOST_NAMES, MOST_LEVELS = 200, 3
_NUMBERS = int, float, np.integer, np.floating, np.bool_
# What wrappers add, and not the env.
_PLUMBING = frozenset(
    {"TimeLimit.truncated", "terminal_observation", "episode", "action_mask", "action_masks", WAS_CUT}
)


def recent_returns(model: BaseAlgorithm) -> list[float]:
    return [float(episode["r"]) for episode in model.ep_info_buffer or ()][-RECENT_EPISODES:]


def numbers_in(info: Mapping[Any, Any], prefix: str = "", levels: int = MOST_LEVELS) -> Iterator[tuple[str, float]]:
    """Finite numbers and flags by name. Those of a nested dict have a path, such as "score/coins"."""
    for key, value in info.items():
        if key in _PLUMBING:
            continue
        if isinstance(value, np.ndarray) and value.size == 1:
            value = value.item()
        if isinstance(value, _NUMBERS) and -1e38 < value < 1e38:  # TensorBoard holds float32
            yield f"{prefix}{key}", float(value)
        elif isinstance(value, dict) and levels > 1:
            yield from numbers_in(value, f"{prefix}{key}/", levels - 1)


def mean_numbers(infos: Iterable[Mapping[Any, Any]]) -> dict[str, float]:
    found = defaultdict(list)
    for info in infos:
        for name, value in numbers_in(info):
            found[name].append(value)
    return {name: sum(values) / len(values) for name, values in found.items()}


class StockStep(NamedTuple):
    """What `Measures` reads of a `Transition`, for a model that has none."""

    raw_rewards: np.ndarray
    dones: np.ndarray
    infos: Sequence[Mapping[Any, Any]]
    active: np.ndarray

    @classmethod
    def of(cls, names: dict[str, Any]) -> "StockStep":
        """From a callback's `locals`."""
        normalizer, infos = names["self"].get_vec_normalize_env(), names["infos"]
        paid = names["rewards"] if normalizer is None else normalizer.get_original_reward()
        rewards = np.array([info.get("task_reward", reward) for info, reward in zip(infos, paid, strict=True)])
        return cls(rewards, names["dones"], infos, np.ones(len(infos), np.bool_))


class Measures:
    def __init__(self) -> None:
        self._rewards: list[np.ndarray] = []
        self._total, self._count, self._low, self._high = 0.0, 0, math.inf, -math.inf
        self._final_infos: deque[Mapping[Any, Any]] = deque(maxlen=RECENT_EPISODES)
        self._sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0])
        self._names: set[str] = set()
        self._turn = 0

    def add(self, step: Transition | StockStep) -> None:
        """One step of all envs. Of the episodes that go on, one env's info is read, in turn, to keep it cheap."""
        dones, infos = step.dones, step.infos
        self._rewards.append(step.raw_rewards[step.active])
        if len(self._rewards) >= 1024:
            self._fold()
        if np.count_nonzero(dones):
            self._final_infos.extend(infos[row] for row in np.flatnonzero(dones)[-RECENT_EPISODES:].tolist())
        self._turn = (self._turn + 1) % len(dones)
        for name, value in numbers_in(infos[self._turn]) if step.active[self._turn] else ():
            sums = self._sums[name]
            sums[0] += value
            sums[1] += 1

    def take(self) -> dict[str, float]:
        """Columns for the log. Those of steps cover the time since the last call."""
        self._fold()
        row = {f"{INFO}{name}": value for name, value in mean_numbers(self._final_infos).items()}
        row |= {f"{INFO_PER_STEP}{name}": total / count for name, (total, count) in self._sums.items()}
        self._names.update([name for name in row if name not in self._names][: MOST_NAMES - len(self._names)])
        if row.keys() - self._names:
            warnings.warn(
                f"The log has room for {MOST_NAMES} columns from info, and leaves out the rest.", stacklevel=1
            )
        row = {name: value for name, value in row.items() if name in self._names}
        if self._count:
            row |= {STEP_REWARD: self._total / self._count, LOW_REWARD: self._low, HIGH_REWARD: self._high}
        self._total, self._count, self._low, self._high, self._turn = 0.0, 0, math.inf, -math.inf, 0
        self._sums.clear()
        return row

    def _fold(self) -> None:
        if self._rewards and len(rewards := np.concatenate(self._rewards, dtype=np.float64)):
            self._total, self._count = self._total + float(rewards.sum()), self._count + len(rewards)
            self._low, self._high = min(self._low, float(rewards.min())), max(self._high, float(rewards.max()))
        self._rewards = []
