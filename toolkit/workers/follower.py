"""A worker other than the first. It trains, and between rollouts does what worker 0 asks. It writes no file."""

import contextlib
import os
import sys
import time
import warnings
from collections.abc import Callable
from numbers import Real
from pathlib import Path
from typing import Literal, cast

import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger

from recall_rl.agents.sb3.checkpoints.resume import own_state, take_own_state
from recall_rl.agents.sb3.front import Front
from recall_rl.base.recipes import from_recipe
from recall_rl.base.transition import Transition
from recall_rl.base.workers import Parent
from recall_rl.config.layers import Config
from recall_rl.config.wrappers import chosen_wrappers
from recall_rl.runs.algorithms import algorithm_of
from recall_rl.runs.console.signals import StopSignals
from recall_rl.runs.env_names import check_named_by_file
from recall_rl.runs.envs.building import open_envs, with_curriculum
from recall_rl.runs.measures import Measures
from recall_rl.runs.request import RunRequest
from recall_rl.runs.supervisor import GRACE_SECONDS
from recall_rl.runs.training import threads
from recall_rl.runs.watchdog import Watchdog
from recall_rl.workers.replica import Replica, loaded, seed_of
from recall_rl.workers.sites import Child
from recall_rl.workers.watch import Watch, WorkerLost, report

Command = Literal["go", "log", "state", "leave"]


def follow(watch: Watch, request: Callable[[], RunRequest]) -> tuple[Front, bool]:
    """The model, and whether the run has reached its end.

    :param request: Gives what the user has asked of this process. Only that may name code, as peers are not trusted.
    """
    group, watchdog = watch.group, Watchdog(watch.should_stop, lambda: watch.announce(KeyboardInterrupt()))
    with contextlib.ExitStack() as cleanup, watch, watchdog:
        watchdog.protect(lambda: None)
        watchdog.pause()
        group.collect(watch.site.launcher)
        torch.optim.SGD([torch.zeros(1)])  # the first optimiser loads for a second, best spent while worker 0 builds
        config, checkpoint, states = group.share()
        watchdog.resume()
        seed, group.cuts_stragglers = seed_of(config["seed"], group.rank), config.get("cut_stragglers", False)
        config = _as_asked(config, own := request())
        venv = open_envs(config | {"seed": seed}, config.get("n_envs"), cleanup, own.env)
        with threads(config.get("threads")):
            venv, device = with_curriculum(venv, config)[0], config.get("device", "auto")
            model = loaded(checkpoint, venv, own.objects, seed=seed, device=device)
            if group.rank <= len(states):
                take_own_state(model, states[group.rank - 1])
            is_finished = _Follower(model, watch, watchdog).run()
        if own.keeps_envs and is_finished:
            cleanup.pop_all()
    return model, is_finished


def main(parent: Parent) -> None:
    """The whole life of a process that `--workers` has started."""
    site = Child(parent)
    warnings.simplefilter("ignore")  # worker 0 gives the same ones
    try:
        with StopSignals().caught() as should_stop:
            follow(Watch(site, should_stop), lambda: from_recipe(parent.receive()))
    except (Exception, KeyboardInterrupt, SystemExit) as error:  # worker 0 has been told, and reports it
        if isinstance(error, WorkerLost) and site.is_heard():
            report(str(error))
    finally:
        site.close()
    sys.stdout.flush()
    os._exit(0)  # worker 0 is waiting, and unloading torch takes most of a second


def _as_asked(config: Config, request: RunRequest) -> Config:
    """Worker 0's config is held to the rule of a stored one: a module or a game counts only if it was typed here."""
    typed, sender = request.requested, Path("worker 0")
    if "env" not in typed:
        check_named_by_file(config, sender, "recall train")
    if ":" in typed.get("algo", "") and request.algo is None:
        algorithm_of(typed["algo"])  # a checkpoint finds only classes that are imported
    wrappers = chosen_wrappers(config.get("wrappers", []), typed.get("wrappers"), sender)
    return config | {"env": typed.get("env", config["env"]), "wrappers": wrappers}


class _Left(Exception):
    """Leaves `learn` between two rollouts. Its argument says whether the run has finished."""


class _Follower(BaseCallback):
    """The other side of `Leader`."""

    _needs_locals = False
    model: Front

    def __init__(self, model: Front, watch: Watch, watchdog: Watchdog) -> None:
        super().__init__()
        self.model, self._group, self._watch, self._watchdog = model, watch.group, watch, watchdog
        self._measures, self._replica = Measures(), Replica(model, watch.group)
        self._deadline = float("inf")

    def run(self) -> bool:
        self.model.set_logger(Logger(None, []))
        self._watchdog.pause()
        self._group.collect("ready")
        try:
            steps = max(0, self._serve() - self.model.num_timesteps)
            self.model.learn(steps, self, log_interval=None, reset_num_timesteps=False)  # type: ignore[arg-type]
        except _Left as left:
            return left.args[0]
        finally:
            vars(self.model).pop("peers", None)
        return False

    def _on_rollout_start(self) -> None:
        self._watchdog.pause()
        self._replica.align()
        self._replica.collect_episodes()
        self._serve()

    def _on_step(self) -> bool:
        self._measures.add(cast(Transition, self.model.collector.transition))
        self._watch.check()
        if self._watch.is_asked:
            self._deadline = min(self._deadline, time.monotonic() + GRACE_SECONDS)
            return time.monotonic() < self._deadline
        return True

    def _on_rollout_end(self) -> None:
        self._watchdog.pause()

    def _on_training_end(self) -> None:
        self._on_rollout_start()

    def _serve(self) -> int:
        """Answer worker 0 until it says to go on. Returns the step at which the run ends."""
        while True:
            match self._group.share():
                case "go", total:
                    self._watchdog.resume()
                    return total
                case "log", _:
                    numbers = {name: one for name, one in self.logger.name_to_value.items() if isinstance(one, Real)}
                    self._group.collect(self._measures.take() | numbers)
                    self.logger.name_to_value.clear()
                case "state", _:
                    self._group.collect(own_state(self.model))
                case _, is_finished:
                    raise _Left(is_finished)
