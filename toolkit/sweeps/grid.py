"""The runs of a sweep."""

import hashlib
import itertools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recall_rl.config.layers import Config, read_value, split_assignment, value_text
from recall_rl.config.trees import merged, nested
from recall_rl.runs.files.folder import RunFolder

MOST_RUNS = 10_000
LONGEST_NAME = 80


@dataclass
class Job:
    varied: dict[str, Any]  # by dotted key
    config: Config
    folder: RunFolder
    deaths: int = 0  # of its workers
    error: str | None = None

    @property
    def label(self) -> str:
        return ", ".join(f"{key}={value_text(value)}" for key, value in self.varied.items())

    def __str__(self) -> str:
        return ", ".join(filter(None, [self.label, f"seed {self.config['seed']}"]))


def read_seeds(text: str) -> list[int]:
    """ "5" is 0 to 4. A range such as "10-14" has both its ends, and a list may hold ranges."""
    items = "".join(text.split()).rstrip(",").split(",")
    parts = [re.fullmatch(r"([0-9]{1,10})(?:-([0-9]{1,10}))?", item) for item in items]
    ranges = [range(int(part[1]), int(part[2] or part[1]) + 1) for part in parts if part]
    if text.strip().isdecimal() and ranges:
        ranges = [range(ranges[0].start)]
    if not (all(parts) and all(ranges)):
        raise ValueError(f"--seeds takes a count above 0, a range (10-14) or a list (0,1,7), not {text!r:.60}")
    _check_size(sum(map(len, ranges)))
    return list(dict.fromkeys(itertools.chain(*ranges)))


def read_axes(texts: list[str]) -> dict[str, list[Any]]:
    axes: dict[str, list[Any]] = {}
    for text in texts:
        key, values = split_assignment(text, "--vary")
        if key == "seed":
            raise ValueError("Seeds are varied with --seeds")
        if key in axes:
            raise ValueError(f"--vary names {key} twice. Put its values together, as {key}=A,B.")
        axes[key] = read_value(f"[{values}]", "--vary")
        if not isinstance(axes[key], list) or len({value_text(value) for value in axes[key]}) < len(axes[key]):
            raise ValueError(f"--vary {key} needs different values, between commas")
    return axes


def make_jobs(
    axes: dict[str, list[Any]], seeds: list[int], out: Callable[[Config], Path], complete: Callable[[Config], Config]
) -> list[Job]:
    """Seed by seed, so that a sweep that is cut short has tried every setting.

    :param out: The sweep's folder, from the first run's config.
    :param complete: A run's whole config, from its own settings.
    """
    _check_size(len(seeds) * math.prod(map(len, axes.values())))
    jobs: list[Job] = []
    for seed, values in itertools.product(seeds, itertools.product(*axes.values())):
        varied, own = dict(zip(axes, values, strict=True)), {"seed": seed}
        for key, value in varied.items():
            own = merged(own, nested(key, value))
        config = complete(own)
        root = out(jobs[0].config if jobs else config)
        jobs.append(Job(varied, config, RunFolder(root / _folder_name(varied) / f"seed-{seed}")))
    return jobs


def _folder_name(varied: dict[str, Any]) -> str:
    """Readable, and distinct even where the file system ignores case. The order of the flags does not matter."""
    exact = ",".join(f"{key}={value_text(varied[key])}" for key in sorted(varied))
    name = re.sub(r"[^A-Za-z0-9_.,=+-]+", "_", exact)[:LONGEST_NAME].strip(".")
    return name if name.lower() == exact else f"{name}-{hashlib.sha256(exact.encode()).hexdigest()[:6]}"


def _check_size(runs: int) -> None:
    if runs > MOST_RUNS:
        raise ValueError(f"That is {runs:,} runs, and a sweep takes at most {MOST_RUNS:,}")
