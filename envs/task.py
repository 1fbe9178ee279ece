"""What the test tasks share: a hidden side to find, rendering, and a state that checkpoints can hold."""

from abc import abstractmethod
from typing import Any

import gymnasium as gym
import numpy as np

from recall_rl.base.arguments import unknown_name

CELLS = 21
CELL_PIXELS = 16
COLOURS = {".": (225, 225, 225), "G": (40, 160, 80), "g": (175, 220, 185), "A": (40, 90, 200)}


class SideTask(gym.Env[np.ndarray, Any]):
    """Each episode has a goal, -1 or +1."""

    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 8}  # noqa: RUF012
    # The attributes that change as the task runs.
    _state_names: tuple[str, ...] = ("goal", "step_count", "running")

    def __init__(self, render_mode: str | None) -> None:
        if render_mode is not None and render_mode not in self.metadata["render_modes"]:
            raise ValueError(unknown_name("render_mode", render_mode, self.metadata["render_modes"]))
        self.render_mode = render_mode
        self.goal = 1
        self.step_count = 0
        self.running = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.goal = 1 if self.np_random.random() < 0.5 else -1
        self.step_count = 0
        self.running = True
        return self._observe(), {}

    def render(self) -> Any:
        if self.render_mode is None:
            gym.logger.warn("render() needs a render_mode: pass render_mode='ansi' or 'rgb_array' to gym.make")
            return None
        cells = self._cells()
        if self.render_mode == "ansi":
            return "".join(cells)
        row = np.array([[COLOURS[cell] for cell in cells]], np.uint8)
        return row.repeat(2 * CELL_PIXELS, axis=0).repeat(CELL_PIXELS, axis=1)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._state_names} | {"rng": self.np_random.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self._state_names:
            setattr(self, name, state[name])
        self.np_random.bit_generator.state = state["rng"]

    def _check_running(self) -> None:
        if not self.running:
            raise gym.error.ResetNeeded("No episode is running: call reset() before step()")

    @staticmethod
    def _side(action: Any) -> int:
        """-1 for the discrete action 0, and +1 for 1."""
        value = action.item() if isinstance(action, np.ndarray | np.generic) and action.size == 1 else action
        if not isinstance(value, int) or value not in (0, 1):
            raise ValueError(f"The action must be the integer 0 or 1, not {action!r}")
        return 2 * value - 1

    def _track(self, progress: float, goal_shown: bool) -> list[str]:
        """A row of cells: the goal at one end ("G" while the agent can see it, else "g") and the agent "A"."""
        cells = ["."] * CELLS
        cells[round(progress * (CELLS - 1))] = "A"
        goal = "G" if goal_shown else "g"
        return [".", *cells, goal] if self.goal > 0 else [goal, *cells, "."]

    @abstractmethod
    def _observe(self) -> np.ndarray: ...

    @abstractmethod
    def _cells(self) -> list[str]: ...
