"""Where the workers run: as this process's children, or wherever torchrun has put them."""

import contextlib
import ipaddress
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import psutil
from torch import distributed
from torch.distributed.elastic.multiprocessing.subprocess_handler import get_subprocess_handler

from recall_rl.base.processes import cause_of_death, kill_group
from recall_rl.workers import torchrun

LOOPBACK = "127.0.0.1"
CLOSING_SECONDS = 5.0
JOINING_SECONDS, SECONDS_BETWEEN_CALLS = 1800, 0.02
# Looks without a heartbeat until a worker counts as lost; fewer once a connection has broken. They are counted and not
# timed, so that a machine which has slept does not blame the others.
SILENT_LOOKS, SUSPECT_LOOKS = 60, 10
_PROGRAM = "import sys; sys.path[:] = sys.argv[5:]; from recall_rl.cli.worker import main; main(*sys.argv[1:5])"


class Site:
    store: distributed.Store
    rank: int
    count: int
    host: str | None = LOOPBACK  # as for `Group`
    launcher = ""  # as `torchrun.launcher` names it
    seconds_between_looks = 0.2

    def call_roll(self, check: Callable[[], None]) -> None:
        """Wait for all workers, calling `check` meanwhile, and move to keys that no earlier attempt has used.

        After a restart, torchrun hands out the same store, with the dead workers' addresses still in it.
        """
        store, deadline = distributed.PrefixStore("recall", self.store), time.monotonic() + JOINING_SECONDS
        token, answered = secrets.token_hex(8), None
        if self.rank == 0:
            store.set("attempt", token)
        absent = set(range(1, self.count))
        while True:
            if self.rank == 0:
                if not (absent := {rank for rank in absent if not store.check([f"{token}/{rank}"])}):
                    store.set(f"{token}/0", "")
                    break
            elif store.check(["attempt"]):
                if (token := store.get("attempt").decode()) != answered and not store.check([f"{token}/0"]):
                    store.set(f"{token}/{self.rank}", "")
                    answered = token
                if token == answered and store.check([f"{token}/0"]):
                    break
            check()
            if time.monotonic() > deadline:
                raise TimeoutError(f"Worker {min(absent) if self.rank == 0 else 0} has not joined the run")
            time.sleep(SECONDS_BETWEEN_CALLS)
        self.store = distributed.PrefixStore(token, store)

    def name(self, rank: int) -> str:
        return f"Worker {rank}"

    def find_dead(self, is_suspicious: bool) -> str | None:
        """A sentence on a worker that has died. Worker 0 looks after all the others, and they after it."""
        raise NotImplementedError

    def is_heard(self) -> bool:
        """Whether it falls to this worker to report a failure."""
        return True

    def release(self) -> None:
        """The run is over: end any worker that this one has started."""

    def close(self) -> None:
        """Once the store is no longer needed."""


class Parent(Site):
    """Starts the others as torchrun would. They meet in a private folder, so only Gloo listens, and on loopback."""

    def __init__(self, count: int, threads: int) -> None:
        self.rank, self.count = 0, count
        self._folder = tempfile.mkdtemp(prefix="recall-workers-")
        self.store = _store_in(self._folder)
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        variables = {"OMP_NUM_THREADS": str(threads), "PYTHONUNBUFFERED": "1"}
        for rank in range(1, count):
            # Not multiprocessing, which would run the user's script again. Ctrl-C does not reach their sessions.
            arguments = "-c", _PROGRAM, self._folder, rank, count, os.getpid(), *sys.path
            self._children[rank] = get_subprocess_handler(sys.executable, arguments, variables, "", "", rank).proc

    def name(self, rank: int) -> str:
        return f"Worker {rank} (process {self._children[rank].pid if rank else os.getpid()})"

    def find_dead(self, is_suspicious: bool) -> str | None:
        for rank, child in self._children.items():
            if (code := child.poll()) is not None:
                return f"{self.name(rank)} {cause_of_death(code)}"
        return None

    def release(self) -> None:
        deadline = time.monotonic() + CLOSING_SECONDS
        try:
            for child in self._children.values():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(max(0, deadline - time.monotonic()))
        finally:
            for child in self._children.values():
                kill_group(child.pid)  # with whatever its envs have left running
                child.kill()
                child.wait()

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


class Child(Site):
    def __init__(self, folder: str, rank: int, count: int, parent: int) -> None:
        self.rank, self.count = rank, count
        self._folder, self._parent, self.store = folder, parent, _store_in(folder)

    def name(self, rank: int) -> str:
        return f"Worker {rank} (process {os.getpid() if rank else self._parent})"

    def find_dead(self, is_suspicious: bool) -> str | None:
        with contextlib.suppress(psutil.Error):
            if psutil.Process(self._parent).status() != psutil.STATUS_ZOMBIE:
                return None
        return f"{self.name(0)} died"

    def is_heard(self) -> bool:
        return self.rank == 1 and self.find_dead(True) is not None

    def close(self) -> None:
        """An orphan clears up what its parent would have."""
        if self.find_dead(True):
            shutil.rmtree(self._folder, ignore_errors=True)
            kill_group(os.getpid())


class Torchrun(Site):
    """Only their heartbeats in torchrun's store tell of workers on other machines."""

    seconds_between_looks = 0.5

    def __init__(self) -> None:
        patience = timedelta(seconds=JOINING_SECONDS)
        self.store, self.rank, self.count = next(distributed.rendezvous("env://", timeout=patience))
        self.launcher = torchrun.launcher()
        is_local = int(os.environ["LOCAL_WORLD_SIZE"]) == self.count or _is_loopback(os.environ["MASTER_ADDR"])
        self.host = LOOPBACK if is_local and "GLOO_SOCKET_IFNAME" not in os.environ else None
        self._watched = range(1, self.count) if self.rank == 0 else range(1)
        self._silences: dict[int, tuple[bytes, int]] = {}  # the last beat of each, and the looks since
        self._beats, self._names = 0, dict[int, str]()

    def call_roll(self, check: Callable[[], None]) -> None:
        super().call_roll(check)
        self.store.set_timeout(timedelta(seconds=SILENT_LOOKS * self.seconds_between_looks))
        self.store.set(f"beat/{self.rank}", "")
        self._names[self.rank] = f"Worker {self.rank} (process {os.getpid()} on {socket.gethostname()})"
        self.store.set(f"name/{self.rank}", self._names[self.rank])
        self._names |= {rank: self.store.get(f"name/{rank}").decode() for rank in self._watched}

    def name(self, rank: int) -> str:
        return self._names.get(rank) or super().name(rank)

    def find_dead(self, is_suspicious: bool) -> str | None:
        if not self._names:  # the roll is still being called
            return None
        self._beats += 1
        self.store.set(f"beat/{self.rank}", str(self._beats))
        beats = self.store.multi_get([f"beat/{rank}" for rank in self._watched])
        for rank, beat in zip(self._watched, beats, strict=True):
            last, looks = self._silences.get(rank, (None, 0))
            self._silences[rank] = beat, looks + 1 if beat == last else 0
        rank = max(self._watched, key=lambda rank: self._silences[rank][1])
        if self._silences[rank][1] < (SUSPECT_LOOKS if is_suspicious else SILENT_LOOKS):
            return None
        return f"{self.name(rank)} died, or cannot be reached"


def _store_in(folder: str) -> distributed.Store:
    store = distributed.FileStore(str(Path(folder, "store")), -1)
    store.set("opened", "")  # which makes the file
    store.set_timeout(timedelta(seconds=CLOSING_SECONDS))  # how long it waits for a file that has been removed
    return store


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    return False
