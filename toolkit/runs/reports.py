"""What a run tells whoever watches it."""

from typing import Any, NamedTuple

RECENT_EPISODES = 40


class Returns(NamedTuple):
    """Of the latest training episodes."""

    episodes: int
    low: float
    mean: float
    high: float


class Status(NamedTuple):
    steps: int
    speed: float | None = None  # steps per second, once the compiling is over
    returns: Returns | None = None
    step_reward: float | None = None
    cloning_loss: float | None = None


def recent_returns(model: Any) -> Returns | None:
    returns = [float(episode["r"]) for episode in model.ep_info_buffer or ()][-RECENT_EPISODES:]
    return Returns(len(returns), min(returns), sum(returns) / len(returns), max(returns)) if returns else None


def number(value: float) -> str:
    if 0 < abs(value) < 0.0005:
        return f"{value:.3g}"
    return f"{value:,.3f}" if abs(value) < 100 else f"{value:,.1f}"


class Reporter:
    """This one says nothing."""

    is_heard = False  # whether it is worth measuring what is only for saying

    def say(self, text: str) -> None:
        """A line that stays."""

    def begin(self, steps: int, total: int) -> None:
        """Learning starts, with `steps` behind it."""

    def show(self, status: Status) -> None:
        """Called up to ten times a second."""

    def end(self) -> None:
        """Learning has stopped, for whatever reason."""

    def show_play(self, episodes: int, total: int) -> None:
        """Called at each step of the scoring."""
