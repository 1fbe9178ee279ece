"""Damage small files at random and read them, with capped memory and CPU time. Prints the outcomes as JSON.

    python -m tests.episodes.demos.fuzzing CASES MINARI_CASES [SEED]

Each read must give a buffer, or a ValueError that names the path. Anything else ends the run.
"""

import json
import random
import signal
import sys
import tempfile
import time
import warnings
from pathlib import Path

from recall_rl import read_demos
from recall_rl.episodes.demos.minari_dataset import cap_memory
from tests.episodes.demos import writers as w

MEMORY_BYTES = 256 * 2**20
CPU_SECONDS = 2
SPLICES = [w.varint(n) for n in (0, -1, 2**31 - 1, 2**40)] + [b"\xff" * 12, bytes(16), b"\0\0\xc0\x7f", b"[" * 9]
VALUES = [None, True, -1, 0, 0.5, 10**12, 10**400, float("nan"), "", "x", [], [[]], {}, {"size": []}]


def damage_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 8))):
        at, other, span = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1), rng.randrange(1, 40)
        match rng.randrange(8):
            case 0:
                del data[at : at + rng.choice((span, len(data)))]
            case 1:
                data[at:at] = data[other : other + span]
            case 2 | 3:
                splice = rng.choice(SPLICES)
                data[at : at + len(splice)] = splice
            case _:
                data[at : at + 1] = rng.randbytes(1)
    return bytes(data)


def damage_value(value, rng):
    """Replace one node of a JSON document, so that the damage gets past the parser."""
    if not isinstance(value, list | dict) or not value or rng.random() < 0.1:
        return rng.choice(VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = damage_value(value[key], rng)
    return value


def fuzz(path, files, cases, rng):
    originals = {file: file.read_bytes() for file in files}
    outcomes = {"read": 0, "refused": 0, "slowest_seconds": 0.0}
    for _ in range(cases):
        file = rng.choice(files)
        if file.suffix == ".json" and rng.random() < 0.5:
            file.write_text(json.dumps(damage_value(json.loads(originals[file]), rng)))
        else:
            file.write_bytes(damage_bytes(originals[file], rng))
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # its signal ends the process
        start = time.perf_counter()
        try:
            read_demos(path or file)
            outcomes["read"] += 1
        except ValueError as error:
            if str(path or file) not in str(error):
                raise
            outcomes["refused"] += 1
        signal.setitimer(signal.ITIMER_PROF, 0)
        outcomes["slowest_seconds"] = max(outcomes["slowest_seconds"], round(time.perf_counter() - start, 3))
        file.write_bytes(originals[file])
    return outcomes


def main(folder, cases, minari_cases, seed=0):
    warnings.simplefilter("ignore", UserWarning)
    rng, report = random.Random(seed), {}
    contents = {f"{layout}.demo": w.counting_demo(layout) for layout in w.LAYOUTS}
    contents |= {"open.demo": w.counting_demo("typed", closed=False), "hybrid.demo": w.hybrid_demo()}
    contents |= {"plain.json": w.godot(), "wrapped.json": w.godot(wrapped=True)}
    for name, data in contents.items():
        (folder / name).write_bytes(data)
    read_demos(folder / "hybrid.demo").save(folder / "saved")
    if minari_cases:  # its child process has caps of its own, and would inherit this one's
        dataset = w.minari_dataset(folder / "minari")
        report["minari"] = fuzz(dataset, sorted((dataset / "data").iterdir()), minari_cases, rng)
    cap_memory(MEMORY_BYTES)
    report["ml-agents"] = fuzz(None, sorted(folder.glob("*.demo")), cases, rng)
    report["godot"] = fuzz(None, sorted(folder.glob("*.json")), cases, rng)
    report["saved"] = fuzz(folder / "saved", sorted((folder / "saved").rglob("*.*")), cases, rng)
    print(json.dumps(report))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *map(int, sys.argv[1:]))
