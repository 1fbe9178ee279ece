"""Run `recall sweep` for a benchmark's table, and read what it leaves. Finished runs are not trained again."""

import argparse
import csv
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from recall_rl.runs.files.folder import RunFolder

HERE = Path(__file__).resolve().parent
IMAGES = HERE.parent / "docs" / "images"


class Run(NamedTuple):
    score: float  # of the final model: 100 fresh episodes, deterministic actions
    steps: int
    folder: RunFolder


def read_options(description, parts):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--out", type=Path, default=HERE.parent / "sweeps", help="where the runs are kept")
    parser.add_argument("--workers", default="1")
    return parser.parse_args()


def sweep(options, name, seeds, key, values, *flags):
    """The runs for each of the values of one setting."""
    folder = options.out.resolve() / name
    command = [sys.executable, "-m", "recall_rl", "sweep", "--out", folder, "--workers", options.workers]
    command += ["--seeds", seeds, "--vary", f"{key}={','.join(map(str, values))}", *flags]
    command += ["--set", "eval_episodes=100", "--checkpoint-every", 1_000_000]
    subprocess.run(list(map(str, command)), cwd=HERE, stdout=sys.stderr, check=True)
    runs = defaultdict(list)
    with (folder / "results.csv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            runs[row[key]].append(
                Run(float(row["score"]), int(row["trained_steps"]), RunFolder(folder / row["folder"]))
            )
    return {value: runs[str(value)] for value in values}


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_heading(*names):
    print()
    print_row(*names)
    print("|---" * len(names) + "|")
