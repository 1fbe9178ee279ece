"""Learning curves."""

import itertools
import warnings
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke
from matplotlib.ticker import EngFormatter, MaxNLocator

from recall_rl.base.arguments import unknown_name
from recall_rl.base.atomic import atomic_write
from recall_rl.config.layers import Config
from recall_rl.runs.env_names import algo_label, short_name
from recall_rl.runs.files import progress
from recall_rl.runs.files.folder import RunFolder
from recall_rl.runs.files.progress import INFO, INFO_PER_STEP, MEAN_RETURN, STEP_REWARD, STEPS, Rows, columns
from recall_rl.runs.results.baseline import kept_returns
from recall_rl.runs.results.intervals import half_interval

FORMATS = ("png", "svg", "pdf")
POINTS = 400
MOST_PANELS = 6  # beside the return's
_FEW_POINTS = 20  # which get markers
_RANDOM: Config = {"color": "gray", "linestyle": ":", "label": "random policy"}
_LABELS = {MEAN_RETURN: f"Return, last {progress.RECENT_EPISODES} training episodes", STEP_REWARD: "Reward per step"}


def draw_run(folder: RunFolder, config: Config, random: float | None = None) -> None:
    """`random` is a random policy's score."""
    title = f"{short_name(config['env'])}, {algo_label(config['algo'])}, seed {config['seed']}"
    _save(run_figure(folder.read_rows(), title, random, rule=kept_returns(folder)), folder.curve)


def run_figure(
    rows: Rows,
    title: str,
    random: float | None = None,
    further: tuple[str, ...] = (),
    rule: tuple[str, list[float]] | None = None,
) -> Figure:
    """The return, and below it a panel for the rating, the cloning loss, each number of `info` and the `further`."""
    known = list(dict.fromkeys(name for row in rows for name in row))
    infos = [name for name in known if name.startswith(INFO)]
    infos += [name for name in known if name.startswith(INFO_PER_STEP) and INFO + name.partition("/")[2] not in infos]
    wanted = [name for name in known if name.lower().endswith("elo") or name == progress.CLONING_LOSS] + infos
    shown = wanted[:MOST_PANELS] + [name for name in further if name in known]
    figure, (panel, *others) = _figure(title, len(shown), max((row[STEPS] for row in rows), default=0))
    metric = MEAN_RETURN if MEAN_RETURN in known else STEP_REWARD
    panel.set_ylabel(_LABELS[metric])
    if metric in known:
        _line(panel, columns(rows, metric), label="mean")
        if len((extremes := columns(rows, progress.LOW_RETURN, progress.HIGH_RETURN))[0]):
            panel.fill_between(*extremes, color="C0", alpha=0.15, linewidth=0, label="minimum to maximum")
        if len((tests := columns(rows, progress.EVAL_RETURN if metric == MEAN_RETURN else "eval/reward_per_step"))[0]):
            panel.plot(*tests, "o--", color="C2", markersize=4, label="evaluation")
        if random is not None:
            panel.axhline(random, **_RANDOM)
        if rule is not None and metric == MEAN_RETURN:
            panel.axhline(float(np.mean(rule[1])), color="C3", linestyle="-.", label=f"baseline: {_plain(rule[0])}")
        note = f"progress.csv has {len(wanted) - MOST_PANELS} more measures" if len(wanted) > MOST_PANELS else None
        figure.legend(loc="outside lower center", ncols=4, frameon=False, title=note)
    else:
        panel.text(0.5, 0.5, "No episode has ended yet", ha="center", transform=panel.transAxes)
    for other, name in zip(others, shown, strict=True):
        _line(other, columns(rows, name), color="C1")
        other.set_title(_plain(name), loc="left", fontsize="medium")
    return figure


