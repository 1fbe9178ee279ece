"""From results/default.csv to the tables and the plot of docs/results/default.md."""

import csv
import re
import statistics
from collections import defaultdict

from default_tasks import ABLATED, CONTROL, LEARNERS, OWN, PUBLISHED, RESULTS, SLOTTED, target
from matplotlib.figure import Figure

RUNS, DOCS = RESULTS / "default.csv", RESULTS.parents[1] / "docs"
FIELDS = "part", "task", "learner", "steps", "seed", "score", "sampled", "seconds"


def read_runs():
    with RUNS.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def longest_runs(part):
    """For each task and learner, the runs of the largest budget, whatever their scores."""
    found = defaultdict(list)
    for run in read_runs():
        if run["part"] == part:
            found[run["task"], run["learner"]].append(run)
    most = {key: max(int(run["steps"]) for run in runs) for key, runs in found.items()}
    return {key: [run for run in runs if int(run["steps"]) == most[key]] for key, runs in found.items()}


def median(runs, field="score"):
    return statistics.median(float(run[field]) for run in runs)


def number(value):
    return "" if value in (None, "") else f"{float(value):,.0f}" if abs(float(value)) > 10 else f"{float(value):.3f}"


def table(heading, rows):
    if not rows:
        return ""
    return "\n".join("|" + "|".join(map(str, row)) + "|" for row in (heading, ["---"] * len(heading), *rows))


def scores(part, tasks, columns):
    """`columns` maps further headings to functions of the task."""
    found, rows = longest_runs(part), []
    for task in tasks:
        if runs := found.get((task, "default")):
            mark = "**" * (target(task) is not None and median(runs) >= target(task))
            cells = f"{int(runs[0]['steps']):,}", len(runs), mark + number(median(runs)) + mark
            rows.append([task, *cells, number(median(runs, "sampled")), *(cell(task) for cell in columns.values())])
    missing = [task for task in tasks if (task, "default") not in found]
    text = table(["Task", "Steps", "Seeds", "Score", "Sampled", *columns], rows)
    return text + (f"\n\nNot measured: {', '.join(missing)}." if missing else "")


def popgym():
    found = {task: median(runs) for (task, _), runs in longest_runs("popgym").items()}
    rated, with_gru = ([task for task in found if PUBLISHED[task][column]] for column in ("best", "gru"))
    reached = sum(found[task] >= target(task) for task in rated)
    ours, theirs = sum(found[task] for task in with_gru), sum(float(PUBLISHED[task]["gru"]) for task in with_gru)
    summary = (
        f"Of {len(rated)} tasks with a published best, {reached} are within 0.02 of it or above. On {len(with_gru)} "
        f"with a published GRU score, the sum is {ours:.2f}, and the GRU's {theirs:.2f}."
    )
    columns = {"Best": lambda task: number(PUBLISHED[task]["best"]), "GRU": lambda task: number(PUBLISHED[task]["gru"])}
    return f"{summary}\n\n{scores('popgym', PUBLISHED, columns)}"


def ablation():
    found = longest_runs("ablation")
    cells = {key: f"{median(runs):.2f}" for key, runs in found.items()}
    rows = [[name, *(cells.get((task, name), "") for task in ABLATED)] for name in LEARNERS if name != "no slots"]
    return table(["", *ABLATED], [row for row in rows if any(row[1:])])


def slots():
    rows = []
    for (task, learner), runs in sorted(longest_runs("slots").items(), key=lambda item: SLOTTED.index(item[0][0])):
        rival = PUBLISHED[task]["best"] if task in PUBLISHED else target(task)
        figures = (number(median(runs, field)) for field in ("sampled", "score"))
        name, steps = task + ", no slots" * (learner != "default"), int(runs[0]["steps"])
        rows.append([name, f"{steps:,}", len(runs), *figures, number(rival), f"{median(runs, 'seconds'):.0f}"])
    return table(["Task", "Steps", "Seeds", "Sampled", "Likeliest", "Best published, or the rule", "CPU s"], rows)


def draw():
    found = longest_runs("popgym")
    tasks = [task for task in PUBLISHED if (task, "default") in found][::-1]
    figure = Figure(figsize=(8, 1.2 + 0.22 * len(tasks)), layout="constrained")
    axes, rows = figure.subplots(), range(len(tasks))
    for column, label, marker, colour in ("gru", "Published GRU", "x", "0.55"), ("best", "Best published", "|", "0.1"):
        values = [float(PUBLISHED[task][column] or "nan") for task in tasks]
        axes.plot(values, rows, marker, color=colour, markersize=8, label=label)
    axes.plot([median(found[task, "default"]) for task in tasks], rows, "o", markersize=5, label="Recall's default")
    axes.set_yticks(rows, tasks, fontsize=8)
    axes.set(xlabel="Mean return", xlim=(-1.05, 1.05), ylim=(-1, len(tasks)))
    axes.grid(axis="y", color="0.92")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(DOCS / "images" / "popgym_default.png", dpi=100)


def write_report():
    goal = {"Target": lambda task: number(target(task))}
    tables = {"suite": scores("suite", OWN, goal), "control": scores("control", CONTROL, goal)}
    tables |= {"popgym": popgym(), "ablation": ablation(), "slots": slots()}
    pattern = re.compile(r"(<!-- (\w+) -->).*?(<!-- end -->)", re.DOTALL)
    for page in DOCS / "results" / "default.md", DOCS / "results" / "slots.md":
        text = pattern.sub(lambda match: f"{match[1]}\n\n{tables[match[2]]}\n\n{match[3]}", page.read_text("utf-8"))
        page.write_text(text, "utf-8")
    draw()
