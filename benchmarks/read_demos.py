"""How the time of `read_demos` grows with a file's size. Prints a Markdown table.

OMP_NUM_THREADS=1 python -m benchmarks.read_demos
"""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from recall_rl import read_demos
from tests.episodes.demos import writers

SCALES = (1, 4, 16)
REPEATS = 3


def file_of(contents: Callable[[int], bytes]) -> Callable[[Path, int], object]:
    return lambda path, steps: path.write_bytes(contents(steps))


def episodes_of(length: int) -> Callable[[Path, int], object]:
    return file_of(lambda steps: writers.counting_demo("typed", steps, range(length, steps, length + 1)))


def table_of(separator: str, decimal: str) -> Callable[[Path, int], object]:
    def write(path: Path, steps: int) -> None:
        values = np.random.default_rng(0).normal(size=(steps, 7)).round(4)
        frame = pd.DataFrame(values, columns=["reward", *(f"obs_{index}" for index in range(6))])
        path.mkdir()
        frame = frame.assign(action=frame.index % 4, episode=frame.index // 100)
        frame.to_csv(path / "log.csv", sep=separator, decimal=decimal, index=False)

    return write


# The steps of the smallest file, and how to write one of any size.
WORKLOADS = {
    "CSV, episodes of 100 steps": (62_500, table_of(",", ".")),
    "CSV with decimal commas": (62_500, table_of(";", ",")),
    "`.demo`, one episode": (5_000, episodes_of(10**9)),
    "`.demo`, episodes of 10 steps": (5_000, episodes_of(10)),
    "`.demo`, 84×84 PNGs": (250, file_of(lambda steps: writers.hybrid_demo(steps, (84, 84, 3)))),
    "Godot, episodes of 100 steps": (25_000, file_of(lambda steps: writers.godot([100] * (steps // 100)))),
    "Minari, episodes of 1,000 steps": (
        50_000,
        lambda path, steps: writers.minari_dataset(path, [1000] * (steps // 1000)),
    ),
}


def cpu_seconds(path: Path) -> float:
    """Of this process and of the child that reads Minari."""
    start = sum(os.times()[:4])
    read_demos(path)
    return sum(os.times()[:4]) - start


def main() -> None:
    print("| File | Steps at 1× | Size at 16× | CPU time at 1× | 4× | 16× | Time per step, 16× over 4× |")
    print("|---|---|---|---|---|---|---|")
    for name, (steps, write) in WORKLOADS.items():
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, f"x{scale}") for scale in SCALES]
            for path, scale in zip(paths, SCALES, strict=True):
                write(path, steps * scale)
            size = sum(file.stat().st_size for file in (paths[-1], *paths[-1].rglob("*")) if file.is_file())
            # The sizes take turns, so that a busy machine slows all alike.
            rounds = [[cpu_seconds(path) for path in paths] for _ in range(REPEATS)]
        times = [min(column) for column in zip(*rounds, strict=True)]
        growth = times[2] / times[1] * SCALES[1] / SCALES[2]
        cells = [name, f"{steps:,}", f"{size / 1e6:.0f} MB", *(f"{time:.2f} s" for time in times), f"{growth:.2f}"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
