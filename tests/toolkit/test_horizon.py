"""Which of the default's ways to learn a task gets: it must not depend on the probe's luck."""

import gymnasium as gym
import numpy as np
import pytest

from recall_rl.builder import plan


class Long(gym.Env):
    """Lasts up to 600 steps. It may pay every `gap` steps, or end by chance with a reward of 0 or 1."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, shape=(2,), gap=0, chance=0.0, is_cut=False, last=0.0):
        self.observation_space = gym.spaces.Box(0, 255, shape, np.uint8)
        self.obs, self.gap, self.chance, self.is_cut, self.last = np.zeros(shape, np.uint8), gap, chance, is_cut, last

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.obs, {}

    def step(self, action):
        self.time += 1
        if self.np_random.random() < self.chance:
            return self.obs, float(action), True, False, {}
        ends = self.time == 600
        reward = self.last if ends else float(bool(self.gap) and self.time % self.gap == 0)
        return self.obs, reward, ends and not self.is_cut, ends and self.is_cut, {}


def way(seed=0, **options):
    settings = plan(lambda: Long(**options), seed=seed).settings
    return "short windows" if settings["sequence_length"] == 64 else "usual" if settings["novelty_bonus"] else "sparse"


def test_an_ending_that_has_to_be_found_gets_the_bonus_on_every_seed():
    assert {way(seed, chance=1 / 600, is_cut=True) for seed in range(20)} == {"usual"}


@pytest.mark.parametrize("is_cut", [False, True])
def test_a_long_wait_for_one_reward_is_sparse(is_cut):
    assert way(last=1.0, is_cut=is_cut) == "sparse"


def test_frames_that_pay_along_the_way_are_learned_in_short_windows():
    assert way(shape=(40, 40, 1), gap=50) == "short windows"
    assert way(shape=(40, 40, 1), last=1.0) == way(gap=50) == "sparse"
    assert plan(lambda: Long((40, 40, 1), gap=50)).settings["gamma"] == 0.99
    assert plan(lambda: Long((40, 40, 1), gap=50), gamma=0.9).settings["gamma"] == 0.9


@pytest.mark.parametrize(
    ("shape", "gap", "factor", "has_step_cost"),
    [((40, 40, 1), 1, -0.01, True), ((40, 40, 1), 1, 0.01, False), ((40, 40, 1), 50, -1, False), ((2,), 1, -1, False)],
)
def test_only_frames_with_one_cost_for_every_step_keep_their_advantages_as_they_are(shape, gap, factor, has_step_cost):
    def build():
        return gym.wrappers.TransformReward(Long(shape, gap=gap), lambda reward: factor * reward)

    assert plan(build).settings.get("normalize_advantage", True) is not has_step_cost


@pytest.mark.parametrize(("task", "ratio"), [("Tally", 3), ("Lookup", 3), ("Parity", 1), ("Bandit", 1), ("KeyDoor", 1)])
def test_only_one_answer_among_several_gets_the_higher_barrier(task, ratio):
    assert {plan(f"recall/{task}-v0", seed=seed).settings["barrier_ratio"] for seed in range(5)} == {ratio}
