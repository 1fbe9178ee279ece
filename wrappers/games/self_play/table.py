"""One running game of two teams: whose move it is, and what each seat has seen and earned."""

import math
from copy import deepcopy
from typing import Any

import numpy as np

from recall_rl.base.arguments import unknown_name
from recall_rl.wrappers.games.game import Game, Seat, Turn
from recall_rl.wrappers.games.sides import Side
from recall_rl.wrappers.vector.conversion import copy_value

RESULTS = ("final_reward", "return")
_STATE = ("waiting", "left", "observations", "infos", "rewards", "returns", "moved", "memories")


class Table:
    """The dicts are by seat. Only the seats in `waiting` and `left` have an up-to-date observation and reward."""

    def __init__(self, game: Game) -> None:
        self._game, self.game, self.index = game, game.env, game.index
        self._clear()

    def _clear(self) -> None:
        self.waiting: list[Seat] = []  # the seats that must move now; none once the game is over
        self.left: dict[Seat, bool] = {}  # the seats that are out, and whether by truncation
        self.observations: dict[Seat, Any] = {}
        self.infos: dict[Seat, dict[str, Any]] = {}
        self.rewards: dict[Seat, float] = {}  # since the seat's last move
        self.returns: dict[Seat, float] = {}
        self.moved: dict[Seat, int] = {}  # how many times
        self.players: dict[Seat, Any] = {}  # for the seats that `choose_moves` plays
        self.memories: dict[Seat, np.ndarray] = {}  # those players' states

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        self._clear()
        self._take(self._game.reset(seed, options))

    def step(self, moves: dict[Seat, Any]) -> None:
        """`moves` has an action for each waiting seat."""
        for seat in moves:
            if seat in self.moved:  # what came before a seat's first move is credited to that move
                self.rewards[seat] = 0.0
            self.moved[seat] = self.moved.get(seat, 0) + 1
        self._take(self._game.step(moves))

    def score(self, team: Side, rival: Side, result: str) -> float | None:
        """For `team`, 1 is a win, 0.5 a draw and 0 a loss. None if the game was cut short."""
        if self.waiting or any(self.left.values()):
            return None
        rewards = self.returns if result == "return" else self.rewards
        ours, theirs = (sum(rewards.get(seat, 0) for seat in one.seats) / len(one.seats) for one in (team, rival))
        return 0.5 if math.isclose(ours, theirs, abs_tol=1e-9) else float(ours > theirs)

    def state_dict(self) -> dict[str, Any]:
        """For a game that has one of its own. The players are left to whoever seated them."""
        return self._game.state_dict() | deepcopy({name: getattr(self, name) for name in _STATE})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._game.load_state_dict(state)
        vars(self).update(deepcopy({name: state[name] for name in _STATE}))

    def _take(self, turn: Turn) -> None:
        observations, rewards, terminations, truncations, infos, staying = turn
        self.observations.update(observations)
        self.infos.update(dict.fromkeys(observations, {}) | dict(infos))  # noqa: RUF024
        for seat, amount in rewards.items():
            self.rewards[seat] = self.rewards.get(seat, 0.0) + amount
            self.returns[seat] = self.returns.get(seat, 0.0) + amount
        for seat in terminations if self._game.is_turn_based else self.waiting:
            if seat not in staying:
                self.left[seat] = bool(truncations.get(seat) and not terminations.get(seat))
                if staying:  # the game goes on, and may reuse its arrays
                    self.observations[seat] = copy_value(self.observations.get(seat))
        if self._game.is_turn_based:
            self.waiting = [self.game.agent_selection] if staying else []
        else:
            self.waiting = [seat for seat in staying if seat not in self.left]


def check_result(result: str) -> str:
    if result not in RESULTS:
        raise ValueError(unknown_name("result", result, RESULTS))
    return result
