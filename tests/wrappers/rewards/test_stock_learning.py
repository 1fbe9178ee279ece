"""What SB3's own algorithms learn from in a RewardWrapper."""

import pickle
import warnings

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import CallbackList, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnvWrapper, VecFrameStack, VecNormalize

from recall_rl import GAIL, RND, Curiosity, EpisodeReplayBuffer, RewardWrapper
from recall_rl.wrappers.rewards.gru import run_gru
from tests.tasks import Anything
from tests.wrappers.rewards.samples import Spy, differences, every_provider, random_demos, tensors
from tests.wrappers.rewards.stairs import HEIGHTS, Stairs, check_rows

BUFFERS = {
    "plain": {},
    "episodes": {"replay_buffer_class": EpisodeReplayBuffer},
    "compact": {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}},
}


def off_policy(venv, algorithm=sb3.SAC, policy="MlpPolicy", **settings):
    small = {"buffer_size": 46, "learning_starts": 30, "batch_size": 16, "train_freq": 10, "gradient_steps": 4}
    return algorithm(policy, venv, policy_kwargs={"net_arch": [4]}, seed=0, device="cpu", **small | settings)


def on_policy(venv, seed=0):
    return sb3.PPO("MlpPolicy", venv, n_steps=16, batch_size=16, n_epochs=1, seed=seed, device="cpu")


def height_and_action(batch):
    return 10 * batch["obs"][:, :-1, 0] + batch["actions"][..., 0]


@pytest.mark.parametrize("buffer", BUFFERS)
def test_a_batch_is_paid_by_the_providers_as_they_are_when_it_is_drawn(buffer):
    spy = Spy(100)
    venv = RewardWrapper(make_vec_env(Stairs, 2), [spy], extrinsic_strength=3)
    model = off_policy(venv, **BUFFERS[buffer]).learn(120)
    spy.value, spy.strength = height_and_action, 2
    batch = model.replay_buffer.sample(200)
    taken = model.policy.unscale_action(batch.actions.numpy())
    np.testing.assert_allclose(batch.rewards, 3 + 2 * (10 * batch.observations.numpy() + taken), atol=1e-4)
    assert spy.trained
    if buffer != "compact":  # which keeps no final observation
        check_rows(spy.scored + spy.trained)


def test_a_drawn_step_is_scored_after_those_before_it_and_never_across_a_reset():
    spy = Spy(lambda batch: batch["mask"].cumsum(axis=1))
    model = off_policy(
        RewardWrapper(make_vec_env(Stairs, 2), [spy], extrinsic_strength=0), buffer_size=999, train_freq=1
    )
    batch = model.learn(14).learn(14).replay_buffer.sample(200)
    assert torch.equal(batch.rewards, batch.observations + 1)


def test_returns_of_several_steps_are_rescored_step_by_step():
    venv = RewardWrapper(make_vec_env(Stairs, 2), [Spy(lambda batch: 10 * batch["obs"][:, :-1, 0])])
    batch = off_policy(venv, n_steps=3, gamma=0.5).learn(60).replay_buffer.sample(200)
    expected = [sum(0.5**k * (1 + 10 * height) for k, height in enumerate(HEIGHTS[at:5][:3])) for at in range(5)]
    np.testing.assert_allclose(batch.rewards, np.array(expected)[batch.observations.int()])


def test_providers_see_raw_steps_under_vec_normalize_and_the_model_normalised_ones():
    spy = Spy(lambda batch: 10 * batch["obs"][:, :-1, 0])
    venv = VecNormalize(RewardWrapper(make_vec_env(Stairs, 2), [spy]), clip_obs=1e6, clip_reward=1e6)
    batch = off_policy(venv).learn(60).replay_buffer.sample(99, venv)
    heights = venv.unnormalize_obs(batch.observations.numpy()).round()
    np.testing.assert_allclose(venv.unnormalize_reward(batch.rewards.numpy()), 1 + 10 * heights, rtol=1e-4)
    assert batch.rewards.dtype == batch.observations.dtype == torch.float32


