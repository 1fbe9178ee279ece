"""Worker 0's side of a run."""

import contextlib
import warnings
from collections.abc import Callable
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from recall_rl.config.layers import Config
from recall_rl.runs.other_workers import OtherWorkers
from recall_rl.workers.follower import Briefing, Request
from recall_rl.workers.group import Group
from recall_rl.workers.replica import (
    ENTRY,
    Replica,
    SharedNormalizer,
    fingerprints,
    module_states,
    share_lessons,
    stored_states,
)
from recall_rl.workers.watch import Watch, WorkerLost


class Leader(OtherWorkers):
    """Outside a meeting the others are busy or gone, so the log and a checkpoint then hold this worker's part alone."""

    def __init__(self, group: Group, watch: Watch, recipe: bytes | None) -> None:
        self._group, self._watch, self._recipe = group, watch, recipe
        self._is_meeting = False

    def brief(self, model: Any, config: Config, checkpoint: Path | None) -> None:
        self._model, self._normalizer = model, SharedNormalizer(model, self._group)
        self._group.cuts_stragglers = config.get("cut_stragglers", False)
        replica = Replica.of(model, [] if checkpoint is None else stored_states(checkpoint))
        self._group.share(Briefing(config, replica, self._recipe))
        self._group.collect("ready")
        model.peers, self._is_meeting = self._group, True

    def begin(self, total: int) -> None:
        self.go_on()
        self._group.share(total)

    def meet(self) -> None:
        model = self._model
        self._normalizer.pool()
        share_lessons(model, self._group)
        reports: list[Any] = self._group.collect(None)[1:]
        own = fingerprints(model)
        for episodes, successes, _ in reports:
            model.ep_info_buffer.extend(episodes)
            model.ep_success_buffer.extend(successes)
        self._is_meeting = True
        if differing := {report[2] for report in reports} - {own}:
            # Buffers differ where a user's network keeps statistics of its own, as batch normalisation does.
            if any(weights != own[0] for weights, _ in differing):
                warnings.warn(
                    "The workers' weights have drifted apart, so worker 0's replace the others'. The cause may be "
                    "different kinds of CPU, or a callback that changes the model: it runs on worker 0 alone.",
                    stacklevel=1,
                )
            self._ask(Request.TAKE_MODULES, lambda: self._group.share(module_states(model)))

    def pooled(self, row: dict[str, Any]) -> dict[str, Any]:
        rows, changes = self._ask(Request.SEND_LOG, lambda: self._group.collect(row)) or [], {}
        for name in dict.fromkeys(name for one in rows for name in one):
            values = [one[name] for one in rows if isinstance(one.get(name), Real) and np.isfinite(one[name])]
            if any(value != row.get(name) for value in values):
                combine = np.min if name.endswith("_min") else np.max if name.endswith("_max") else np.mean
                changes[name] = float(combine(values))
        return changes

    def states(self) -> dict[str, Any]:
        states = self._ask(Request.SEND_STATE, lambda: self._group.collect(None))
        return {ENTRY: states[1:]} if states else {}

    def go_on(self) -> None:
        self.check()
        self._is_meeting = False
        self._group.sum(np.array(int(Request.GO)))

    def check(self) -> None:
        self._watch.check()

    def dismiss(self, is_finished: bool) -> None:
        vars(self._model).pop("peers", None)
        if not self._is_meeting or self._watch.ending is not None:
            self._watch.announce(KeyboardInterrupt())
            return
        self._watch.close()  # or it would take their exits for deaths
        with contextlib.suppress(WorkerLost):  # all is saved
            self._ask(Request.LEAVE, lambda: self._group.share(is_finished))

    def _ask(self, request: Request, exchange: Callable[[], Any]) -> Any:
        """None outside a meeting. An exchange that is broken off ends the meeting."""
        if not self._is_meeting or self._watch.ending is not None:
            return None
        self._is_meeting = False
        self._group.sum(np.array(int(request)))
        answer = exchange()
        self._is_meeting = True
        return answer
