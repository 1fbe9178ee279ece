import numpy as np
import pytest

from recall_rl.runs.files.folder import RunFolder
from recall_rl.runs.files.progress import MEAN_RETURN, STEPS, csv_text
from recall_rl.runs.results import curves
from recall_rl.runs.results.groups import find_runs, group_runs
from recall_rl.runs.results.intervals import half_interval
from tests.toolkit.cli.commands import error_of, succeed


def make_run(path, returns, probed=5, **requested):
    run, requested = RunFolder(path), {"env": "Memory1D-v0"} | requested
    run.write_config({"core": "lstm", "memory_horizon": probed} | requested)
    run.write_summary("finished", 100 * len(returns), requested)
    run.progress.write_text(csv_text([[STEPS, MEAN_RETURN], *([100 * (i + 1), r] for i, r in enumerate(returns))]))


@pytest.mark.parametrize(("count", "t"), [(2, 12.706), (5, 2.776), (12, 2.201), (31, 2.042), (121, 1.980)])
def test_intervals_follow_students_t(count, t):
    values = np.arange(count, dtype=float)
    assert half_interval(values) / values.std(ddof=1) * np.sqrt(count) == pytest.approx(t, abs=1e-3)


def test_seeds_share_a_line_and_a_band(tmp_path, monkeypatch):
    for seed, returns in enumerate([[0, 1], [0, 2], [0, 3, 9]]):
        make_run(tmp_path / f"runs/gru{seed}", returns, probed=5 + seed, seed=seed, core="gru")
    make_run(tmp_path / "runs/deep/plain", [1, 1], seed=0)
    assert {label: len(runs) for label, runs in group_runs(find_runs([tmp_path]))[1].items()} == {
        "core=gru": 3,
        "core=lstm": 1,
    }

    figures, save = [], curves._save
    monkeypatch.setattr(curves, "_save", lambda figure, path: figures.append(figure) or save(figure, path))
    result = succeed("plot", tmp_path / "runs", "--out", tmp_path / "a.svg")
    assert "up to step 200" in result.err
    (panel,) = figures[0].axes
    assert panel.lines[0].get_xydata()[-1].tolist() == [200, 2]
    (band,) = panel.collections
    assert band.get_paths()[0].vertices[:, 1].max() == pytest.approx(2 + 4.303 / np.sqrt(3), abs=1e-3)
    assert "<svg" in (tmp_path / "a.svg").read_text()


def test_labels_stay_text_and_mistakes_are_named(tmp_path):
    for index, name in enumerate([r"$\nonsense$", "_hidden"]):
        make_run(tmp_path / f"run{index}", [1], env_kwargs={"name": name})
    succeed("plot", tmp_path, "--out", tmp_path / "a.png")
    assert "Did you mean 'rollout/ep_rew_mean'" in error_of("plot", tmp_path, "--metric", "ep_rew_mean")
    assert ".png" in error_of("plot", tmp_path, "--out", tmp_path / "a.zip")
