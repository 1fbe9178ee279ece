"""Reward providers score a replay's rows as they would score its whole episodes."""

import numpy as np
from gymnasium import spaces

from recall_rl import RewardProvider
from recall_rl.agents.learners.guidance import GuidedSettings
from recall_rl.agents.learners.protocol import Context
from recall_rl.agents.learners.relabelling import relabelled
from recall_rl.wrappers.rewards.training import set_up


class Climb(RewardProvider):
    """Pays the rise over the last two steps, and the action."""

    context_steps, updates = 1, 0

    def evaluate(self, batch):
        heights = batch["obs"][..., 0]
        return heights[:, 1:] - np.concatenate([heights[:, :1], heights[:, :-2]], axis=1) + batch["actions"]

    def update(self, batch):
        assert (np.diff(batch["obs"][..., 0])[batch["mask"]] == 1).all()
        self.updates += 1


def test_each_step_is_scored_once_within_its_episode():
    heights = np.concatenate([np.arange(length) for length in (3, 1, 100, 34)]).astype(np.float32)
    choices, no = np.arange(len(heights)) % 2, np.zeros(len(heights), bool)
    rows = {"obs": heights[:, None], "first": heights == 0, "actions": np.float32(choices)[:, None]}
    rows |= {"rewards": np.ones_like(heights), "terminated": no, "truncated": no}
    context, provider = Context(spaces.Box(0, 99, (1,)), spaces.Discrete(2, start=5)), Climb(strength=0.5)
    set_up(provider, context.observation_space, context.action_space, "cpu")

    rewards = relabelled(GuidedSettings(reward_providers=[provider], extrinsic_strength=3), context, rows, updates=4)
    np.testing.assert_array_equal(rewards, (3 + 0.5 * (np.minimum(heights, 2) + 5 + choices)) * (heights > 0))
    assert provider.updates == 4
