"""Pit two agents against each other."""

import copy
import os
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from recall_rl.agents.acting.agent import Agent
from recall_rl.agents.checkpoints.generators import generators_kept
from recall_rl.agents.sb3.checkpoints.carried import normalizer_of
from recall_rl.agents.sb3.predict import snapshot
from recall_rl.base.arguments import check_flag, check_integer
from recall_rl.wrappers.games.game import MakeGame, open_games
from recall_rl.wrappers.games.self_play.players import AgentPlayer, Player, Seats, choose_moves, misfit
from recall_rl.wrappers.games.self_play.table import Table, check_result
from recall_rl.wrappers.games.sides import Lineup, Side, find_teams, team_index

Contestant = Agent | BaseAlgorithm | str | os.PathLike[str] | Callable[..., object] | None
TABLES = 16  # games in one batch
LONG_GAME = 10_000  # steps


class Score(NamedTuple):
    """For the first agent. Truncated games are in none of the three."""

    wins: int
    draws: int
    losses: int


def play(
    make_game: MakeGame,
    agents: Sequence[Contestant] | Mapping[str, Contestant],
    games: int = 100,
    *,
    deterministic: bool | None = None,
    seed: int | None = None,
    teams: Lineup | None = None,
    result: str = "final_reward",
) -> Score:
    """The first agent's wins, draws and losses.

    :param agents: Two, each an `Agent`, a model, a checkpoint's path, a function from an observation and its action
        mask to an action, or None for random moves. A pair changes sides after every game if both teams have the same
        spaces, and otherwise takes the teams in their order. A dict by team name never changes sides.
    :param deterministic: As for `Agent.act`, so by default each plays its own way.
    :param teams: As for `SelfPlay`, and so is `result`.
    """
    games, result = check_integer("games", games, 1), check_result(result)
    deterministic = None if deterministic is None else check_flag("deterministic", deterministic)
    rng = np.random.default_rng(None if seed is None else check_integer("seed", seed, 0))
    if isinstance(agents, str) or not isinstance(agents, Sequence | Mapping) or len(agents) != 2:
        raise ValueError(f"agents must be a pair, or a dict with an agent for each of two teams, not {agents!r:.80}")
    tables = [Table(game) for game in open_games(make_game, min(games, TABLES))]
    try:
        # Agents sample from the global generators, which a run in training may be using.
        with generators_kept():
            torch.default_generator.manual_seed(drawn := int(rng.integers(2**63)))
            np.random.seed(drawn % 2**32)
            pairings = _pairings(agents, find_teams(tables[0].game, teams), deterministic)
            scores = _run(tables, pairings, games, result, rng)
    finally:
        for table in tables:
            table.game.close()
    if scores[None] == games:
        warnings.warn("Every game was truncated, so none has a result. To decide one, terminate it.", stacklevel=2)
    return Score(scores[1.0], scores[0.5], scores[0.0])


class ScriptedPlayer(Player):
    def __init__(self, team: Side, choose: Callable[..., object]) -> None:
        super().__init__(team)
        self._choose = choose

    def act(self, seats: Seats, masks: np.ndarray, rng: np.random.Generator) -> list[Any]:
        return [self._choose(table.observations[seat], mask) for (table, seat), mask in zip(seats, masks, strict=True)]


def _pairings(agents: Any, teams: tuple[Side, Side], deterministic: bool | None) -> list[list[Player]]:
    """For each way round that they play, the first agent's player and the second's."""
    if isinstance(agents, Mapping):
        orders, agents = [[team_index(teams, name) for name in agents]], agents.values()
        if orders[0][0] == orders[0][1]:
            raise ValueError(f"Both agents are for team {teams[orders[0][0]].name!r}")
    else:
        orders = [[0, 1], [1, 0]] if teams[0].spaces == teams[1].spaces else [[0, 1]]
    opened = [_open(agent) for agent in agents]
    return [[_player(opened[index], teams[order[index]], deterministic) for index in (0, 1)] for order in orders]


def _open(agent: Contestant) -> Any:
    if isinstance(agent, str | os.PathLike):
        agent = Agent.load(agent)
    if isinstance(agent, Agent):
        return copy.copy(agent)  # the caller's keeps its memory
    if isinstance(agent, BaseAlgorithm):
        return agent.agent() if hasattr(agent, "agent") else snapshot(agent.policy, normalizer_of(agent))
    if agent is None or callable(agent):
        return agent
    raise TypeError(f"Expected an Agent, a model, a path, a function or None, not {agent!r:.80}")


def _player(agent: Any, team: Side, deterministic: bool | None) -> Player:
    if not isinstance(agent, Agent):
        return Player(team) if agent is None else ScriptedPlayer(team, agent)
    if reason := misfit(agent, team):
        raise ValueError(f"An agent does not fit its side of the game: {reason}")
    return AgentPlayer(team, agent, deterministic)


def _run(
    tables: list[Table], pairings: list[list[Player]], games: int, result: str, rng: np.random.Generator
) -> Counter[float | None]:
    """Every game that starts is finished, or short ones would be overrepresented."""
    scores: Counter[float | None] = Counter()
    running: dict[Table, list[Player]] = {}
    started, has_warned = 0, False
    while started < games or running:
        for table in tables:
            if table not in running and started < games:
                running[table] = pair = pairings[started % len(pairings)]
                table.reset(int(rng.integers(2**31)) if started < len(tables) else None)
                table.players = {seat: player for player in pair for seat in player.team.seats}
                started += 1
        for table, moves in choose_moves(list(running), rng).items():
            if moves:
                table.step(moves)
            if not table.waiting:
                first, second = running.pop(table)
                scores[table.score(first.team, second.team, result)] += 1
            if not has_warned and max(table.moved.values(), default=0) > LONG_GAME:
                has_warned = True
                warnings.warn(
                    f"A game has lasted over {LONG_GAME:,} steps, and play waits for its end. "
                    "If its players can stall, give the game a time limit, or try deterministic=False.",
                    stacklevel=3,
                )
    return scores