def draw_groups(
    groups: dict[str, list[RunFolder]], title: str, path: Path, metric: str = MEAN_RETURN, random: float | None = None
) -> None:
    """One line for each group, over the steps that all of its runs cover."""
    if path.suffix.lower()[1:] not in FORMATS:
        raise ValueError(f"Cannot draw {path}: its name must end in {', '.join('.' + name for name in FORMATS)}")
    logs = {label: {run.path: run.read_rows() for run in runs} for label, runs in groups.items()}
    known = {name for runs in logs.values() for rows in runs.values() for row in rows for name in row}
    metric = STEP_REWARD if metric == MEAN_RETURN and MEAN_RETURN not in known and STEP_REWARD in known else metric
    if metric not in known:
        raise ValueError(
            "No episode has ended in these runs" if metric == MEAN_RETURN else unknown_name("metric", metric, known)
        )
    figure, (panel,) = _figure(title, 0)
    styles = itertools.cycle(itertools.product(("-", "--", ":", "-."), colormaps["tab10"](range(10)).tolist()))
    lines, labels, extent, has_bands = [], [], [], False
    outline = [withStroke(linewidth=3.5, foreground="white", alpha=0.7)]
    for (label, runs), (dashes, colour) in zip(logs.items(), styles, strict=False):
        found = {run: columns(rows, metric) for run, rows in runs.items()}
        for run in (run for run, (steps, _) in found.items() if not len(steps)):
            warnings.warn(f"{run} has no {metric}, so it is left out.", stacklevel=1)
        if not (curves := [curve for curve in found.values() if len(curve[0])]):
            continue
        ends = [steps[-1] for steps, _ in curves]
        if min(ends) < 0.9 * max(ends):
            warnings.warn(f"{label} is drawn up to step {min(ends):,.0f}, where its shortest run ends.", stacklevel=1)
        grid = np.unique(np.linspace(min(min(ends), max(steps[0] for steps, _ in curves)), min(ends), POINTS))
        values = np.array([np.interp(grid, *curve) for curve in curves])
        mean, marker = values.mean(axis=0), "o" if len(grid) == 1 else ""
        lines += panel.plot(grid, mean, dashes, color=colour, marker=marker, linewidth=2, path_effects=outline)
        labels.append(_plain(f"{label} ({len(curves)} seed{'s' * (len(curves) > 1)})"))
        extent += [values.min(), values.max()]
        if len(curves) > 1:  # all bands together are no darker than a light tint
            half, has_bands, alpha = half_interval(values), True, min(0.15, 0.25 / len(logs))
            panel.fill_between(grid, mean - half, mean + half, color=colour, alpha=alpha, linewidth=0)
    if random is not None and metric in _LABELS:
        lines, labels, extent = (
            [*lines, panel.axhline(random, **_RANDOM)],
            [*labels, "random policy"],
            [*extent, random],
        )
    if margin := 0.15 * np.ptp(extent):  # the interval of two or three seeds can dwarf the curves
        panel.set_ylim(min(extent) - margin, max(extent) + margin)
    panel.set_ylabel(_LABELS.get(metric, _plain(metric)))
    panel.set_xlim(0, 1.02 * max(1, panel.dataLim.x1))
    across = max(1, min(3, len(labels), 90 // (8 + max(map(len, labels)))))
    heading = "Mean over seeds, with its 95% confidence interval" if has_bands else None
    figure.legend(lines, labels, loc="outside lower center", ncols=across, frameon=False, title=heading)
    figure.set_figheight(figure.get_figheight() + 0.22 * -(-len(labels) // across))
    _save(figure, path)


def _line(panel: Axes, curve: np.ndarray, color: str = "C0", label: str | None = None) -> None:
    steps, values = curve
    panel.plot(steps, values, color=color, label=label, marker="o" if len(steps) <= _FEW_POINTS else "", markersize=4)


def _figure(title: str, further_panels: int, last_step: float = 0) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(8, 4.5 + 1.5 * further_panels), dpi=120, layout="constrained")
    heights = [2.8, *[1] * further_panels]
    panels = list(figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0])
    for panel in panels:
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_title(_plain(title))
    panels[-1].set_xlabel("Environment steps")
    panels[-1].set_xlim(0, 1.02 * max(1, last_step))
    panels[-1].xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 5, 10]))
    panels[-1].xaxis.set_major_formatter(EngFormatter(sep=""))
    return figure, panels


def _plain(text: str) -> str:
    """Matplotlib would read text between dollar signs as a formula."""
    return (text if len(text) <= 90 else f"{text[:60]}…{text[-29:]}").replace("$", r"\$")


def _save(figure: Figure, path: Path) -> None:
    with atomic_write(path) as file:
        figure.savefig(file, format=path.suffix.lower()[1:])
