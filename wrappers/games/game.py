"""PettingZoo games, the same to their users whether they are parallel or turn-based."""

import math
from collections.abc import Callable, Hashable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from recall_rl.base.arguments import check_integer
from recall_rl.wrappers.curriculum.attributes import Attributes
from recall_rl.wrappers.curriculum.lessons import Sampler
from recall_rl.wrappers.vector.conversion import copy_value

Seat = Hashable  # PettingZoo's agent id
MakeGame = Callable[[], object]  # PettingZoo is optional, so `open_games` checks what this returns
EVERYONE = "__all__"  # RLlib's key for a flag that holds for all agents
_RESET, _STEP = ("observations", "infos"), ("observations", "rewards", "terminations", "truncations", "infos")


class Turn(NamedTuple):
    """What a reset or a step has brought. A dict may lack some seats."""

    observations: Mapping[Seat, Any]
    rewards: dict[Seat, float]
    terminations: Mapping[Seat, Any]
    truncations: Mapping[Seat, Any]
    infos: Mapping[Seat, dict[str, Any]]
    staying: list[Seat]  # those that are still in the game


class Game:
    """A turn-based game shows an observation only to the seat at its turn, and to those that leave.

    :param pays_at_once: Whether a turn-based game's rewards come with the move that earns them, or at each seat's turn.
    """

    def __init__(self, env: Any, index: int, pays_at_once: bool = False) -> None:
        self.env, self.index, self.is_turn_based = env, index, hasattr(env, "agent_iter")
        self.attributes, self._pays_at_once = Attributes(env), pays_at_once

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Turn:
        self.attributes.draw(seed)
        outcome = self.env.reset(seed=seed, **{"options": options} if options else {})
        if self.is_turn_based:
            return self._next_turn(None)
        observations, infos = _checked("reset", outcome, _RESET)
        return Turn(observations, {}, {}, {}, infos, list(self.env.agents))

    def step(self, moves: dict[Seat, Any]) -> Turn:
        env = self.env
        if self.is_turn_based:
            env.step(moves[env.agent_selection])
            return self._next_turn(dict(env.rewards) if self._pays_at_once else None)
        observations, rewards, terminations, truncations, infos = _checked("step", env.step(moves), _STEP)
        if terminations.get(EVERYONE) or truncations.get(EVERYONE):
            is_cut, seats = bool(truncations.get(EVERYONE)), env.possible_agents
            terminations = {seat: terminations.get(seat) or not (is_cut or truncations.get(seat)) for seat in seats}
            truncations = {seat: not terminations[seat] for seat in seats}
        staying = [seat for seat in env.agents if not (terminations.get(seat) or truncations.get(seat))]
        return Turn(observations, self._amounts(rewards), terminations, truncations, infos, staying)

    def state_dict(self) -> dict[str, Any]:
        return {"game": self.env.state_dict(), "parameters": self.attributes.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.env.reset()  # PettingZoo's wrappers refuse everything before their first
        if "parameters" in state:
            self.attributes.load_state_dict(state["parameters"])
        self.env.load_state_dict(state["game"])

    def _next_turn(self, paid: dict[Seat, Any] | None) -> Turn:
        """Sees out the seats that have ended, each of which takes a last turn with step(None)."""
        env, staying = self.env, []
        observations, rewards, terminations, truncations, infos = ({} for _ in _STEP)
        while env.agents:
            if (seat := env.agent_selection) in terminations:
                raise ValueError(f"The game gave a turn to {seat!r} after its last, which it took with step(None)")
            observation, rewards[seat], terminations[seat], truncations[seat], infos[seat] = env.last()
            is_out = terminations[seat] or truncations[seat]
            staying = [one for one in env.agents if one != seat or not is_out]
            if observation is not None:
                observations[seat] = copy_value(observation) if is_out and staying else observation
            if not (is_out and staying):
                break
            env.step(None)
            staying = []
        amounts = self._amounts(rewards if paid is None else paid)
        return Turn(observations, amounts, terminations, truncations, infos, staying)

    def _amounts(self, rewards: Mapping[Seat, Any]) -> dict[Seat, float]:
        amounts = {}
        for seat, reward in rewards.items():
            try:
                amounts[seat] = float(reward.item() if isinstance(reward, np.ndarray) else reward)
            except (TypeError, ValueError):
                amounts[seat] = math.nan
            if not math.isfinite(amounts[seat]):
                raise ValueError(f"Game {self.index} gave {seat!r} the reward {reward!r:.80}, not a finite number")
        return amounts


class GamesVecEnv(VecEnv):
    """SB3's access to the games behind a VecEnv. Each game has the same number of rows, game 0's first."""

    action_masks: Callable[[], np.ndarray]

    def _open(self, make_game: MakeGame, n_envs: int, pays_at_once: bool = False) -> None:
        self._games = open_games(make_game, check_integer("n_envs", n_envs, 1), pays_at_once)
        self.games = [game.env for game in self._games]
        self.spec = SimpleNamespace(id=getattr(self.games[0], "metadata", {}).get("name"))  # its name, for messages

    def set_parameters(self, samplers: Mapping[str, Sampler]) -> None:
        """A curriculum's values for the episodes to come."""
        for game in self._games:
            game.attributes.choose(samplers)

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

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        """It reports episodes just as Monitor does."""
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def _has_state(self) -> bool:
        return hasattr(self.games[0], "state_dict") and hasattr(self.games[0], "load_state_dict")

    def _games_of(self, indices: VecEnvIndices) -> list[Any]:
        return [self.games[row * len(self.games) // self.num_envs] for row in self._get_indices(indices)]


def open_games(make_game: MakeGame, count: int, pays_at_once: bool = False) -> list[Game]:
    if not callable(make_game):
        raise TypeError(f"make_game must be a function that returns a new game, not {make_game!r:.80}")
    envs = [make_game() for _ in range(count)]
    if not all(hasattr(envs[0], name) for name in ("possible_agents", "step")):
        raise TypeError(f"make_game must return a PettingZoo game with possible_agents, not {envs[0]!r:.80}")
    if len({id(getattr(env, "unwrapped", env)) for env in envs}) < count:
        raise ValueError("make_game returned one game twice; each call must build a new one")
    return [Game(env, index, pays_at_once) for index, env in enumerate(envs)]


def _checked(method: str, outcome: object, names: tuple[str, ...]) -> Any:
    parts = outcome if isinstance(outcome, tuple | list) else ()
    if len(parts) == len(names) and all(type(part) is dict or isinstance(part, Mapping) for part in parts):
        return parts
    raise TypeError(
        f"A parallel game's {method}() must return ({', '.join(names)}), each a dict by agent, not {outcome!r:.200}. "
        "A turn-based game must be an AECEnv."
    )
