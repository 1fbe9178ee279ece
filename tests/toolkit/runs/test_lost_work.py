"""What a user or an env does around a run must not cost what it has stored."""

import csv
import os
import shlex
import shutil
from pathlib import Path

import pytest

from recall_rl.runs.files.folder import RunFolder
from recall_rl.runs.files.progress import STEPS
from tests.toolkit.cli.commands import succeed
from tests.toolkit.runs.tiny import FOLDER, Pay, contents, resume, train


def table():
    with open(FOLDER.progress, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_a_resume_without_a_model_is_refused():
    train()
    shutil.rmtree(FOLDER.checkpoints)
    FOLDER.model.rename("a/final.zip")
    before = contents()
    with pytest.raises(FileNotFoundError, match="neither model.zip nor checkpoints"):
        resume()
    assert contents() == before


def test_a_run_that_was_killed_before_its_first_checkpoint_starts_again():
    train()
    for path in FOLDER.models():
        path.unlink()
    FOLDER.write_summary("running", 0, FOLDER.read_summary()["requested"])
    assert resume().num_timesteps == 64


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_force_keeps_the_old_run_until_the_new_one_has_taken_a_step(error):
    class Broken(Pay):
        def step(self, action):
            raise error

    train()
    before = contents()
    with pytest.raises(error):
        train(Broken, force=True)
    assert contents() == before


def test_force_deletes_no_init_path_and_leaves_no_old_export():
    train()
    for start in "a", "a/model", FOLDER.saved_checkpoints()[0]:
        with pytest.raises(ValueError, match="would delete the checkpoint"):
            train(force=True, init_path=start)
    for name in "model.onnx", "policy.onnx", "notes.txt":
        Path("a", name).write_text("old")
    with pytest.warns(UserWarning, match="old_exports_1"):
        train(force=True)
    assert [path.name for path in Path("a").glob("*.onnx")] == []
    assert Path("a/old_exports_1/policy.onnx").read_text() == Path("a/notes.txt").read_text() == "old"


def test_an_env_that_changes_the_working_folder_does_not_move_the_run(tmp_path):
    (tmp_path / "simulator").mkdir()
    train(lambda: os.chdir(tmp_path / "simulator") or Pay())
    assert list(tmp_path.rglob("model.zip")) == [tmp_path / "a/model.zip"]


@pytest.mark.skipif(os.name == "nt", reason="Windows renames no folder that has an open file")
@pytest.mark.parametrize(("change", "place"), [(lambda: os.rename("a", "b"), "b"), (lambda: shutil.rmtree("a"), "a")])
def test_a_folder_that_is_renamed_or_deleted_in_mid_run_ends_whole(change, place):
    train(steps=96, callback=lambda names, _: names["self"].num_timesteps != 40 or not change())
    assert [path.name for path in Path().iterdir()] == [place]
    resume(out=place, steps=128)
    assert [row[STEPS] for row in RunFolder(Path(place)).read_rows()] == [32, 64, 96, 128]


@pytest.mark.parametrize("separator", [",", ";"])
@pytest.mark.parametrize("is_in_mid_run", [False, True])
def test_a_user_s_columns_survive(separator, is_in_mid_run):
    notes = {"remarks": "good, 2,5 at last", "pass/fail": "pass", "code": "007"}

    def annotate():
        rows = [notes | row for row in table()]
        with open(FOLDER.progress, "w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=separator).writerows([rows[0], *(row.values() for row in rows)])

    train()
    if not is_in_mid_run:
        annotate()
    resume(callback=lambda names, _: not (is_in_mid_run and names["self"].num_timesteps == 40 and annotate()))
    first, second = table()
    assert (first[STEPS], second[STEPS], second["remarks"]) == ("32", "64", "")
    assert first.items() >= notes.items()


@pytest.mark.parametrize("key", ["coins\r", " coins ", "co;;;;;;;;;;;;;;;;;;;;;;;;;;;;;;;;;;;;;;;;;;ins", "a\0\udc80"])
def test_any_key_of_info_is_one_column(key):
    class Telling(Pay):
        def step(self, action):
            return *super().step(action)[:4], {key: 1.0}

    train(Telling)
    resume(Telling)
    assert [[cell for name, cell in row.items() if name.startswith("info/")] for row in table()] == [["1"], ["1"]]


def test_plot_leaves_out_a_copy_and_a_damaged_run():
    train(out="runs/a")
    shutil.copytree("runs/a", "runs/backup")
    Path(shutil.copytree("runs/a", "runs/cut"), "progress.csv").write_text("")
    result = succeed("plot", "runs", "--out", "plot.svg")
    assert "backup is left out" in result.err
    assert "cut is left out" in result.err
    assert "(1 seed)" in Path("plot.svg").read_text(encoding="utf-8")


def test_a_suggested_command_holds_the_folder_as_one_word(capsys):
    train(out="my run; v2", verbose=1)
    assert "my run; v2" in shlex.split(capsys.readouterr().out.partition("recall diagnose")[2].splitlines()[0])
