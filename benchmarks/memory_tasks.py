"""Tasks for the memory benchmarks. `recall sweep` finds them as `memory_tasks:Id`."""

import gymnasium as gym

from recall_rl.envs.cue import MemoryCue


class LateCue(MemoryCue):
    """The cue shows at a random step of the first quarter, never the first, so an episode's start is no help."""

    def _observe(self):
        if self.step_count == 0:
            self.cue_step = self.np_random.integers(1, self.length // 4 + 1)
        observation = super()._observe()
        observation[0] = self.goal if self.step_count == self.cue_step else 0
        return observation


gym.register("LateCue-v0", LateCue)
