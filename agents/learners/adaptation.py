"""Settings that follow the run. Each starts from the value that it was given, and none looks at the budget."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from recall_rl.agents.learners.horizon import Horizon


class Adaptation:
    """`settings.adaptive` names them. One that a user has changed since it was last chosen is left alone from then."""

    def __init__(self, settings: Any, n_envs: int) -> None:
        self.horizon = Horizon()
        self.first = {name: getattr(settings, name) for name in settings.adaptive}
        self.chosen, self.first_envs = dict(self.first), n_envs
        for name, value in self.first.items():
            if not isinstance(value, int | float | np.number):
                raise ValueError(f"adaptive names {name}, which must then be a number to start from, not {value!r:.60}")

    def free(self, settings: Any) -> list[str]:
        now = {name: getattr(settings, name) for name in settings.adaptive or ()}
        return [name for name, value in now.items() if value == self.chosen.get(name, value)]

    def choose(self, settings: Any, values: Mapping[str, float]) -> dict[str, Any]:
        """The settings to change, from values for all that can adapt."""
        self.chosen = {name: values[name] for name in self.free(settings)}
        return self.chosen | {"adaptive": list(self.chosen)}

    def state_dict(self) -> dict[str, Any]:
        own = {"first": self.first, "chosen": self.chosen, "first_envs": self.first_envs}
        return own | {"horizon": self.horizon.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.first, self.chosen, self.first_envs = dict(state["first"]), dict(state["chosen"]), state["first_envs"]
        self.horizon.load_state_dict(state["horizon"])
