"""Each control has the same budget, and lacks only what the test is about."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import recall_rl
from tests.tasks import Gates

QUICK = {"learning_starts": 200, "updates_per_step": 1, "batch_size": 64, "width": 64, "memory_size": 32, "seed": 0}


class Reach(gym.Env):
    """Pays only at a goal that random steps almost never hit."""

    observation_space = spaces.Dict({key: spaces.Box(-3, 3, (3,)) for key in ("achieved_goal", "desired_goal")})
    action_space = spaces.Box(-1, 1, (3,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.place, self.goal), self.steps = self.np_random.uniform(-1, 1, (2, 3)).astype(np.float32), 0
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def step(self, action):
        self.place, self.steps = (self.place + 0.4 * action).clip(-3, 3), self.steps + 1
        reward = self.compute_reward(self.place, self.goal, {})
        return {"achieved_goal": self.place, "desired_goal": self.goal}, reward, False, self.steps == 8, {}

    def compute_reward(self, achieved, desired, info):
        return float(np.linalg.norm(achieved - desired) < 0.2)


def cue():
    return gym.make("MemoryCue-v0", length=4)


def trained(env, steps, **settings):
    return recall_rl.make(env, "predictive", **QUICK | settings).learn(steps)


def score(model, env):
    """With sampled actions, since an untrained network's likeliest ones can be right by chance."""
    return recall_rl.evaluate(model, env(), 200, deterministic=False, seed=1)[0]


@pytest.fixture(scope="module")
def demos():
    return recall_rl.record(cue(), trained(cue, 1200, previous_step=False), 60)


def test_it_remembers_a_cue():
    ours, control = (trained(cue, 1200, previous_step=False, core=core) for core in ("dual", "none"))
    assert score(control, cue) < 0.3 < 0.6 < score(ours, cue)


def test_it_learns_under_masks_in_several_envs():
    ours, control = (trained(Gates, 1600, n_envs=4, actor_learning_rate=rate) for rate in (7e-4, 0))
    assert score(control, Gates) < 0.6 < 0.75 < score(ours, Gates)


def test_the_entropy_target_counts_only_allowed_choices():
    class Narrow(Gates):
        def _observe(self):
            cue, info = super()._observe()
            self.masks = [np.arange(100) < 2]
            return cue, info

    model = trained(lambda: Narrow(action_space=spaces.Discrete(100)), 1200)
    assert score(model, lambda: Narrow(action_space=spaces.Discrete(100))) > 0.75


def test_hindsight_finds_a_rare_goal():
    ours, control = (trained(Reach, 2500, hindsight=hindsight) for hindsight in (True, False))
    assert score(control, Reach) < 0.5 < 1 < score(ours, Reach)


def test_a_goal_reward_that_needs_info_is_refused_before_a_step():
    class Needy(Reach):
        def compute_reward(self, achieved, desired, info):
            return info["cost"]

    model = recall_rl.make(Needy, "predictive")
    with pytest.raises(ValueError, match="hindsight=False"):
        model.learn(10)
    assert model.num_timesteps == 0


@pytest.mark.parametrize("guide", ["cloning", "gail"])
def test_demonstrations_teach_it_without_the_reward(guide, demos):
    def guided(strength):
        if guide == "cloning":
            return {"cloning": recall_rl.Cloning(demos, strength)}
        return {"reward_providers": [recall_rl.GAIL(demos, strength=strength, learning_rate=3e-3, memory_size=16)]}

    steps = 600 if guide == "cloning" else 2500
    ours, control = (trained(cue, steps, previous_step=False, extrinsic_strength=0, **guided(one)) for one in (1, 0))
    assert score(control, cue) < 0.3 < 0.6 < score(ours, cue)


def test_learning_keeps_what_pretraining_taught(demos):
    model = recall_rl.make(cue, "predictive", previous_step=False, **QUICK)
    assert score(model, cue) < 0.3 < 0.6 < score(model.pretrain(demos, gradient_steps=100), cue)
    assert all(score(model.learn(500, reset_num_timesteps=False), cue) > 0.8 for _ in range(4))
    assert np.mean([episode["r"] for episode in model.ep_info_buffer]) > 0.8


def test_a_provider_s_own_discount_is_refused():
    with pytest.raises(ValueError, match="gamma=0.5"):
        recall_rl.make(cue, "predictive", reward_providers=[recall_rl.Curiosity(gamma=0.5)])


@pytest.mark.parametrize("novelty", [True, False])
def test_only_the_bonus_for_rare_observations_opens_a_lock(novelty):
    settings = {"learning_starts": 200, "updates_per_step": 0.5, "memory_size": 8, "novelty": novelty}
    model = recall_rl.make("recall/Lock-v0", "predictive", seed=0, env_kwargs={"digits": 12}, **settings).learn(3_500)
    assert (sum(episode["r"] for episode in model.ep_info_buffer) >= 5) == novelty
