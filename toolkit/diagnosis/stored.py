"""What a run's files say, beside its log."""

import math
from typing import Any

import gymnasium as gym

from recall_rl.config.layers import Config
from recall_rl.runs.files.describing import noted_score
from recall_rl.runs.files.folder import RunFolder
from recall_rl.runs.files.progress import LESSON, MEAN_LENGTH, STEPS, Rows
from recall_rl.runs.reports import RECENT_EPISODES
from recall_rl.wrappers.curriculum.lessons import read_parameters


def from_files(folder: RunFolder | None, steps: int) -> dict[str, Any]:
    """The fields of `Evidence` that a run's files give, for its model of that many steps."""
    if folder is None:
        return {"rows": [], "task_rows": []}
    config, rows = folder.read_config(), [row for row in folder.read_rows() if row[STEPS] <= steps]
    task_rows = rows_of_the_task(rows, config)
    since = 0 if task_rows is rows else task_rows[0][STEPS] if task_rows else math.inf
    counts = {name: config.get(name) or 1 for name in ("env_workers", "workers")}
    return {"rows": rows, "task_rows": task_rows, "best_checkpoint": best_checkpoint(folder, since), **counts}


def threshold_of(config: Config) -> float | None:
    """The registered one. Other arguments may make it another task, to which that does not apply."""
    spec = gym.registry.get(config["env"].rpartition(":")[2])
    if spec is None or any(spec.kwargs.get(key, ...) != value for key, value in config.get("env_kwargs", {}).items()):
        return None
    return spec.reward_threshold


def rows_of_the_task(rows: Rows, config: Config) -> Rows:
    """Those whose returns were all earned in the last lessons: an earlier lesson is another task."""
    lessons = read_parameters(config.get("env_parameters", {}))
    last = {name: number for row in rows for name, number in row.items() if name.startswith(LESSON)}
    last |= {LESSON + name: len(course) - 1 for name, course in lessons.items() if len(course) > 1}
    if not last:
        return rows
    rows = [row for row in rows if all(row.get(name) == number for name, number in last.items())]
    lag = RECENT_EPISODES + config.get("n_envs", 1)  # the episodes in a row's mean, and those that were running
    return [row for row in rows if row[STEPS] - rows[0][STEPS] >= lag * row.get(MEAN_LENGTH, 1)]


def best_checkpoint(folder: RunFolder, since: float) -> str | None:
    """Among those from step `since` on, unless an evaluation has chosen one."""
    if folder.best_model.is_file():
        return str(folder.shown(folder.best_model))
    recent = [path for path in folder.saved_checkpoints() if int(path.name.split("_")[1]) >= since]
    best = max(recent, key=noted_score, default=None)
    return str(folder.shown(best)) if best and noted_score(best) > -math.inf else None
