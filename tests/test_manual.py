"""The code of the tutorial and of the page on other tools, run as it is written."""

import re
import shlex
import sys
from pathlib import Path

import pytest

import recall_rl
from tests.toolkit.cli.commands import ROOT, succeed


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def blocks(page):
    """Each with its language, the file that it belongs in if any, and its text."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```', text, re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(("page", "lines"), [("tutorial.md", 5), ("how-to/logs.md", 2)])
def test_a_walk_through_does_what_it_says(page, lines, capsys, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # its edit changes neither the file's size nor its second
    names, printed, checked = {}, "", 0
    for language, file, text in blocks(page):
        if language == "diff":
            old, new = (line[1:] for line in text.splitlines())
            Path(file).write_text(Path(file).read_text().replace(old, new))
            del sys.modules[Path(file).stem]
        elif file:
            Path(file).write_text(text)
        elif language == "sh":
            printed = succeed(*shlex.split(text.removeprefix("recall "))).out
        elif language == "python":
            exec(text, names)
            printed = capsys.readouterr().out
        elif language == "text":
            for line in text.splitlines():
                assert re.search(".*".join(map(re.escape, line.split("..."))), printed), printed
                checked += 1
    assert checked == lines


def run_snippets(*marks):
    names = {}
    for mark in marks:
        (text,) = (text for _, _, text in blocks("how-to/tools.md") if mark in text)
        exec(text, names)
    return names


@pytest.mark.long
@pytest.mark.parametrize("page", ["sb3.md", "episodes.md"])
def test_pages_on_sb3_s_own_algorithms_run_in_order(page):
    names = {}
    for _, _, text in blocks(f"how-to/{page}"):
        exec(text.replace("10_000", "2_000").replace("learn(1_000)", "learn(120)"), names)


def test_the_ways_to_change_a_loss_run_where_the_page_says():
    names, paths = {}, []
    for language, _, text in blocks("concepts/architecture.md"):
        if language == "python":
            exec(text, names)
            paths.append(names["model"].compute_path().name)
    assert paths == ["kernels", "torch"]


def test_optuna():
    pytest.importorskip("optuna")
    trials = run_snippets("import optuna")["study"].trials
    assert [trial.state.name for trial in trials] == ["COMPLETE"] * 2


def test_the_callback_forwards_the_log_of_train_and_of_learn():
    forward = run_snippets("class Forward")["Forward"]
    for start in (
        lambda callback: recall_rl.train("Memory1D-v0", steps=800, eval_episodes=0, callback=callback),
        lambda callback: recall_rl.make("Memory1D-v0").learn(800, callback),
    ):
        rows = {}
        start(forward(lambda values, step, rows=rows: rows.update({step: values})))
        assert "train/value_loss" in rows[800]


def test_weights_and_biases(monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "DIR": ".", "CACHE_DIR": "cache"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    wandb = pytest.importorskip("wandb")
    run_snippets("class Forward", "import wandb")
    wandb.teardown()
    (record,) = Path("wandb").glob("offline-run-*/*.wandb")
    assert b"rollout/ep_rew_mean" in record.read_bytes()


def test_mlflow(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    mlflow = pytest.importorskip("mlflow")
    run = run_snippets("class Forward", "import mlflow")["run"]
    assert "rollout/ep_rew_mean" in mlflow.get_run(run.info.run_id).data.metrics


def test_rl_zoo(monkeypatch):
    zoo = pytest.importorskip("rl_zoo3")
    monkeypatch.setitem(zoo.ALGOS, "ppo_lstm", zoo.ALGOS["ppo_lstm"])
    monkeypatch.setattr(sys, "argv", shlex.split("zoo.py --algo ppo_lstm --env CartPoleNoVel-v1 -n 512 --eval-freq -1"))
    run_snippets("import rl_zoo3")
    model = recall_rl.load("logs/ppo_lstm/CartPoleNoVel-v1_1/CartPoleNoVel-v1.zip")
    assert (type(model), model.num_timesteps, model.n_epochs) == (recall_rl.RecurrentPPO, 512, 20)
