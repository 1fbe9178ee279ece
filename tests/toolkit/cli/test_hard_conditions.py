"""A run outlasts an env that hangs, a worker that dies, and files that are damaged or in use."""

import builtins
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import recall_rl
from recall_rl.runs import resuming, watchdog
from recall_rl.runs.files.folder import RunFolder
from recall_rl.runs.files.progress import STEPS, read_progress
from tests.toolkit.cli.commands import FAULTY, PATH, TINY, error_of, run, succeed

TRAIN = "train", FAULTY, *TINY, "--steps", 320, "--checkpoint-every", 128, "--out", "a"
FOLDER = RunFolder(Path("a"))
posix = pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGTERM")


def is_gone(fault):
    try:
        psutil.Process(int(fault.with_suffix(".game").read_text())).wait(10)
    except psutil.NoSuchProcess:
        pass
    except psutil.TimeoutExpired as error:  # an orphan that nothing has collected yet
        return psutil.Process(error.pid).status() == psutil.STATUS_ZOMBIE
    return True


@posix
def test_sigterm_saves_and_exits_while_the_env_hangs(fault, monkeypatch):
    monkeypatch.setattr(watchdog, "HUNG_SECONDS", 0.2)
    fault.write_text("hang")
    assert run(*TRAIN).status == 143
    assert is_gone(fault)
    assert recall_rl.load(FOLDER.model).num_timesteps == 198
    assert "from step 198 to 320" in succeed(*TRAIN, "--resume").out


@posix
@pytest.mark.long
def test_so_it_does_if_the_env_swallows_the_interruption(fault):
    fault.write_text("hang-deaf")
    script = (
        "from recall_rl.runs import watchdog; watchdog.HUNG_SECONDS = watchdog.DEAF_SECONDS = 0.2;"
        "from recall_rl.cli import main; main()"
    )
    command, variables = [sys.executable, "-c", script, *map(str, TRAIN)], os.environ | PATH
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)
    assert result.returncode == 143, result.stderr
    assert "does not respond" in result.stderr
    assert is_gone(fault)
    assert (FOLDER.read_summary()["status"], recall_rl.load(FOLDER.model).num_timesteps) == ("stopped", 198)


def test_a_worker_that_dies_is_named_after_a_checkpoint(fault):
    fault.write_text("die")
    before = set(psutil.Process().children(recursive=True))
    line = error_of(*TRAIN, "--env-workers", 1, "--set", "eval_episodes=0")
    assert "worker 0" in line.lower()
    assert "--resume continues" in line
    assert set(psutil.Process().children(recursive=True)) <= before
    assert (FOLDER.read_config()["env_workers"], recall_rl.load(FOLDER.model).num_timesteps) == (1, 198)
    assert "from step 198" in succeed("train", FAULTY, "--out", "a", "--resume", "--env-workers", 0).out


@pytest.mark.parametrize("content", [b"", b"\0" * 200, b'{"format": "recall-run", "vers'], ids=["empty", "nul", "cut"])
def test_a_damaged_summary_does_not_block_a_resume(content):
    succeed(*TRAIN, "--steps", 128)
    FOLDER.summary.write_bytes(content)
    result = succeed(*TRAIN, "--resume")
    assert "from step 128 to 320" in result.out
    assert "empty or damaged" in result.err
    assert (FOLDER.read_summary()["status"], FOLDER.read_summary()["steps"]) == ("finished", 320)


@pytest.mark.parametrize("error", [MemoryError(), PermissionError("busy"), recall_rl.CheckpointError("too new")])
def test_only_damage_gets_a_checkpoint_renamed(monkeypatch, error):
    succeed(*TRAIN, "--steps", 192)
    files, load = sorted(Path("a").rglob("*.zip")), resuming.load

    def fail_on_the_newest(path, *arguments, **options):
        if path == FOLDER.model.absolute():
            raise error
        return load(path, *arguments, **options)

    monkeypatch.setattr(resuming, "load", fail_on_the_newest)
    error_of(*TRAIN, "--resume")
    assert sorted(Path("a").rglob("*.zip*")) == files
    assert FOLDER.read_summary()["steps"] == 192


def test_a_log_that_is_open_in_excel_does_not_end_the_run(monkeypatch):
    succeed(*TRAIN, "--steps", 128)
    plain_open = open

    def locked_open(file, mode="r", *arguments, **options):
        if file == FOLDER.progress.absolute() and "r" not in mode:
            raise PermissionError(13, "Permission denied", str(file))
        return plain_open(file, mode, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(builtins, "open", locked_open)
        assert "see progress.latest.csv" in succeed(*TRAIN, "--resume", "--steps", 256).err
    assert [row[STEPS] for row in read_progress(FOLDER.progress)] == [64, 128]
    assert [row[STEPS] for row in FOLDER.read_rows()] == [64, 128, 192, 256]
    succeed(*TRAIN, "--resume")
    assert [row[STEPS] for row in read_progress(FOLDER.progress)] == [64, 128, 192, 256, 320]
    assert not Path("a/progress.latest.csv").exists()


@pytest.mark.parametrize("name", ["classic/tictactoe_v3", "classic/tictactoe-v3", "pettingzoo:classic/tictactoe"])
def test_a_game_is_found_by_its_id_in_pettingzoo(name):
    pytest.importorskip("pettingzoo")
    assert "Against random moves" in succeed("train", name, *TINY, "--steps", 64, "--out", "a").out
    assert "Against random moves" in succeed("eval", "a", "--episodes", 2).out
    assert "tictactoe-v3" in error_of("train", "classic/tiktactoe_v3")
