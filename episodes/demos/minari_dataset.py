"""Minari datasets, read by a child process: HDF5's C library can crash or loop for ever on a damaged file."""

import importlib.util
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from recall_rl.episodes.episode import Episode

METADATA = "metadata.json"
INSTALL = 'pip install "recall-rl[minari]"'
# The child writes this line, then a pickle of each episode, and last a pickle of None or of an exception.
READY = b"recall: episodes follow\n"
# The child gives up on an episode after this long, and a second more for each 10 MB of the dataset.
PATIENCE_SECONDS = 10.0


def find_minari_data(folder: Path) -> Path | None:
    """The "data" folder, if `folder` is that or the dataset around it."""
    for data in (folder / "data", folder):
        # Arrow datasets have a folder for each episode.
        if (data / "main_data.hdf5").is_file() or (
            (data / METADATA).is_file() and (data.name == "data" or (data / "0").is_dir())
        ):
            return data
    return None


def read_minari(data: Path) -> Iterator[Episode]:
    if importlib.util.find_spec("minari") is None:
        raise ImportError(f"{data} is a Minari dataset. To read it: {INSTALL}")
    command = [sys.executable, "-P", "-m", f"{__package__}.minari_child", str(data), str(PATIENCE_SECONDS)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, sys.path)))}
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, env=environment
        ) as child,
    ):
        assert child.stdout is not None
        try:
            if not any(line.endswith(READY) for line in child.stdout):
                log.seek(0)
                raise RuntimeError(f"The reader of {data} did not start:\n{log.read().decode(errors='replace')}")
            while isinstance(result := pickle.load(child.stdout), Episode):
                yield result
        except (EOFError, pickle.UnpicklingError):
            raise ValueError("it is damaged: Minari's reader crashed, or was stopped for making no progress") from None
        finally:
            child.kill()
    if result is not None:
        raise result
