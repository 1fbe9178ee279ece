"""What torchrun tells the processes that it starts. Nothing here imports torch."""

import dataclasses
import itertools
import os
import socket
import warnings
from pathlib import Path

from recall_rl.config.layers import Config
from recall_rl.runs.files.folder import RunFolder
from recall_rl.runs.request import RunRequest

_calls = itertools.count()  # a script may train several times


def is_launched(requested: Config) -> bool:
    """Whether torchrun's processes make up this run. With workers=1, each trains a run of its own."""
    return "TORCHELASTIC_RUN_ID" in os.environ and requested.get("workers") != 1


def is_follower(requested: Config) -> bool:
    return is_launched(requested) and int(os.environ["RANK"]) > 0


def next_launcher() -> str:
    """Names this call of `train` across restarts, by the folder that this machine's torchrun has made for its logs.

    Its count of restarts would not do: an attempt may have failed before the run's folder became this run's.
    """
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")  # in <folder>/attempt_0/<local rank>/
    return f"{socket.gethostname()}:{Path(error_file).parents[2] if error_file else os.getppid()}:{next(_calls)}"


def after_restart(folder: RunFolder, request: RunRequest, launchers: list[str]) -> RunRequest:
    """A run that one of these torchruns has begun is resumed, whatever the command says."""
    if not any(launchers):
        return request
    earlier = folder.launchers.read_text(encoding="utf-8").splitlines() if folder.launchers.is_file() else []
    if folder.config.is_file() and not set(earlier).isdisjoint(launchers):
        return dataclasses.replace(request, launchers=launchers, resume=True, force=False)
    if not request.resume and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
        warnings.warn(
            f"torchrun has restarted, but no earlier attempt's run is in {folder.path}. If rank 0 has moved to "
            "another machine, the run is there: use a folder that the machines share.",
            stacklevel=1,
        )
    return dataclasses.replace(request, launchers=launchers)
