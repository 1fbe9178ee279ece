"""The members of PettingZoo games as one VecEnv, for one policy to play them all."""

import math
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from recall_rl.base.arguments import check_flag, check_integer
from recall_rl.wrappers.curriculum.attributes import Attributes
from recall_rl.wrappers.games.members import MemberVecEnv
from recall_rl.wrappers.games.self_play.table import RESET, STEP, checked, open_games, reward_of
from recall_rl.wrappers.games.self_play.teams import Side
from recall_rl.wrappers.vector.privileged import LARGEST_STATE, flat_state

# A game may go on for this many steps, over any number of episodes, with no member to act.
MOST_IDLE_STEPS = 10_000


class Team(MemberVecEnv):
    """One policy plays every member of a cooperative game, each with a memory of its own.

    Each possible member of each game is a row, so `num_envs` is `n_envs` times their number, game 0's first.

    :param make_game: Returns a new PettingZoo game, parallel or turn-based.
    :param n_envs: How many games run side by side.
    :param credit_after_death: A member that has terminated goes on earning the mean reward of the living.
    """

    def __init__(self, make_game: Callable[[], Any], n_envs: int = 16, *, credit_after_death: bool = True) -> None:
        self.games = open_games(make_game, check_integer("n_envs", n_envs, 1))
        first = self.games[0]
        self._seats = list(first.possible_agents)
        if not self._seats:
            raise ValueError("The game's possible_agents is empty")
        name = getattr(first, "metadata", {}).get("name")
        side = Side(name or type(first).__name__, self._seats, first)
        self.spec = SimpleNamespace(id=name)  # presets are found by it
        self._players = [_Turns(game) if hasattr(game, "agent_iter") else game for game in self.games]
        self._attributes = [Attributes(game) for game in self.games]
        size = len(self._seats)
        self._rows = [{seat: game * size + i for i, seat in enumerate(self._seats)} for game in range(n_envs)]
        self._asked: list[list[Any]] = [[] for _ in self.games]  # the seats that move next
        super().__init__(n_envs * size, side, check_flag("credit_after_death", credit_after_death))
        self._teams = np.arange(self.num_envs) // size
        self._players[0].reset()
        width = len(state) if (state := flat_state(first)) is not None else 0
        self._final_states = np.zeros((n_envs, width), np.float32) if 0 < width <= LARGEST_STATE else None
        self.privileged_size = self._pooled_size() if self._final_states is None else width + size

    def privileged(self, final: bool = False) -> np.ndarray:
        """The game's `state()` and which member the row is, or without a `state()` the teammates' observations."""
        if self._final_states is None:
            return super().privileged(final)
        size = len(self._seats)
        states = self._final_states if final else np.array([flat_state(game) for game in self.games])
        return np.hstack([states.repeat(size, axis=0), np.tile(np.eye(size, dtype=np.float32), (len(states), 1))])

    def set_parameters(self, samplers: Mapping[str, Any]) -> None:
        for attributes in self._attributes:
            attributes.choose(samplers)

    def close(self) -> None:
        for game in self.games:
            game.close()

    def get_images(self) -> list[Any]:
        return [game.render() for game in self.games]

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        games = self._games_of(indices)
        if attr_name == "spec":
            return [self.spec] * len(games)
        return [getattr(game, attr_name, *[None] if attr_name == "render_mode" else []) for game in games]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        for game in self._games_of(indices):
            setattr(getattr(game, "unwrapped", game), attr_name, value)

    def env_method(self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list:
        """Calls each game once, and gives the result to each of its rows."""
        if method_name == "action_masks":  # as sb3-contrib asks for them
            return list(self.action_masks()[list(self._get_indices(indices))])
        games = self._games_of(indices)
        distinct = {id(game): game for game in games}
        results = {key: getattr(game, method_name)(*method_args, **kwargs) for key, game in distinct.items()}
        return [results[id(game)] for game in games]

    def _games_of(self, indices: VecEnvIndices) -> list[Any]:
        return [self.games[row // len(self._seats)] for row in self._get_indices(indices)]

    def _start(self) -> None:
        for index in range(len(self.games)):
            first = index * len(self._seats)
            self._reset_game(index, self._seeds[first], self._options[first])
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

    def _reset_game(self, index: int, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        self._attributes[index].draw(seed)
        game = self._players[index]
        observations, infos = checked("reset", game.reset(seed=seed, **{"options": options} if options else {}), RESET)
        self._ask_seats(index, [seat for seat in game.agents if seat in observations], observations, infos)

    def _step_game(self, index: int, moves: dict[Any, Any]) -> None:
        game, rows = self._players[index], self._rows[index]
        observations, rewards, terminations, truncations, infos = checked("step", game.step(moves), STEP)
        living = [seat for seat, row in rows.items() if self._is_alive(row)]
        self._share(index, living, {seat: reward_of(reward, index, seat) for seat, reward in rewards.items()})
        staying = [seat for seat in game.agents if not (terminations.get(seat) or truncations.get(seat))]
        survivor = None
        for seat in living:
            is_cut = bool(truncations.get(seat)) and not terminations.get(seat)
            if is_cut or terminations.get(seat) or not staying:
                # One that sat this step out shares the ending of the others.
                is_cut |= seat not in terminations and any(truncations.values()) and not any(terminations.values())
                self._leave(rows[seat], observations.get(seat), infos.get(seat, {}), is_cut)
                survivor = rows[seat] if is_cut else survivor
        if not staying:
            self._disband(rows.values(), survivor)
        else:
            self._ask_seats(index, [seat for seat in staying if seat in observations], observations, infos)
        first = index * len(rows)
        if self._final_states is not None and self._truncated[first : first + len(rows)].any():
            self._final_states[index] = flat_state(self.games[index])
        if not staying:
            self._reset_game(index)

    def _share(self, index: int, living: list[Any], rewards: dict[Any, float]) -> None:
        """A member that the game does not name, being dead or not at its turn, gets the mean of the living."""
        paid = [rewards[seat] for seat in living if seat in rewards]
        mean = math.fsum(paid) / max(len(paid), 1)
        for seat, row in self._rows[index].items():
            if row in self._dead:
                self._credit(row, rewards.get(seat) or mean)
            elif seat in living:
                self._pay(row, rewards.get(seat, 0.0), mean if self._credits_the_dead and seat not in rewards else 0.0)

    def _ask_seats(self, index: int, seats: list[Any], observations: Any, infos: Any) -> None:
        self._asked[index], rows = seats, self._rows[index]
        for seat in seats:
            if seat not in rows:
                raise ValueError(f"Game {index} has an agent {seat!r} that is not among its possible_agents")
            self._ask(rows[seat], observations[seat], infos.get(seat, {}))

    def _cut_short(self, was_active: np.ndarray) -> None:
        if self._final_states is not None:
            self._final_states = np.array([flat_state(game) for game in self.games])
        super()._cut_short(was_active)


class _Turns:
    """A turn-based game as a parallel one that shows an observation only to the agent at its turn."""

    def __init__(self, game: Any) -> None:
        self._game = game

    @property
    def agents(self) -> list[Any]:
        return self._game.agents

    def reset(self, **options: Any) -> tuple[dict[Any, Any], dict[Any, Any]]:
        self._game.reset(**options)
        observations, *_, infos = self._outcome({})
        return observations, infos

    def step(self, moves: dict[Any, Any]) -> tuple[dict[Any, Any], ...]:
        self._game.step(moves[self._game.agent_selection])
        return self._outcome(dict(self._game.rewards))

    def _outcome(self, rewards: dict[Any, Any]) -> tuple[dict[Any, Any], ...]:
        game, observations = self._game, {}
        terminations, truncations, infos = dict(game.terminations), dict(game.truncations), dict(game.infos)
        for seat in game.agents:
            if terminations[seat] or truncations[seat]:
                observations[seat] = game.observe(seat)
        while game.agents and game.agent_selection in observations:
            game.step(None)
        if game.agents:
            observations[game.agent_selection] = game.observe(game.agent_selection)
        return observations, rewards, terminations, truncations, infos
