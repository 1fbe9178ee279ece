"""What a run tells whoever watches it."""

import sys
import time
from datetime import timedelta

from rich.console import Console, Group
from rich.live import Live
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.text import Text

from recall_rl.runs.console.output import say

SECONDS_BETWEEN_LINES, SECONDS_BETWEEN_PLAY_LINES = 30, 2


class Reporter:
    """A terminal gets a bar. Anything else gets a line for each tenth of the run, and one every half minute."""

    def __init__(self, is_heard: bool = False) -> None:
        self.is_heard = is_heard
        self._live: Live | None = None
        self._play_began, self._play_wait = 0.0, SECONDS_BETWEEN_PLAY_LINES

    def say(self, *lines: str) -> None:
        if self.is_heard:
            say(*lines)

    def begin(self, steps: int, total: int) -> None:
        """Learning starts, with `steps` behind it."""
        self._total, self._shown, self._shown_at = total, steps, time.monotonic()
        if self.is_heard and sys.stdout.isatty() and not (console := Console()).is_dumb_terminal:
            columns = BarColumn(bar_width=None), TaskProgressColumn(), TextColumn("{task.description}")
            self._bar = Progress(*columns, console=console, expand=True)
            self._task = self._bar.add_task("", total=total, completed=steps)
            self._live = Live(self._bar, console=console, refresh_per_second=4)
            self._live.start(refresh=True)

    def show(self, steps: int, speed: float | None, results: str) -> None:
        """Called up to ten times a second. `speed` is in steps per second."""
        total, now = self._total, time.monotonic()
        steps = min(steps, total)  # the last rollout is completed
        pace = f"{steps:,}/{total:,} steps"
        if speed:
            pace += f" | {speed:,.0f} steps/s | {timedelta(seconds=round((total - steps) / speed))} left"
        if self._live is not None:
            self._bar.update(self._task, completed=steps, description=pace)
            self._live.update(Group(self._bar, Text(results)))
        elif 10 * steps // total > 10 * self._shown // total or now - self._shown_at > SECONDS_BETWEEN_LINES:
            self._shown, self._shown_at = steps, now
            self.say(f"{pace} | {results}")

    def end(self) -> None:
        if self._live is not None:
            self._live.stop()

    def show_play(self, episodes: int, total: int) -> None:
        """Called at each step of the scoring. It speaks soon at first, and then more and more rarely."""
        now = time.monotonic()
        self._play_began = self._play_began or now
        if now - self._play_began > self._play_wait:
            self._play_wait += min(self._play_wait, SECONDS_BETWEEN_LINES)
            self.say(f"Scoring: {episodes}/{total} episodes in {now - self._play_began:.0f} s")
