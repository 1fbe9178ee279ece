"""A worker other than the first. It trains, and between rollouts does what worker 0 asks. It writes no file."""

import contextlib
import enum
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger

from recall_rl.base.recipes import from_recipe
from recall_rl.config.layers import Config
from recall_rl.runs.envs.building import is_ready, open_bare_envs
from recall_rl.runs.envs.games import with_curriculum
from recall_rl.runs.measures import Measures
from recall_rl.runs.reports import RECENT_EPISODES
from recall_rl.runs.supervisor import GRACE_SECONDS
from recall_rl.runs.training import threads
from recall_rl.runs.watchdog import Watchdog
from recall_rl.workers.group import Group
from recall_rl.workers.membership import membership
from recall_rl.workers.replica import (
    Replica,
    SharedNormalizer,
    fingerprints,
    load_modules,
    own_state,
    seed_of,
    share_lessons,
)
from recall_rl.workers.sites import Site
from recall_rl.workers.watch import Watch


class Request(enum.IntEnum):
    GO = enum.auto()
    SEND_LOG = enum.auto()
    SEND_STATE = enum.auto()
    TAKE_MODULES = enum.auto()
    LEAVE = enum.auto()


class Briefing(NamedTuple):
    config: Config
    replica: Replica
    recipe: bytes | None  # the registered ids and any env given in Python, unless this worker runs the script too


def follow(site: Site, env: Any, is_signalled: Callable[[], bool], keeps_envs: bool) -> tuple[Any, bool]:
    """The model, and whether the run has reached its end."""
    with contextlib.ExitStack() as cleanup:
        with membership(site, is_signalled) as (group, watch):
            group.collect(site.launcher)
            config, replica, recipe = group.share()
            seed, group.cuts_stragglers = seed_of(config["seed"], site.rank), config.get("cut_stragglers", False)
            with Watchdog(watch.should_stop, lambda: watch.announce(KeyboardInterrupt())) as watchdog:
                watchdog.protect(lambda: None)
                env = env if recipe is None else from_recipe(recipe)
                venv = open_bare_envs(config | {"seed": seed}, config.get("n_envs"), given=env)
                if not is_ready(env):
                    cleanup.callback(venv.close)
                with threads(config.get("threads")):
                    model = replica.build(with_curriculum(venv, config)[0], site.rank, seed)
                    is_finished = _Follower(model, group, watch, watchdog).run()
        if keeps_envs and is_finished:
            cleanup.pop_all()
        return model, is_finished


class _Left(Exception):
    """Leaves `learn` between two rollouts."""


class _Follower(BaseCallback):
    """The other side of `Leader`."""

    _needs_locals = False
    model: Any

    def __init__(self, model: Any, group: Group, watch: Watch, watchdog: Watchdog) -> None:
        super().__init__()
        self.model, self._group, self._watch, self._watchdog = model, group, watch, watchdog
        self._measures, self._normalizer = Measures(), SharedNormalizer(model, group)
        self._deadline = float("inf")

    def run(self) -> bool:
        model = self.model
        model.set_logger(Logger(None, []))
        self._watchdog.pause()
        self._group.collect("ready")
        with contextlib.suppress(_Left):
            self._serve()
            total = self._group.share()
            vars(model)["peers"] = self._group
            self._watchdog.resume()
            model.learn(max(0, total - model.num_timesteps), self, log_interval=None, reset_num_timesteps=False)
        vars(model).pop("peers", None)
        return self._group.share()

    def _on_rollout_start(self) -> None:
        self._watchdog.pause()
        self._normalizer.pool()
        share_lessons(self.model, self._group)
        # Worker 0's own episodes fill the rest of its window.
        episodes, successes = self.model.ep_info_buffer, self.model.ep_success_buffer
        most = -(-RECENT_EPISODES // self._group.count)
        figures = [{name: episode[name] for name in "rl"} for episode in list(episodes)[-most:]]
        self._group.collect((figures, list(successes)[-most:], fingerprints(self.model)))
        episodes.clear()
        successes.clear()
        self._serve()
        self._watchdog.resume()

    def _on_step(self) -> bool:
        self._measures.add(self.model.collector.transition)
        self._watch.check()
        if self._watch.is_asked:
            self._deadline = min(self._deadline, time.monotonic() + GRACE_SECONDS)
            return time.monotonic() < self._deadline
        return True

    def _on_rollout_end(self) -> None:
        self._watchdog.pause()

    def _on_training_end(self) -> None:
        self._on_rollout_start()

    def _serve(self) -> None:
        group = self._group
        while (request := int(group.sum(np.array(0)))) != Request.GO:
            if request == Request.SEND_LOG:
                recorded = self.logger.name_to_value
                group.collect(self._measures.take() | recorded)
                recorded.clear()
            elif request == Request.SEND_STATE:
                group.collect(own_state(self.model))
            elif request == Request.TAKE_MODULES:
                load_modules(self.model, group.share())
            else:
                raise _Left
