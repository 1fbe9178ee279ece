"""Worker 0's side of a run."""

import contextlib
from collections.abc import Callable
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from recall_rl.agents.checkpoints.archive import read_tree
from recall_rl.agents.checkpoints.manifest import open_zip
from recall_rl.agents.sb3.checkpoints.attributes import settings_of
from recall_rl.config.layers import Config
from recall_rl.runs.request import OtherWorkers, RunRequest
from recall_rl.workers.follower import Command
from recall_rl.workers.group import Group
from recall_rl.workers.replica import Replica, saved
from recall_rl.workers.sites import Site
from recall_rl.workers.watch import Watch, WorkerLost

ENTRY = "workers"  # in a checkpoint: the `own_state` of workers 1 and up


class Leader(OtherWorkers):
    """Outside a meeting the others are busy or gone, so the log and a checkpoint then hold this worker's part alone."""

    def __init__(self, site: Site, group: Group, watch: Watch, request: RunRequest) -> None:
        self._site, self._group, self._watch, self._request = site, group, watch, request
        self._is_meeting = False

    def brief(self, model: Any, config: Config, checkpoint: Path | None) -> None:
        self._model, self._group.cuts_stragglers, states = model, config.get("cut_stragglers", False), []
        if checkpoint is not None:
            with open_zip(checkpoint, None) as source:
                states = read_tree(source, f"{ENTRY}.json") if f"{ENTRY}.json" in source.entries else []
        self._group.share((config, saved(model), states))
        # The settings bring along the classes and functions that the checkpoint only names.
        env, algo = self._request.env, self._request.algo
        self._site.hand_out(RunRequest(config, env=env, algo=algo, objects=settings_of(model)))
        self._group.collect("ready")
        self._replica, self._is_meeting = Replica(model, self._group), True

    def begin(self, total: int) -> None:
        self.go_on()
        self._group.share(total)

    def meet(self) -> None:
        self._replica.align()
        reports: list[Any] = self._group.collect(None)[1:]
        for episodes, successes in reports:
            self._model.ep_info_buffer.extend(episodes)
            self._model.ep_success_buffer.extend(successes)
        self._is_meeting = True

    def pooled(self, row: dict[str, Any]) -> dict[str, Any]:
        rows, changes = self._ask(Command.SEND_LOG, lambda: self._group.collect(row)) or [], {}
        for name in dict.fromkeys(name for one in rows for name in one):
            values = [one[name] for one in rows if isinstance(one.get(name), Real) and np.isfinite(one[name])]
            if any(value != row.get(name) for value in values):
                combine = np.min if name.endswith("_min") else np.max if name.endswith("_max") else np.mean
                changes[name] = float(combine(values))
        return changes

    def states(self) -> dict[str, Any]:
        states = self._ask(Command.SEND_STATE, lambda: self._group.collect(None))
        return {ENTRY: states[1:]} if states else {}

    def go_on(self) -> None:
        self.check()
        self._is_meeting = False
        self._group.sum(np.array(int(Command.GO)))

    def check(self) -> None:
        self._watch.check()

    def dismiss(self, is_finished: bool) -> None:
        vars(self._model).pop("peers", None)
        if not self._is_meeting or self._watch.ending is not None:
            self._watch.announce(KeyboardInterrupt())
            return
        self._watch.close()  # or it would take their exits for deaths
        with contextlib.suppress(WorkerLost):  # all is saved
            self._ask(Command.LEAVE, lambda: self._group.share(is_finished))

    def _ask(self, command: Command, exchange: Callable[[], Any]) -> Any:
        """None outside a meeting. An exchange that is broken off ends the meeting."""
        if not self._is_meeting or self._watch.ending is not None:
            return None
        self._is_meeting = False
        self._group.sum(np.array(int(command)))
        answer = exchange()
        self._is_meeting = True
        return answer
