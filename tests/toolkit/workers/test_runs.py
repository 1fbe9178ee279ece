"""Runs with real worker processes. Each takes seconds to start, so one run serves several checks."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import gymnasium as gym
import psutil
import pytest
import torch
from stable_baselines3.common.callbacks import BaseCallback

import recall_rl
from recall_rl.agents.learners.registry import LEARNERS
from recall_rl.runs.files.progress import read_progress
from tests.toolkit.cli.commands import PATH, TINY, error_of, run, started, succeed, weights_of

pytestmark = pytest.mark.skipif(os.name != "posix", reason="They send signals")

STEPS = 1280  # 20 rollouts of 2 workers x 2 envs x 16 steps
COMMAND = "train", "tests.toolkit.workers.mishaps:Mishap-v0", *TINY, "--set", "n_steps=16", "--seed", 0
COMMAND += "--steps", STEPS, "--checkpoint-every", 128, "--set", "keep_checkpoints=1"
# torchrun's own store would listen on every interface. It takes over one that is already there.
TORCHRUN = """
import socket, sys, torch.distributed.run
if port := int(sys.argv[1]):
    server = socket.create_server(("127.0.0.1", port))
    store = torch.distributed.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=server.detach()
    )
torch.distributed.run.main(sys.argv[2:])
"""


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = set(psutil.Process().children(recursive=True))
    yield
    assert not set(psutil.Process().children(recursive=True)) - before


def summary_of(folder):
    return json.loads(Path(folder, "run.json").read_text())


def is_gone(pid, seconds=60):
    deadline = time.monotonic() + seconds
    with contextlib.suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
    return True


def test_it_is_one_run_that_resumes_exactly_after_a_signal_to_any_worker(monkeypatch):
    folder, result = Path("straight"), succeed(*COMMAND, "--workers", 2, "--out", "straight")
    assert "2 workers of 2 env(s)" in result.out
    assert result.out.count("Score:") == 1
    rows = read_progress(folder / "progress.csv")
    assert (rows[-1]["time/total_timesteps"], rows[-1]["train/n_updates"]) == (STEPS, 20)

    monkeypatch.setenv("RECALL_TEST_MISHAP", "follower SIGTERM")
    stopped = run(*COMMAND, "--workers", 2, "--out", "run")
    assert "Stopped at step" in stopped.out, stopped.err
    assert 3 * 64 <= summary_of("run")["steps"] < STEPS
    succeed(*COMMAND, "--out", "run", "--resume")
    assert torch.equal(weights_of("run"), weights_of(folder))

    succeed(*COMMAND, "--out", "run", "--resume", "--workers", 1, "--steps", STEPS + 32)
    assert (
        recall_rl.load("run/model.zip", gym.make("MemoryCue-v0")).learn(16, reset_num_timesteps=False)._n_updates == 22
    )


def test_a_killed_worker_is_named_and_leaves_nothing_behind(monkeypatch):
    monkeypatch.setenv("RECALL_TEST_MISHAP", "follower SIGKILL")
    line = error_of(*COMMAND, "--workers", 2, "--out", "run")
    assert f"(process {Path('victim').read_text()}) died of signal 9" in line
    assert "--resume continues the run" in line
    assert is_gone(int(Path("game").read_text()))
    assert recall_rl.load("run/model.zip").num_timesteps >= 2 * 64


@pytest.mark.long
def test_the_others_end_when_worker_0_is_killed(tmp_path):
    variables = {"RECALL_TEST_MISHAP": "leader SIGKILL", "TMPDIR": str(tmp_path)}
    with started(*COMMAND, "--workers", 2, "--out", "run", variables=variables) as process:
        output = process.communicate(timeout=600)[0]  # which ends once no worker holds the pipe
    assert f"error: Worker 0 (process {process.pid}) died" in output
    assert not list(tmp_path.glob("recall-workers-*"))
    assert recall_rl.load("run/checkpoints/model_128_steps.zip").num_timesteps == 128


def test_from_python_a_local_class_travels_and_an_error_in_it_comes_back():
    leader, addresses = os.getpid(), set()

    class Fragile(gym.Wrapper):
        def __init__(self):
            super().__init__(gym.make("MemoryCue-v0"))
            self.steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps > 40 and os.getpid() != leader:
                raise ValueError("the wheel came off")
            return super().step(action)

    class Meddler(BaseCallback):
        def _on_rollout_end(self):
            addresses.update(one.laddr.ip for child in psutil.Process().children() for one in child.net_connections())
            next(self.model.policy.parameters()).data += 1

        def _on_step(self):
            return True

    settings = {"core": "gru", "memory_size": 8, "memory_horizon": 8, "n_envs": 2, "n_steps": 16, "verbose": 0}
    settings |= {"clip_range": lambda left: 0.2, "policy_kwargs": {"activation_fn": type("Mine", (torch.nn.Tanh,), {})}}
    with pytest.raises(RuntimeError, match=r"Worker 1 \(process \d+\) failed: ValueError .* the wheel came off"):
        recall_rl.train(Fragile, steps=STEPS, out="run", workers=2, callback=Meddler(), **settings)
    assert addresses == {"127.0.0.1"}
    assert "in step" in Path("run/crash.log").read_text()
    assert summary_of("run")["steps"] > 128


@pytest.mark.long
def test_two_torchrun_nodes_go_on_by_themselves_after_a_death():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = os.environ | PATH | {"RECALL_TEST_MISHAP": "follower SIGKILL"}
    nodes = []
    for rank in 0, 1:  # they share no folder
        Path(str(rank)).mkdir()
        words = [0 if rank else port, "--nnodes=2", f"--node-rank={rank}", "--nproc-per-node=1", "--max-restarts=2"]
        words += ["--master-addr=127.0.0.1", f"--master-port={port}", "--log-dir=logs", "-m", "recall_rl"]
        command = [sys.executable, "-c", TORCHRUN, *map(str, [*words, *COMMAND, "--steps", 320, "--out", "run"])]
        with open(f"{rank}.log", "w") as log:
            nodes.append(subprocess.Popen(command, cwd=str(rank), env=variables, stdout=log, stderr=log))
    try:
        statuses = [node.wait(900) for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
            node.wait()
    output = Path("0.log").read_text()
    assert statuses == [0, 0], output + Path("1.log").read_text()
    assert f"error: Worker 1 (process {Path('1/victim').read_text()} on " in output
    assert "from step " in output
    assert summary_of("0/run")["status"] == "finished"
    assert not Path("1/run").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            ["--algo", "sac", "--workers", 2],
            "algo=sac cannot train with several workers; only ppo can. To use more cores",
        ),
        (["--set", "framework=tensorflow", "--workers", 2], "with env_workers"),
        (["--workers", 0], "workers"),
        (["--workers", 10**6], "more than this machine's memory holds"),
    ],
)
def test_what_cannot_run_this_way_is_refused_before_training(words, message):
    assert message in error_of("train", "CartPole-v1", *words)
    assert not Path("runs").exists()


def test_a_learner_that_does_not_declare_shared_updates_is_refused(monkeypatch):
    monkeypatch.setitem(LEARNERS, "toy", "tests.agents.learners.toy:Toy")
    assert "algo=toy cannot train with several" in error_of("train", "CartPole-v1", "--algo", "toy", "--workers", 2)
    assert not Path("runs").exists()


def test_a_torch_whose_gloo_has_no_device_is_named(monkeypatch):
    monkeypatch.setattr("torch.distributed.ProcessGroupGloo", mock.Mock(**{"create_device.side_effect": RuntimeError}))
    assert "cannot connect workers" in error_of("train", "CartPole-v1", "--workers", 2)


def test_a_ready_env_is_refused():
    with pytest.raises(ValueError, match="pass an id, a class or a function"):
        recall_rl.train(gym.make("CartPole-v1"), workers=2)
