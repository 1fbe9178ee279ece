"""Worker 0's side of a run."""

import contextlib
import dataclasses
from collections.abc import Callable
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from recall_rl.agents.checkpoints.archive import read_tree
from recall_rl.agents.checkpoints.manifest import open_zip
from recall_rl.agents.sb3.checkpoints.modules import settings_of
from recall_rl.agents.sb3.front import Front
from recall_rl.config.layers import Config
from recall_rl.runs import training
from recall_rl.runs.console.progress import Reporter
from recall_rl.runs.files.folder import RunFolder
from recall_rl.runs.request import OtherWorkers, RunRequest
from recall_rl.runs.watchdog import Watchdog
from recall_rl.workers.follower import Command
from recall_rl.workers.replica import Replica, saved
from recall_rl.workers.torchrun import after_restart
from recall_rl.workers.watch import Watch, WorkerLost

ENTRY = "workers"  # in a checkpoint: the `own_state` of workers 1 and up


def lead(
    watch: Watch, folder: RunFolder, request: RunRequest, reporter: Reporter, give_up: Callable[[], None]
) -> training.Trained:
    def end_all() -> None:
        """A worker may be too stuck to end itself."""
        watch.announce(KeyboardInterrupt())
        watch.site.release()
        give_up()

    request = after_restart(folder, request, watch.group.collect(watch.site.launcher))
    request = dataclasses.replace(request, others=Leader(watch, request))
    trained = training.train(folder, request, reporter, Watchdog(watch.should_stop, end_all))
    if watch.ending is not None and watch.ending.text:  # it was saved as if it had been stopped
        watch.check()
    return trained


class Leader(OtherWorkers):
    """Outside a meeting the others are busy or gone, so the log and a checkpoint then hold this worker's part alone."""

    def __init__(self, watch: Watch, request: RunRequest) -> None:
        self._group, self._watch, self._request = watch.group, watch, request
        self._is_meeting, self._total = False, 0

    def brief(self, model: Front, config: Config, checkpoint: Path | None) -> None:
        self._model, self._group.cuts_stragglers = model, config.get("cut_stragglers", False)
        states: list[Any] = []
        if checkpoint is not None:
            with open_zip(checkpoint, None) as source:
                states = read_tree(source, f"{ENTRY}.json") if f"{ENTRY}.json" in source.entries else []
        self._group.share((config, saved(model), states))
        # The settings bring along the classes and functions that the checkpoint only names.
        env, algo = self._request.env, self._request.algo
        self._watch.site.hand_out(RunRequest(config, env=env, algo=algo, objects=settings_of(model)))
        self._group.collect("ready")
        self._replica, self._is_meeting = Replica(model, self._group), True

    def begin(self, total: int) -> None:
        self._total = total
        self.go_on()

    def meet(self) -> None:
        self._replica.align()
        self._replica.collect_episodes()
        self._is_meeting = True

    def pooled(self, row: dict[str, Any]) -> dict[str, Any]:
        rows, changes = [row, *self._ask("log")], {}
        for name in dict.fromkeys(name for one in rows for name in one):
            values = [one[name] for one in rows if isinstance(one.get(name), Real) and np.isfinite(one[name])]
            if any(value != row.get(name) for value in values):
                combine = np.min if name.endswith("_min") else np.max if name.endswith("_max") else np.mean
                changes[name] = float(combine(values))
        return changes

    def states(self) -> dict[str, Any]:
        return {ENTRY: states} if (states := self._ask("state")) else {}

    def go_on(self) -> None:
        self.check()
        self._is_meeting = False
        self._group.share(("go", self._total))

    def check(self) -> None:
        self._watch.check()

    def dismiss(self, is_finished: bool) -> None:
        vars(self._model).pop("peers", None)
        if not self._is_meeting or self._watch.ending is not None:
            self._watch.announce(KeyboardInterrupt())
            return
        self._watch.close()  # or it would take their exits for deaths
        with contextlib.suppress(WorkerLost):  # all is saved
            self._group.share(("leave", is_finished))

    def _ask(self, command: Command) -> list[Any]:
        """The others' answers, or none outside a meeting. An exchange that is broken off ends the meeting."""
        if not self._is_meeting or self._watch.ending is not None:
            return []
        self._is_meeting = False
        self._group.share((command, None))
        answers, self._is_meeting = self._group.collect(None)[1:], True
        return answers
