"""Moves for the seats that are not learning, in one batch for each player."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.matching import arranged_like, mask_columns
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.wrappers.games.game import Seat
from recall_rl.wrappers.games.self_play.table import Table
from recall_rl.wrappers.games.sides import Side

Seats = list[tuple[Table, Seat]]


class Player:
    """Plays any number of a team's seats at once, here uniformly over what is allowed."""

    def __init__(self, team: Side) -> None:
        self.team = team

    def act(self, seats: Seats, masks: np.ndarray, rng: np.random.Generator) -> list[Any]:
        """For each seat, an action as the game takes it."""
        return self._split(self.team.actions.to_env(self.team.actions.random(len(seats), masks, rng)))

    def _split(self, batch: Any) -> list[Any]:
        return [self.team.actions.single(batch[row : row + 1]) for row in range(len(batch))]


class AgentPlayer(Player):
    """An `Agent`, whose own memory it overwrites: each seat's is kept at its table, and goes when the game ends."""

    def __init__(self, team: Side, agent: Any, deterministic: bool | None = False) -> None:
        super().__init__(team)
        self.agent, self._deterministic = agent, deterministic
        self._blank = np.zeros(agent.state_dict()["memory"].shape[1], np.float32)
        self._columns = mask_columns(team.actions, ActionSpec(agent.action_space))  # its Dict may have another order

    def act(self, seats: Seats, masks: np.ndarray, rng: np.random.Generator) -> list[Any]:
        observations = [table.observations[seat] for table, seat in seats]
        batch = self.team.stack(observations, [table.index for table, _ in seats])
        self.agent.load_state_dict({"memory": [table.memories.get(seat, self._blank) for table, seat in seats]})
        actions = self.agent.act(batch, masks[:, self._columns], self._deterministic)
        for (table, seat), memory in zip(seats, self.agent.state_dict()["memory"], strict=True):
            table.memories[seat] = memory
        return self._split(actions)


def choose_moves(tables: Sequence[Table], rng: np.random.Generator) -> dict[Table, dict[Seat, Any]]:
    """An action for each waiting seat that has a player."""
    groups: dict[Player, Seats] = {}
    for table in tables:
        for seat in table.waiting:
            if seat in table.players:
                groups.setdefault(table.players[seat], []).append((table, seat))
    moves: dict[Table, dict[Seat, Any]] = {table: {} for table in tables}
    for player, seats in groups.items():
        try:
            observations = [table.observations[seat] for table, seat in seats]
            masks = player.team.masks(observations, [table.infos.get(seat, {}) for table, seat in seats])
            actions = player.act(seats, masks, rng)
        except Exception as error:
            where = [f"{seat} of game {table.index}" for table, seat in seats]
            error.add_note(f"Raised while choosing a batch of moves. Its rows were: {where!r:.300}")
            raise
        for (table, seat), action in zip(seats, actions, strict=True):
            moves[table][seat] = action
    return moves


def misfit(agent: Any, team: Side) -> str | None:
    """Why the agent cannot play for the team, if it cannot."""
    own, wanted = ActionSpec(agent.action_space), ActionSpec(arranged_like(team.actions.space, agent.action_space))
    if (own.branches, own.continuous, *own.parts) != (wanted.branches, wanted.continuous, *wanted.parts):
        return f"it acts in {agent.action_space}, and team {team.name!r} in {team.actions.space}"
    theirs, ours = (
        # SB3 moves an image's channels to the front, and an Agent takes them at either end.
        {key: sorted(sensor.shape) if sensor.is_pixels else sensor.shape for key, sensor in spec.sensors.items()}
        for spec in (ObservationSpec(agent.observation_space), team.observations)
    )
    if theirs != ours:
        return f"it observes {agent.observation_space}, and team {team.name!r} {team.observations.space}"
    return None