def test_with_her_a_relabelled_step_is_scored_with_its_new_goal():
    spy = Spy(lambda batch: 10 * batch["obs"]["desired_goal"][:, :-1].sum(axis=2))
    venv = RewardWrapper(make_vec_env(lambda: BitFlippingEnv(4, continuous=True, max_steps=4), 2), [spy])
    model = off_policy(venv, policy="MultiInputPolicy", replay_buffer_class=sb3.HerReplayBuffer).learn(120)
    batch = model.replay_buffer.sample(200)
    goals = batch.observations["desired_goal"]
    is_reached = (batch.next_observations["achieved_goal"] == goals).all(dim=1)
    assert 0 < goals.float().mean() < 0.9  # the env's own goal is all ones
    np.testing.assert_allclose(batch.rewards[:, 0], 10 * goals.sum(dim=1) - (~is_reached).float())


@pytest.mark.parametrize(
    ("algorithm", "policy", "observation_space", "action_space"),
    [
        (sb3.DQN, "MlpPolicy", spaces.Discrete(4), spaces.Discrete(3)),
        (sb3.TD3, "MlpPolicy", spaces.Box(0, 255, (18, 20, 3), np.uint8), spaces.Box(-2, 2, (2,))),
        (sb3.SAC, "MultiInputPolicy", spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(-1, 1, (2,))), spaces.Box(0, 9)),
    ],
)
def test_every_provider_learns_from_every_kind_of_replay(algorithm, policy, observation_space, action_space):
    providers = every_provider(random_demos(Anything(observation_space, action_space)))
    venv = RewardWrapper(make_vec_env(lambda: Anything(observation_space, action_space)), providers)
    model = off_policy(venv, algorithm, policy)
    before = [tensors(provider.get_modules()) for provider in providers]
    model.learn(50)
    assert all(differences(old, tensors(one.get_modules())) for old, one in zip(before, providers, strict=True))


def test_the_buffer_keeps_the_task_s_reward_and_pickles_as_sb3_s_own():
    model = off_policy(RewardWrapper(make_vec_env(Stairs, 2), [Spy(100)])).learn(60)
    assert b"recall" not in (pickled := pickle.dumps(model.replay_buffer))
    assert (pickle.loads(pickled).sample(50).rewards == 1).all()
    kept = off_policy(RewardWrapper(make_vec_env(Stairs, 2), [Spy(100)], rescore=False)).learn(60)
    assert (kept.replay_buffer.rewards == 101).all()


def test_a_second_model_can_learn_in_the_same_wrapper():
    venv = RewardWrapper(make_vec_env(Stairs, 2), [spy := Spy(100)])
    for _ in range(2):
        spy.trained.clear()
        assert (off_policy(venv).learn(60).replay_buffer.sample(9).rewards == 101).all()
        assert spy.trained


def test_what_rescoring_would_undo_is_refused():
    class Doubled(VecEnvWrapper):
        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            obs, rewards, dones, infos = self.venv.step_wait()
            return obs, 2 * rewards, dones, infos

    with pytest.raises(ValueError, match="changes the reward"):
        off_policy(Doubled(RewardWrapper(make_vec_env(Stairs), [Spy()]))).learn(10)
    with pytest.raises(ValueError, match="VecFrameStack changes the spaces"):
        off_policy(VecFrameStack(RewardWrapper(make_vec_env(Stairs), [Spy()]), 2)).learn(10)


def test_info_gives_the_task_s_reward_and_each_bonus_apart():
    venv = RewardWrapper(make_vec_env(Stairs, 2), [Spy(8, strength=0.5), Spy(3, name="Other")], extrinsic_strength=2)
    venv.reset()
    _, rewards, _, infos = venv.step(np.zeros((2, 1)))
    assert (rewards[1], infos[1]["task_reward"], infos[1]["bonuses"]) == (9, 1, {"Spy": 4, "Other": 3})


@pytest.mark.parametrize("kind", [Curiosity, RND])
def test_a_bonus_pays_neither_for_going_on_nor_for_ending(kind):
    def paid(center_bonuses):
        set_random_seed(0)
        env, providers = make_vec_env("Pendulum-v1", 4, seed=0), [kind(hidden_size=8)]
        venv = RewardWrapper(env, providers, extrinsic_strength=0, center_bonuses=center_bonuses)
        venv.reset()
        return np.array([venv.step(actions)[1] for actions in np.random.default_rng(0).normal(size=(330, 4, 1))])[130:]

    assert abs(paid(True).mean()) < 0.15 * paid(False).mean()


