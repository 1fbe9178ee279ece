import copy
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

import recall_rl
from tests.tasks import Anything, quick_model

both = pytest.mark.parametrize("algo", ["ppo", "sac"])
OBS = np.random.default_rng(0).uniform(-1, 1, (6, 4, 3)).astype(np.float32)  # [steps, envs, 3]


def continuous():
    return Anything(action_space=spaces.Box(-50, 50, (2,)))


@both
def test_a_batched_agent_keeps_its_rows_apart(algo):
    model = quick_model(algo, continuous(), policy_kwargs={"previous_action": True}).learn(32)
    together, alone = model.agent(), [model.agent() for _ in range(4)]
    for step, obs in enumerate(OBS):
        if step in (2, 4):
            together.reset([1] if step == 2 else np.arange(4) == 3)
            alone[step - 1].reset()
        expected = [agent.act(row) for agent, row in zip(alone, obs, strict=True)]
        np.testing.assert_allclose(together.act(obs), expected, rtol=1e-5, atol=1e-5)
    assert (together.act(OBS[0]) != model.agent().act(OBS[0])).any()
    with pytest.raises(ValueError, match=r"remembers 4 episode\(s\) and got 1"):
        together.act(OBS[0, 0])
    with pytest.raises(ValueError, match="does not fit a batch of 4"):
        together.reset([True, False])


@both
@pytest.mark.parametrize("settings", [{}, {"use_kernels": False}, {"use_sde": True}], ids=str)
def test_an_agent_is_frozen_and_takes_raw_observations(algo, settings):
    env = VecNormalize(make_vec_env(lambda: gym.wrappers.TransformObservation(continuous(), lambda obs: obs / 9, None)))
    model = quick_model(algo, env, **settings).learn(32)
    generator = torch.get_rng_state()
    agent, (expected, _) = model.agent(), model.predict(env.normalize_obs(OBS[0] / 9), deterministic=True)
    assert torch.equal(generator, torch.get_rng_state())
    model.learn(32)
    np.testing.assert_allclose(agent.act(OBS[0] / 9), expected, rtol=1e-5)


def test_evaluation_normalises_exactly_once():
    def env():
        return make_vec_env("Pendulum-v1", seed=5, env_kwargs={"max_episode_steps": 20})

    model = quick_model("ppo", VecNormalize(env()), learning_rate=0.05).learn(64)

    def normalized():
        wrapped = VecNormalize(env(), training=False)
        wrapped.obs_rms = copy.deepcopy(model.env.obs_rms)
        return wrapped

    expected = evaluate_policy(model, normalized(), 3)
    assert evaluate_policy(model, env(), 3) != pytest.approx(expected)
    for player in model, model.agent():
        for build in env, normalized, lambda: VecNormalize(env()):
            assert recall_rl.evaluate(player, build(), 3) == pytest.approx(expected)
    for build in env, lambda: VecNormalize(env()):
        callback = recall_rl.EvalCallback(build(), eval_freq=1, n_eval_episodes=3, verbose=0)
        callback.init_callback(model)
        callback.on_step()
        assert callback.last_mean_reward == pytest.approx(expected[0])


def test_acting_follows_every_kind_of_edit():
    model = quick_model("ppo", continuous())
    policy, seen = model.policy, []

    def check():
        seen.append(model.predict(OBS[0], episode_start=np.ones(4), deterministic=True)[0])
        state = torch.zeros(policy.lstm_hidden_state_shape).repeat(1, 4, 1)
        expected = policy._predict(torch.as_tensor(OBS[0]), (state, state), torch.ones(4), True)[0]
        np.testing.assert_allclose(seen[-1], expected.detach(), rtol=1e-4, atol=1e-6)

    check()
    for edit in (
        lambda: policy.action_net.bias.data.add_(1),
        lambda: policy.load_from_vector(policy.parameters_to_vector() * 0.5),
        lambda: model.set_parameters(quick_model("ppo", continuous(), seed=9).get_parameters()),
        lambda: setattr(policy.action_net.bias, "data", torch.tensor([0.5, 111.0])[:1]),  # which torch broadcasts
        lambda: setattr(policy, "action_net", torch.nn.Linear(8, 2)),
        lambda: policy.action_net.register_forward_hook(lambda *arguments: -arguments[2]),
    ):
        edit()
        check()
        assert (seen[-1] != seen[-2]).all()


def test_one_log_std_may_serve_every_action():
    model = quick_model("ppo", continuous())
    model.policy.log_std.data = torch.tensor([-2.0])
    assert np.abs(model.predict(OBS[0])[0]).max() < 1


@both
def test_dropping_the_state_warns_once(algo):
    model = quick_model(algo, Anything())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):  # an episode's first step has no state
            model.predict(OBS[1], model.predict(OBS[0])[1])
        assert not caught
        for obs in OBS:
            model.predict(obs)
    assert [(warning.filename, "no state" in str(warning.message)) for warning in caught] == [(__file__, True)]


def test_predict_names_what_is_wrong():
    model = quick_model("ppo", Anything())
    _, state = model.predict(OBS[0, :2])
    for arguments, message in [
        ((OBS[0], state), r"For 4 observation\(s\), state must be two arrays of shape \(1, 4, 8\)"),
        ((OBS[0], None, [True]), "episode_start has 1 values for 4"),
        ((np.zeros(5),), "Unexpected observation shape"),
        (((OBS[0, 0], {}),), "pass the observation alone"),
        ((np.full(3, np.nan),), "NaN or infinite observation"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.predict(*arguments)
