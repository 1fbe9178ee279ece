"""Whatever stops a save, the previous file still loads."""

import itertools
import os
import random
import signal
import sys
import time
import zipfile

import pytest
import torch
from stable_baselines3.common.vec_env import VecNormalize

from recall_rl import CheckpointError, load
from tests.agents.checkpoints.models import sac, task, weights


def kill_while_saving(model, path, delay):
    """The child saves over and over, with all its weights at a new number each time.

    It is killed `delay` seconds after it first opens a zip.
    """
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            open_zip = zipfile.ZipFile
            zipfile.ZipFile = lambda *args: os.write(writer, b"!") and open_zip(*args)
            for number in itertools.count(1):
                fill(model, number)
                model.save(path)
        finally:
            os._exit(1)
    os.close(writer)
    os.read(reader, 1)
    time.sleep(delay)
    os.kill(child, signal.SIGKILL)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    os.close(reader)


def fill(model, number):
    for tensor in model.policy.parameters():
        tensor.data.fill_(number)


@pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has torch loaded")
def test_50_kills_at_random_moments(path, trained):
    rng, seen = random.Random(0), set()
    fill(trained, 0)
    trained.save(path)
    for _ in range(50):
        kill_while_saving(trained, path, 10 ** rng.uniform(-4, -1.2))  # from within the first write to some saves later
        if (content := path.read_bytes()) not in seen:
            seen.add(content)
            assert len(weights(load(path)).unique()) == 1
    assert list(path.parent.glob(".*.partial")), "no kill came in mid-write"


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_a_failure_in_any_write(path, trained, monkeypatch, failure):
    before, write, calls = path.read_bytes(), zipfile._ZipWriteFile.write, []

    def failing(self, data):
        calls.append(None)
        if len(calls) == failing.at:
            raise failure
        return write(self, data)

    monkeypatch.setattr(zipfile._ZipWriteFile, "write", failing)
    failing.at = None
    trained.save(path.with_name("count.zip"))
    path.with_name("count.zip").unlink()
    for failing.at in range(1, len(calls) + 1, 13):
        calls.clear()
        with pytest.raises(failure):
            trained.save(path)
        assert path.read_bytes() == before
        assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("share", [0.01, 0.5, 0.99])
def test_a_disk_that_fills(path, trained, share):
    resource = pytest.importorskip("resource")
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(share * len(before)), limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            trained.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_the_bytes_are_synced_before_the_rename_and_the_folder_after(path, trained, monkeypatch):
    events, replace = [], os.replace
    monkeypatch.setattr(os, "fsync", lambda _: events.append("sync"))
    monkeypatch.setattr(os, "replace", lambda *paths: (events.append("rename"), replace(*paths)))
    trained.save(path)
    assert events == ["sync", "rename", "sync"][: 2 if os.name == "nt" else 3]


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize(
    "target",
    [
        lambda model: model.policy.actor.mu.bias.data,
        lambda model: next(iter(model.critic.optimizer.state.values()))["exp_avg"].view(-1),
        lambda model: model.log_ent_coef.data.view(-1),
        lambda model: model.env.obs_rms.var,
    ],
)
def test_non_finite_numbers_are_never_written(path, target, value):
    model = sac(VecNormalize(task())).learn(24)
    model.save(path)
    before, target(model)[0] = path.read_bytes(), value
    with pytest.raises(CheckpointError, match="NaN or infinite"):
        model.save(path)
    assert path.read_bytes() == before


def test_huge_finite_weights_are_saved(path, trained):
    fill(trained, 3e38)
    trained.save(path)
    assert torch.equal(weights(load(path)), weights(trained))
