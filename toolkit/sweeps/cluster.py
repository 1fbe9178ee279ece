"""Workers on a Ray cluster. Files travel with each task and its result, so no disk is shared."""

import logging
import os
import socket
import tempfile
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from recall_rl.base.atomic import atomic_write
from recall_rl.config.layers import Config, paths_of
from recall_rl.runs.files.folder import RunFolder, locked
from recall_rl.sweeps.grid import Job
from recall_rl.sweeps.worker import Outcome, run_job

CONNECT_SECONDS = 10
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
        inputs = [self._inputs[path] for path in paths]
        self._busy[task.remote(version("recall-rl"), config, _packed_run(job.folder), paths, *inputs)] = job

    def collect(self, seconds: float) -> list[tuple[Job, Outcome | None]]:
        """None for a job whose worker or node has died."""
        results: list[tuple[Job, Outcome | None]] = []
        for task in self._ray.wait(list(self._busy), timeout=seconds)[0]:
            job = self._busy.pop(task)
            try:
                outcome, files = self._ray.get(task)
            except self._ray.exceptions.RayTaskError as error:
                results.append((job, Outcome(f"{error.cause!r:.300} on the node. Is Recall installed there?", [])))
            except self._ray.exceptions.RayError:
                results.append((job, None))
            else:
                _store_run(job.folder, files)
                results.append((job, outcome))
        return results

    def close(self) -> None:
        """Ray ends the tasks of a driver that leaves."""
        self._ray.shutdown()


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


def _run_packed(release: str, config: Config, files: Files, paths: list[str], *inputs: Files) -> tuple[Outcome, Files]:
    if release != version("recall-rl"):
        return Outcome(f"The node has Recall {version('recall-rl')}, and the sweep {release}", []), {}
    with tempfile.TemporaryDirectory(prefix="recall-") as scratch:
        moved = {}
        for number, (path, packed) in enumerate(zip(paths, inputs, strict=True)):
            _unpack(packed, Path(scratch, str(number)))
            moved[path] = str(Path(scratch, str(number), Path(path).name))
        folder = RunFolder(Path(scratch, "run"))
        _unpack(files, folder.path)
        outcome = run_job(folder, config, lambda: False, moved)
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
