"""What torchrun tells the processes that it starts. Nothing here imports torch."""

import os
import socket
from pathlib import Path

from recall_rl.config.layers import Config


def is_launched(requested: Config) -> bool:
    """Whether torchrun's processes make up this run. With workers=1, each trains a run of its own."""
    return "TORCHELASTIC_RUN_ID" in os.environ and requested.get("workers") != 1


def is_follower(requested: Config) -> bool:
    return is_launched(requested) and int(os.environ["RANK"]) > 0


def world_size() -> int:
    return int(os.environ["WORLD_SIZE"])


def has_restarted() -> bool:
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"


def launcher() -> str:
    """Names the torchrun on this machine, across its restarts, by the folder that it has made for its logs.

    Its count of restarts would not do: an attempt may have failed before the run's folder became this run's.
    """
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")  # in <folder>/attempt_0/<local rank>/
    return f"{socket.gethostname()}:{Path(error_file).parents[2] if error_file else os.getppid()}"
