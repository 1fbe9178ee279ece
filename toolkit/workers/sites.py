"""Where the workers run: as this process's children, or wherever torchrun has put them."""

import contextlib
import ipaddress
import os
import pickle
import secrets
import shutil
import socket
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

from torch import distributed

from recall_rl.base.recipes import recipe
from recall_rl.base.workers import CLOSING_SECONDS, Parent, Worker, die, end_workers
from recall_rl.workers import torchrun
from recall_rl.workers.board import IS_POSSIBLE, put_up

LOOPBACK = "127.0.0.1"
JOINING_SECONDS, SECONDS_BETWEEN_CALLS = 1800, 0.02
# Looks without a heartbeat until a worker counts as lost; fewer once a connection has broken. They are counted and not
# timed, so that a machine which has slept does not blame the others.
SILENT_LOOKS, SUSPECT_LOOKS = 60, 10
FOLLOWER = "recall_rl.workers.follower:main"


class Site:
    store: distributed.Store
    rank: int
    count: int
    host: str | None = LOOPBACK  # as for `Group`
    board: Path | None = None  # the file through which they sum, if any
    launcher = ""  # as `torchrun.next_launcher` names it
    seconds_between_looks = 0.2

    def rendezvous(self, check: Callable[[], None]) -> None:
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

    def hand_out(self, request: object) -> None:
        """To the workers that were not started with a request of their own."""

    def is_heard(self) -> bool:
        """Whether it falls to this worker to report a failure."""
        return True

    def release(self) -> None:
        """The run is over: end any worker that this one has started."""

    def close(self) -> None:
        """As `release`, once the store is no longer needed."""


class Host(Site):
    """Starts the others itself. They meet in a private folder, so only Gloo listens, and on loopback."""

    def __init__(self, count: int, threads: int) -> None:
        self.rank, self.count = 0, count
        self._folder = tempfile.mkdtemp(prefix="recall-workers-")
        self.store, self.board = _store_in(self._folder), _board_in(self._folder)
        if self.board:
            put_up(self.board, count)
        self._children = [Worker(FOLLOWER, f"Worker {rank} (process {{pid}})", threads) for rank in range(1, count)]
        for rank, child in enumerate(self._children, 1):
            child.send(pickle.dumps((self._folder, rank, count)))

    def hand_out(self, request: object) -> None:
        """Its children run no script of the user's. Code may go through their pipes, which are private."""
        message = recipe(request)
        for child in self._children:
            child.send(message)

    def name(self, rank: int) -> str:
        return self._children[rank - 1].name if rank else f"Worker 0 (process {os.getpid()})"

    def find_dead(self, is_suspicious: bool) -> str | None:
        return next(filter(None, map(Worker.cause_of_death, self._children)), None)

    def release(self) -> None:
        end_workers(self._children)

    def close(self) -> None:
        self.release()
        shutil.rmtree(self._folder, ignore_errors=True)


class Child(Site):
    def __init__(self, parent: Parent) -> None:
        self._folder, self.rank, self.count = pickle.loads(parent.receive())
        self.parent, self.store, self.board = parent, _store_in(self._folder), _board_in(self._folder)

    def name(self, rank: int) -> str:
        return f"Worker {rank} (process {os.getpid() if rank else self.parent.pid})"

    def find_dead(self, is_suspicious: bool) -> str | None:
        return None if self.parent.is_alive() else f"{self.name(0)} died"

    def is_heard(self) -> bool:
        return self.rank == 1 and not self.parent.is_alive()

    def close(self) -> None:
        """An orphan clears up what its parent would have."""
        if not self.parent.is_alive():
            shutil.rmtree(self._folder, ignore_errors=True)
            die()


class Torchrun(Site):
    """Only their heartbeats in torchrun's store tell of workers on other machines."""

    seconds_between_looks = 0.5

    def __init__(self) -> None:
        patience = timedelta(seconds=JOINING_SECONDS)
        self.store, self.rank, self.count = next(distributed.rendezvous("env://", timeout=patience))
        self.launcher = torchrun.next_launcher()
        is_local = int(os.environ["LOCAL_WORLD_SIZE"]) == self.count or _is_loopback(os.environ["MASTER_ADDR"])
        self.host = LOOPBACK if is_local and "GLOO_SOCKET_IFNAME" not in os.environ else None
        self._watched = range(1, self.count) if self.rank == 0 else range(1)
        self._silences: dict[int, tuple[bytes, int]] = {}  # the last beat of each, and the looks since
        self._beats, self._names = 0, dict[int, str]()

    def rendezvous(self, check: Callable[[], None]) -> None:
        super().rendezvous(check)
        self.store.set_timeout(timedelta(seconds=SILENT_LOOKS * self.seconds_between_looks))
        self.store.set(f"beat/{self.rank}", "")
        self._names[self.rank] = f"Worker {self.rank} (process {os.getpid()} on {socket.gethostname()})"
        self.store.set(f"name/{self.rank}", self._names[self.rank])
        self._names |= {rank: self.store.get(f"name/{rank}").decode() for rank in self._watched}

    def name(self, rank: int) -> str:
        return self._names.get(rank) or super().name(rank)

    def find_dead(self, is_suspicious: bool) -> str | None:
        if not self._names:  # not all have joined yet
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


def check_gloo() -> None:
    try:
        distributed.ProcessGroupGloo.create_device(hostname=LOOPBACK)
    except (AttributeError, RuntimeError) as error:
        raise RuntimeError(
            f"This build of torch cannot connect workers, as 2.8 on Windows cannot ({error}). Install another, or "
            "step the envs in several processes with env_workers (--env-workers N)."
        ) from None


def _store_in(folder: str) -> distributed.Store:
    store = distributed.FileStore(str(Path(folder, "store")), -1)
    store.set("opened", "")  # which makes the file
    store.set_timeout(timedelta(seconds=CLOSING_SECONDS))  # how long it waits for a file that has been removed
    return store


def _board_in(folder: str) -> Path | None:
    return Path(folder, "board") if IS_POSSIBLE else None


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    return False
