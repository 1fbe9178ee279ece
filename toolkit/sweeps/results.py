"""A sweep's scores, by run and by setting."""

from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from recall_rl.config.layers import value_text
from recall_rl.runs.files.progress import write_table
from recall_rl.runs.results.intervals import Estimate, interquartile_mean
from recall_rl.sweeps.grid import Job


class Row(NamedTuple):
    """One setting, over its seeds."""

    varied: dict[str, Any]
    seeds: int
    scores: list[float]  # of those that have one
    iqm: Estimate | None
    difference: Estimate | None  # of the interquartile mean, from that of the first setting in the same env


def score_of(job: Job) -> float | None:
    score = None if job.error else job.folder.read_summary()["score"]
    return None if score is None else score["mean_return"]


def by_setting(jobs: list[Job]) -> dict[str, list[Job]]:
    groups = defaultdict(list)
    for job in jobs:
        groups[job.label].append(job)
    return groups


def rows_of(jobs: list[Job]) -> list[Row]:
    rows: list[Row] = []
    baselines: dict[str, list[float]] = {}
    for group in by_setting(jobs).values():
        scores, iqm, difference = [score for score in map(score_of, group) if score is not None], None, None
        if scores:
            iqm, baseline = interquartile_mean(scores), baselines.setdefault(group[0].config["env"], scores)
            difference = None if baseline is scores else interquartile_mean(scores, baseline)
        rows.append(Row(group[0].varied, len(group), scores, iqm, difference))
    return rows


def write_summary(rows: list[Row], path: Path) -> Path:
    figures = [name + end for name in ("iqm", "difference") for end in ("", "_low", "_high")]
    table: list[list[Any]] = [[*rows[0].varied, "seeds", *figures]]
    for row in rows:
        table.append([*_cells(row.varied), len(row.scores), *(row.iqm or [None] * 3), *(row.difference or [None] * 3)])
    return write_table(path, table)


def write_results(jobs: list[Job], path: Path) -> Path:
    rows: list[list[Any]] = [[*jobs[0].varied, "seed", "score", "trained_steps", "folder", "error"]]
    for job in (job for group in by_setting(jobs).values() for job in group):
        steps = None if job.error else job.folder.read_summary()["steps"]
        folder = job.folder.path.relative_to(path.parent).as_posix()
        rows.append([*_cells(job.varied), job.config["seed"], score_of(job), steps, folder, job.error])
    return write_table(path, rows)


def _cells(varied: dict[str, Any]) -> list[Any]:
    return [value if type(value) in (int, float) else value_text(value) for value in varied.values()]
