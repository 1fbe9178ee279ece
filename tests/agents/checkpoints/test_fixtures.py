"""Every release must open the checkpoints of every earlier one."""

import json

import numpy as np
import pytest
import torch

from recall_rl import Agent, load
from recall_rl.agents.checkpoints.manifest import VERSION, read_manifest
from tests.agents.checkpoints.make_fixture import FOLDER, describe_run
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
