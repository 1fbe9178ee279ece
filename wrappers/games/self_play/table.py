"""One running game, the same to its users whether it is parallel or turn-based."""

import math
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from recall_rl.base.arguments import unknown_name
from recall_rl.wrappers.curriculum.attributes import Attributes
from recall_rl.wrappers.games.self_play.teams import Side

RESULTS = ("final_reward", "return")
_STATE = ("waiting", "left", "observations", "infos", "rewards", "returns", "moved", "memories")
RESET, STEP = ("observations", "infos"), ("observations", "rewards", "terminations", "truncations", "infos")


class Table:
    """The dicts are by seat. Only the seats in `waiting` and `left` have an up-to-date observation and reward."""

    def __init__(self, game: Any, index: int) -> None:
        self.game, self.index, self.is_turn_based = game, index, hasattr(game, "agent_iter")
        self.attributes = Attributes(game)
        self._clear()

    def _clear(self) -> None:
        self.waiting: list[Any] = []  # the seats that must move now; none once the game is over
        self.left: dict[Any, bool] = {}  # the seats that are out, and whether by truncation
        self.observations: dict[Any, Any] = {}
        self.infos: dict[Any, dict[str, Any]] = {}
        self.rewards: dict[Any, float] = {}  # since the seat's last move
        self.returns: dict[Any, float] = {}
        self.moved: dict[Any, int] = {}  # how many times
        self.players: dict[Any, Any] = {}  # for the seats that `choose_moves` plays
        self.memories: dict[Any, np.ndarray] = {}  # those players' states

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        self._clear()
        self.attributes.draw(seed)
        outcome = self.game.reset(seed=seed, **{"options": options} if options else {})
        if self.is_turn_based:
            self._find_turn()
        else:
            self.observations, self.infos = map(dict, checked("reset", outcome, RESET))
            self.waiting = list(self.game.agents)

    def step(self, moves: dict[Any, Any]) -> None:
        """`moves` has an action for each waiting seat."""
        for seat in moves:
            if seat in self.moved:  # what came before a seat's first move is credited to that move
                self.rewards[seat] = 0.0
            self.moved[seat] = self.moved.get(seat, 0) + 1
        if self.is_turn_based:
            self.game.step(moves[self.waiting[0]])
            self._find_turn()
            return
        observations, rewards, terminations, truncations, infos = checked("step", self.game.step(moves), STEP)
        self.observations.update(observations)
        self.infos.update(dict.fromkeys(observations, {}) | infos)  # noqa: RUF024
        for seat, reward in rewards.items():
            self._pay(seat, reward)
        living = self.game.agents
        for seat in moves:
            if terminations.get(seat) or truncations.get(seat) or seat not in living:
                self._leave(seat, truncations.get(seat) and not terminations.get(seat))
        self.waiting = [seat for seat in living if seat not in self.left]

    def score(self, team: Side, rival: Side, result: str) -> float | None:
        """For `team`, 1 is a win, 0.5 a draw and 0 a loss. None if the game was cut short."""
        if self.waiting or any(self.left.values()):
            return None
        rewards = self.returns if result == "return" else self.rewards
        ours, theirs = (sum(rewards.get(seat, 0) for seat in one.seats) / len(one.seats) for one in (team, rival))
        return 0.5 if math.isclose(ours, theirs, abs_tol=1e-9) else float(ours > theirs)

    def state_dict(self) -> dict[str, Any]:
        """For a game that has one of its own. The players are left to whoever seated them."""
        return {"game": self.game.state_dict(), **deepcopy({name: getattr(self, name) for name in _STATE})}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.game.reset()  # PettingZoo's wrappers refuse everything before their first
        self.game.load_state_dict(state["game"])
        vars(self).update(deepcopy({name: state[name] for name in _STATE}))

    def _find_turn(self) -> None:
        game, self.waiting = self.game, []
        while game.agents:
            seat = game.agent_selection
            if seat in self.left:
                raise ValueError(f"The game gave a turn to {seat!r} after its last, which it took with step(None)")
            observation, reward, terminated, truncated, self.infos[seat] = game.last()
            if observation is not None:
                self.observations[seat] = observation
            self._pay(seat, reward)
            if not (terminated or truncated):
                self.waiting = [seat]
                return
            if not self._leave(seat, truncated and not terminated):
                return
            game.step(None)

    def _pay(self, seat: Any, reward: Any) -> None:
        amount = reward_of(reward, self.index, seat)
        self.rewards[seat] = self.rewards.get(seat, 0.0) + amount
        self.returns[seat] = self.returns.get(seat, 0.0) + amount

    def _leave(self, seat: Any, is_truncated: Any) -> bool:
        """Whether anyone is still in the game."""
        self.left[seat] = bool(is_truncated)
        if goes_on := any(other not in self.left for other in self.game.agents):  # and it may reuse its arrays
            self.observations[seat] = _copy(self.observations.get(seat))
        return goes_on


def reward_of(reward: Any, game: int, seat: Any) -> float:
    try:
        amount = float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except (TypeError, ValueError):
        amount = math.nan
    if not math.isfinite(amount):
        raise ValueError(f"Game {game} gave {seat!r} the reward {reward!r:.80}, which is not a finite number")
    return amount


def checked(method: str, outcome: Any, names: tuple[str, ...]) -> Any:
    if isinstance(outcome, tuple | list) and len(outcome) == len(names):
        for part in outcome:
            if type(part) is not dict and not isinstance(part, Mapping):  # the first test is much the quicker
                break
        else:
            return outcome
    raise TypeError(
        f"A parallel game's {method}() must return ({', '.join(names)}), each a dict by agent, not {outcome!r:.200}. "
        "A turn-based game must be an AECEnv."
    )


def _copy(observation: Any) -> Any:
    if type(observation) is dict:
        return {key: _copy(part) for key, part in observation.items()}
    return observation.copy() if type(observation) is np.ndarray else deepcopy(observation)


def open_tables(make_game: Callable[[], Any], count: int) -> list[Table]:
    return [Table(game, index) for index, game in enumerate(open_games(make_game, count))]


def open_games(make_game: Callable[[], Any], count: int) -> list[Any]:
    if not callable(make_game):
        raise TypeError(
            f"make_game must be a function that returns a new game, such as tictactoe_v3.env, not {make_game!r:.80}"
        )
    games = [make_game() for _ in range(count)]
    if not all(hasattr(games[0], name) for name in ("possible_agents", "step")):
        raise TypeError(f"make_game must return a PettingZoo game with possible_agents, not {games[0]!r:.80}")
    if len({id(getattr(game, "unwrapped", game)) for game in games}) < count:
        raise ValueError("make_game returned one game twice; each call must build a new one")
    return games


def check_result(result: str) -> str:
    if result not in RESULTS:
        raise ValueError(unknown_name("result", result, RESULTS))
    return result
