"""A two-team game as a VecEnv."""

import time
from copy import deepcopy
from typing import Any

import numpy as np

from recall_rl.base.arrays import map_arrays
from recall_rl.wrappers.games.game import GamesVecEnv, MakeGame
from recall_rl.wrappers.games.self_play.league import League, Match, Settings
from recall_rl.wrappers.games.self_play.players import AgentPlayer, Player, choose_moves, misfit
from recall_rl.wrappers.games.self_play.pool import Pool, Snapshot
from recall_rl.wrappers.games.self_play.table import Table, check_result
from recall_rl.wrappers.games.sides import Lineup, Side, find_teams, team_index
from recall_rl.wrappers.vector.batched import Info

# Once the learner is out, a game is played on for this many moves at most to find its result. Twice as many moves
# with no turn for the learner, over any number of games, are an error.
MOST_IDLE_MOVES = 10_000
Endings = dict[Table, tuple[float, Info]]  # the last reward and info of each episode that has ended
RESULT_NAMES = {1.0: "win", 0.5: "draw", 0.0: "loss", None: None}


class SelfPlay(GamesVecEnv):
    """The model that learns in it takes one seat in each game, and its frozen snapshots take the others.

    :param make_game: Returns a new PettingZoo game, parallel or turn-based.
    :param n_envs: How many games run side by side.
    :param team: The name or position of the team that the learner plays for. With None it plays for each in turn.
    :param teams: The agents of both teams by team name, if the agents' own names do not show them.
    :param save_steps: Learner steps between snapshots.
    :param swap_steps: Opponent steps between changes of opponent. Running games keep theirs.
    :param window: How many snapshots are kept.
    :param play_against_latest_model_ratio: The chance that a new opponent has the current weights.
    :param result: The winner is the team with the higher "final_reward", or the higher "return".
    """

    def __init__(
        self,
        make_game: MakeGame,
        n_envs: int = 16,
        team: str | int | None = None,
        *,
        teams: Lineup | None = None,
        save_steps: int = Settings.save_steps,
        swap_steps: int = Settings.swap_steps,
        window: int = Settings.window,
        play_against_latest_model_ratio: float = Settings.play_against_latest_model_ratio,
        initial_elo: float = Settings.initial_elo,
        result: str = "final_reward",
    ) -> None:
        self._league = League(Settings(save_steps, swap_steps, window, play_against_latest_model_ratio, initial_elo))
        self._result = check_result(result)
        self._open(make_game, n_envs)
        self._tables = [Table(game) for game in self._games]
        self._teams = first, second = find_teams(self.games[0], teams)
        self._is_symmetric = first.spaces == second.spaces
        if team is None and not self._is_symmetric:
            raise ValueError(
                f"The teams {first.name!r} and {second.name!r} have different spaces, so each needs a model of its "
                "own. Build a SelfPlay for each with team=, and pass both models to train_teams."
            )
        self._sides = (0, 1) if team is None else (team_index(self._teams, team),)
        self._team = self._teams[self._sides[0]]
        self._league.team = None if team is None else self._team.name
        self._matches: list[Match] = []
        self._players: dict[tuple[Snapshot | None, Side], Player] = {}
        self._started = time.time()
        super().__init__(len(self._tables), self._team.observations.space, self._team.actions.space)

    @property
    def elo(self) -> float:
        """The learner's rating."""
        return self._league.pool.rating

    def get_modules(self) -> dict[str, Any]:
        return {"Module:SelfPlay": self._league}

    def state_dict(self) -> dict[str, Any] | None:
        """The running games, with the opponents' memories. None unless the games have a `state_dict` too."""
        if not self._matches or not self._has_state():
            return None
        return {
            "sides": self._sides,
            "tables": [table.state_dict() for table in self._tables],
            "matches": self._league.store_matches(self._matches),
            "generator": self._league.rng.bit_generator.state,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (tuple(state["sides"]), len(state["tables"])) != (self._sides, self.num_envs):
            raise ValueError("These games were saved with another team or n_envs")
        self._matches = self._league.restore_matches(state["matches"])
        for table, match, part in zip(self._tables, self._matches, state["tables"], strict=True):
            table.load_state_dict(part)
            self._seat_players(table, match)
        self._league.rng.bit_generator.state = state["generator"]

    def seed(self, seed: int | None = None) -> Any:
        seeds = super().seed(seed)
        self._league.rng = np.random.default_rng(np.random.SeedSequence(seeds[0]).spawn(1)[0])  # not game 0's stream
        return seeds

    def reset(self) -> Any:
        self._matches = [self._start(table, table.index, self._seeds[table.index]) for table in self._tables]
        self._reset_seeds()
        self._reset_options()
        self._advance({}, {})
        self.reset_infos = [self._info(table) for table in self._tables]
        return self._observe()

    def step_async(self, actions: Any) -> None:
        if not self._matches:
            raise RuntimeError("No games are running: call reset() before step()")
        if len(actions) != self.num_envs:
            raise ValueError(f"Expected an action for each of {self.num_envs} games, but got {len(actions)}")
        self._actions = actions

    def step_wait(self) -> Any:
        endings: Endings = {}
        opponent_steps = self._advance(dict(zip(self._tables, self._actions, strict=True)), endings)
        rewards, dones, infos = np.empty(self.num_envs, np.float32), np.zeros(self.num_envs, np.bool_), []
        for row, table in enumerate(self._tables):
            info = self._info(table)
            if table in endings:
                dones[row], self.reset_infos[row] = True, info
                rewards[row], info = endings[table]
            else:
                rewards[row], info["TimeLimit.truncated"] = table.rewards.get(self._matches[row].seat, 0.0), False
            infos.append(info)
        if self._league.pool.model is not None:
            self._league.count(self.num_envs, opponent_steps)
            self._league.log()
        return self._observe(), rewards, dones, infos

    def action_masks(self) -> np.ndarray:
        """Bool [n_envs, choices] for the learner's next moves. True means allowed."""
        infos = [table.infos.get(match.seat, {}) for table, match in zip(self._tables, self._matches, strict=True)]
        return self._team.masks(self._views(), infos)

    def attach(self, model: Any, rival: League | None = None) -> None:
        """Make `model` the source of snapshots. With the other team's league, its opponents come from there."""
        league = self._league
        has_rival = rival is not None or (league.rival is not None and not league.is_stranger(model))
        if not has_rival and ((league.had_rival and league.rival is None) or not self._is_symmetric):
            raise ValueError(
                f"Team {self._team.name!r} needs the other team's model as its opponent. "
                "Pass both models to train_teams instead of calling learn."
            )
        if reason := misfit(model.agent(), self._team):
            raise ValueError(
                f"The model's snapshots could not play this game: {reason}. "
                "Put wrappers that change the spaces inside make_game, where they serve both teams."
            )
        league.attach(model, rival)

    def _advance(self, actions: dict[Table, Any], endings: Endings) -> int:
        """Make the learner's moves, and play on until it is to move at every table. Returns the opponents' steps."""
        tables, opponent_steps = self._tables, 0
        for idle_moves in range(2 * MOST_IDLE_MOVES):
            for table in () if actions else tables:
                match = self._matches[table.index]
                if not table.waiting or (match.seat in table.left and idle_moves >= MOST_IDLE_MOVES):
                    self._finish(table, match, endings)
                    self._matches[table.index] = self._start(table, match.number + 1)
            tables = [table for table in tables if actions or self._matches[table.index].seat not in table.waiting]
            if not tables:
                return opponent_steps
            for table, moves in choose_moves(tables, self._league.rng).items():
                match = self._matches[table.index]
                if match.seat not in table.left:  # what is played only to learn the result does not hasten a swap
                    opponent_steps += sum(seat in moves for seat in self._teams[1 - match.side].seats)
                if actions:
                    moves[match.seat] = actions[table]
                if moves:
                    table.step(moves)
            actions = {}
        seat = self._matches[tables[0].index].seat
        raise RuntimeError(f"Game {tables[0].index} went on for {idle_moves + 1:,} moves with no turn for {seat!r}")

    def _start(self, table: Table, number: int, seed: int | None = None) -> Match:
        side = self._sides[number % len(self._sides)]
        seats, league, is_rated = self._teams[side].seats, self._league, self._league.pool.model is not None
        opponent = league.opponent() if is_rated else None
        teammate = league.teammate() if is_rated and len(seats) > 1 else None
        match = Match(number, side, seats[number // len(self._sides) % len(seats)], opponent, teammate)
        table.reset(seed, self._options[table.index])
        self._seat_players(table, match)
        return match

    def _seat_players(self, table: Table, match: Match) -> None:
        opponent = self._player(match.opponent and match.opponent.snapshot, self._league.opponents, 1 - match.side)
        table.players = dict.fromkeys(self._teams[1 - match.side].seats, opponent)
        for seat in self._teams[match.side].seats:
            if seat != match.seat:
                table.players[seat] = self._player(match.teammate, self._league.pool, match.side)

    def _player(self, snapshot: Snapshot | None, pool: Pool, side: int) -> Player:
        """One for all the seats that a snapshot plays, so that they share a batch."""
        team = self._team if self._is_symmetric else self._teams[side]
        if (snapshot, team) not in self._players:
            in_use = {player for table in self._tables for player in table.players.values()}
            self._players = {key: player for key, player in self._players.items() if player in in_use}
            player = Player(team) if snapshot is None else AgentPlayer(team, pool.agent_of(snapshot))
            self._players[snapshot, team] = player
        return self._players[snapshot, team]

    def _finish(self, table: Table, match: Match, endings: Endings) -> None:
        seat = match.seat
        score = table.score(self._teams[match.side], self._teams[1 - match.side], self._result)
        if match.opponent is not None and score is not None:
            self._league.rate(match.opponent, score)
        if seat not in table.moved:  # as when the opponent folds at once: a result, but no episode
            return
        final = self._team.stack([table.observations[seat]], [table.index])
        seconds = round(time.time() - self._started, 6)
        endings[table] = table.rewards.get(seat, 0.0), (info := self._info(table))
        info["terminal_observation"] = map_arrays(lambda rows: rows[0], final)
        info["episode"] = {"r": round(table.returns.get(seat, 0.0), 6), "l": table.moved[seat], "t": seconds}
        info["TimeLimit.truncated"], info["game_result"] = table.left.get(seat, False), RESULT_NAMES[score]

    def _info(self, table: Table) -> Info:
        seat = self._matches[table.index].seat
        info = table.infos.get(seat)
        return (deepcopy(dict(info)) if info else {}) | {"seat": seat}

    def _views(self) -> list[Any]:
        return [table.observations[match.seat] for table, match in zip(self._tables, self._matches, strict=True)]

    def _observe(self) -> Any:
        return self._team.stack(self._views(), range(self.num_envs))


def rival_leagues(envs: list[Any]) -> list[League]:
    """Of two envs that play for the two teams of one game."""
    if not all(isinstance(env, SelfPlay) and len(env._sides) == 1 for env in envs):
        raise ValueError("Each model's env must be a SelfPlay with team= set. For a loaded model, pass load an env=.")
    first, second = ({team.name: (team.seats, team.spaces) for team in env._teams} for env in envs)
    if first != second:
        raise ValueError(f"The models play different games, with the teams and spaces {first} and {second}")
    if (name := envs[0]._team.name) == envs[1]._team.name:
        raise ValueError(f"Both models play for team {name!r}; one must play for the other team")
    return [env._league for env in envs]
