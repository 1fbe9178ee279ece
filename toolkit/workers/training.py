"""Train in a run folder with as many workers as were asked for."""

import contextlib
import dataclasses
import itertools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

import psutil

from recall_rl.agents.learners.registry import LEARNERS
from recall_rl.base.processes import count_cpus
from recall_rl.config.layers import Config
from recall_rl.runs.env_names import EDITOR, UNITY_EDITOR, is_engine
from recall_rl.runs.files.folder import RunFolder
from recall_rl.runs.reports import Reporter
from recall_rl.runs.request import RunRequest
from recall_rl.runs.watchdog import Watchdog
from recall_rl.workers import torchrun

if TYPE_CHECKING:
    from recall_rl.runs.training import Trained
    from recall_rl.workers.sites import Site

LEAST_BYTES_PER_WORKER = 200 * 2**20  # torch and the kernels alone take more
_calls = itertools.count()  # a script under torchrun may train several times


def train(
    folder: RunFolder,
    request: RunRequest,
    reporter: Reporter,
    should_stop: Callable[[], bool],
    give_up: Callable[[], None],
) -> "Trained":
    """As `runs.training.train`. A mistake in the request shows before torch has loaded."""
    is_launched = torchrun.is_launched(request.requested)
    known = (folder.read_config() if request.resume and folder.config.is_file() else {}) | request.requested
    count, call = torchrun.world_size() if is_launched else known.get("workers", 1), next(_calls)
    if is_launched and request.requested.get("workers", count) != count:
        warnings.warn(
            f"torchrun has started {count} worker(s), so workers={known['workers']} is ignored.", stacklevel=1
        )
    if is_launched and (count > 1 or "workers" in known):
        request = dataclasses.replace(request, requested=request.requested | {"workers": count})
    if count == 1:
        from recall_rl.runs import training

        if is_launched:
            request = _after_restart(folder, request, [f"{torchrun.launcher()}:{call}"])
        return training.train(folder, request, reporter, Watchdog(should_stop, give_up))

    _check(known, request, is_launched)
    if not is_launched:
        _check_room(count)
    import torch

    from recall_rl.workers.sites import Host, Torchrun, check_gloo

    check_gloo()

    threads = known.get("threads") or max(1, min(torch.get_num_threads(), count_cpus() // count))
    site = Torchrun() if is_launched else Host(count, threads)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(site.close)
        cleanup.callback(site.release)
        from recall_rl.runs import training

        cleanup.enter_context(training.threads(None if is_launched else threads))
        if site.rank:
            from recall_rl.workers.follower import follow

            model, is_finished = follow(site, lambda: request, should_stop)
            summary = {"status": "finished" if is_finished else "stopped", "steps": model.num_timesteps}
            return training.Trained(summary, model, known)
        return _lead(site, folder, request, reporter, should_stop, give_up, call if is_launched else None)


def _lead(
    site: "Site",
    folder: RunFolder,
    request: RunRequest,
    reporter: Reporter,
    should_stop: Callable[[], bool],
    give_up: Callable[[], None],
    call: int | None,
) -> "Trained":
    from recall_rl.runs import training
    from recall_rl.workers.leader import Leader
    from recall_rl.workers.watch import membership

    with membership(site, should_stop) as (group, watch):

        def end_all() -> None:
            """A worker may be too stuck to end itself."""
            watch.announce(KeyboardInterrupt())
            site.release()
            give_up()

        launchers = [f"{name}:{call}" for name in group.collect(site.launcher)]
        request = request if call is None else _after_restart(folder, request, launchers)
        request = dataclasses.replace(request, others=Leader(site, group, watch, request))
        trained = training.train(folder, request, reporter, Watchdog(watch.should_stop, end_all))
        if watch.ending is not None and watch.ending.text:  # it was saved as if it had been stopped
            watch.check()
        return trained


def _after_restart(folder: RunFolder, request: RunRequest, launchers: list[str]) -> RunRequest:
    """A run that one of these torchruns has begun is resumed, whatever the command says."""
    earlier = folder.launchers.read_text(encoding="utf-8").splitlines() if folder.launchers.is_file() else []
    is_restart = folder.config.is_file() and not set(earlier).isdisjoint(launchers)
    if not is_restart and not request.resume and torchrun.has_restarted():
        warnings.warn(
            f"torchrun has restarted, but no earlier attempt's run is in {folder.path}. If rank 0 has moved to "
            "another machine, the run is there: use a folder that the machines share.",
            stacklevel=1,
        )
    request = dataclasses.replace(request, launchers=launchers)
    return dataclasses.replace(request, resume=True, force=False) if is_restart else request


def _check(config: Config, request: RunRequest, is_launched: bool) -> None:
    instead = "To use more cores, step the envs in several processes with env_workers (--env-workers N)."
    if not _shares_updates(request.algo or config.get("algo", "ppo")):
        able = " and ".join(filter(_shares_updates, LEARNERS))
        raise ValueError(f"algo={config.get('algo')} cannot train with several workers; only {able} can. {instead}")
    if (config | request.objects).get("framework") == "tensorflow":
        raise ValueError(f"TensorFlow cannot train with several workers; only torch can. {instead}")
    if not is_launched and request.env is not None and not callable(request.env):
        raise ValueError("Each worker builds envs of its own: pass an id, a class or a function, not a ready env")
    if config.get("env") in (EDITOR, UNITY_EDITOR):
        raise ValueError("The editor runs one game, and each worker needs its own. Export the game.")
    port = (config.get("unity", {}) | config.get("env_kwargs", {})).get("port")
    if port is not None and not is_launched and is_engine(config.get("env", "")):
        raise ValueError("The workers' games cannot share a port. Leave port out, and each takes a free one.")


def _shares_updates(algo: str | type) -> bool:
    from recall_rl.runs.algorithms import algorithm_of

    return getattr(getattr(algorithm_of(algo), "Learner", None), "shares_updates", False)


def _check_room(count: int) -> None:
    if count > (most := psutil.virtual_memory().total // LEAST_BYTES_PER_WORKER):
        raise ValueError(f"workers={count} is more than this machine's memory holds: at most {most}, and better fewer")
    if count > count_cpus():
        warnings.warn(f"{count} workers share {count_cpus()} CPU(s), so fewer would be faster.", stacklevel=1)
