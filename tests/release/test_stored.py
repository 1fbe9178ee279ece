"""What a release stored must open, act and train on as it did there."""

import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import recall_rl
from tests.release import cases
from tests.toolkit.cli.commands import succeed

CHECKPOINTS = [*cases.MODELS, *cases.DURING_LEARN]


@pytest.fixture(params=["0.1.0"])
def folder(request):
    return Path(__file__).with_name(request.param)


def assert_moved_alike(start, found, expected):
    """Rounding differs between CPUs, so the error is measured against how far training moved the weights."""
    moved = np.linalg.norm(expected - start)
    assert moved > 1e-3
    assert np.linalg.norm(found - expected) < 0.01 * moved


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_acts_as_it_did(folder, name):
    agent = recall_rl.Agent.load(folder / f"{name}.zip")
    np.testing.assert_allclose(cases.actions_of(agent, name), cases.read_expected(folder)[name], atol=1e-5)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_trains_on_to_the_same_weights(folder, name):
    model = recall_rl.load(folder / f"{name}.zip", cases.envs_of(name))
    start = cases.weights_of(model)
    found = cases.weights_of(model.learn(cases.STEPS, reset_num_timesteps=False))
    with np.load(folder / "later_weights.npz") as later:
        expected = later[name]
    is_weight = cases.weight_mask(model)  # running statistics move far more, and would hide the weights
    assert_moved_alike(start[is_weight], found[is_weight], expected[is_weight])
    np.testing.assert_allclose(found[~is_weight], expected[~is_weight], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", cases.POLICIES)
def test_a_policy_file_predicts_as_it_did(folder, name):
    policy = type(recall_rl.load(folder / f"{name}.zip").policy).load(folder / f"{name}.policy")
    expected = cases.read_expected(folder)[f"{name}.policy"]
    np.testing.assert_allclose(cases.predictions_of(policy, name), expected, atol=1e-5)


@pytest.mark.parametrize("name", cases.RUNS)
def test_a_runs_config_gives_the_same_weights_again(folder, name, tmp_path):
    succeed("train", "--config", folder / name / "config.yaml", "--out", tmp_path / "again")
    found, expected = (recall_rl.load(run / "model.zip") for run in (tmp_path / "again", folder / name))
    np.testing.assert_allclose(cases.weights_of(found), cases.weights_of(expected), rtol=1e-3, atol=3e-4)


@pytest.mark.parametrize("name", cases.RUNS)
def test_a_run_resumes(folder, name, tmp_path):
    run = shutil.copytree(folder / name, tmp_path / name)
    assert "from step 64" in succeed("train", "--resume", "--out", run, "--steps", 128).out
    before, after = (recall_rl.load(one / "model.zip") for one in (folder / name, run))
    assert after.num_timesteps == 128
    assert not np.array_equal(cases.weights_of(before), cases.weights_of(after))


def test_the_packages_that_the_docs_name_import():
    for name in "agents", "base", "envs", "episodes", "wrappers":
        assert import_module(f"recall_rl.{name}").__name__ == f"recall_rl.{name}"
    assert callable(import_module("recall_rl.cli").main)
