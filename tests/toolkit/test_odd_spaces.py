"""Parts of size 0, layouts that a shape does not tell, and frozen extractors, through `make`."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

import recall_rl
from recall_rl.base.spaces.observations import ObservationSpec
from tests.tasks import Anything

QUICK = {
    "ppo": {"n_envs": 2, "n_steps": 16, "memory_size": 8, "seed": 0},
    "sac": {"learning_starts": 24, "batch_size": 16, "memory_size": 8, "seed": 0},
}


@pytest.mark.parametrize("algo", QUICK)
def test_parts_of_size_zero(algo, tmp_path):
    empty = {
        "enemies": spaces.Box(-1, 1, (0, 4)),
        "cameras": spaces.Box(0, 255, (0, 8, 8), np.uint8),
        "keys": spaces.MultiDiscrete(np.zeros(0, int)),
        "nothing": spaces.Dict(),
    }
    actions = spaces.Dict(aim=spaces.Box(-1, 1, (0,)), fire=spaces.Discrete(3), move=spaces.Box(-1, 1, (1,)))

    def build():
        return Anything(spaces.Dict(empty | {"place": spaces.Box(-1, 1, (2,))}), actions)

    model = recall_rl.make(build, algo, **QUICK[algo]).learn(32)
    model.save(tmp_path / "model.zip")
    model.export(tmp_path / "model.onnx")
    env = build()
    obs = env.reset(seed=0)[0]
    expected = model.agent().act(obs)
    assert expected in actions
    for agent in recall_rl.load(tmp_path / "model.zip", env).agent(), recall_rl.Agent.load(tmp_path / "model.onnx"):
        found = agent.act(obs)
        assert found in actions
        assert (found["fire"], found["move"]) == (expected["fire"], pytest.approx(expected["move"], abs=1e-5))


@pytest.mark.parametrize(("stated", "sides"), [(True, (13, 20)), (False, (9, 13))])
def test_a_layout_that_a_box_states_is_kept_with_the_model(stated, sides, tmp_path):
    def build(stated=None):
        space = spaces.Box(0, 1, (9, 13, 20), np.uint8)
        space.channels_first = stated
        return Anything(space)

    model = recall_rl.make(lambda: build(stated), **QUICK["ppo"]).learn(32)
    model.save(tmp_path / "model.zip")
    started = recall_rl.make(build, init_path=tmp_path / "model.zip", **QUICK["ppo"])
    for one in model, recall_rl.load(tmp_path / "model.zip", build()), started:
        assert ObservationSpec(one.policy.observation_space).sensors[""].sides == sides


class Pretrained(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(spaces.flatdim(space), 4), nn.BatchNorm1d(4))
        nn.init.constant_(self.layers[1].weight, 0.25)
        nn.init.ones_(self.layers[1].bias)
        self.requires_grad_(False)

    def forward(self, obs):
        return self.layers(obs)


@pytest.mark.parametrize("algo", QUICK)
def test_a_frozen_extractor_is_left_alone(algo):
    model = recall_rl.make(Anything, algo, policy_kwargs={"features_extractor_class": Pretrained}, **QUICK[algo])
    extractors = [module for module in model.learn(32).policy.modules() if isinstance(module, Pretrained)]
    assert extractors
    for extractor in extractors:
        torch.testing.assert_close(extractor.state_dict(), Pretrained(model.observation_space).state_dict())
