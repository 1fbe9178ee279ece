"""Say at the start when PPO is the wrong learner for the steps that there are. It changes nothing in the run."""

import logging
import statistics
import time
from collections.abc import Callable

FEW_STEPS = 100_000  # up to here, the predictive learner learns more than PPO
# That learner adds up to 3 ms to a step. In a slower env than this, its 100,000 steps end sooner than PPO's 500,000.
SLOW_STEP_SECONDS = 7.5e-4
TIMED_SECONDS, FEWEST_TIMED, MOST_TIMED = 1.0, 3, 200
_LOG = logging.getLogger("recall_rl")


class LearnerAdvice:
    """It speaks once at most, by default to the logger "recall_rl".

    :param remedy: What the user would type to change the learner.
    """

    def __init__(self, remedy: str, say: Callable[[str], None] = _LOG.warning) -> None:
        self._remedy, self._say, self._has_spoken = remedy, say, False
        self.usual_steps = FEW_STEPS  # PPO's budget
        self._began = self._latest = 0.0
        self._step_seconds: list[float] | None = []  # None once they have been judged

    def note_budget(self, steps: float) -> None:
        if 0 < steps < FEW_STEPS:
            self._advise(f"{steps:,.0f} steps are few for PPO, which usually gets {self.usual_steps:,}.")

    def note_step(self, size: int) -> None:
        """After each step of `size` envs side by side. The median leaves out updates, resets and compiling."""
        if (timed := self._step_seconds) is None:
            return
        before, self._latest = self._latest, time.monotonic()
        self._began = self._began or self._latest
        if before and size:
            timed.append((self._latest - before) / size)
        if len(timed) >= (FEWEST_TIMED if self._latest - self._began > TIMED_SECONDS else MOST_TIMED):
            self._step_seconds, seconds = None, statistics.median(timed)
            if seconds > SLOW_STEP_SECONDS:
                pace = f"{1 / seconds:,.{int(seconds > 0.1)}f} steps a second"
                wait = f"{self.usual_steps * seconds / 60:,.0f} minutes"
                self._advise(f"This env gives about {pace}, so PPO's usual {self.usual_steps:,} would take {wait}.")

    def _advise(self, cause: str) -> None:
        if not self._has_spoken:
            self._has_spoken = True
            self._say(
                f"{cause} Up to about {FEW_STEPS:,} steps the predictive learner does better, at 1 to 3 ms a step: "
                f"{self._remedy}"
            )
