import csv
import os
import re
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import recall_rl
from recall_rl.runs.files.folder import RunFolder, locked
from recall_rl.runs.results.intervals import interquartile_mean
from recall_rl.sweeps.grid import Job, make_jobs, read_axes, read_seeds
from recall_rl.sweeps.results import write_results
from recall_rl.sweeps.schedule import run_jobs
from tests.toolkit.cli.commands import FAULTY, TINY, error_of, is_same_run, run, started, succeed, wait_for

OPTIONS = FAULTY, *TINY, "--steps", 320, "--checkpoint-every", 128


@pytest.fixture(autouse=True)
def trigger(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RECALL_TEST_FAULT", str(tmp_path / "fault"))
    return tmp_path / "fault"


def read_results(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def test_a_sweep_survives_a_death_and_a_failure_and_skips_what_is_finished(trigger):
    trigger.write_text("die")
    words = "sweep", *OPTIONS, "--seeds", 2, "--workers", 1, "--out", "s"
    result = run(*words, "--vary", "env_kwargs.step_size=0.2,0.5,-1")
    assert result.status == 1
    assert result.err.count("died. Attempt 2 of 3") == 1
    assert "error: 2 of 6 runs failed" in result.err
    rows = read_results("s/results.csv")
    assert [(row["env_kwargs.step_size"], row["seed"], bool(row["error"])) for row in rows] == [
        (size, seed, size == "-1") for size in ("0.2", "0.5", "-1") for seed in "01"
    ]
    for row in rows[:4]:  # the first was resumed after the death, and the others shared a process
        alone = "--env-arg", f"step_size={row['env_kwargs.step_size']}", "--seed", row["seed"], "--out", "alone"
        succeed("train", *OPTIONS, *alone, "--force")
        assert is_same_run("alone", Path("s", row["folder"]))
        assert float(row["score"]) == RunFolder(Path("alone")).read_summary()["score"]["mean_return"]
    mean = (float(rows[2]["score"]) + float(rows[3]["score"])) / 2
    assert re.search(rf"0\.5 +2 +{mean:.3f} +± ", result.out)
    assert re.search(r"-1 +0 of 2", result.out)
    first, second, failed = read_results("s/summary.csv")
    assert float(second["iqm"]) == pytest.approx(mean)
    assert float(second["difference"]) == pytest.approx(mean - float(first["iqm"]))
    assert (first["difference"], failed["iqm"]) == ("", "")
    assert re.search(rf"0\.5 +{mean:.3f} \[.*\] +\S+ \[", result.out)

    written = {path: path.stat().st_mtime_ns for path in Path("s").glob("*/*/model.zip")}
    Path("s/curves.png").unlink()
    words += "--vary", "env_kwargs.step_size=0.5,0.2"
    assert "4 finished already, 0 to do" in succeed(*words).out
    assert re.search(r"with gamma 0\.9\d*, not 0\.5", error_of(*words, "--set", "gamma=0.5"))
    assert "0 to do" in succeed(*words, "--set", "device=cpu", "--set", "use_kernels=true").out
    assert "with steps 320, not 64" in error_of(*words, "--steps", 64)
    with locked(Path("s")):
        assert "in use by another process" in error_of(*words)
    assert {path: path.stat().st_mtime_ns for path in written} == written
    assert Path("s/curves.png").is_file()


def test_a_stock_baseline_shares_the_seeds_and_is_compared():
    small = "--steps", 64, *(f"--set={one}" for one in ("n_envs=2", "n_steps=32", "batch_size=32", "eval_episodes=2"))
    words = "sweep", "CartPole-v1", *small, "--seeds", 2, "--workers", 1, "--out", "s"
    succeed(*words, "--vary", "algo=stable_baselines3:PPO,sb3_contrib:RecurrentPPO")
    rows = read_results("s/results.csv")
    models = [recall_rl.load(Path("s", row["folder"], "model.zip")) for row in rows]
    assert [(type(model).__name__, model.seed) for model in models] == [*product(["PPO", "RecurrentPPO"], [0, 1])]
    scores = np.array([float(row["score"]) for row in rows])
    assert float(read_results("s/summary.csv")[1]["difference"]) == pytest.approx(scores[2:].mean() - scores[:2].mean())


@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGTERM")
@pytest.mark.long
def test_a_stopped_sweep_leaves_checkpoints(trigger):
    trigger.write_text("wait")
    with started("sweep", *OPTIONS, "--seeds", 2, "--workers", 1, "--steps", "1e9", "--out", "s") as process:
        wait_for(trigger.with_suffix(".waiting").exists, process)
        process.terminate()
        trigger.with_suffix(".waiting").unlink()
        printed = process.communicate(timeout=300)[0]
    assert process.returncode == 143, printed
    folder = RunFolder(Path("s/seed-0"))
    assert folder.read_summary()["status"] == "stopped"
    assert folder.saved_checkpoints()[0].name == f"model_{folder.read_summary()['steps']}_steps.zip"
    assert not Path("s/seed-1").exists()


def test_a_run_that_keeps_killing_its_worker_is_given_up():
    class Doomed(list):
        submit = list.append

        def has_room(self):
            return True

        def collect(self, seconds):
            return [(self.pop(), None)]

    job, ended = Job({}, {"seed": 0}, RunFolder(Path("a"))), []
    with pytest.warns(UserWarning, match="died"):
        run_jobs([job], Doomed(), lambda: False, ended.append)
    assert (ended, job.error) == ([job], "Its worker died 3 times")


def test_the_interquartile_mean_ignores_outliers_and_its_interval_tells_settings_apart():
    scores = [-900, 1, 2, 3, 4, 5, 6, 900]
    assert interquartile_mean(scores).value == 3.5
    assert interquartile_mean([7]) == (7, None, None)
    rng = np.random.default_rng(1)
    baseline, alike, better = rng.normal([[0], [0], [2]], 1, (3, 20))
    assert interquartile_mean(alike, baseline).low < 0 < interquartile_mean(alike, baseline).high
    assert 1 < interquartile_mean(better, baseline).low < 2 < interquartile_mean(better, baseline).high < 3


def test_seeds_and_values():
    assert [read_seeds(text) for text in ("3", "7,", "10-12, 1,10")] == [[0, 1, 2], [7], [10, 11, 12, 1]]
    axes = read_axes(["a.b=[8,8],[4]", "rate=1e-3,3e-4", "core=none,gru"])
    assert read_axes(["algo=ppo,sb3_contrib:RecurrentPPO"]) == {"algo": ["ppo", "sb3_contrib:RecurrentPPO"]}
    assert axes == {"a.b": [[8, 8], [4]], "rate": [0.001, 0.0003], "core": ["none", "gru"]}


def test_odd_values_get_folders_of_their_own_and_stay_text():
    values = ["../up", ".._up", "A", "a", "=1+1", "x" * 300]
    jobs = make_jobs({"name": values}, [0], lambda _: Path("s"), dict)
    assert len({str(job.folder.path).lower() for job in jobs}) == len(values)
    assert all(len(job.folder.path.parts) == 3 and len(str(job.folder.path)) < 120 for job in jobs)
    for job in jobs:
        job.error = "failed"
    write_results(jobs, Path("s/results.csv"))
    assert read_results("s/results.csv")[4]["name"] == "'=1+1"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--seeds 0", "--seeds takes"),
        ("--seeds 3-1", "--seeds takes"),
        ("--seeds 0-9999999999", "at most 10,000"),
        ("--vary core", "KEY=VALUE"),
        ("--vary core=gru,gru", "different values"),
        ("--vary core=gru,lsmt", "Did you mean 'lstm'"),
        ("--vary seed=1,2", "--seeds"),
        ("--demos missing", "no such file"),
    ],
)
def test_mistakes_are_found_before_anything_runs(words, message):
    assert message in error_of("sweep", "Memory1D-v0", *words.split())
    assert not [path for path in Path().rglob("*") if path.is_file()]
