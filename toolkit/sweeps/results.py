"""A sweep's scores, by run and by setting."""

from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from recall_rl.config.layers import value_text
from recall_rl.runs.files.progress import write_table
from recall_rl.runs.results.intervals import half_interval
from recall_rl.sweeps.grid import Job


class Row(NamedTuple):
    """One setting, over its seeds."""

    varied: dict[str, Any]
    seeds: int
    scores: list[float]  # of those that have one

    @property
    def half_interval(self) -> float | None:
        return float(half_interval(np.array(self.scores))) if len(self.scores) > 1 else None


def score_of(job: Job) -> float | None:
    score = None if job.error else job.folder.read_summary()["score"]
    return None if score is None else score["mean_return"]


def by_setting(jobs: list[Job]) -> dict[str, list[Job]]:
    groups = defaultdict(list)
    for job in jobs:
        groups[job.label].append(job)
    return groups


def rows_of(jobs: list[Job]) -> list[Row]:
    return [
        Row(group[0].varied, len(group), [score for score in map(score_of, group) if score is not None])
        for group in by_setting(jobs).values()
    ]


def write_results(jobs: list[Job], path: Path) -> Path:
    rows: list[list[Any]] = [[*jobs[0].varied, "seed", "score", "trained_steps", "folder", "error"]]
    for job in (job for group in by_setting(jobs).values() for job in group):
        values = [value if type(value) in (int, float) else value_text(value) for value in job.varied.values()]
        steps = None if job.error else job.folder.read_summary()["steps"]
        folder = job.folder.path.relative_to(path.parent).as_posix()
        rows.append([*values, job.config["seed"], score_of(job), steps, folder, job.error])
    return write_table(path, rows)
