"""Runs that stop and go on, and what the replay keeps."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import recall_rl
from recall_rl.agents.learners import horizon
from recall_rl.agents.learners.predictive.replay import measure
from tests.agents.predictive.test_twins import SMALL
from tests.tasks import Anything, Counter
from tests.wrappers.rewards.samples import differences, tensors

CASES = {
    "plain": lambda: (gym.make("MemoryCue-v0", length=7), {}),
    "full replay": lambda: (make_vec_env("MemoryCue-v0", 3), {"buffer_size": 100}),
    "curiosity": lambda: (gym.make("MemoryCue-v0"), {"reward_providers": [recall_rl.Curiosity()]}),
    "long episodes": lambda: (gym.make("MemoryCue-v0", length=40), {"batch_size": 32}),
    "VecNormalize": lambda: (VecNormalize(make_vec_env("MemoryCue-v0", 2)), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_run_resumes_exactly_between_two_bursts(case, tmp_path):
    def fresh():
        env, settings = CASES[case]()
        return recall_rl.make(env, "predictive", seed=0, **SMALL | settings)

    whole = tensors(fresh().learn(600).get_modules())
    fresh().learn(330).save(tmp_path / "half.zip", include=["replay_buffer"])
    resumed = recall_rl.load(tmp_path / "half.zip", CASES[case]()[0])
    assert differences(whole, tensors(resumed.get_modules()))
    assert not differences(whole, tensors(resumed.learn(270, reset_num_timesteps=False).get_modules()))


def test_a_model_without_its_replay_waits_for_new_steps(tmp_path):
    recall_rl.make(Anything, "predictive", seed=0, **SMALL).learn(200).save(tmp_path / "model.zip")
    model = recall_rl.load(tmp_path / "model.zip", Anything())
    before = {name: one.clone() for name, one in model.policy.state_dict().items()}

    def has_changed():
        return any(not one.equal(before[name]) for name, one in model.policy.state_dict().items())

    model.learn(32, reset_num_timesteps=False)
    assert not has_changed()
    model.learn(32, reset_num_timesteps=False)
    assert has_changed()


def test_returns_stop_at_the_end_of_a_short_episode():
    model = recall_rl.make(Counter, "predictive", n_envs=2, gamma=0.5, n_steps=2, novelty=False, **SMALL).learn(48)
    table = model.replay_buffer.table.table
    returns, ahead, discounts = table.returns(0.5, 2)
    assert table.rows["obs"][:8, 0].tolist() == [0, 1, 2, 3] * 2
    assert np.array([returns, ahead, discounts])[:, :3].tolist() == [[1.5, 1.5, 1], [2, 3, 3], [0.25, 0, 0]]


@pytest.mark.parametrize("scale", [2**-20, 2**20])
def test_the_reward_s_units_change_nothing(scale):
    def weights(scale):
        env = gym.wrappers.TransformReward(Anything(), lambda reward: reward * scale)
        return tensors({"": recall_rl.make(env, "predictive", seed=0, **SMALL).learn(100).policy})

    assert not differences(weights(1), weights(scale))


def test_the_replay_stays_within_its_size():
    model = recall_rl.make(Anything, "predictive", buffer_size=100, **SMALL | {"updates_per_step": 0.05}).learn(1000)
    assert len(model.replay_buffer.table.table.beliefs) == 100
    assert model.replay_buffer.size() < 400


@pytest.mark.parametrize(
    ("steps", "ending_share", "gap", "span"),
    [(0, 1, 2, 50), (15_000, 1, 2, 150), (10**6, 1, 2, 200), (10**6, 0, 2, 100), (0, 0, 400, 400)],
)
def test_the_discount_grows_with_age_endings_and_far_rewards(steps, ending_share, gap, span):
    learner = recall_rl.make(Anything, "predictive", **SMALL).learner
    vars(learner.progress).update(burst_at=steps, ending_share=ending_share, gap=gap, episode_length=1000)
    assert learner.gamma == pytest.approx(1 - 1 / span)


def test_the_discount_follows_recent_episodes():
    starts = np.concatenate([np.arange(600) % 5 == 0, np.arange(300) % 50 == 0])
    rows = {"first": starts, "position": np.arange(900), "rewards": np.zeros(900), "terminated": np.arange(900) < 63}
    assert measure(rows) == (50, 0, 0.5)
    assert [horizon.discount_for(*one) for one in [(2, 0), (50, 0), (5000, 0), (5000, 500)]] == pytest.approx(
        [0.9, 0.98, 0.99, 0.998]
    )
