"""Decide which runs are left, and see them through."""

import os
import warnings
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

from recall_rl.config.layers import Config, paths_of, value_text
from recall_rl.config.trees import flattened
from recall_rl.runs.console.output import describe_error
from recall_rl.runs.console.progress import Reporter
from recall_rl.runs.env_names import free_settings
from recall_rl.runs.files.folder import RunFolder, locked
from recall_rl.runs.request import RunRequest
from recall_rl.sweeps.grid import Job
from recall_rl.workers.training import train

ATTEMPTS = 3
SECONDS_BETWEEN_LOOKS = 0.2


class JobResult(NamedTuple):
    """The rest is in the run's folder."""

    error: str | None
    notices: list[str]


class Workers(Protocol):
    def has_room(self) -> bool: ...

    def submit(self, job: Job) -> None: ...

    def collect(self, seconds: float) -> list[tuple[Job, JobResult | None]]:
        """The jobs that end within `seconds`, with None for one whose worker has died."""

    def close(self) -> None:
        """Stops the jobs that are running, and waits until each has a checkpoint in its folder."""


def jobs_left(jobs: list[Job], force: bool) -> list[Job]:
    """With `force`, all of them. Nothing is changed yet."""
    left = [job for job in jobs if force or not _is_done(job)]
    doomed = {path.resolve() for job in left if force for path in job.folder.files()}
    if any(Path(job.config["init_from"]) in doomed for job in left if "init_from" in job.config):
        raise ValueError("--force would delete the checkpoint that --init-from names. Choose another --out.")
    for key, path in dict.fromkeys(item for job in left for item in paths_of(job.config).items()):
        if not Path(path).exists():
            raise FileNotFoundError(f"{key} is {path}, but there is no such file or folder")
    return left


def clear_runs(jobs: list[Job]) -> None:
    """Each is kept until the run that replaces it has finished, since that may not even start."""
    for job in jobs:
        with locked(job.folder.path):
            job.folder.set_aside()


def run_jobs(jobs: list[Job], workers: Workers, should_stop: Callable[[], bool], on_end: Callable[[Job], None]) -> None:
    """A run that raises has failed for good, and gets an `error`. One whose worker dies is tried again."""
    waiting, running = deque(jobs), 0
    noticed: set[str] = set()
    while (waiting or running) and not should_stop():
        while waiting and workers.has_room():
            workers.submit(waiting.popleft())
            running += 1
        for job, outcome in workers.collect(SECONDS_BETWEEN_LOOKS):
            running -= 1
            if outcome is None and should_stop():  # the same signal reached it
                continue
            job.deaths += outcome is None
            if outcome is None and job.deaths < ATTEMPTS:
                warnings.warn(f"{job}: its worker died. Attempt {job.deaths + 1} of {ATTEMPTS} follows.", stacklevel=1)
                waiting.appendleft(job)
                continue
            job.error, notices = outcome or (f"Its worker died {ATTEMPTS} times", [])
            for text in sorted(set(notices) - noticed):
                noticed.add(text)
                warnings.warn(text, stacklevel=1)
            if job.folder.replaced.is_dir() and job.error:
                warnings.warn(f"The run that {job} was to replace is kept in {job.folder.replaced}.", stacklevel=1)
            elif not should_stop():
                job.folder.drop_replaced()
            on_end(job)


def run_job(
    folder: RunFolder, config: Config, should_stop: Callable[[], bool], moved: dict[str, str] | None = None
) -> JobResult:
    """Carries on from whatever is in the folder. `moved` says where the files that the config names are now."""
    with warnings.catch_warnings(record=True) as caught:
        error = None
        try:
            request = RunRequest(config, resume=folder.config.is_file(), moved=moved or {})
            train(folder, request, Reporter(), should_stop, lambda: os._exit(1))
        except KeyboardInterrupt:
            if not should_stop():
                raise
            error = "It was stopped before it began"
        except (Exception, SystemExit) as failure:
            error = describe_error(failure)
    return JobResult(error, list(dict.fromkeys(str(warning.message) for warning in caught)))


def _is_done(job: Job) -> bool:
    """Raises if the folder holds another run than this job's. The budget may have been raised."""
    if not job.folder.summary.is_file():
        return False
    summary = job.folder.read_summary()
    before, now = flattened(summary["requested"]), flattened(job.config)
    if now.get("steps", 0) > before.get("steps", summary["steps"]):
        before["steps"] = now["steps"]
    resolved = flattened(job.folder.read_config())
    before |= {key: resolved[key] for key in now.keys() - before.keys() if key in resolved}  # what the preset chose
    for key in sorted((before.keys() | now.keys()) - (free_settings(job.config["env"]) - {"steps"})):
        is_shared = key in before and key in now
        if not is_shared or (before[key] != now[key] and value_text(before[key]) != value_text(now[key])):
            was, wanted = (f"{side[key]!r:.80}" if key in side else "unset" for side in (before, now))
            raise FileExistsError(
                f"{job.folder.path} holds a run with {key} {was}, not {wanted}. "
                "Replace it with --force, or change --out."
            )
    is_whole = summary["status"] == "finished" and job.folder.model.is_file() and job.folder.progress.is_file()
    return is_whole and summary["steps"] >= job.config.get("steps", 0)
