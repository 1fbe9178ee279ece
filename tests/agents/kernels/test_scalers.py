import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces

from recall_rl import RecurrentPPO
from recall_rl.agents.learners.ppo.reward_scale import RewardScale as ReturnScale
from recall_rl.agents.networks.encoder import Encoder
from recall_rl.agents.networks.kernel_encoder import KernelEncoder
from recall_rl.agents.networks.reward_scales import RewardScale
from recall_rl.agents.networks.standardizer import Standardizer
from recall_rl.agents.networks.trunk import as_tensors
from recall_rl.base.peers import ALONE
from tests.tasks import Anything


def noise(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape)


def after(rows, batch):
    """A standardiser that has seen them in such batches, in episodes of 8 steps."""
    standardizer = Standardizer([np.dtype(np.float64)] * rows.shape[1])
    for first in range(0, len(rows), batch):
        starts = np.count_nonzero(np.arange(first, first + batch) % 8 == 0)
        standardizer.observe(rows[first : first + batch], starts)
    return standardizer


def assert_standard(standardizer, rows):
    for found in standardizer.of_array(rows), standardizer(torch.from_numpy(rows)).numpy():
        np.testing.assert_allclose([found.mean(), found.std()], [0, 1], atol=0.3)


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1.7e9, 30), (0, 1e-9), (1e30, 1e28), (1, 1e-8)])
def test_any_units_give_the_same_values(offset, scale):
    rows = noise(0, 512, 2)
    found = after(offset + scale * rows, 64).of_array(offset + scale * rows)
    np.testing.assert_allclose(found, (rows - rows.mean(axis=0)) / rows.std(axis=0), atol=1e-4)


@pytest.mark.parametrize("batch", [1, 256])
@pytest.mark.parametrize("where", [0, 3, 1500])
def test_an_outlier_leaves_no_trace(where, batch):
    rows = noise(0, 2048, 1)
    rows[where] = 1e12
    assert_standard(after(rows, batch), noise(1, 512, 1))


@pytest.mark.parametrize("batch", [1, 256])
@pytest.mark.parametrize(("offset", "scale"), [(1000, 1), (0, 1e-3), (-1e6, 1e-2)])
def test_a_lasting_change_is_followed(offset, scale, batch):
    rows = noise(0, 4096, 1)
    rows[3000:] = offset + scale * rows[3000:]
    assert_standard(after(rows, batch), rows[3000:])


def test_a_quiet_stretch_within_an_episode_or_a_rare_flag_is_no_change():
    rows = noise(0, 8192, 2)
    rows[4608:, 0] *= 1e-4
    rows[:, 1] = np.arange(8192) % 500 == 100
    standardizer = Standardizer([np.dtype(np.float64)] * 2)
    for batch in rows.reshape(-1, 256, 2):
        standardizer.observe(batch, starts=0)
    np.testing.assert_allclose(standardizer.units[2], rows.std(axis=0), rtol=0.1)


