"""Tasks for the memory benchmarks. `recall sweep` finds them as `memory_tasks:Id`."""

import gymnasium as gym
import popgym  # noqa: F401

from recall_rl.envs.cue import MemoryCue


class LateCue(MemoryCue):
    """The cue shows at a random step of the first quarter, never the first, so an episode's start is no help."""

    def _observe(self):
        if self.step_count == 0:
            self.cue_step = self.np_random.integers(1, self.length // 4 + 1)
        observation = super()._observe()
        observation[0] = self.goal if self.step_count == self.cue_step else 0
        return observation


# Under ids that no preset matches, as a user's own task would be.
gym.register("LateCue-v0", LateCue)
for name, spec in list(gym.registry.items()):
    if name.startswith("popgym-"):
        gym.register(name.replace("popgym-", "unknown-"), spec.entry_point)
