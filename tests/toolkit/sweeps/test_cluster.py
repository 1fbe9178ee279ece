import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from unittest import mock

import pytest

from recall_rl.runs.files.folder import RunFolder
from recall_rl.sweeps.cluster import RayWorkers, _unpack
from tests.toolkit.cli.commands import FAULTY, PATH, TINY, error_of, is_same_run, outcome_of, started, succeed, wait_for
from tests.toolkit.sweeps import ray_node


@contextlib.contextmanager
def node(head=None, **variables):
    """In a folder and a process group of its own."""
    with tempfile.TemporaryDirectory(prefix="ray") as folder:  # short, as it holds Unix sockets
        process = subprocess.Popen(
            [sys.executable, ray_node.__file__, folder, *filter(None, [head])],
            env=os.environ | ray_node.QUIET | PATH | {"TMPDIR": folder} | variables,
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        with process:
            try:
                address = process.stdout.readline().strip()
                assert address.startswith("127.0.0.1:")
                yield process, address
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.skipif(sys.platform != "linux", reason="Ray supports clusters only on Linux")
@pytest.mark.long
def test_a_two_node_cluster_loses_a_node_and_gives_the_local_results(tmp_path):
    pytest.importorskip("ray")
    succeed("train", FAULTY, *TINY, "--steps", 64, "--seed", 0, "--out", tmp_path / "teacher")
    succeed("record", tmp_path / "teacher", "--env", FAULTY, "--episodes", 2, "--out", tmp_path / "demos")
    inputs = "--demos", tmp_path / "demos", "--init-from", tmp_path / "teacher"
    options = FAULTY, *TINY, "--steps", 320, *inputs
    seeds = range(4)
    for seed in seeds:  # test_local.py shows that these equal a local sweep's runs
        succeed("train", *options, "--seed", seed, "--set", "threads=1", "--out", tmp_path / f"local-{seed}")

    trigger = tmp_path / "fault"
    trigger.write_text("wait")
    with node() as (_, address), node(address, RECALL_TEST_FAULT=str(trigger)) as (victim, _):
        words = "sweep", *options, "--seeds", len(seeds), "--ray", address, "--out", tmp_path / "sweep"
        with started(*words, variables=ray_node.QUIET) as sweep:
            wait_for(trigger.with_suffix(".waiting").exists, sweep)
            # From here on, a node has only what the sweep has sent it.
            shutil.rmtree(tmp_path / "demos")
            shutil.rmtree(tmp_path / "teacher")
            os.killpg(victim.pid, signal.SIGKILL)
            printed = sweep.communicate(timeout=300)[0]

    assert sweep.returncode == 0, printed
    assert printed.count("died. Attempt 2 of 3") == 1
    for seed in seeds:
        remote, local = RunFolder(tmp_path / "sweep" / f"seed-{seed}"), RunFolder(tmp_path / f"local-{seed}")
        assert is_same_run(remote.path, local.path)
        assert outcome_of(remote.path) == outcome_of(local.path)
        assert remote.read_config() == local.read_config()
        assert len(remote.files()) == len(local.files())
    assert not is_same_run(tmp_path / "sweep/seed-0", tmp_path / "sweep/seed-1")
    assert (tmp_path / "sweep/curves.png").is_file()


@pytest.mark.skipif(sys.platform != "linux", reason="Ray supports clusters only on Linux")
@pytest.mark.long
def test_through_ray_client_ctrl_c_brings_the_running_runs_home(tmp_path):
    pytest.importorskip("ray")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    trigger = tmp_path / "fault"
    trigger.write_text("wait")
    words = "sweep", FAULTY, *TINY, "--steps", "1e9", "--seeds", 2, "--out", tmp_path / "sweep"
    with (
        node(RECALL_TEST_FAULT=str(trigger), RECALL_TEST_CLIENT_PORT=str(port)),
        started(*words, "--ray", f"ray://127.0.0.1:{port}", variables=ray_node.QUIET) as sweep,
    ):
        wait_for(trigger.with_suffix(".waiting").exists, sweep)
        sweep.send_signal(signal.SIGINT)
        trigger.with_suffix(".waiting").unlink()
        printed = sweep.communicate(timeout=300)[0]
    assert sweep.returncode == 130, printed
    (folder,) = map(RunFolder, (tmp_path / "sweep").glob("seed-*"))  # the node has one CPU
    assert folder.read_summary()["status"] == "stopped"
    assert folder.saved_checkpoints()[0].name == f"model_{folder.read_summary()['steps']}_steps.zip"


def test_outside_the_cluster_the_error_gives_the_address_that_works(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", mock.Mock())
    monkeypatch.setattr("psutil.process_iter", lambda _: [])
    with socket.create_server(("127.0.0.1", 0)) as head:
        address = f"127.0.0.1:{head.getsockname()[1]}"
        assert "--ray ray://127.0.0.1:10001" in error_of("sweep", "Memory1D-v0", "--out", tmp_path, "--ray", address)


def test_a_bad_address_fails_at_once(tmp_path):
    pytest.importorskip("ray")
    words = "sweep", "Memory1D-v0", "--out", tmp_path / "sweep", "--ray"
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))  # ours, and not listening
        assert "No Ray cluster answers" in error_of(*words, f"127.0.0.1:{silent.getsockname()[1]}")
    assert "HOST:PORT" in error_of(*words, "127.0.0.1")


def test_without_ray_the_error_says_how_to_install_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "recall-rl[ray]" in error_of("sweep", "Memory1D-v0", "--out", tmp_path, "--ray", "auto")


def test_results_stay_in_their_folder(tmp_path):
    for name in "../outside", str(tmp_path / "outside"):
        with pytest.raises(ValueError, match="outside its folder"):
            _unpack({name: b""}, tmp_path / "run")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("device", "gpus", "sent"), [("cpu", 0, "cpu"), ("auto", 0, "auto"), ("cuda:1", 1, "cuda")])
def test_a_run_on_cuda_asks_ray_for_a_gpu(device, gpus, sent, tmp_path, monkeypatch, recwarn):
    monkeypatch.setitem(sys.modules, "ray", ray := mock.Mock(cluster_resources=lambda: {"CPU": 2}))
    job = mock.Mock(config={"threads": 2, "device": device}, folder=RunFolder(tmp_path))
    RayWorkers("auto", None).submit(job)
    options = ray.remote.return_value.return_value.options
    options.assert_called_once_with(num_cpus=2, num_gpus=gpus)
    assert options.return_value.remote.call_args.args[1]["device"] == sent
    assert sum("has no GPU" in str(warning.message) for warning in recwarn) == gpus
