"""Free ports, and the processes that stand-in games have left their ids for."""

import os
import socket
import time
from pathlib import Path

import pytest

posix_only = pytest.mark.skipif(os.name != "posix", reason="looks for processes with signals")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_running(pid):
    try:
        os.kill(pid, 0)
        # An orphan stays a zombie in a container whose first process does not collect it.
        return not Path("/proc/self").exists() or Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (ProcessLookupError, FileNotFoundError):
        return False


def started(folder):
    return [int(file.name) for file in folder.iterdir() if file.name.isdigit()]


def assert_all_ended(folder, count):
    pids = started(folder)
    assert len(pids) == count
    # A killed grandchild is not ours to wait for, and takes a moment to go.
    deadline = time.monotonic() + 20
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not any(map(is_running, pids))
