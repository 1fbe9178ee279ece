"""Tasks whose reward lies many actions away."""

import numpy as np
from gymnasium import spaces

from recall_rl.base.arguments import check_integer, check_number
from recall_rl.envs.puzzle import Puzzle, answer_reward
from recall_rl.envs.task import Action


class KeyDoor(Puzzle):
    """Credit across noise: the first action must take the key that is shown, and the last step pays for it.

    Every step between pays Gaussian noise of the spread `noise`, and shows nothing of the key.
    """

    _state_names = "key", "has_key"
    KEYS = 3

    def __init__(self, length: int = 60, noise: float = 0.1) -> None:
        super().__init__(check_integer("length", length, 2), self.KEYS + 1, self.KEYS)
        self.noise = check_number("noise", noise, 0)

    def best_action(self) -> int:
        return self.key if self.step_count == 0 else 0

    def _begin(self) -> None:
        self.key, self.has_key = self._draw(self.KEYS), False

    def _play(self, action: int) -> float:
        if self.step_count == 0:
            self.has_key = action == self.key
        if self._is_last_step:
            return answer_reward(self.has_key, self.KEYS)
        return self.noise * self.np_random.standard_normal()

    def _show(self, observation: np.ndarray) -> None:
        observation[self.key], observation[-1] = self.step_count == 0, self._is_last_step


class Homing(Puzzle):
    """Integrating motion: drift in the plane for `drift` steps, seeing only the wind, then steer back in as many.

    The last step pays 1, less the squared distance from home as a share of what the drift leaves on average.
    """

    _state_names = "position", "wind"

    def __init__(self, drift: int = 10) -> None:
        self.drift = check_integer("drift", drift, 1)
        super().__init__(2 * self.drift, 3, 1)
        self.action_space = spaces.Box(-1, 1, (2,), np.float32)

    def best_action(self) -> np.ndarray:
        return np.clip(-self.position, -1, 1).astype(np.float32)

    def _begin(self) -> None:
        self.position, self.wind = np.zeros(2), 2 * self.np_random.random(2) - 1

    def _read(self, action: Action) -> np.ndarray:
        values = np.asarray(action, np.float64)
        if values.shape != (2,) or not np.isfinite(values).all():
            raise ValueError(f"The action must be two finite numbers, not {action!r}")
        return np.minimum(np.maximum(values, -1), 1)

    def _play(self, action: np.ndarray) -> float:
        self.position = self.position + (self.wind if self.step_count < self.drift else action)
        self.wind = 2 * self.np_random.random(2) - 1 if self.step_count + 1 < self.drift else np.zeros(2)
        return 1 - float(self.position @ self.position) / (2 * self.drift / 3) if self._is_last_step else 0.0

    def _show(self, observation: np.ndarray) -> None:
        observation[:2], observation[2] = self.wind, self.step_count >= self.drift


class Lock(Puzzle):
    """A sparse reward: enter a fixed code of `digits` digits, each one of three. A wrong one starts it again.

    The agent sees how many digits it has entered. Opening the lock pays 1 and ends the episode.

    :param code: The seed from which the code is drawn.
    """

    _state_names = ("entered",)

    def __init__(self, digits: int = 14, code: int = 0) -> None:
        super().__init__(3 * check_integer("digits", digits, 1), digits + 1, 3)
        self.code = np.random.default_rng(check_integer("code", code, 0)).integers(3, size=digits).tolist()

    def best_action(self) -> int:
        return self.code[self.entered]

    def _begin(self) -> None:
        self.entered = 0

    def _play(self, action: int) -> float:
        self.entered = self.entered + 1 if action == self.code[self.entered] else 0
        self.running = self.entered < len(self.code)
        return 0.0 if self.running else 1.0

    def _show(self, observation: np.ndarray) -> None:
        observation[self.entered] = 1
