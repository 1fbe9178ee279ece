"""Learning curves."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from recall_rl.base.arguments import unknown_name
from recall_rl.base.atomic import atomic_write
from recall_rl.config.layers import Config
from recall_rl.runs.env_names import short_name
from recall_rl.runs.folder import RunFolder
from recall_rl.runs.intervals import half_interval
from recall_rl.runs.progress import HIGH_RETURN, LOW_RETURN, MEAN_RETURN, STEPS, read_progress
from recall_rl.runs.reports import RECENT_EPISODES

FORMATS = ("png", "svg", "pdf")
POINTS = 400
_RETURN_LABEL = f"Return of the last {RECENT_EPISODES} training episodes"


def draw_run(folder: RunFolder, config: Config) -> None:
    """Against a copy of itself an agent's return says little, so self-play also gets its rating."""
    rows = read_progress(folder.progress)
    ratings = sorted({name for row in rows for name in row if name.lower().endswith("elo")})[:1]
    figure, panels = _figure(f"{short_name(config['env'])}, {config['algo'].upper()}, seed {config['seed']}", ratings)
    steps, low, mean, high = _columns(rows, LOW_RETURN, MEAN_RETURN, HIGH_RETURN)
    panels[0].set_ylabel("Return" if ratings else _RETURN_LABEL)
    if len(steps):
        panels[0].fill_between(steps, low, high, alpha=0.15, linewidth=0, label="minimum to maximum")
        panels[0].plot(steps, mean, marker="o" if len(steps) == 1 else "", label="mean")
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
    else:
        panels[0].text(0.5, 0.5, "No episode has ended yet", ha="center", transform=panels[0].transAxes)
    for panel, name in zip(panels[1:], ratings, strict=True):
        panel.plot(*_columns(rows, name), color="C1")
        panel.set_ylabel("Elo")
    _save(figure, folder.curve)


def draw_groups(groups: dict[str, list[RunFolder]], title: str, path: Path, metric: str = MEAN_RETURN) -> list[str]:
    """One line for each group, over the steps that all of its runs cover. Returns notices."""
    if path.suffix.lower()[1:] not in FORMATS:
        raise ValueError(f"Cannot draw {path}: its name must end in {', '.join('.' + name for name in FORMATS)}")
    logs = {label: {run.path: read_progress(run.progress) for run in runs} for label, runs in groups.items()}
    known = {name for runs in logs.values() for rows in runs.values() for row in rows for name in row}
    if metric not in known:
        raise ValueError(
            "No episode has ended in these runs" if metric == MEAN_RETURN else unknown_name("metric", metric, known)
        )
    figure, (panel,) = _figure(title, [])
    styles = itertools.cycle(itertools.product(("-", "--", ":", "-."), colormaps["tab10"](range(10)).tolist()))
    notices, lines, labels, extent, has_bands = [], [], [], [], False
    for (label, runs), (dashes, colour) in zip(logs.items(), styles, strict=False):
        found = {run: _columns(rows, metric) for run, rows in runs.items()}
        notices += [f"{run} has no {metric}, so it is left out." for run, (steps, _) in found.items() if not len(steps)]
        if not (curves := [curve for curve in found.values() if len(curve[0])]):
            continue
        ends = [steps[-1] for steps, _ in curves]
        if min(ends) < 0.9 * max(ends):
            notices.append(f"{label} is drawn up to step {min(ends):,.0f}, where its shortest run ends.")
        grid = np.unique(np.linspace(min(min(ends), max(steps[0] for steps, _ in curves)), min(ends), POINTS))
        values = np.array([np.interp(grid, *curve) for curve in curves])
        mean = values.mean(axis=0)
        lines += panel.plot(grid, mean, dashes, color=colour, marker="o" if len(grid) == 1 else "")
        labels.append(_plain(f"{label} ({len(curves)} seed{'s' * (len(curves) > 1)})"))
        extent += [values.min(), values.max()]
        if len(curves) > 1:
            half, has_bands = half_interval(values), True
            panel.fill_between(grid, mean - half, mean + half, color=colour, alpha=0.15, linewidth=0)
    if margin := 0.15 * np.ptp(extent):  # the interval of two or three seeds can dwarf the curves
        panel.set_ylim(min(extent) - margin, max(extent) + margin)
    panel.set_ylabel(_RETURN_LABEL if metric == MEAN_RETURN else _plain(metric))
    columns = max(1, min(3, len(labels), 90 // (8 + max(map(len, labels)))))
    heading = "Mean over seeds, with its 95% confidence interval" if has_bands else None
    figure.legend(lines, labels, loc="outside lower center", ncols=columns, frameon=False, title=heading)
    figure.set_figheight(figure.get_figheight() + 0.22 * -(-len(labels) // columns))
    _save(figure, path)
    return notices


def _columns(rows: list[dict[str, float]], *names: str) -> np.ndarray:
    """[1 + len(names), rows]: the steps first, from the rows where all are finite."""
    table = np.array([[row.get(name, np.nan) for name in (STEPS, *names)] for row in rows]).reshape(-1, 1 + len(names))
    table = table[np.isfinite(table).all(axis=1)]
    return table[np.argsort(table[:, 0], kind="stable")].T


def _figure(title: str, further_panels: list[str]) -> tuple[Figure, Any]:
    figure = Figure(figsize=(8, 4.5 + 1.5 * len(further_panels)), dpi=120, layout="constrained")
    panels = figure.subplots(1 + len(further_panels), sharex=True, squeeze=False)[:, 0]
    for panel in panels:
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_title(_plain(title))
    panels[-1].set_xlabel("Environment steps")
    panels[-1].xaxis.set_major_formatter(EngFormatter(sep=""))
    return figure, panels


def _plain(text: str) -> str:
    """Matplotlib would read text between dollar signs as a formula."""
    return (text if len(text) <= 90 else f"{text[:60]}…{text[-29:]}").replace("$", r"\$")


def _save(figure: Figure, path: Path) -> None:
    figure.axes[0].set_xlim(left=0)
    with atomic_write(path) as file:
        figure.savefig(file, format=path.suffix.lower()[1:])
