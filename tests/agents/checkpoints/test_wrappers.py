"""Envs that transform their observations, or list a Dict's parts in another order."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from stable_baselines3.common.env_util import make_vec_env, unwrap_wrapper
from stable_baselines3.common.vec_env import VecEnvWrapper, VecFrameStack, VecNormalize

import recall_rl
from recall_rl import Agent, load
from tests.agents.checkpoints.models import ppo, sac, weights
from tests.release.cases import BOX, Noise, Pair, Windy


def far():
    return wrappers.TransformObservation(Noise(action_space=BOX), lambda obs: 10 * obs + 1000, None)


def normalized():
    return wrappers.NormalizeObservation(far())


def like_cleanrl():
    env = wrappers.NormalizeReward(wrappers.TransformObservation(normalized(), lambda obs: np.clip(obs, -1, 1), None))
    return wrappers.TransformReward(env, lambda reward: np.clip(reward, -10, 10))


def stacked(env):
    return wrappers.FrameStackObservation(env(), 2)


def actions_in(env, player):
    """Those of an evaluation, which is the same episode each time."""
    found = []
    recall_rl.evaluate(player, env, 1, callback=lambda names, _: found.append(names["actions"][0]), seed=3, warn=False)
    return np.array(found)


@pytest.mark.parametrize(
    ("wrapped", "raw"),
    [(normalized, far), (like_cleanrl, far), (partial(stacked, normalized), partial(stacked, far))],
    ids=["alone", "clipped", "stacked"],
)
def test_gymnasiums_statistics_are_saved_and_applied_once(wrapped, raw, path):
    model = ppo(env := wrapped()).learn(64)
    model.policy.action_net.weight.data *= 100
    model.save(path)
    unwrap_wrapper(env, wrappers.NormalizeObservation).update_running_mean = False
    obs, state, expected, is_over = env.reset(seed=3)[0], None, [], False
    while not is_over:
        action, state = model.predict(obs, state, deterministic=True)
        obs, _, *ends, _ = env.step(action)
        expected, is_over = [*expected, action], any(ends)
    assert np.ptp(expected) > 0.01
    for player in model, load(path), load(path, wrapped()), Agent.load(path):
        for build in wrapped, raw:
            np.testing.assert_allclose(actions_in(build(), player), expected, atol=1e-4)


def test_the_statistics_outlive_the_workers(path):
    model = recall_rl.make(normalized, n_envs=2, env_workers=2, n_steps=16, memory_size=8).learn(32)
    model.env.close()
    model.save(path)
    assert abs(Agent.load(path).normalizer.means[""] - 1010).max() < 20


def test_an_env_without_the_normalizer_is_refused(path):
    ppo(normalized()).learn(16).save(path)
    unbounded = wrappers.TransformObservation(far(), np.asarray, normalized().observation_space)
    for opened, env in (
        (partial(load, path), far()),
        (partial(ppo, init_path=path), far()),
        (load(path).set_env, unbounded),
    ):
        with pytest.raises(ValueError, match=r"NormalizeObservation\. Wrap this env"):
            opened(env)
    assert ppo(normalized(), init_path=path).env.get_attr("obs_rms")[0].count > 16


class Doubled(VecEnvWrapper):
    def reset(self):
        return 2 * self.venv.reset()

    def step_wait(self):
        obs, *rest = self.venv.step_wait()
        return 2 * obs, *rest


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: VecFrameStack(VecNormalize(make_vec_env(far)), 3), "VecFrameStack"),
        (lambda: Doubled(VecNormalize(make_vec_env(far))), "Doubled"),
        (lambda: wrappers.TransformObservation(normalized(), np.tanh, None), "TransformObservation"),
    ],
)
def test_a_wrapper_outside_the_normalizer_counts_in_evaluation_and_is_named_elsewhere(build, name, path):
    model = ppo(env := build()).learn(32)
    model.save(path)
    np.testing.assert_array_equal(actions_in(build(), load(path)), actions_in(env, model))
    for use in model.agent, partial(Agent.load, path), partial(model.export, path.with_suffix(".onnx")):
        with pytest.raises(ValueError, match=name):
            use()


@pytest.mark.parametrize("algorithm", [ppo, partial(sac, learning_starts=4)], ids=["ppo", "sac"])
@pytest.mark.parametrize(
    "build",
    [
        lambda: wrappers.NormalizeReward(normalized()),
        lambda: recall_rl.Team(Pair, n_envs=1, credit_after_death=False),
        lambda: recall_rl.Curriculum(make_vec_env(Windy, 2), {"wind": {"uniform": [0, 1]}}),
    ],
    ids=["normalizers", "team", "curriculum"],
)
def test_a_resume_is_exact(algorithm, build, path, monkeypatch):
    def state_dict(game):
        return {"agents": game.agents, "envs": [env.state_dict() for env in game.envs.values()]}

    def load_state_dict(game, state):
        game.agents = list(state["agents"])
        list(map(Noise.load_state_dict, game.envs.values(), state["envs"]))

    monkeypatch.setattr(Pair, "state_dict", state_dict, raising=False)
    monkeypatch.setattr(Pair, "load_state_dict", load_state_dict, raising=False)
    model = algorithm(build()).learn(32)
    model.save(path, include=["replay_buffer"] * hasattr(model, "replay_buffer"))
    expected = weights(model.learn(64, reset_num_timesteps=False))
    assert torch.equal(weights(load(path, build()).learn(64, reset_num_timesteps=False)), expected)


class Parts(gym.Env):
    """The same task, in whichever order its spaces list their parts."""

    def __init__(self, order="za"):
        self.observation_space = gym.spaces.Dict([(key, gym.spaces.Box(0, 1, (1,))) for key in order])
        self.action_space = gym.spaces.Dict([(key, gym.spaces.Box(-1, 1, (1,))) for key in order])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return {key: self.np_random.random(1, np.float32) for key in "az"}, {}

    def step(self, action):
        return self.reset()[0], float(action["a"][0] - 3 * action["z"][0]), self.np_random.random() < 0.2, False, {}


def test_dict_parts_are_matched_by_name(path):
    def score(model):
        return recall_rl.evaluate(model, model.env.envs[0], 3, seed=0)[0]

    (model := ppo(Parts()).learn(16)).save(path)
    (moved := load(path)).set_env(Parts("az"))
    for other in load(path, Parts("az")), ppo(Parts("az"), init_path=path), moved:
        assert list(other.observation_space) == list(other.env.action_space) == ["z", "a"]
        assert score(other) == score(model) != 0
    for parameters in path, model.get_parameters():
        with pytest.raises(ValueError, match="order"):
            ppo(Parts("az")).set_parameters(parameters)


def test_a_misfit_is_still_refused(path):
    ppo(Parts()).save(path)
    with pytest.raises(ValueError, match="spaces do not match"):
        load(path, Parts("ab"))
