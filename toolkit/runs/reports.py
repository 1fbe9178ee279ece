"""What a run tells whoever watches it."""

from typing import Any, NamedTuple

RECENT_EPISODES = 40


class Returns(NamedTuple):
    """Of the latest training episodes."""

    episodes: int
    low: float
    mean: float
    high: float


def recent_returns(model: Any) -> Returns | None:
    returns = [float(episode["r"]) for episode in model.ep_info_buffer or ()][-RECENT_EPISODES:]
    return Returns(len(returns), min(returns), sum(returns) / len(returns), max(returns)) if returns else None


class Reporter:
    """This one says nothing."""

    def say(self, text: str) -> None:
        """A line that stays."""

    def begin(self, steps: int, total: int) -> None:
        """Learning starts, with `steps` behind it."""

    def show(self, steps: int, returns: Returns | None) -> None:
        """Called up to ten times a second."""

    def end(self) -> None:
        """Learning has stopped, for whatever reason."""
