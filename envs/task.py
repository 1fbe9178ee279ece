"""What the built-in tasks share: a state that checkpoints can hold, and for some a hidden side to find."""

from abc import abstractmethod
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np

from recall_rl.base.arguments import unknown_name

CELLS = 21
CELL_PIXELS = 16
COLOURS = {".": (225, 225, 225), "G": (40, 160, 80), "g": (175, 220, 185), "A": (40, 90, 200)}


Action = int | np.integer | np.ndarray
Step = tuple[np.ndarray, float, bool, bool, dict]


class Task(gym.Env[np.ndarray, Action]):
    step_count, running = 0, False
    _state_names: tuple[str, ...] = ()  # the other attributes that change as it runs

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.step_count, self.running = 0, True
        self._begin()
        return self._observe(), {}

    def state_dict(self) -> dict[str, Any]:
        state = {name: deepcopy(getattr(self, name, None)) for name in ("step_count", "running", *self._state_names)}
        return state | {"rng": self.np_random.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in "step_count", "running", *self._state_names:
            setattr(self, name, deepcopy(state[name]))
        self.np_random.bit_generator.state = state["rng"]

    def _check_running(self) -> None:
        if not self.running:
            raise gym.error.ResetNeeded("No episode is running: call reset() before step()")

    @staticmethod
    def _choice(action: Action, count: int) -> int:
        value = action.item() if isinstance(action, np.ndarray | np.generic) and action.size == 1 else action
        if not isinstance(value, int) or not 0 <= value < count:
            raise ValueError(f"The action must be an integer from 0 to {count - 1}, not {action!r}")
        return value

    @abstractmethod
    def _begin(self) -> None:
        """Draw an episode."""

    @abstractmethod
    def _observe(self) -> np.ndarray: ...


class SideTask(Task):
    """Each episode has a goal, -1 or +1. The discrete action 0 stands for -1."""

    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 8}  # noqa: RUF012
    _state_names: tuple[str, ...] = ("goal",)

    def __init__(self, render_mode: str | None) -> None:
        if render_mode is not None and render_mode not in self.metadata["render_modes"]:
            raise ValueError(unknown_name("render_mode", render_mode, self.metadata["render_modes"]))
        self.render_mode, self.goal = render_mode, 1

    def render(self) -> str | np.ndarray | None:
        if self.render_mode is None:
            gym.logger.warn("render() needs a render_mode: pass render_mode='ansi' or 'rgb_array' to gym.make")
            return None
        progress, is_shown = self._scene()
        cells = ["A" if cell == round(progress * (CELLS - 1)) else "." for cell in range(CELLS)]
        goal = "G" if is_shown else "g"
        cells = [".", *cells, goal] if self.goal > 0 else [goal, *cells, "."]
        if self.render_mode == "ansi":
            return "".join(cells)
        row = np.array([[COLOURS[cell] for cell in cells]], np.uint8)
        return row.repeat(2 * CELL_PIXELS, axis=0).repeat(CELL_PIXELS, axis=1)

    def _begin(self) -> None:
        self.goal = 1 if self.np_random.random() < 0.5 else -1

    @abstractmethod
    def _scene(self) -> tuple[float, bool]:
        """The agent's place from 0 to 1, and whether it can see the goal."""
