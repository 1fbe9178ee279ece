"""How much a member of a team learns from what the others are paid."""

from collections.abc import Collection, Mapping
from typing import Any


class Sharing:
    """Measures how far a game's rewards are shared, from how alike they are among the members that one step pays.

    Where they are shared and members die, all learn from the team's total, the dead included. A death then costs
    what that member would have earned, and is worth what it gains the others. Where rewards are private, the others'
    are only noise, so each member learns from its own.
    """

    def __init__(self) -> None:
        self.has_deaths = False  # whether a member has ever died while its team played on
        self.pays_mean = False  # a model from a file with no such module goes on as with credit_after_death=True
        # Of all rewards: their number, sum and sum of squares. Within steps: the degrees of freedom and squared errors.
        self._count = self._sum = self._squares = self._freedom = self._errors = 0.0

    @property
    def weight(self) -> float:
        """Of another member's reward. It falls from 1 to 0, where half of all variance lies between the members."""
        if self._errors <= 0:
            return 1.0
        variance = self._squares / self._count - (self._sum / self._count) ** 2
        return max(0.0, 1 - 2 * self._errors / self._freedom / variance) if variance > 0 else 0.0

    def add(self, rewards: Collection[float]) -> None:
        """Those of one step of one game."""
        if count := len(rewards):
            total, squares = sum(rewards), sum([reward * reward for reward in rewards])
            self._count, self._sum, self._squares = self._count + count, self._sum + total, self._squares + squares
            self._freedom += count - 1
            if min(rewards) < max(rewards):
                self._errors += squares - total * total / count

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update({name: state[name] for name in vars(self).keys() & state.keys()})
