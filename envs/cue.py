"""Hold one bit for a chosen number of steps."""

import numpy as np
from gymnasium import spaces

from recall_rl.base.arguments import check_integer
from recall_rl.envs.task import Action, SideTask, Step


class MemoryCue(SideTask):
    """The first observation shows a cue, and the last of `length` actions must name it."""

    def __init__(self, length: int = 5, distractors: int = 0, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.length = check_integer("length", length, 1)
        self.distractors = check_integer("distractors", distractors, 0)
        self.observation_space = spaces.Box(-1, 1, (2 + self.distractors,), np.float32)
        self.action_space = spaces.Discrete(2)

    def step(self, action: Action) -> Step:
        self._check_running()
        answer = 2 * self._choice(action, 2) - 1
        self.step_count += 1
        self.running = self.step_count < self.length
        reward = 0.0 if self.running else float(answer * self.goal)
        return self._observe(), reward, not self.running, False, {}

    def _observe(self) -> np.ndarray:
        observation = np.empty(2 + self.distractors, np.float32)
        observation[0] = self.goal if self.step_count == 0 else 0
        observation[1] = self.step_count == self.length - 1
        if self.distractors:
            observation[2:] = np.where(self.np_random.random(self.distractors) < 0.5, 1, -1)
        return observation

    def _scene(self) -> tuple[float, bool]:
        return self.step_count / self.length, self.step_count == 0
