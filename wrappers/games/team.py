"""The members of PettingZoo games as one VecEnv, for one policy to play them all."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, Literal

import numpy as np

from recall_rl.wrappers.games.credit import Sharing
from recall_rl.wrappers.games.game import GamesVecEnv, MakeGame, Seat, Turn
from recall_rl.wrappers.games.members import MemberVecEnv
from recall_rl.wrappers.games.sides import Side
from recall_rl.wrappers.vector.privileged import LARGEST_STATE, flat_state

# A game may go on for this many steps, over any number of episodes, with no member to act.
MOST_IDLE_STEPS = 10_000


class Team(GamesVecEnv, MemberVecEnv):
    """One policy plays every member of a cooperative game, each with a memory of its own.

    Each possible member of each game is a row, so `num_envs` is `n_envs` times their number, game 0's first.

    :param make_game: Returns a new PettingZoo game, parallel or turn-based.
    :param n_envs: How many games run side by side.
    :param credit_after_death: With "auto", members that die go on learning from their team as far as its rewards are
        shared. With True they earn the mean reward of the living, and with False nothing.
    """

    def __init__(
        self, make_game: MakeGame, n_envs: int = 16, *, credit_after_death: bool | Literal["auto"] = "auto"
    ) -> None:
        if not isinstance(credit_after_death, bool | np.bool_) and credit_after_death != "auto":
            raise ValueError(f"credit_after_death must be 'auto', True or False, not {credit_after_death!r:.80}")
        self.credit_after_death, self._sharing = credit_after_death, Sharing()
        self._open(make_game, n_envs, pays_at_once=True)
        first = self.games[0]
        self._seats = list(first.possible_agents)
        if not self._seats:
            raise ValueError("The game's possible_agents is empty")
        side = Side(self.spec.id or type(first).__name__, self._seats, first)
        size = len(self._seats)
        self._rows = [{seat: game * size + i for i, seat in enumerate(self._seats)} for game in range(n_envs)]
        self._asked: list[list[Seat]] = [[] for _ in self.games]  # the seats that move next
        super().__init__(n_envs * size, side)
        self._teams = np.arange(self.num_envs) // size
        self._games[0].reset()
        width = len(state) if (state := flat_state(first)) is not None else 0
        self._final_states = np.zeros((n_envs, width), np.float32) if 0 < width <= LARGEST_STATE else None
        self.privileged_size = self._pooled_size() if self._final_states is None else width + size

    def get_modules(self) -> dict[str, Any]:
        return {"Module:Team": self._sharing}

    def state_dict(self) -> dict[str, Any] | None:
        """The running games and their members. None unless the games have a `state_dict` too."""
        if not (self._is_running and self._has_state()):
            return None
        games = [game.state_dict() for game in self._games]
        return {"games": games, "asked": deepcopy(self._asked), "members": self._members_state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for game, part in zip(self._games, state["games"], strict=True):
            game.load_state_dict(part)
        self._asked = deepcopy(state["asked"])
        self._load_members_state(state["members"])

    def _privileged(self, final: bool) -> np.ndarray:
        """The game's `state()` and which member the row is, or without a `state()` the teammates' observations."""
        if self._final_states is None:
            return super()._privileged(final)
        size = len(self._seats)
        states = self._final_states if final else np.array([flat_state(game) for game in self.games])
        return np.hstack([states.repeat(size, axis=0), np.tile(np.eye(size, dtype=np.float32), (len(states), 1))])

    def _start(self) -> None:
        for index in range(len(self.games)):
            first = index * len(self._seats)
            self._ask_seats(index, self._games[index].reset(self._seeds[first], self._options[first]))
            self._wait_for_a_turn(index)

    def _play(self, actions: Any) -> None:
        for index, rows in enumerate(self._rows):
            try:
                self._step_game(index, {seat: actions[rows[seat]] for seat in self._asked[index]})
                self._wait_for_a_turn(index)
            except Exception as error:
                error.add_note(f"Raised by a step of game {index}.")
                raise

    def _wait_for_a_turn(self, index: int) -> None:
        for _ in range(MOST_IDLE_STEPS):
            if self._asked[index]:
                return
            self._step_game(index, {})
        raise RuntimeError(f"Game {index} went on for {MOST_IDLE_STEPS:,} steps with no member to act")

    def _step_game(self, index: int, moves: dict[Seat, Any]) -> None:
        rows, turn = self._rows[index], self._games[index].step(moves)
        observations, rewards, terminations, truncations, infos, staying = turn
        living = [seat for seat, row in rows.items() if self._is_alive(row)]
        leaving = [seat for seat in living if not staying or terminations.get(seat) or truncations.get(seat)]
        if staying and any(map(terminations.get, leaving)):
            self._sharing.has_deaths = True
        is_credited, survivor = self._share(rows, living, rewards), None
        for seat in leaving:
            is_cut = bool(truncations.get(seat)) and not terminations.get(seat)
            # One that sat this step out shares the ending of the others.
            is_cut |= seat not in terminations and any(truncations.values()) and not any(terminations.values())
            self._leave(rows[seat], observations.get(seat), infos.get(seat, {}), is_cut, is_credited)
            survivor = rows[seat] if is_cut else survivor
        if staying:
            self._ask_seats(index, turn)
        else:
            self._disband(rows.values(), survivor)
        first = index * len(rows)
        if self._final_states is not None and self._truncated[first : first + len(rows)].any():
            self._final_states[index] = flat_state(self.games[index])
        if not staying:
            self._ask_seats(index, self._games[index].reset())

    def _share(self, rows: dict[Seat, int], living: list[Seat], rewards: dict[Seat, float]) -> bool:
        """Pay the living and credit the dead. Returns whether one that dies now is to be credited."""
        sharing, paid = self._sharing, [rewards[seat] for seat in living if seat in rewards]
        is_measured = self.credit_after_death == "auto" and not sharing.pays_mean
        if is_measured:
            sharing.add(paid)
        weight = sharing.weight if is_measured else float(bool(self.credit_after_death))
        # For a member that the game does not name, being dead or not at its turn.
        mean = weight * sum(paid) / max(len(paid), 1)
        total = sum(rewards.values()) if is_measured and sharing.has_deaths else None
        for seat, row in rows.items():
            own, is_dead = rewards.get(seat, 0.0), row in self._dead
            if total is not None:  # scaled so that a whole team with one reward learns from just that
                learned = (own + weight * (total - own)) / (1 + weight * (len(rows) - 1))
            else:
                learned = own or (mean if is_dead or seat not in rewards else 0.0)
            if is_dead:
                self._credit(row, learned)
            elif seat in living:
                self._pay(row, own, learned - own)
        return weight > 0

    def _ask_seats(self, index: int, turn: Turn) -> None:
        rows = self._rows[index]
        self._asked[index] = [seat for seat in turn.staying if seat in turn.observations]
        for seat in self._asked[index]:
            if seat not in rows:
                raise ValueError(f"Game {index} has an agent {seat!r} that is not among its possible_agents")
            self._ask(rows[seat], turn.observations[seat], turn.infos.get(seat, {}))

    def _cut_short(self, was_active: np.ndarray) -> None:
        if self._final_states is not None:
            self._final_states = np.array([flat_state(game) for game in self.games])
        super()._cut_short(was_active)
