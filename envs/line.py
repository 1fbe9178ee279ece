"""Walk along a line to the wall that the observation names."""

import math

import numpy as np
from gymnasium import spaces

from recall_rl.base.arguments import check_flag, check_integer, check_number
from recall_rl.envs.task import Action, SideTask, Step

WALL_REWARD = 1.011
STEP_REWARD = -0.001
# Ten additions of 0.1 fall just short of 1.
WALL_TOLERANCE = 1e-6
IMAGE_SIZE = 20


class Simple1D(SideTask):
    """The goal is always in view, and the position never."""

    _state_names = "goal", "position"

    def __init__(
        self, discrete: bool = True, step_size: float = 0.1, visual: bool = False, render_mode: str | None = None
    ) -> None:
        super().__init__(render_mode)
        self.discrete = check_flag("discrete", discrete)
        self.step_size = check_number("step_size", step_size, 0, 1, above=True)
        self.visual = check_flag("visual", visual)
        self.position = 0.0
        self.action_space = spaces.Discrete(2) if discrete else spaces.Box(-1, 1, (1,), np.float32)
        if visual:
            self.observation_space = spaces.Box(0, 255, (IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
        else:
            self.observation_space = spaces.Box(-1, 1, (1,), np.float32)

    def step(self, action: Action) -> Step:
        self._check_running()
        self.position += (2 * self._choice(action, 2) - 1) * self.step_size if self.discrete else self._distance(action)
        self.step_count += 1
        if abs(self.position) < 1 - WALL_TOLERANCE:
            return self._observe(), STEP_REWARD, False, False, {}
        self.position = math.copysign(1.0, self.position)
        self.running = False
        return self._observe(), WALL_REWARD * self.position * self.goal, True, False, {}

    def action_masks(self) -> np.ndarray:
        """Both moves are always allowed. Continuous actions have nothing to mask."""
        return np.array([True, True] if self.discrete else [], np.bool_)

    def _begin(self) -> None:
        super()._begin()
        self.position = 0.0

    def _distance(self, action: Action) -> float:
        array = np.asarray(action)
        if array.shape != (1,) or array.dtype.kind not in "fiu" or not math.isfinite(array[0]):
            raise ValueError(f"The action must be one finite number in an array of shape (1,), not {action!r}")
        return min(max(float(array[0]), -self.step_size), self.step_size)

    def _goal_shown(self) -> bool:
        return True

    def _observe(self) -> np.ndarray:
        seen = self.goal if self._goal_shown() else 0
        if not self.visual:
            return np.array([seen], np.float32)
        image = np.zeros((IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
        if seen:
            image[:, slice(IMAGE_SIZE // 2, None) if seen > 0 else slice(IMAGE_SIZE // 2)] = 255
        return image

    def _scene(self) -> tuple[float, bool]:
        return (self.position + 1) / 2, self._goal_shown()


class Memory1D(Simple1D):
    """The goal is shown after the reset and the first `num_show_steps` steps, and is 0 from then on."""

    def __init__(
        self,
        discrete: bool = True,
        step_size: float = 0.2,
        num_show_steps: int = 2,
        visual: bool = False,
        render_mode: str | None = None,
    ) -> None:
        super().__init__(discrete, step_size, visual, render_mode)
        self.num_show_steps = check_integer("num_show_steps", num_show_steps, 0)

    def _goal_shown(self) -> bool:
        return self.step_count <= self.num_show_steps
