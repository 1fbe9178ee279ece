"""A run's progress: a bar in a terminal, and plain lines anywhere else."""

import sys
import time
from datetime import timedelta

from rich.console import Console, Group
from rich.live import Live
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.text import Text

from recall_rl.cli.output import number, say
from recall_rl.runs.reports import Reporter, Returns

SECONDS_BETWEEN_LINES = 30


def reporter() -> Reporter:
    console = Console()
    return Bar(console) if sys.stdout.isatty() and not console.is_dumb_terminal else Lines()


class Lines(Reporter):
    """One line for each tenth of the run, and at least one every half minute."""

    def say(self, text: str) -> None:
        say(text)

    def begin(self, steps: int, total: int) -> None:
        self._total, self._shown, self._shown_at = total, steps, time.monotonic()
        # Speed is measured from the first step on, so that it leaves out the compiling.
        self._first_steps, self._first_at = steps, self._shown_at
        self._is_warm = False

    def show(self, steps: int, returns: Returns | None) -> None:
        now, pace = time.monotonic(), self._pace(steps)
        is_due = 10 * steps // self._total > 10 * self._shown // self._total and self._shown < self._total
        if is_due or now - self._shown_at > SECONDS_BETWEEN_LINES:
            self._shown, self._shown_at = steps, now
            say(f"{pace} | {_returns_text(returns)}")

    def _pace(self, steps: int) -> str:
        now, text = time.monotonic(), f"{steps:,}/{self._total:,} steps"
        if steps == self._first_steps or now == self._first_at:
            return text
        speed = (steps - self._first_steps) / (now - self._first_at)
        if not self._is_warm:
            self._is_warm, self._first_steps, self._first_at = True, steps, now
        return f"{text} | {speed:,.0f} steps/s | {timedelta(seconds=round(max(0, self._total - steps) / speed))} left"


class Bar(Lines):
    def __init__(self, console: Console) -> None:
        self._console = console

    def begin(self, steps: int, total: int) -> None:
        super().begin(steps, total)
        columns = BarColumn(bar_width=None), TaskProgressColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=self._console, expand=True)
        self._task = self._bar.add_task("", total=total, completed=steps)
        self._live = Live(console=self._console, refresh_per_second=4)
        self.show(steps, None)
        self._live.start(refresh=True)

    def show(self, steps: int, returns: Returns | None) -> None:
        self._bar.update(self._task, completed=steps, description=self._pace(steps))
        self._live.update(Group(self._bar, Text(_returns_text(returns))))

    def end(self) -> None:
        self._live.stop()


def _returns_text(returns: Returns | None) -> str:
    if returns is None:
        return "no episode has ended yet"
    low, mean, high = map(number, returns[1:])
    return f"return of the last {returns.episodes} episodes: min {low}, mean {mean}, max {high}"
