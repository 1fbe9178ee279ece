"""What a release stored must open, act and train on as it did there."""

import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3 import SAC

import recall_rl
from tests.release import cases
from tests.toolkit.cli.commands import succeed

FIRST, SECOND = (Path(__file__).with_name(name) for name in ("0.1.0", "0.1.0-b6ce62a"))
CHECKPOINTS = [*cases.MODELS, *cases.DURING_LEARN]


def stored(names, suffix=".zip", folders=(FIRST, SECOND)):
    """Run a test with each folder and name for which there is a file."""
    found = [(folder, name) for folder in folders for name in names if (folder / f"{name}{suffix}").exists()]
    assert found
    return pytest.mark.parametrize(("folder", "name"), found, ids=[f"{folder.name}/{name}" for folder, name in found])


def assert_moved_alike(start, found, expected):
    """Rounding differs between CPUs, so the error is measured against how far training moved the weights."""
    moved = np.linalg.norm(expected - start)
    assert moved > 1e-3
    assert np.linalg.norm(found - expected) < 0.01 * moved


@pytest.mark.filterwarnings("error::UserWarning")
@stored([*CHECKPOINTS, *cases.STOCK, *cases.PLUGGED_IN])
def test_a_checkpoint_acts_as_it_did(folder, name):
    agent = recall_rl.Agent.load(folder / f"{name}.zip")
    np.testing.assert_allclose(cases.actions_of(agent, name), cases.read_expected(folder)[name], atol=1e-5)


@pytest.mark.filterwarnings("error::UserWarning")
@stored(CHECKPOINTS)
def test_a_checkpoint_trains_on_to_the_same_weights(folder, name):
    model = recall_rl.load(folder / f"{name}.zip", cases.envs_of(name))
    start = cases.weights_of(model)
    found = cases.weights_of(model.learn(cases.STEPS, reset_num_timesteps=False))
    with np.load(folder / "later_weights.npz") as later:
        expected = later[name]
    is_weight = cases.weight_mask(model)  # running statistics move far more, and would hide the weights
    assert_moved_alike(start[is_weight], found[is_weight], expected[is_weight])
    np.testing.assert_allclose(found[~is_weight], expected[~is_weight], rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("error::UserWarning")
@stored([*cases.MODELS, *cases.STOCK], folders=[SECOND])
def test_every_module_comes_back(folder, name):
    """A later release may add numbers to a module, but lose none."""
    found = cases.sizes_of(recall_rl.load(folder / f"{name}.zip", cases.envs_of(name)))
    expected = cases.read_expected(folder)[f"{name}.sizes"]
    assert {key: size for key, size in expected.items() if found.get(key, -1) < size * (1 - 1e-6)} == {}


@stored(cases.STOCK)
def test_a_stock_model_goes_on_with_its_providers(folder, name):
    model = recall_rl.load(folder / f"{name}.zip", cases.envs_of(name))
    assert [one.strength for one in model.env.providers] == [0.1, 0.2, 0.3, 0.4]
    assert model.env.extrinsic_strength == 0.5
    before = cases.sizes_of(model)
    after = cases.sizes_of(model.learn(256, reset_num_timesteps=False))
    assert model.num_timesteps == 640
    assert all(after[key] != before[key] for key in before if key == "Policy" or key.startswith("Optimizer"))


def test_a_curriculum_is_at_its_lesson():
    model = recall_rl.load(SECOND / "ppo_curriculum.zip", cases.envs_of("ppo_curriculum"))
    assert model.learn(32, reset_num_timesteps=False).env.get_attr("wind") == [1.0, 1.0]


def test_stock_loaders_open_zips_in_a_process_that_has_not_imported_recall():
    program = """
import sys
from sb3_contrib import RecurrentPPO
from stable_baselines3 import SAC

for name in "ppo_contrib_policy", "stock_ppo":
    assert RecurrentPPO.load(name).num_timesteps
assert SAC.load("stock_sac").num_timesteps and "recall_rl" not in sys.modules
assert type(RecurrentPPO.load("plugged_policy").policy).__name__ == "MemoryPolicy"
assert type(SAC.load("plugged_buffer").replay_buffer).__name__ == "EpisodeReplayBuffer"
"""
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", program], cwd=SECOND, check=True)


def test_a_pickled_replay_buffer_is_trained_on():
    model = SAC.load(SECOND / "plugged_buffer.zip", cases.envs_of("plugged_buffer"))
    model.load_replay_buffer(SECOND / "plugged_buffer.pkl")
    assert model.replay_buffer.size() == 32
    assert model.learn(16, reset_num_timesteps=False).replay_buffer.size() == 40


@stored(cases.EXPORTS, ".onnx")
def test_an_export_acts_as_its_model_did(folder, name):
    pytest.importorskip("onnxruntime")
    agent = recall_rl.Agent.load(folder / f"{name}.onnx")
    np.testing.assert_allclose(cases.actions_of(agent, name), cases.read_expected(folder)[name], atol=1e-4)


def test_an_episode_buffer_holds_its_episodes():
    found, expected = recall_rl.EpisodeBuffer.load(SECOND / "episodes"), cases.episodes("dict")
    assert found.episode_ids() == expected.episode_ids()
    assert (found.sequence_length, found.batch_size) == (4, 3)
    for key, episode in expected.episodes.items():
        for field in "obs", "actions", "rewards", "terminated", "truncated":
            np.testing.assert_equal(getattr(found.episodes[key], field), getattr(episode, field))


@stored(cases.POLICIES, ".policy")
def test_a_policy_file_predicts_as_it_did(folder, name):
    policy = type(recall_rl.load(folder / f"{name}.zip").policy).load(folder / f"{name}.policy")
    expected = cases.read_expected(folder)[f"{name}.policy"]
    np.testing.assert_allclose(cases.predictions_of(policy, name), expected, atol=1e-5)


@stored(cases.RUNS, "")
def test_a_runs_config_gives_the_same_weights_again(folder, name, tmp_path):
    succeed("train", "--config", folder / name / "config.yaml", "--out", tmp_path / "again")
    found, expected = (recall_rl.load(run / "model.zip") for run in (tmp_path / "again", folder / name))
    np.testing.assert_allclose(cases.weights_of(found), cases.weights_of(expected), rtol=1e-3, atol=3e-4)


@stored(cases.RUNS, "")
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
