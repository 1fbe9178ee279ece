"""Workers that are processes on this machine. They train in the sweep's own folder."""

import contextlib
import multiprocessing
import signal
from multiprocessing.connection import wait
from typing import Any

import psutil

from recall_rl.base.processes import count_cpus
from recall_rl.runs.watchdog import kill_all
from recall_rl.sweeps.grid import Job
from recall_rl.sweeps.worker import Outcome, run_job


class LocalWorkers:
    """Not a ProcessPoolExecutor, which fails every run when one worker dies and leaves orphans when its owner does."""

    def __init__(self, count: int | None, threads: int) -> None:
        self._count = count or max(1, count_cpus() // threads)
        self._processes: dict[Any, Any] = {}  # by our end of each one's pipe
        self._busy: dict[Any, Job] = {}

    def has_room(self) -> bool:
        return len(self._busy) < self._count

    def submit(self, job: Job) -> None:
        pipe = next((pipe for pipe in self._processes if pipe not in self._busy), None) or self._start()
        self._busy[pipe] = job
        with contextlib.suppress(OSError):  # `collect` finds it dead
            pipe.send((job.folder, job.config))

    def collect(self, seconds: float) -> list[tuple[Job, Outcome | None]]:
        """None for a job whose worker has died."""
        results: list[tuple[Job, Outcome | None]] = []
        wait(list(self._busy), seconds)
        for pipe, job in list(self._busy.items()):
            # A process that the env forked can keep a dead worker's pipe open.
            is_alive = self._processes[pipe].is_alive()
            try:
                outcome = pipe.recv() if pipe.poll() else None
            except (EOFError, OSError):
                outcome, is_alive = None, False
            if outcome is not None or not is_alive:
                results.append((job, outcome))
                del self._busy[pipe]
            if not is_alive:
                pipe.close()
                self._end(self._processes.pop(pipe))
        return results

    def close(self) -> None:
        """Waits for running jobs to save a checkpoint."""
        try:
            for pipe in self._processes:
                pipe.close()
            for process in self._processes.values():
                process.join()
        finally:
            for process in self._processes.values():
                self._end(process)

    def _start(self) -> Any:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs,))
        process.start()
        theirs.close()
        self._processes[ours] = process
        return ours

    @staticmethod
    def _end(process: Any) -> None:
        if process.is_alive():  # its games would outlive it
            with contextlib.suppress(psutil.Error):
                kill_all(set(psutil.Process(process.pid).children(recursive=True)))
        process.kill()
        process.join()


def _serve(pipe: Any) -> None:
    """The sweep asks for a stop by closing the pipe, which its death does too."""
    is_terminated = False

    def on_terminate(number: int, frame: Any) -> None:
        nonlocal is_terminated
        is_terminated = True

    def should_stop() -> bool:
        try:
            return is_terminated or pipe.poll()
        except OSError:  # a closed pipe, on Windows
            return True

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for name in {"SIGTERM", "SIGHUP"} & set(dir(signal)):
        if signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), on_terminate)
    with contextlib.suppress(EOFError, OSError):
        while not is_terminated:
            folder, config = pipe.recv()
            outcome = run_job(folder, config, should_stop)
            if not is_terminated:  # or it counts as a death, and the run is tried again
                pipe.send(outcome)
