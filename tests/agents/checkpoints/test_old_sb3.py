"""Zips that earlier releases of SB3 wrote, each on another Python, open without running their code."""

import json
import zipfile
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
from gymnasium import spaces

from recall_rl import Agent, CheckpointError, RecurrentPPO, load, save
from tests.agents.checkpoints.models import rewrite, weights
from tests.agents.checkpoints.sb3.write import BOX, MIXED, Squeeze
from tests.agents.checkpoints.test_bad_files import MakesFolder, pickled, stock
from tests.tasks import Anything

NAMES = ["recurrent", "scheduled", "sac"]


@pytest.fixture(params=["1.6", "1.8", "2.0", "2.5"])
def folder(request, monkeypatch):
    monkeypatch.delattr(cloudpickle, "loads")
    return Path(__file__).with_name("sb3") / request.param


@pytest.mark.parametrize("name", NAMES)
def test_it_acts_as_it_did_and_after_another_save(folder, name, path):
    steps = json.loads((folder / "expected.json").read_text())[name]
    save(load(folder / f"{name}.zip"), path)
    for agent in Agent.load(folder / f"{name}.zip"), Agent.load(path):
        for obs, action in steps:
            obs = {key: np.array(part) for key, part in obs.items()} if isinstance(obs, dict) else np.float32(obs)
            np.testing.assert_allclose(agent.act(obs), action, atol=1e-6)


@pytest.mark.filterwarnings("ignore:The saved 'Optimizer'")
@pytest.mark.parametrize("name", NAMES)
def test_it_trains_on(folder, name):
    actions = {"scheduled": spaces.MultiDiscrete([3, 2]), "dqn": spaces.Discrete(3)}.get(name, BOX)
    model = load(folder / f"{name}.zip", Anything(MIXED if name == "scheduled" else BOX, actions))
    before = weights(model)
    assert model.learn(16, reset_num_timesteps=False).num_timesteps == 40
    assert 0 < (weights(model) - before).abs().max() < 0.2


def test_settings_and_optimiser_are_as_they_were(folder):
    plain, scheduled = RecurrentPPO.load(folder / "recurrent.zip"), RecurrentPPO.load(folder / "scheduled.zip")
    assert (plain.lr_schedule(0.4), plain.clip_range(0.4)) == (3e-4, 0.2)
    assert (scheduled.lr_schedule(0.4), scheduled.clip_range(0.75)) == pytest.approx((0.004, 0.2))
    assert scheduled.notes == "logs/first"
    assert {int(state["step"]) for state in scheduled.policy.optimizer.state.values()} == {30}


def test_trust_is_not_used_where_it_is_not_needed(folder):
    assert load(folder / "recurrent.zip", trusted=True).clip_range(1) == 0.2


def test_a_class_from_the_training_script_can_be_passed():
    folder = Path(__file__).with_name("sb3") / "2.0"

    class Other(Squeeze):
        pass

    model = load(folder / "ppo.zip", custom_objects={"features_extractor_class": Other})
    assert type(model.policy.features_extractor) is Other


def test_the_linear_schedule_of_sb3s_docs_as_this_python_compiles_it(path):
    rate = 0.01
    for schedule in (lambda progress: progress * rate), (lambda progress: rate * progress):
        stock(learning_rate=schedule).save(path)
        assert load(path).lr_schedule(0.25) == pytest.approx(0.0025)


def test_a_function_that_only_resembles_a_known_one_is_refused(path):
    rate = 0.01
    for schedule in (lambda progress: progress + rate), (lambda progress: progress * progress * rate):
        stock(learning_rate=schedule).save(path)
        with pytest.raises(CheckpointError, match="'learning_rate' .it holds a function"):
            load(path)


def test_the_last_memory_is_never_unpickled(path):
    model, trace = stock(), path.with_name("trace")
    model.save(path)
    rewrite(path, {"data": lambda data: data.update(_last_lstm_states=pickled(MakesFolder(trace)))})
    assert torch.equal(weights(load(path)), weights(model))
    assert not trace.exists()


def test_tensors_from_before_torch_1_6(path):
    model = stock()
    model.save(path)
    torch.save(model.policy.state_dict(), old := path.with_name("old"), _use_new_zipfile_serialization=False)
    rewrite(path, {"policy.pth": old.read_bytes()}, zipfile.ZIP_DEFLATED)
    assert torch.equal(weights(load(path)), weights(model))
