"""An editor knows what `make`, `train` and `load` return."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import recall_rl

SCRIPT = """
import recall_rl

class Mine(recall_rl.RecurrentPPO):
    weight = 1.0

recall_rl.make("A-v0").learn(1).n_epochs
recall_rl.make("A-v0", "sac").tau
recall_rl.make("A-v0", Mine).weight
recall_rl.train("A-v0", steps=1).agent().reset()
recall_rl.train("A-v0", "sac").tau
recall_rl.load("a.zip").export("a.onnx")

recall_rl.make("A-v0").lern(1)
recall_rl.make("A-v0").tau
recall_rl.make("A-v0", Mine).wieght
recall_rl.train("A-v0", "sac").n_epochs
recall_rl.load("a.zip").exprot("a.onnx")
recall_rl.maek("A-v0")
"""


@pytest.mark.long
def test_mypy_rejects_the_wrong_names_and_no_others(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "recall_rl").symlink_to(Path(recall_rl.__file__).parent, target_is_directory=True)
    cache = Path(__file__).parents[2] / ".mypy_cache" / "script"
    options = "--follow-imports=silent", "--ignore-missing-imports", f"--cache-dir={cache}"
    command = [sys.executable, "-m", "mypy", *options, "-c", SCRIPT]
    errors = re.findall(r"error: .*", subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout)
    names = [re.sub(r'.* has no attribute "(\w+)".*', r"\1", error) for error in errors]
    assert names == ["lern", "tau", "wieght", "n_epochs", "exprot", "maek"]
