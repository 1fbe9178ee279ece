import os
import shutil
import signal
from pathlib import Path

import pytest

import recall_rl
from recall_rl.runs import supervisor
from recall_rl.runs.files.folder import RunFolder
from recall_rl.runs.files.progress import STEPS, read_progress
from tests.toolkit.cli.commands import FAULTY, TINY, error_of, is_same_run, outcome_of, run, started, succeed, wait_for

TRAIN = "train", FAULTY, *TINY, "--steps", 640, "--seed", 3, "--checkpoint-every", 128
RAMPS = "--set", "learning_rate={start: 1e-2, end: 0}", "--set", "ent_coef={start: 0.1, end: 0}", "--curiosity", 0.01
SAC = (
    "train",
    FAULTY,
    "--algo",
    "sac",
    "--steps",
    130,
    "--seed",
    3,
    "--set",
    "learning_starts=80",
    "--set",
    "eval_episodes=1",
)


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    monkeypatch.setattr(supervisor, "GRACE_SECONDS", 600)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    succeed(*TRAIN, "--out", folder)
    return folder


def steps_of(folder):
    return RunFolder(Path(folder)).read_summary()["steps"]


@pytest.mark.parametrize("words", [(*TRAIN, *RAMPS), (*SAC, "--set", "batch_size=16")], ids=["ppo", "sac"])
def test_after_ctrl_c_a_resume_gives_the_uninterrupted_run(fault, words):
    succeed(*words, "--out", "whole")
    fault.write_text("interrupt")
    handler = signal.getsignal(signal.SIGINT)
    result = run(*words, "--out", "parts")
    assert (result.status, signal.getsignal(signal.SIGINT)) == (130, handler)
    assert 100 <= steps_of("parts") < steps_of("whole")
    assert f"model_{steps_of('parts')}_steps.zip" in result.out
    succeed(*words, "--out", "parts", "--resume")
    assert is_same_run("whole", "parts")


@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGTERM")
def test_sigterm_and_the_lock(fault, whole):
    fault.write_text("wait")
    with started(*TRAIN, "--out", "parts") as process:
        wait_for(fault.with_suffix(".waiting").exists, process)
        for flag in "--resume", "--force":
            assert "in use by another process" in error_of(*TRAIN, "--out", "parts", flag)
        process.terminate()
        fault.with_suffix(".waiting").unlink()
        printed = process.communicate()[0]
    assert process.returncode == 143
    assert "Stopped at step 256" in printed
    succeed("train", FAULTY, "--out", "parts", "--resume")
    assert is_same_run(whole, "parts")


@pytest.mark.parametrize(("kind", "cause"), [("raise", "EOFError in faulty.py"), ("exit", "the game has quit")])
def test_a_crashing_env_leaves_a_checkpoint(fault, kind, cause):
    fault.write_text(kind)
    line = error_of(*TRAIN, "--out", "a")
    assert cause in line
    assert "--resume continues" in line
    assert "Traceback" in Path("a/crash.log").read_text()
    assert recall_rl.load("a/model.zip").num_timesteps == 198
    assert "from step 198 to 640" in succeed(*TRAIN, "--out", "a", "--resume").out


@pytest.mark.parametrize(("kind", "grace", "steps"), [("interrupt-twice", 600, 198), ("interrupt", -1, 200)])
def test_a_stop_need_not_wait_for_the_end_of_the_rollout(fault, monkeypatch, kind, grace, steps):
    monkeypatch.setattr(supervisor, "GRACE_SECONDS", grace)
    fault.write_text(kind)
    assert run(*TRAIN, "--out", "a").status == 130
    assert f"from step {steps} to 640" in succeed(*TRAIN, "--out", "a", "--resume").out


def test_after_a_kill_the_newest_sound_checkpoint_counts(whole):
    folder = RunFolder(Path(shutil.copytree(whole, "a")))
    folder.write_summary("running", 0, folder.read_summary()["requested"])
    folder.model.unlink()
    newest = folder.saved_checkpoints()[0]
    newest.write_bytes(newest.read_bytes()[:999])
    with open(folder.progress, "a") as file:
        file.write("704,0.0")
    result = succeed(*TRAIN, "--out", "a", "--resume")
    assert "from step 512" in result.out
    assert "model_640_steps.zip.damaged" in result.err
    assert is_same_run(whole, "a")


def test_steps_is_the_total_to_reach(whole):
    succeed(*TRAIN, "--steps", 256, "--out", "a")
    assert "256 steps already" in succeed("train", FAULTY, "--resume", "--out", "a").out
    succeed("train", FAULTY, "--resume", "--steps", 640, "--out", "a")
    assert [row[STEPS] for row in read_progress(Path("a/progress.csv"))] == list(range(64, 641, 64))
    assert is_same_run(whole, "a")
    assert RunFolder(Path("a")).read_config() == RunFolder(whole).read_config()


def test_a_run_that_was_stopped_while_scoring_gets_its_score(whole):
    folder = RunFolder(Path(shutil.copytree(whole, "a")))
    folder.write_summary("stopped", 640, folder.read_summary()["requested"])
    succeed(*TRAIN, "--out", "a", "--resume")
    assert outcome_of("a") == outcome_of(whole)
    assert is_same_run(whole, "a")


def test_a_run_is_never_overwritten_by_accident(whole):
    shutil.copytree(whole, "a")
    Path("a/notes.txt").write_text("mine")
    assert "holds a run already" in error_of(*TRAIN, "--out", "a")
    assert "trained with core='gru'" in error_of(*TRAIN, "--out", "a", "--resume", "--core", "rnn")
    assert "trained with env=" in error_of("train", "Simple1D-v0", "--out", "a", "--resume")
    assert "doesn't exist" in error_of("train", "Missing-v0", "--out", "a", "--force")
    assert "would delete the checkpoint" in error_of(*TRAIN, "--out", "a", "--force", "--init-from", "a")
    assert is_same_run(whole, "a")
    succeed(*TRAIN, "--steps", 64, "--out", "a", "--force")
    assert [path.name for path in Path("a/checkpoints").iterdir()] == ["model_64_steps.zip"]
    assert len(list(Path("a/tensorboard").iterdir())) == 1
    assert Path("a/notes.txt").read_text() == "mine"


def test_an_entropy_ramp_goes_on_from_a_checkpoint_that_holds_only_its_value():
    succeed("train", "Memory1D-v0", *TINY, *RAMPS, "--steps", 64, "--out", "a")
    recall_rl.load("a/model.zip", ent_coef=0.07).save("a/model.zip")
    succeed("train", "--resume", "--steps", 256, "--out", "a")
    rows = read_progress(Path("a/progress.csv"))
    assert [row["train/ent_coef"] for row in rows[1:]] == pytest.approx([0.05, 0.025, 0])
