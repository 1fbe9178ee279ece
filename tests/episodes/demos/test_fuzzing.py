import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")


def python(*arguments):
    root = Path(__file__).parents[3]
    return subprocess.run([sys.executable, *arguments], cwd=root, capture_output=True, text=True, timeout=300)


def test_damaged_files_are_read_or_refused_within_the_caps():
    run = python("-m", "tests.episodes.demos.fuzzing", "1000", "3")
    assert run.returncode == 0, run.stderr
    report = json.loads(run.stdout)
    assert report["minari"]["refused"]
    # Some damage must get all the way through, or only the first checks were tried.
    assert all(0 < report[name]["read"] < report[name]["refused"] for name in ("ml-agents", "godot", "saved"))


def test_the_memory_cap_stops_a_large_allocation():
    run = python("-c", "from recall_rl.episodes.demos.minari_dataset import *; cap_memory(2**26); np.empty(2**25)")
    assert "MemoryError" in run.stderr
