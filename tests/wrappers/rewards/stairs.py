"""An env whose observations tell exactly where in an episode they belong."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

HEIGHTS = np.float32([0, 1, 2, 3, 4, 5000])  # VecNormalize would clip the last


class Stairs(gym.Env):
    """Five steps that pay `reward` each. Episodes end by turns as terminated and truncated, unless `ending` says."""

    observation_space = spaces.Box(0, 5000, (1,))
    action_space = spaces.Box(-4, 6, (1,))

    def __init__(self, ending=None, reward=1.0):
        self.ending, self.reward, self.episodes = ending, reward, 0

    def reset(self, *, seed=None, options=None):
        self.steps, self.episodes = 0, self.episodes + 1
        return HEIGHTS[:1].copy(), {}

    def step(self, action):
        self.steps += 1
        dies = self.episodes % 2 == 0 if self.ending is None else self.ending == "terminated"
        return HEIGHTS[[self.steps]], self.reward, self.steps == 5 and dies, self.steps == 5 and not dies, {}


def check_rows(batches):
    """Each row climbs the stairs in raw units, and both kinds of ending come with the true final observation."""
    for batch in batches:
        mask, obs = batch["mask"], batch["obs"][..., 0]
        np.testing.assert_array_equal(obs[:, 1:][mask], HEIGHTS[obs[:, :-1][mask].astype(int) + 1])
        np.testing.assert_array_equal(batch["done"][mask], obs[:, 1:][mask] == 5000)
        np.testing.assert_array_equal(batch["done"], batch["terminated"] ^ batch["truncated"])
        assert (batch["rewards"][mask] == 1).all()
        assert batch["actions"].shape == (*mask.shape, 1)
    assert any(batch["terminated"].any() for batch in batches)
    assert any(batch["truncated"].any() for batch in batches)