def test_a_standardiser_goes_on_exactly_from_its_state():
    rows, other = noise(0, 100, 2), Standardizer([np.dtype(np.float64)] * 2)
    first = after(rows[:50], 1)
    other.load_state_dict(copy.deepcopy(first.state_dict()))
    for standardizer in first, other:
        standardizer.observe(rows[50:])
    assert torch.equal(first.units, other.units)


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_the_encoder_keeps_a_large_offset_in_torch_and_on_kernels(dtype):
    space = spaces.Dict(time=spaces.Box(0, 2**40, (1,), dtype), kind=spaces.Discrete(2))
    obs = {"time": (1_700_000_000 + np.arange(64)[:, None] % 2).astype(dtype), "kind": np.arange(64) // 32}
    encoder = Encoder(space, normalize_observations=True, adapt_units=True)
    encoder.observe(obs)
    found = encoder.flat_features(obs)
    assert sorted(found[0]) == [-1, 0, 1]
    np.testing.assert_allclose(encoder(as_tensors(obs)), found, atol=1e-6)


@pytest.mark.parametrize("kind", ["dawn", "unbounded"])
def test_frames_stay_distinct_in_torch_and_on_kernels(kind):
    torch.manual_seed(0)
    if kind == "dawn":  # dark enough to be taken for codes, and then bright
        space, first, later = spaces.Box(0, 255, (9, 9, 3), np.uint8), noise(0, 8, 9, 9, 3) > 0, [60, 200]
    else:
        space, first, later = spaces.Box(-np.inf, np.inf, (9, 9, 3), float), 1e9 + noise(0, 8, 9, 9, 3), [1e9, 1e9 + 1]
    encoder = Encoder(space, patches=True, codes=[""] * (kind == "dawn"), adapt_units=True)
    encoder.observe(first.astype(space.dtype))
    frames = np.array([np.full(space.shape, value, space.dtype) for value in later])
    found = KernelEncoder(encoder)(frames, False)
    np.testing.assert_allclose(found, encoder(as_tensors(frames)).detach(), rtol=1e-4, atol=1e-4)
    assert np.abs(found[0] - found[1]).max() > 0.1


def scaled_returns(rewards):
    scale, returns, starts = ReturnScale(), np.zeros(4), (np.arange(64) % 8 == 0)[:, None].repeat(4, axis=1)
    rollout = SimpleNamespace(episode_starts=starts, active=np.ones((64, 4), bool), peers=ALONE)
    return [scale(part, rollout, returns, 0.9) for part in rewards.reshape(-1, 64, 4)][-1]


def scaled_replay(rewards):
    scale = RewardScale()
    for episode in rewards.reshape(-1, 8):
        scale.observe(episode, episodes=1)
    return scale(rewards)[-256:]


@pytest.mark.parametrize("scaled", [scaled_returns, scaled_replay])
def test_rewards_have_no_units_and_one_outlier_changes_little(scaled):
    rewards = (noise(0, 8192) > 0).astype(np.float32)
    plain = scaled(rewards)
    for factor in 1e-9, 1e3:
        np.testing.assert_allclose(scaled(factor * rewards), plain, rtol=1e-5)
    rewards[300] = 1e9
    assert 0.4 < scaled(rewards).max() / plain.max() <= 1.01


@pytest.mark.parametrize("scaled", [scaled_returns, scaled_replay])
def test_a_rare_prize_counts_in_full(scaled):
    rewards = np.full(8192, -0.001, np.float32)
    rewards[[100, -10]] = 1000
    found = scaled(rewards)
    assert found.max() / found.min() == pytest.approx(-1e6, rel=1e-4)


@pytest.mark.parametrize("scaled", [scaled_returns, scaled_replay])
def test_rewards_that_shrink_for_good_are_followed(scaled):
    rewards = (noise(0, 8192) > 0).astype(np.float32)
    plain = scaled(rewards)
    rewards[6000:] *= 1e-3
    assert scaled(rewards).max() == pytest.approx(plain.max(), rel=0.2)


def test_a_replay_keeps_each_reward_in_the_units_of_its_time():
    scale, both = RewardScale(), np.float32([-1000, 1])
    for rewards in [both[:1]] * 300, [both[1:]] * 20:
        for episode in rewards:
            scale.observe(episode, episodes=1)
    (loaded := RewardScale()).load_state_dict(scale.state_dict())
    assert loaded(both).tolist() == [-1, 1]
    loaded.observe(both[:1])  # so the small ones were only a quiet stretch
    assert loaded(both)[0] / loaded(both)[1] == pytest.approx(-1000)


def test_an_outlier_among_bounded_frames_leaves_no_trace():
    encoder = Encoder(spaces.Box(0, 1, (8, 8, 1)), patches=True, adapt_units=True)
    frames = (noise(0, 40, 32, 8, 8, 1) > 0).astype(np.float32)
    frames[0, 0, 0, 0] = 1e6
    for batch in frames:
        encoder.observe(batch, starts=4)
    assert not encoder.is_fresh()
    assert encoder.cnns[0].standardized(frames[-1]).std() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("use_kernels", [True, False])
def test_an_actor_learns_the_same_shares_of_any_range(use_kernels, tmp_path):
    class Aim(Anything):
        def step(self, action):
            obs, _, *others = super().step(action.clip(self.action_space.low, self.action_space.high))
            return obs, float((action / self.action_space.high).sum()), *others

    def make(high, **more):
        env = Aim(action_space=spaces.Box(-np.float32(high), np.float32(high)))
        options = {"n_steps": 32, "n_epochs": 2, "seed": 0, "learning_rate": 0.01, "use_kernels": use_kernels}
        return RecurrentPPO("MemoryPolicy", env, policy_kwargs={"adapt_units": True}, **options, **more)

    def shares(model):
        mean, spread = model.agent().act(np.zeros(model.observation_space.shape)), model.policy.log_std.exp().detach()
        return (np.array([mean, spread.numpy()]) / model.action_space.high).ravel()

    plain = make([1, 1]).learn(64)
    assert np.abs(shares(plain)[:2]).min() > 0.005
    small = make([2**-10, 2**8]).learn(64)
    assert small.compute_path().name == ("kernels" if use_kernels else "torch")
    np.testing.assert_allclose(shares(small), shares(plain), atol=2e-3)
    plain.save(tmp_path / "plain.zip")
    np.testing.assert_allclose(shares(make([0.01, 5], init_path=tmp_path / "plain.zip")), shares(plain), atol=1e-5)
