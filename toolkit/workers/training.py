"""Train in a run folder with as many workers as were asked for."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

import psutil

from recall_rl.agents.learners.registry import LEARNERS
from recall_rl.base.processes import count_cpus
from recall_rl.config.layers import Config
from recall_rl.runs.console.progress import Reporter
from recall_rl.runs.env_names import EDITOR, UNITY_EDITOR, is_engine
from recall_rl.runs.files.folder import RunFolder
from recall_rl.runs.request import RunRequest
from recall_rl.runs.watchdog import Watchdog
from recall_rl.workers import torchrun

if TYPE_CHECKING:
    from recall_rl.runs.training import Trained

LEAST_BYTES_PER_WORKER = 200 * 2**20  # torch and the kernels alone take more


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
    count = int(os.environ["WORLD_SIZE"]) if is_launched else known.get("workers", 1)
    if is_launched and (asked := request.requested.get("workers", count)) != count:
        warnings.warn(f"torchrun has started {count} worker(s), so workers={asked} is ignored.", stacklevel=1)
    if is_launched and (count > 1 or "workers" in known):
        request = dataclasses.replace(request, requested=request.requested | {"workers": count})
    if count == 1:
        from recall_rl.runs import training

        if is_launched:
            request = torchrun.after_restart(folder, request, [torchrun.next_launcher()])
        return training.train(folder, request, reporter, Watchdog(should_stop, give_up))

    _check(known, request, count, is_launched)
    import torch

    from recall_rl.runs import training
    from recall_rl.workers import follower, leader, sites
    from recall_rl.workers.watch import Watch

    sites.check_gloo()
    threads = known.get("threads") or max(1, min(torch.get_num_threads(), count_cpus() // count))
    with contextlib.closing(sites.Torchrun() if is_launched else sites.Host(count, threads)) as site:
        if site.rank:
            model, is_finished = follower.follow(Watch(site, should_stop), lambda: request)
            summary = {"status": "finished" if is_finished else "stopped", "steps": model.num_timesteps}
            return training.Trained(summary, model, known)
        with training.threads(None if is_launched else threads), Watch(site, should_stop) as watch:
            return leader.lead(watch, folder, request, reporter, give_up)


def _check(config: Config, request: RunRequest, count: int, is_launched: bool) -> None:
    instead = "To use more cores, step the envs in several processes with env_workers (--env-workers N)."
    if not _shares_updates(request.algo or config.get("algo", "ppo")):
        able = " and ".join(filter(_shares_updates, LEARNERS))
        raise ValueError(f"algo={config.get('algo')} cannot train with several workers; only {able} can. {instead}")
    if (config | request.objects).get("framework") == "tensorflow":
        raise ValueError(f"TensorFlow cannot train with several workers; only torch can. {instead}")
    if config.get("env") in (EDITOR, UNITY_EDITOR):
        raise ValueError("The editor runs one game, and each worker needs its own. Export the game.")
    if is_launched:  # each process has built its own request, perhaps on a machine of its own
        return
    if request.env is not None and not callable(request.env):
        raise ValueError("Each worker builds envs of its own: pass an id, a class or a function, not a ready env")
    port = (config.get("unity", {}) | config.get("env_kwargs", {})).get("port")
    if port is not None and is_engine(config.get("env", "")):
        raise ValueError("The workers' games cannot share a port. Leave port out, and each takes a free one.")
    if count > (most := psutil.virtual_memory().total // LEAST_BYTES_PER_WORKER):
        raise ValueError(f"workers={count} is more than this machine's memory holds: at most {most}, and better fewer")
    if count > count_cpus():
        warnings.warn(f"{count} workers share {count_cpus()} CPU(s), so fewer would be faster.", stacklevel=1)


def _shares_updates(algo: str | type) -> bool:
    from recall_rl.runs.algorithms import algorithm_of

    return getattr(getattr(algorithm_of(algo), "Learner", None), "shares_updates", False)
