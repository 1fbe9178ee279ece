"""Tasks in which the agent must keep up with what an episode tells it."""

import numpy as np

from recall_rl.base.arguments import check_integer, check_number
from recall_rl.envs.puzzle import Puzzle, answer_reward


class Bandit(Puzzle):
    """Learning within an episode: one of the `arms` pays, and the agent sees only whether its last pull did."""

    _state_names = "arm", "missed", "outcome"

    def __init__(self, arms: int = 6, length: int = 20) -> None:
        super().__init__(check_integer("length", length, check_integer("arms", arms, 2)), 1, arms)
        self.best_score = 1 - (arms - 1) / 2 / length  # it tries half of the other arms first

    def best_action(self) -> int:
        return self.missed.index(False)

    def _begin(self) -> None:
        self.arm, self.missed, self.outcome = self._draw(self._choices), [False] * self._choices, 0

    def _play(self, action: int) -> float:
        self.missed[action], self.outcome = action != self.arm, 1 if action == self.arm else -1
        return (action == self.arm) / self.length

    def _show(self, observation: np.ndarray) -> None:
        observation[0] = self.outcome


class RuleSwitch(Puzzle):
    """A rule that changes: a card shows two different symbols of three, and a hidden rule says which to name.

    The agent sees whether it was right. After each step the rule changes with the probability `switch`.
    """

    _state_names = "rule", "last_rule", "card", "outcome"

    def __init__(self, length: int = 60, switch: float = 0.08) -> None:
        super().__init__(length, 7, 3)
        self.switch = check_number("switch", switch, 0, 0.5)
        self.best_score = (1 - 2 * switch) * (length - 1) / length  # the first answer is a guess

    def best_action(self) -> int:
        return self.card[self.last_rule]

    def _begin(self) -> None:
        self.rule, self.last_rule, self.outcome = self._draw(2), 0, 0
        self._deal()

    def _play(self, action: int) -> float:
        self.last_rule, self.outcome = self.rule, 1 if action == self.card[self.rule] else -1
        self.rule ^= self.np_random.random() < self.switch
        self._deal()
        return self.outcome / self.length

    def _deal(self) -> None:
        first, gap = divmod(self._draw(6), 2)
        self.card = [first, (first + 1 + gap) % 3]

    def _show(self, observation: np.ndarray) -> None:
        observation[self.card[0]], observation[3 + self.card[1]], observation[6] = 1, 1, self.outcome


class Beacon(Puzzle):
    """Very long episodes: now and then one of four lights flashes. At every step, name the last flash but one."""

    _state_names = "light", "latest", "earlier"
    LIGHTS = 4

    def __init__(self, length: int = 5000, rate: float = 0.1) -> None:
        super().__init__(length, self.LIGHTS, self.LIGHTS)
        self.rate = check_number("rate", rate, 0, 1)

    def best_action(self) -> int:
        return self.earlier

    def _begin(self) -> None:
        self.light, self.latest, self.earlier = -1, 0, 0

    def _play(self, action: int) -> float:
        reward = answer_reward(action == self.earlier, self.LIGHTS) / self.length
        self.light = self._draw(self.LIGHTS) if self.np_random.random() < self.rate else -1
        if self.light >= 0:
            self.earlier, self.latest = self.latest, self.light
        return reward

    def _show(self, observation: np.ndarray) -> None:
        if self.light >= 0:
            observation[self.light] = 1
