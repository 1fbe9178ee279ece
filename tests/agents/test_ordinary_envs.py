"""Envs that do nothing wrong, and are easy to misread."""

import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from recall_rl.agents.networks.encoder import Encoder
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.wrappers.rewards.networks import Standardizer
from tests.tasks import Anything, Counter, quick_model

COUNTERS = {
    "env": Counter,
    "make_vec_env": lambda: make_vec_env(Counter, 2),
    "DummyVecEnv": lambda: DummyVecEnv([Counter]),
    "VecNormalize": lambda: VecNormalize(make_vec_env(Counter), norm_obs=False, norm_reward=False),
    **{
        mode.value: lambda mode=mode: gym.vector.SyncVectorEnv([Counter] * 2, copy=False, autoreset_mode=mode)
        for mode in gym.vector.AutoresetMode
    },
}


@pytest.mark.parametrize("kind", COUNTERS)
def test_a_reused_array_is_stored_as_it_was(kind):
    batch = quick_model("sac", COUNTERS[kind]()).learn(12).replay_buffer.sample(100)
    assert set(batch.observations.flatten().tolist()) == {0, 1, 2}
    assert torch.equal(batch.next_observations, batch.observations + 1)


@pytest.mark.parametrize("constant", [0, 0.3, 5000])
def test_a_channel_that_never_varied_is_not_magnified(constant):
    space, rng = spaces.Box(-np.inf, np.inf, (2,)), np.random.default_rng(0)
    encoder, standardizer = Encoder(space, normalize_observations=True), Standardizer(ObservationSpec(space))
    for _ in range(5):
        rows = np.float32([1e-3 * rng.normal(size=200), np.full(200, constant)]).T
        encoder.observe(rows), standardizer(rows, learn=True)
    nudged = np.float32([[1e-3, constant + 1e-3 * max(1, constant)]])
    for found in encoder.flat_features(nudged), encoder(torch.as_tensor(nudged)), standardizer(nudged):
        assert found[0, 0] == pytest.approx(1, abs=0.1)
        assert found[0, 1] == pytest.approx(1e-3, abs=1e-4)


@pytest.mark.parametrize("factor", [1e-9, 1e-20, 1e12])
def test_normalised_rewards_have_no_units(factor):
    weights = []
    for scale in 1, factor:
        env = gym.wrappers.TransformReward(Anything(), lambda reward, scale=scale: reward * scale)
        weights.append(quick_model("ppo", env, normalize_reward=True).learn(48).policy.parameters_to_vector())
    np.testing.assert_allclose(*weights, atol=1e-5)


@pytest.mark.parametrize(("algo", "settings"), [("ppo", {"n_steps": 256}), ("sac", {"learning_starts": 2000})])
def test_tiny_rewards_that_are_not_normalised_are_warned_of(algo, settings):
    env = make_vec_env(lambda: gym.wrappers.TransformReward(Anything(), lambda reward: reward * 1e-9), 4)
    with pytest.warns(UserWarning, match="too small to learn from"):
        quick_model(algo, env, batch_size=1024, **settings).learn(1024)


def test_normalising_costs_nothing_on_many_categories():
    peaks = []
    for is_on in False, False, True:  # the first loads the kernels
        options = {"normalize_observations": is_on, "memory_size": 2}
        model = quick_model("ppo", Anything(spaces.Discrete(50_000)), policy_kwargs=options, n_steps=64)
        tracemalloc.start()
        model.learn(1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]
