"""POPGym's final scores on seeds 0-2: one configuration for all tasks, the per-task presets, and ordinary tasks.

python benchmarks/popgym_scores.py [--parts default presets ordinary]
"""

import statistics

from sweep_rows import IMAGES, print_heading, print_row, read_options, sweep

from recall_rl.runs.curves import draw_groups

# Tasks by their steps. Each is below the 2,000,000 that Recall allows itself and the 15,000,000 of the papers.
DEFAULT = {
    300_000: ["RepeatFirstEasy", "RepeatFirstMedium", "PositionOnlyCartPoleMedium", "RepeatPreviousMedium"],
    1_000_000: ["RepeatPreviousHard", "CountRecallEasy", "AutoencodeEasy"],
}
PRESETS = ["RepeatPreviousMedium", "RepeatPreviousHard", "CountRecallEasy", "AutoencodeEasy"]
ORDINARY = ["CartPole-v1", "Pendulum-v1", "popgym-PositionOnlyCartPoleEasy-v0", "popgym-RepeatPreviousEasy-v0"]


def report(options, folder, ids, *flags):
    """Prints a row for each task, and returns the folders of its runs."""
    found = sweep(options, f"popgym/{folder}", 3, "env", list(ids.values()), *flags)
    for name, env_id in ids.items():
        scores, steps = [run.score for run in found[env_id]], max(run.steps for run in found[env_id])
        print_row(name, f"{steps:,}", f"{statistics.mean(scores):.3f}", ", ".join(f"{score:.3f}" for score in scores))
    return {name: [run.folder for run in found[env_id]] for name, env_id in ids.items()}


def default(options):
    groups = {}
    for steps, names in DEFAULT.items():
        ids = {name: f"memory_tasks:unknown-{name}-v0" for name in names}
        groups |= report(options, f"default-{steps}", ids, "--steps", steps)
    draw_groups(groups, "POPGym with one configuration: returns while training", IMAGES / "popgym_default.png")


def presets(options):
    report(options, "presets", {name: f"popgym-{name}-v0" for name in PRESETS})


def ordinary(options):
    report(options, "ordinary", {name: name for name in ORDINARY}, "--steps", 300_000)


PARTS = {"default": default, "presets": presets, "ordinary": ordinary}

if __name__ == "__main__":
    options = read_options(__doc__, PARTS)
    IMAGES.mkdir(exist_ok=True)
    for part in options.parts:
        print_heading(f"Task ({part})", "Steps", "Mean", "Each seed")
        PARTS[part](options)
