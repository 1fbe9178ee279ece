"""The other workers of a run, as the one that keeps its folder sees them."""

from pathlib import Path
from typing import Any

from recall_rl.config.layers import Config


class OtherWorkers:
    """This one has nobody in it. `recall_rl.workers.leader` has the other."""

    def brief(self, model: Any, config: Config, checkpoint: Path | None) -> None:
        """Have them build the same model, which came from `checkpoint` if the run is resumed."""

    def begin(self, total: int) -> None:
        """The folder is this run's, and learning starts."""

    def meet(self) -> None:
        """Between rollouts, and after the last: wait for all, and take in their episodes."""

    def pooled(self, row: dict[str, Any]) -> dict[str, Any]:
        """In a meeting, the columns of the log that change when theirs are counted too."""
        return {}

    def states(self) -> dict[str, Any]:
        """In a meeting, what a checkpoint must hold for them to resume exactly."""
        return {}

    def go_on(self) -> None:
        """End the meeting."""

    def check(self) -> None:
        """Raises if one of them is lost."""

    def dismiss(self, is_finished: bool) -> None:
        """Learning is over."""
