"""Mistakes and failures that must not cost a trained model."""

import shutil
from pathlib import Path

import pytest

from recall_rl.config.layers import read_config
from recall_rl.runs.files.folder import RunFolder
from tests.toolkit.cli.commands import TINY, error_of, run, succeed

TRAIN = "train", "Memory1D-v0", *TINY, "--out", "a"


@pytest.fixture
def killed():
    """A finished run that was extended and then killed, so that model.zip is older than its checkpoints."""
    folder = RunFolder(Path("a"))
    succeed(*TRAIN, "--steps", 64)
    shutil.copy(folder.model, "old.zip")
    succeed(*TRAIN, "--steps", 192, "--resume")
    shutil.copy("old.zip", folder.model)
    folder.write_config(folder.read_config() | {"steps": 320})
    folder.write_summary("running", 64, folder.read_summary()["requested"])
    return folder


def test_a_failed_resume_does_not_go_back_to_an_older_model(killed, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("recall_rl.envs.line.Memory1D.reset", lambda *_, **__: 1 / 0)
        assert "division by zero" in error_of(*TRAIN, "--resume")
    assert "from step 192" in succeed(*TRAIN, "--resume").out


def test_a_total_below_the_steps_taken_leaves_the_budget(killed):
    assert "total stays 320" in succeed(*TRAIN, "--steps", 64, "--resume").err
    assert killed.read_summary()["steps"] == killed.read_config()["steps"] == 320


def test_a_config_of_the_users_own_is_never_overwritten():
    Path("a").mkdir()
    Path("a/config.yaml").write_text("steps: 64  # mine")
    assert "would overwrite it" in error_of(*TRAIN, "--config", "a/config.yaml", "--force")
    assert Path("a/config.yaml").read_text().endswith("mine")


@pytest.mark.long
def test_a_forced_sweep_keeps_a_run_until_its_successor_has_finished():
    succeed("train", "Memory1D-v0", *TINY, "--steps", 64, "--out", "s/seed-0")
    before = Path("s/seed-0/model.zip").read_bytes()
    sweep = "sweep", "Memory1D-v0", *TINY, "--steps", 64, "--seeds", 1, "--out", "s", "--force"
    assert "would delete the checkpoint" in error_of(*sweep, "--init-from", "s/seed-0")
    assert "is kept in" in run(*sweep, "--env-arg", "step_sise=1").err
    assert Path("s/seed-0/.replaced/model.zip").read_bytes() == before
    succeed(*sweep)
    assert not Path("s/seed-0/.replaced").exists()


def test_a_bare_extrinsic_signal_is_on():
    Path("t.yaml").write_text(
        "behaviors:\n  A:\n    reward_signals:\n      extrinsic:\n      curiosity: {gamma: 0.5}\n"
    )
    config, _ = read_config(Path("t.yaml"))
    assert (config["extrinsic_strength"], config["gamma"]) == (1.0, 0.99)


@pytest.mark.parametrize(
    ("file", "env", "advice"),
    [("t.yaml", "t.yaml", "--config t.yaml"), ("maze.py", "maze.py", "maze:Id"), ("p/project.godot", "p", "--path p")],
)
def test_a_file_that_is_no_env_gets_advice(file, env, advice):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).touch()
    assert advice in error_of("train", env)
