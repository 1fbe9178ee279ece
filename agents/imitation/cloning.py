"""The settings of behavioural cloning beside an algorithm."""

from typing import Any

from recall_rl.base.arguments import check_finite, check_integer
from recall_rl.episodes.demos.read import Demos, as_buffer
from recall_rl.wrappers.rewards.provider import Configurable


class Cloning(Configurable):
    """For each of the algorithm's gradient steps, the actor takes one towards the demonstrated actions.

    :param demos: An EpisodeBuffer, or a path that `read_demos` takes.
    :param strength: Cloning's learning rate, as a multiple of the algorithm's.
    :param steps: The env steps over which it fades to nothing. With 0 it never fades.
    """

    def __init__(self, demos: Demos, strength: float = 1.0, steps: int = 0) -> None:
        self.strength = check_finite("strength", strength, 0)
        self.steps = check_integer("steps", steps, 0)
        self.demos = as_buffer(demos)
        self._initial = {"strength": self.strength, "steps": self.steps}

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        return config | {"demos": self.demos} if "demos" in config else config

    def share(self, num_timesteps: int) -> float:
        """Of the algorithm's learning rate."""
        return self.strength * (max(0.0, 1 - num_timesteps / self.steps) if self.steps else 1)