def test_a_drawn_batch_s_bonus_is_centred_too():
    venv = RewardWrapper(make_vec_env(Stairs, 2), [RND(hidden_size=8)])
    rewards = off_policy(venv).learn(60).replay_buffer.sample(99).rewards
    assert rewards.mean() == pytest.approx(1, abs=1e-4)
    assert rewards.std() > 0.01


def test_a_provider_of_the_user_s_sees_the_steps_before_the_present_one():
    spy = Spy(lambda batch: batch["actions"][..., 0].cumsum(axis=1))
    venv = RewardWrapper(make_vec_env(Stairs), [spy], extrinsic_strength=0)
    venv.reset()
    assert [venv.step(np.float32([[step % 3]]))[1][0] for step in range(8)] == [0, 1, 3, 3, 4, 2, 2, 3]


def test_the_model_s_seed_decides_an_untrained_provider_and_leaves_a_trained_one():
    def weights(seed, provider):
        on_policy(RewardWrapper(make_vec_env(Stairs), [provider]), seed)
        return tensors(provider.get_modules())

    first, again, other = (weights(seed, RND(hidden_size=8)) for seed in (0, 0, 1))
    assert not differences(first, again)
    assert differences(first, other)
    venv = RewardWrapper(make_vec_env(Stairs), [provider := RND(hidden_size=8)])
    provider.update(random_demos(Stairs()).sample_sequences(None))
    trained = tensors(provider.get_modules())
    on_policy(venv, 1)
    assert not differences(trained, tensors(provider.get_modules()))


def test_an_env_behind_a_frozen_vec_normalize_pays_the_task_s_reward():
    venv = VecNormalize(RewardWrapper(make_vec_env(Stairs), [spy := Spy(100)]), training=False, norm_reward=False)
    venv.reset()
    assert venv.step(np.zeros((1, 1)))[1] == 1
    assert not spy.scored


@pytest.mark.parametrize("normalizes", [(False, False), (True, False), (True, True)])
def test_sb3_s_eval_callback_takes_an_ordinary_env(normalizes):
    venvs = RewardWrapper(make_vec_env(Stairs, 2), [Spy(100)]), make_vec_env(Stairs)
    venv, test_env = (VecNormalize(one) if wraps else one for one, wraps in zip(venvs, normalizes, strict=True))
    test_env.training = False
    callback = EvalCallback(test_env, eval_freq=16, verbose=0)
    with warnings.catch_warnings(action="error"):
        on_policy(venv).learn(32, CallbackList([callback]))
    assert callback.last_mean_reward == 5
    if normalizes[0]:
        assert callback.eval_env.obs_rms.mean == venv.obs_rms.mean > 0


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_a_single_step_scored_in_numpy_is_paid_what_evaluate_pays(name, monkeypatch):
    demos = random_demos(gym.make(name), 1)
    episode, batch = demos.episodes[0], next(demos.iterate_sequences(None, sequence_length=200))
    for provider in [one for one in every_provider(demos) if isinstance(one, Curiosity | GAIL)]:
        venv = RewardWrapper(make_vec_env(name, seed=0), [provider], extrinsic_strength=0, center_bonuses=False)
        provider.update(batch)
        expected = provider.strength * provider.evaluate(batch)[0, : episode.length]
        monkeypatch.setattr(provider, "_steps", None)  # so that only the twin can run
        np.testing.assert_array_equal(venv.reset()[0], episode.obs[0])
        np.testing.assert_allclose([venv.step(action[None])[1][0] for action in episode.actions], expected, atol=1e-4)


def test_the_gru_in_numpy_has_torch_s_values_and_gradients():
    torch.manual_seed(0)
    gru, inputs, state = (
        torch.nn.GRU(3, 4, batch_first=True),
        torch.randn(2, 6, 3, requires_grad=True),
        torch.randn(2, 4),
    )
    ours, theirs, weights = run_gru(gru, inputs, state), gru(inputs, state[None])[0], torch.randn(2, 6, 4)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(one, [inputs, *gru.parameters()], weights) for one in (ours, theirs))
    )
