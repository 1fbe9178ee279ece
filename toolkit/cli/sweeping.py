"""`recall sweep`."""

import contextlib
import itertools
import sys
from pathlib import Path
from typing import Annotated

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from recall_rl.cli.options import Texts, flag, option, with_shared_options
from recall_rl.cli.training import RunOptions, require_env
from recall_rl.config.layers import Config, value_text
from recall_rl.runs.console.output import notice, number, one_line, say, write
from recall_rl.runs.console.signals import StopSignals
from recall_rl.runs.env_names import EDITOR, UNITY_EDITOR, short_name
from recall_rl.runs.files.folder import locked
from recall_rl.runs.request import requested_config
from recall_rl.runs.results.intervals import Estimate, half_interval
from recall_rl.sweeps.cluster import RayWorkers
from recall_rl.sweeps.grid import Job, make_jobs, read_axes, read_seeds
from recall_rl.sweeps.local import LocalWorkers
from recall_rl.sweeps.results import Row, by_setting, rows_of, score_of, write_results, write_summary
from recall_rl.sweeps.schedule import Workers, clear_runs, jobs_left, run_jobs


@with_shared_options
def sweep(
    given: RunOptions,
    seeds: Annotated[str, option("A count, a range such as 10-14, or a list.", "SEEDS")] = "3",
    vary: Annotated[Texts, option("A setting and its values. Repeatable.", "KEY=A,B,...")] = None,
    out: Annotated[Path | None, option("The sweep's folder; by default sweeps/ENV.", "DIR")] = None,
    workers: Annotated[int | None, option("Runs at a time; one for each CPU.", "N", least=1)] = None,
    ray: Annotated[str | None, option("Run on the Ray cluster at HOST:PORT, or auto.", "ADDRESS")] = None,
    force: Annotated[bool, flag("--force", "Train all runs again.")] = False,
) -> int:
    axes, layers = read_axes(vary or []), given.layers("sweep")
    if any("seed" in layer for layer in layers):
        notice("seed has no effect in a sweep: --seeds replaces it.")

    def complete(own: Config) -> Config:
        # One thread, since a sum split over more can round differently, and the machines may differ.
        config = requested_config({"threads": 1}, *layers, own)
        if require_env(config, "sweep") in (EDITOR, UNITY_EDITOR):
            raise ValueError("A sweep cannot press Play for each run. Export the game.")
        return {"threads": 1} | config

    def root(config: Config) -> Path:
        return out.expanduser() if out else Path("sweeps", short_name(config["env"]))

    jobs = make_jobs(axes, read_seeds(seeds), root, complete)
    folder, signals = root(jobs[0].config), StopSignals()
    with locked(folder):
        left = jobs_left(jobs, force)
        say(f"{len(jobs)} run(s) in {folder}: {len(jobs) - len(left)} finished already, {len(left)} to do")
        counter = itertools.count(len(jobs) - len(left) + 1)
        if left:
            threads = max(job.config["threads"] for job in left)
            pool: Workers = LocalWorkers(workers, threads) if ray is None else RayWorkers(ray, workers)
            with signals.caught() as should_stop, contextlib.closing(pool):
                clear_runs(left if force else [])
                run_jobs(left, pool, should_stop, lambda job: say(f"[{next(counter)}/{len(jobs)}] {_ending(job)}"))
                if should_stop():
                    say("Stopping. To continue, run the same command" + (" without --force." if force else "."))
                    return signals.exit_status
        _report(jobs, folder)
    if failed := [job for job in jobs if job.error]:
        raise RuntimeError(f"{len(failed)} of {len(jobs)} runs failed. The first was {failed[0]}: {failed[0].error}")
    return 0


def _ending(job: Job) -> str:
    if job.error:
        return f"{job}: failed: {job.error}"
    return f"{job}: {'no episode ended' if (score := score_of(job)) is None else f'score {number(score)}'}"


def _report(jobs: list[Job], folder: Path) -> None:
    from recall_rl.runs.results.curves import draw_groups

    table = write_results(jobs, folder / "results.csv")
    scored = [job for job in jobs if score_of(job) is not None]
    if not scored:
        return
    rows = rows_of(jobs)
    _print_table(rows, ["seeds", "score", "95% interval", "min", "max"], [_spread(row) for row in rows])
    estimates = [[_estimate(row.iqm), _estimate(row.difference)][: len(rows)] for row in rows]
    _print_table(rows, ["interquartile mean [95%]", "difference from the first [95%]"][: len(rows)], estimates)
    say(f"Table: {table}", f"Summary: {write_summary(rows, folder / 'summary.csv')}")
    title = ", ".join(dict.fromkeys(short_name(job.config["env"]) for job in jobs))
    groups = {label or title: [job.folder for job in group] for label, group in by_setting(scored).items()}
    try:
        draw_groups(groups, title, folder / "curves.png")
        say(f"Plot: {folder / 'curves.png'}")
    except (ValueError, PermissionError) as error:
        notice(f"There is no plot: {error}")


def _spread(row: Row) -> list[str]:
    scores = np.array(row.scores)
    seeds = str(row.seeds) if len(scores) == row.seeds else f"{len(scores)} of {row.seeds}"
    half = f"± {number(float(half_interval(scores)))}" if len(scores) > 1 else ""
    return [seeds, number(scores.mean()), half, number(scores.min()), number(scores.max())] if row.scores else [seeds]


def _estimate(estimate: Estimate | None) -> str:
    figures = [number(figure) for figure in estimate or () if figure is not None]
    return "{} [{}, {}]".format(*figures) if len(figures) > 1 else "".join(figures)


def _print_table(rows: list[Row], headings: list[str], figures: list[list[str]]) -> None:
    columns = [Column(Text(one_line(key)), overflow="fold") for key in rows[0].varied]
    table = Table(*columns, *(Column(Text(name), justify="right") for name in headings), box=box.SIMPLE_HEAD)
    for row, cells in zip(rows, figures, strict=True):
        table.add_row(*(Text(one_line(value_text(value))) for value in row.varied.values()), *map(Text, cells))
    console = Console(width=None if sys.stdout.isatty() else 1000)
    with console.capture() as capture:
        console.print(table)
    write("".join(f"{line.rstrip()}\n" for line in capture.get().splitlines()), sys.stdout)
