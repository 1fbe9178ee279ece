"""Workers that are processes on this machine. They train in the sweep's own folder."""

import os
import pickle
import queue
import signal
import threading
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from recall_rl.base.processes import count_cpus
from recall_rl.base.recipes import from_recipe, recipe
from recall_rl.base.workers import Parent, Worker, WorkerError, end_workers
from recall_rl.sweeps.grid import Job
from recall_rl.sweeps.schedule import JobResult, run_job


class LocalWorkers:
    """Not a ProcessPoolExecutor, which fails every run when one worker dies and leaves orphans when its owner does."""

    def __init__(self, count: int | None, threads: int) -> None:
        self._count, self._threads = count or max(1, count_cpus() // threads), threads
        self._idle: list[Worker] = []
        self._busy: dict[Future[JobResult | None], tuple[Job, Worker]] = {}
        self._listeners, self._recipe = ThreadPoolExecutor(self._count), recipe(None)

    def has_room(self) -> bool:
        return len(self._busy) < self._count

    def submit(self, job: Job) -> None:
        worker = self._idle.pop() if self._idle else Worker(f"{__name__}:serve", "A worker", self._threads)
        request = pickle.dumps((self._recipe, job.folder, job.config))
        self._busy[self._listeners.submit(_ask, worker, request)] = job, worker

    def collect(self, seconds: float) -> list[tuple[Job, JobResult | None]]:
        results = []
        for future in wait(self._busy, seconds, FIRST_COMPLETED).done:
            job, worker = self._busy.pop(future)
            results.append((job, future.result()))
            if future.result() is None:
                worker.kill()
            else:
                self._idle.append(worker)
        return results

    def close(self) -> None:
        workers = self._idle + [worker for _, worker in self._busy.values()]
        for worker in workers:
            worker.dismiss()
        end_workers(workers, None)
        self._listeners.shutdown()


def _ask(worker: Worker, request: bytes) -> JobResult | None:
    try:
        worker.send(request)
        return pickle.loads(worker.receive())
    except (WorkerError, ValueError):  # the latter: it was dismissed before the request went out
        return None


def serve(parent: Parent) -> None:
    """A run stops, and saves, once the sweep dismisses its worker or dies."""
    requests, stop = queue.SimpleQueue[bytes](), threading.Event()

    def leave(*_: object) -> None:
        stop.set()
        requests.put(b"")

    def listen() -> None:
        for request in iter(parent.receive, b""):
            requests.put(request)
        leave()

    threading.Thread(target=listen, daemon=True).start()
    signal.signal(signal.SIGTERM, leave)
    for request in iter(requests.get, b""):
        instructions, folder, config = pickle.loads(request)
        from_recipe(instructions)
        outcome = run_job(folder, config, stop.is_set)
        if not stop.is_set():  # or it counts as a death, and the run is tried again
            parent.send(pickle.dumps(outcome))
    os._exit(0)
