"""What the suite's tasks share: a step count, a best player, and a state that checkpoints can hold."""

from abc import abstractmethod
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from recall_rl.base.arguments import check_integer


class Puzzle(gym.Env[np.ndarray, Any]):
    """A task with one kind of difficulty, whose episodes end after `length` steps.

    :param width: Values in an observation, each from -1 to 1.
    :param choices: How many actions there are, unless a subclass sets another action space.
    """

    best_score = 1.0  # the mean return of `best_action`, which no agent can beat
    _state_names: tuple[str, ...] = ()  # the attributes that `_begin` sets

    def __init__(self, length: int, width: int, choices: int) -> None:
        self.length, self._width, self._choices = check_integer("length", length, 1), width, choices
        self.observation_space = spaces.Box(-1, 1, (width,), np.float32)
        self.action_space = spaces.Discrete(choices)
        self.step_count, self.running = 0, False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.step_count, self.running = 0, True
        self._begin()
        return self._observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if not self.running:
            raise gym.error.ResetNeeded("No episode is running: call reset() before step()")
        reward = self._play(self._read(action))
        self.step_count += 1
        self.running &= self.step_count < self.length
        return self._observe(), float(reward), not self.running, False, {}

    @abstractmethod
    def best_action(self) -> Any:
        """What the best agent would do now. It uses only what the episode has shown, and the task's fixed rules."""

    def state_dict(self) -> dict[str, Any]:
        names = "step_count", "running", *self._state_names
        state = {name: deepcopy(getattr(self, name, None)) for name in names}
        return state | {"rng": self.np_random.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in "step_count", "running", *self._state_names:
            setattr(self, name, deepcopy(state[name]))
        self.np_random.bit_generator.state = state["rng"]

    @property
    def _is_last_step(self) -> bool:
        return self.step_count == self.length - 1

    def _read(self, action: Any) -> Any:
        value = action.item() if isinstance(action, np.ndarray | np.generic) and action.size == 1 else action
        if not isinstance(value, int) or not 0 <= value < self._choices:
            raise ValueError(f"The action must be an integer from 0 to {self._choices - 1}, not {action!r}")
        return value

    def _observe(self) -> np.ndarray:
        observation = np.zeros(self._width, np.float32)
        self._show(observation)
        return observation

    def _draw(self, count: int) -> int:
        """Uniform from 0 to `count` - 1, several times faster than `integers`."""
        return int(self.np_random.random() * count)

    @abstractmethod
    def _begin(self) -> None: ...

    @abstractmethod
    def _play(self, action: Any) -> float:
        """The reward. `step_count` has not moved on yet."""

    @abstractmethod
    def _show(self, observation: np.ndarray) -> None:
        """Fill in an observation of zeros."""


class Quiz(Puzzle):
    """Only the last action counts. The right answer earns 1, and guessing earns 0 on average."""

    answer: int

    def best_action(self) -> int:
        return self.answer if self._is_last_step else 0

    def _play(self, action: int) -> float:
        return marks(action == self.answer, self._choices) if self._is_last_step else 0.0


def marks(is_right: bool, choices: int) -> float:
    return 1.0 if is_right else -1 / (choices - 1)
