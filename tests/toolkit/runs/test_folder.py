import json
import shutil
from pathlib import Path

import pytest

from recall_rl.config.trees import flattened
from recall_rl.runs.env_names import kind_of, short_name
from recall_rl.runs.files.folder import RunFolder
from recall_rl.runs.files.progress import STEPS, read_progress
from tests.toolkit.cli.commands import error_of, succeed


@pytest.fixture
def old(tmp_path):
    """Written by release 0.1.0. Never write it again: it stands for what users have stored."""
    return Path(shutil.copytree(Path(__file__).with_name("version_1"), tmp_path / "old"))


def test_a_version_1_run_folder_still_opens(old, tmp_path):
    assert "num_timesteps: 128" in succeed("inspect", old).out
    assert json.loads(succeed("eval", old, "--episodes", 2, "--json").out)["lengths"] == [3, 3]
    succeed("plot", old, "--out", tmp_path / "a.png")
    succeed("train", "--config", old / "config.yaml", "--out", tmp_path / "again")
    assert (
        flattened(RunFolder(tmp_path / "again").read_config()).items()
        >= flattened(RunFolder(old).read_config()).items()
    )
    assert "from step 128" in succeed("train", "--resume", "--out", old, "--steps", 192).out
    assert [row[STEPS] for row in read_progress(old / "progress.csv")] == [64, 128, 192]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "Upgrade Recall"),
        ({"steps": "x"}, "damaged"),
        ({"status": "Done"}, "damaged"),
        ({"score": {}}, "damaged"),
        ({"format": 1}, "not the summary"),
    ],
)
def test_a_newer_or_damaged_summary_is_refused(old, change, message):
    (old / "run.json").write_text(json.dumps(json.loads((old / "run.json").read_text()) | change))
    assert message in error_of("train", "--resume", "--out", old, "--steps", 192)


@pytest.mark.parametrize(
    ("env", "kind", "name"),
    [
        ("CartPole", "gymnasium", "CartPole"),
        ("ALE/Pong-v5", "gymnasium", "ALE-Pong-v5"),
        ("my.tasks:Maze-v0", "gymnasium", "Maze-v0"),
        ("pettingzoo.classic.tictactoe_v3", "pettingzoo", "tictactoe_v3"),
        ("maze.x86_64", "godot", "maze"),
        ("build/maze", "godot", "maze"),
        ("godot --path maze", "godot", "maze"),
        ("godot-editor", "godot", "godot-editor"),
    ],
)
def test_env_names(env, kind, name):
    assert (kind_of(env), short_name(env)) == (kind, name)


@pytest.mark.parametrize(
    "text",
    [
        "time/total_timesteps,a,b\n64,0.5,\n1024,1.5,2",
        "time/total_timesteps,a,b\n64,0.5,\n1024,1.5,2\n2048,0.",
        "sep=;\r\nMy run\r\n\r\ntime/total_timesteps;a;b\r\n64;0,5;\r\n;;\r\n1024;1,5;2\r\n",
        "TIME/TOTAL_TIMESTEPS\tA\tB\n64\t0.5\t\n1024\t1.5\t2\n",
    ],
    ids=["no_last_newline", "cut_off", "decimal_commas", "tabs"],
)
def test_a_log_is_read_as_a_spreadsheet_or_a_crash_leaves_it(tmp_path, text):
    (tmp_path / "log.csv").write_bytes(text.encode())
    assert read_progress(tmp_path / "log.csv") == [{STEPS: 64, "a": 0.5}, {STEPS: 1024, "a": 1.5, "b": 2}]


@pytest.mark.parametrize("row", ["1.024;0,5", "1.024;5", "1,024;5"])
def test_grouped_thousands_are_not_guessed_at(tmp_path, row):
    (tmp_path / "log.csv").write_text(f"{STEPS};a\n{row}\n")
    with pytest.raises(ValueError, match="line 2"):
        read_progress(tmp_path / "log.csv")
