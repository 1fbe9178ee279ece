"""Workers on a Ray cluster. Files travel with each task and its result, so no disk is shared."""

import contextlib
import logging
import os
import socket
import tempfile
import threading
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from recall_rl.base.atomic import atomic_write
from recall_rl.config.layers import Config, paths_of
from recall_rl.runs.files.folder import RunFolder, locked
from recall_rl.sweeps.grid import Job
from recall_rl.sweeps.schedule import JobResult, run_job

CONNECT_SECONDS, SECONDS_BETWEEN_LOOKS = 10, 0.5
CLIENT_PORT = 10001  # Ray's default
Files = dict[str, bytes]  # by relative path


class RayWorkers:
    def __init__(self, address: str, count: int | None) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            import ray
        except ModuleNotFoundError:
            raise ModuleNotFoundError("--ray needs Ray: pip install 'recall-rl[ray]'") from None
        _check_address(address)
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        self._ray: Any = ray
        self._count = count
        # The sweep does the retrying, so that it counts and reports as it does locally.
        self._task = self._ray.remote(max_retries=0)(_run_packed)
        self._stop = self._ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(_StopFlag).remote()
        self._busy: dict[Any, Job] = {}
        self._inputs: dict[str, Any] = {}  # by path, stored in the cluster once

    def has_room(self) -> bool:
        return self._count is None or len(self._busy) < self._count

    def submit(self, job: Job) -> None:
        paths = list(paths_of(job.config).values())
        for path in set(paths) - self._inputs.keys():
            self._inputs[path] = self._ray.put(_packed_input(Path(path)))
        # Ray hides every GPU from a task that asks for none, and shows the one that it grants as the first.
        needs_gpu = str(job.config.get("device")).startswith("cuda")
        config = job.config | {"device": "cuda"} if needs_gpu else job.config
        if needs_gpu and not self._ray.cluster_resources().get("GPU"):
            warnings.warn("The Ray cluster has no GPU, so runs with device=cuda wait until one joins.", stacklevel=1)
        task = self._task.options(num_cpus=config["threads"], num_gpus=int(needs_gpu))
        inputs, watch = [self._inputs[path] for path in paths], (self._stop, _attempt_of(job))
        self._busy[task.remote(version("recall-rl"), config, *watch, _packed_run(job.folder), paths, *inputs)] = job

    def collect(self, seconds: float) -> list[tuple[Job, JobResult | None]]:
        results: list[tuple[Job, JobResult | None]] = []
        for task in self._ray.wait(list(self._busy), timeout=seconds)[0]:
            job = self._busy.pop(task)
            try:
                outcome, files = self._ray.get(task)
            except self._ray.exceptions.RayTaskError as error:
                results.append((job, JobResult(f"{error.cause!r:.300} on the node. Is Recall installed there?", [])))
            except self._ray.exceptions.RayError:
                results.append((job, None))
            else:
                _store_run(job.folder, files)
                results.append((job, outcome))
        return results

    def close(self) -> None:
        try:
            if self._busy:  # those that have not started have nothing to lose
                started = self._ray.get(self._stop.set.remote())
                self._busy = {task: job for task, job in self._busy.items() if _attempt_of(job) in started}
            while self._busy:
                self.collect(SECONDS_BETWEEN_LOOKS)
        finally:
            self._ray.shutdown()  # which ends the tasks that are left


class _StopFlag:
    """An actor that the running tasks keep asking."""

    def __init__(self) -> None:
        self._is_set, self._started = False, set[str]()

    def ask(self, attempt: str) -> bool:
        self._started.add(attempt)
        return self._is_set

    def set(self) -> list[str]:
        self._is_set = True
        return list(self._started)


def _attempt_of(job: Job) -> str:
    return f"{job.folder.path}:{job.deaths}"


def _watch(flag: Any, attempt: str, stop: threading.Event) -> None:
    import ray

    while not stop.is_set():
        with contextlib.suppress(ray.exceptions.RayError):
            if ray.get(flag.ask.remote(attempt)):
                stop.set()
        stop.wait(SECONDS_BETWEEN_LOOKS)


def _check_address(address: str) -> None:
    """Ray itself retries for minutes where nothing listens, and takes "local" as an order to start a cluster."""
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise ValueError(f"--ray takes HOST:PORT, ray://HOST:PORT or auto, not {address!r:.80}")
    try:
        socket.create_connection((host, port), CONNECT_SECONDS).close()
    except OSError as error:
        raise ConnectionError(f"No Ray cluster answers at {address}: {error.strerror or error}") from None
    if "://" not in address and not any("raylet" in str(one.info["name"]) for one in psutil.process_iter(["name"])):
        raise ConnectionError(
            f"--ray {address} works only on a node of the cluster, and no Ray node runs on this machine. From outside, "
            f"go through Ray Client: --ray ray://{host}:{CLIENT_PORT}"
        )


def _run_packed(
    release: str, config: Config, flag: Any, attempt: str, files: Files, paths: list[str], *inputs: Files
) -> tuple[JobResult, Files]:
    if release != version("recall-rl"):
        return JobResult(f"The node has Recall {version('recall-rl')}, and the sweep {release}", []), {}
    with tempfile.TemporaryDirectory(prefix="recall-") as scratch, contextlib.ExitStack() as cleanup:
        moved, stop = {}, threading.Event()
        threading.Thread(target=_watch, args=(flag, attempt, stop), daemon=True).start()
        cleanup.callback(stop.set)
        for number, (path, packed) in enumerate(zip(paths, inputs, strict=True)):
            _unpack(packed, Path(scratch, str(number)))
            moved[path] = str(Path(scratch, str(number), Path(path).name))
        folder = RunFolder(Path(scratch, "run"))
        _unpack(files, folder.path)
        outcome = run_job(folder, config, stop.is_set, moved)
        error = outcome.error and outcome.error.replace(f"{folder.path}{os.sep}", "")
        return outcome._replace(error=error), _packed_run(folder)


def _packed_input(path: Path) -> Files:
    files = [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]
    return {file.relative_to(path.parent).as_posix(): file.read_bytes() for file in files}


def _packed_run(folder: RunFolder) -> Files:
    return {path.relative_to(folder.path).as_posix(): path.read_bytes() for path in folder.files()}


def _store_run(folder: RunFolder, files: Files) -> None:
    """The summary comes last, so a run counts as finished only once all of it is here."""
    if files:
        with locked(folder.path):
            stale = set(folder.files()) - {folder.path / name for name in files}
            _unpack(files, folder.path)
            for path in stale:
                path.unlink()


def _unpack(files: Files, root: Path) -> None:
    for name, content in files.items():
        if Path(name).anchor or ".." in Path(name).parts:
            raise ValueError(f"A packed file is named {name!r:.80}, which lies outside its folder")
        with atomic_write(root / name) as file:
            file.write(content)
