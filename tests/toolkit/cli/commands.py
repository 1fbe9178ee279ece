"""Run the command as a user would."""

import contextlib
import io
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

import recall_rl
from recall_rl.cli import main
from recall_rl.runs.files.folder import RunFolder
from recall_rl.runs.files.progress import read_progress

ROOT = Path(__file__).parents[3]
PATH = {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
FAULTY = "tests.toolkit.cli.faulty:Faulty-v0"
# Small enough for a fraction of a second, and independent of the presets.
TINY = [
    *("--core", "gru", "--set", "memory_size=8", "--set", "memory_horizon=8", "--set", "n_envs=2"),
    *("--set", "n_steps=32", "--set", "batch_size=32", "--set", "n_epochs=1", "--set", "eval_episodes=2"),
    *("--set", "policy_kwargs.net_arch=[8]", "--set", "learning_rate=1e-3", "--set", "ent_coef=0.001"),
]
AFRESH = "time/fps", "time/time_elapsed", "rollout/ep_Curiosity_mean"


class Result(NamedTuple):
    status: int
    out: str
    err: str


def run(*words):
    """In this process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(word) for word in words])
    return Result(status, out.getvalue(), err.getvalue())


def succeed(*words):
    result = run(*words)
    assert result.status == 0, result.err
    return result


def error_of(*words):
    """The one line with which the command fails."""
    result = run(*words)
    lines = [line for line in result.err.splitlines() if not line.startswith("notice: ")]
    assert result.status in (1, 2)
    assert len(lines) == 1, result.err
    assert lines[0].startswith("error: ")
    return lines[0]


@contextlib.contextmanager
def started(*words, variables=(), **options):
    """In a process of its own."""
    command = [sys.executable, "-m", "recall_rl", *map(str, words)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
    with subprocess.Popen(command, env=os.environ | PATH | dict(variables), **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(condition, process, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.05)


def weights_of(folder):
    return torch.cat([tensor.flatten() for tensor in recall_rl.load(Path(folder, "model.zip")).policy.parameters()])


def outcome_of(folder):
    """A run's summary without random play, which goes by the clock and which a quiet run skips."""
    summary = RunFolder(Path(folder)).read_summary()
    summary["score"].pop("random_returns", None)
    return summary


def is_same_run(first, second):
    """The same weights, and the same log apart from what starts afresh in each process."""
    logs = [
        [{name: value for name, value in row.items() if name not in AFRESH} for row in rows]
        for rows in (read_progress(Path(folder, "progress.csv")) for folder in (first, second))
    ]
    return repr(logs[0]) == repr(logs[1]) and torch.equal(weights_of(first), weights_of(second))
