"""A new learner is one file and one line in the registry."""

import inspect

import gymnasium as gym
import numpy as np
import pytest
import torch

import recall_rl
from recall_rl.agents.learners.registry import LEARNERS
from tests.agents.learners.toy import Toy, ToyActor
from tests.toolkit.cli.commands import succeed
from tests.wrappers.rewards.samples import differences, tensors


class Sign(gym.Env):
    """Pays for naming the sign of what it shows."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.sign = 0, int(self.np_random.integers(2))
        return np.float32([2 * self.sign - 1]), {}

    def step(self, action):
        reward, self.steps, self.sign = (action == self.sign) / 5, self.steps + 1, int(self.np_random.integers(2))
        return np.float32([2 * self.sign - 1]), float(reward), self.steps == 5, False, {}

    def state_dict(self):
        return {"steps": self.steps, "sign": self.sign, "rng": self.np_random.bit_generator.state}

    def load_state_dict(self, state):
        self.steps, self.sign, self.np_random.bit_generator.state = state["steps"], state["sign"], state["rng"]


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(LEARNERS, "toy", "tests.agents.learners.toy:Toy")


def score(model):
    return recall_rl.evaluate(model, Sign(), 40, deterministic=False)[0]


def test_it_learns_and_obeys_a_setting_that_is_changed_later():
    model, control = (recall_rl.make(Sign, "toy", n_envs=2, seed=0) for _ in range(2))
    control.learning_rate = 0.0
    assert score(control.learn(1000)) < 0.7 < 0.9 < score(model.learn(1000))


def test_its_settings_are_checked():
    with pytest.raises(ValueError, match="width must be greater than or equal to 1, not 0"):
        recall_rl.make(Sign, Toy, width=0)
    with pytest.raises(TypeError, match="Did you mean 'width'"):
        recall_rl.make(Sign, Toy, widht=4)


def test_predict_carries_the_state_as_an_agent_does():
    model, state = recall_rl.make(Sign, "toy", seed=0), None
    agent = model.agent()
    for obs in np.random.default_rng(0).uniform(-1, 1, (8, 1)).astype(np.float32):
        action, state = model.predict(obs, state, deterministic=True)
        assert action == agent.act(obs)
        np.testing.assert_array_equal(np.concatenate(state, axis=2)[0], agent.state_dict()["memory"])


def test_it_clones_demonstrations():
    teacher, pupil = recall_rl.make(Sign, "toy", n_envs=2, seed=0).learn(1000), recall_rl.make(Sign, "toy", seed=1)
    demos = recall_rl.record(Sign(), teacher, 20)
    assert score(pupil) < 0.7 < 0.9 < score(pupil.pretrain(demos, gradient_steps=60, learning_rate=0.1))


def test_it_is_saved_resumed_exported_and_run_by_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = "train", "--env", f"{__name__}:Sign", "--algo", "toy", "--seed", 0, "--set", "width=4", "--out"
    succeed(*words, "whole", "--steps", 640)
    succeed(*words, "parts", "--steps", 320)
    half = recall_rl.load("parts/model.zip")
    succeed(*words, "parts", "--steps", 640, "--resume")
    whole, parts = (recall_rl.load(f"{name}/model.zip") for name in ("whole", "parts"))
    assert (parts.num_timesteps, parts.width) == (640, 4)
    assert not differences(tensors(whole.get_modules()), tensors(parts.get_modules()))
    assert differences(tensors(half.get_modules()), tensors(parts.get_modules()))

    succeed("export", "parts")
    (exported,) = tmp_path.glob("parts/*.onnx")
    assert recall_rl.evaluate(recall_rl.Agent.load(exported), Sign(), 20)[0] == pytest.approx(1)


def test_it_is_short_and_derives_from_nothing_of_ours():
    assert len(inspect.getsource(inspect.getmodule(Toy)).splitlines()) < 100
    assert (Toy.__bases__, Toy.Settings.__bases__, ToyActor.__bases__) == ((object,), (object,), (torch.nn.Module,))
