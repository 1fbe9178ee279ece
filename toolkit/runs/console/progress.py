"""A run's progress: a bar in a terminal, and plain lines anywhere else."""

import sys
import time
from datetime import timedelta

from rich.console import Console, Group
from rich.live import Live
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.text import Text

from recall_rl.runs.console.output import say
from recall_rl.runs.reports import Reporter, Status, number

SECONDS_BETWEEN_LINES, SECONDS_BETWEEN_PLAY_LINES = 30, 2


def reporter() -> Reporter:
    console = Console()
    return Bar(console) if sys.stdout.isatty() and not console.is_dumb_terminal else Lines()


class Lines(Reporter):
    """One line for each tenth of the run, and at least one every half minute."""

    is_heard = True
    _play_began: float | None = None
    _play_wait: float = SECONDS_BETWEEN_PLAY_LINES

    def say(self, text: str) -> None:
        say(text)

    def begin(self, steps: int, total: int) -> None:
        self._total, self._shown, self._shown_at = total, steps, time.monotonic()

    def show(self, status: Status) -> None:
        now = time.monotonic()
        is_due = 10 * status.steps // self._total > 10 * self._shown // self._total and self._shown < self._total
        if is_due or now - self._shown_at > SECONDS_BETWEEN_LINES:
            self._shown, self._shown_at = status.steps, now
            say(f"{self._pace(status)} | {_results(status)}")

    def show_play(self, episodes: int, total: int) -> None:
        """Soon at first, and then more and more rarely."""
        now = time.monotonic()
        self._play_began = self._play_began or now
        if now - self._play_began > self._play_wait:
            self._play_wait += min(self._play_wait, SECONDS_BETWEEN_LINES)
            self.say(f"Scoring: {episodes}/{total} episodes in {now - self._play_began:.0f} s")

    def _pace(self, status: Status) -> str:
        steps = min(status.steps, self._total)  # the last rollout is completed
        text = f"{steps:,}/{self._total:,} steps"
        if not status.speed:
            return text
        left = timedelta(seconds=round((self._total - steps) / status.speed))
        return f"{text} | {status.speed:,.0f} steps/s | {left} left"


class Bar(Lines):
    def __init__(self, console: Console) -> None:
        self._console = console
        self._live = Live(console=console, refresh_per_second=4)

    def begin(self, steps: int, total: int) -> None:
        super().begin(steps, total)
        columns = BarColumn(bar_width=None), TaskProgressColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=self._console, expand=True)
        self._task = self._bar.add_task("", total=total)
        self.show(Status(steps))
        self._live.start(refresh=True)

    def show(self, status: Status) -> None:
        self._bar.update(self._task, completed=min(status.steps, self._total), description=self._pace(status))
        self._live.update(Group(self._bar, Text(_results(status))))

    def end(self) -> None:
        self._live.stop()


def _results(status: Status) -> str:
    if status.returns is not None:
        low, mean, high = map(number, status.returns[1:])
        text = f"return of the last {status.returns.episodes} episodes: min {low}, mean {mean}, max {high}"
    else:
        text = "no episode has ended yet"
        text += "" if status.step_reward is None else f"; reward per step {number(status.step_reward)}"
    return text + ("" if status.cloning_loss is None else f" | cloning loss {number(status.cloning_loss)}")
