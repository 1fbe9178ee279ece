"""Every release must open the checkpoints of every earlier one."""

import json

import numpy as np
import pytest
import torch

from recall_rl import Agent, load
from recall_rl.agents.checkpoints.manifest import VERSION, read_manifest
from tests.agents.checkpoints.make_fixture import FOLDER, describe_extras, describe_run, game
from tests.agents.checkpoints.models import play, task, weights


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["ppo", "sac"])
@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_it_acts_as_recorded_and_trains_on(version, name):
    path = FOLDER / f"version_{version}" / f"{name}.zip"
    expected = json.loads(path.with_name("expected.json").read_text())[name]
    assert read_manifest(path)["version"] == version
    assert np.ptp(expected["actions"]) > 1e-3
    np.testing.assert_allclose(play(Agent.load(path)), expected["actions"], atol=1e-5)

    model = load(path, task(discrete=False))
    before = weights(model)
    model.learn(0, reset_num_timesteps=False)
    assert describe_run(model) == expected["run"]
    assert model.learn(32, reset_num_timesteps=False).num_timesteps == 96
    assert weights(model).isfinite().all()
    assert not torch.equal(weights(model), before)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("name", "env"), [("providers", task), ("wrapper", task), ("self_play", game)])
@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_providers_and_opponents_are_as_recorded_and_train_on(version, name, env):
    path = FOLDER / f"version_{version}" / f"{name}.zip"
    expected = json.loads(path.with_name("expected.json").read_text())[name]
    model = load(path, env()).learn(0, reset_num_timesteps=False)
    np.testing.assert_allclose(describe_extras(model), expected, rtol=1e-4, atol=1e-6)
    assert (getattr(model, "cloning", None) is not None) == (name == "providers")
    assert describe_extras(model.learn(256, reset_num_timesteps=False)) != pytest.approx(expected)
