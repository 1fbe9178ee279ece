"""What the suite's tasks share: a fixed length, a best player, and one vector to observe."""

from abc import abstractmethod
from typing import Any

import numpy as np
from gymnasium import spaces

from recall_rl.base.arguments import check_integer
from recall_rl.envs.task import Action, Step, Task


class Puzzle(Task):
    """A task with one kind of difficulty, whose episodes end after `length` steps.

    :param width: Values in an observation, each from -1 to 1.
    :param choices: How many actions there are, unless a subclass sets another action space.
    """

    best_score = 1.0  # the mean return of `best_action`, which no agent can beat

    def __init__(self, length: int, width: int, choices: int) -> None:
        self.length, self._width, self._choices = check_integer("length", length, 1), width, choices
        self.observation_space = spaces.Box(-1, 1, (width,), np.float32)
        self.action_space = spaces.Discrete(choices)

    def step(self, action: Action) -> Step:
        self._check_running()
        reward = self._play(self._read(action))
        self.step_count += 1
        self.running &= self.step_count < self.length
        return self._observe(), float(reward), not self.running, False, {}

    @abstractmethod
    def best_action(self) -> Action:
        """What the best agent would do now. It uses only what the episode has shown, and the task's fixed rules."""

    @property
    def _is_last_step(self) -> bool:
        return self.step_count == self.length - 1

    def _read(self, action: Action) -> Action:
        return self._choice(action, self._choices)

    def _observe(self) -> np.ndarray:
        observation = np.zeros(self._width, np.float32)
        self._show(observation)
        return observation

    def _draw(self, count: int) -> int:
        """Uniform from 0 to `count` - 1, several times faster than `integers`."""
        return int(self.np_random.random() * count)

    @abstractmethod
    def _play(self, action: Any) -> float:
        """The reward for what `_read` gave. `step_count` has not moved on yet."""

    @abstractmethod
    def _show(self, observation: np.ndarray) -> None:
        """Fill in an observation of zeros."""


class FinalAnswer(Puzzle):
    """Only the last action counts."""

    answer: int

    def best_action(self) -> int:
        return self.answer if self._is_last_step else 0

    def _play(self, action: int) -> float:
        return answer_reward(action == self.answer, self._choices) if self._is_last_step else 0.0


def answer_reward(is_right: bool, choices: int) -> float:
    """Guessing earns 0 on average."""
    return 1.0 if is_right else -1 / (choices - 1)
