"""Self-play in a Unity game: snapshots of the learner play the other team."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from recall_rl.base.arguments import check_integer, unknown_name
from recall_rl.base.arrays import Arrays
from recall_rl.envs.unity.behaviour import Action, Behaviour
from recall_rl.envs.unity.game import Game
from recall_rl.envs.unity.messages import AgentInfo
from recall_rl.wrappers.games.self_play.league import League, Opponent, Settings

Seat = tuple[Game, int]  # with an agent's id
# As in ML-Agents. `team_change` defaults to five times `save_steps`.
DEFAULTS = {
    "save_steps": 20_000,
    "swap_steps": 2_000,
    "window": 10,
    "play_against_latest_model_ratio": 0.5,
    "initial_elo": 1200.0,
}


class Rivals:
    """Each agent of the other team keeps its snapshot and a memory of its own until its episode ends."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        for name in settings.keys() - {*DEFAULTS, "team_change"}:
            raise ValueError(unknown_name("self_play setting", name, [*DEFAULTS, "team_change"]))
        self.league = League(Settings(**{name: settings.get(name, value) for name, value in DEFAULTS.items()}))
        team_change = settings.get("team_change", 5 * self.league.settings.save_steps)
        self._team_change = check_integer("team_change", team_change, 1)
        self._playing: dict[Seat, tuple[Opponent | None, np.ndarray | None]] = {}

    @property
    def side(self) -> int:
        """Which of the two teams the learner is to play for."""
        return self.league.progress.turn % 2

    def opponent(self) -> Opponent | None:
        """For an episode that starts now. None plays at random."""
        return None if self.league.pool.model is None else self.league.opponent()

    def forget(self) -> None:
        self._playing = {}

    def move(self, behaviour: Behaviour, agents: list[tuple[Game, AgentInfo]]) -> None:
        """Put an action for each that asks for one in its game's `actions`."""
        batches: dict[Opponent | None, list[tuple[Game, AgentInfo]]] = {}
        for game, agent in agents:
            if agent.done:
                self._playing.pop((game, agent.id), None)
            else:
                opponent, _ = self._playing.setdefault((game, agent.id), (self.opponent(), None))
                batches.setdefault(opponent, []).append((game, agent))
        for opponent, batch in batches.items():
            messages, spec = [agent for _, agent in batch], behaviour.actions
            masks = behaviour.masks(messages, ())
            if opponent is None:
                actions = spec.to_env(spec.random(len(batch), masks, self.league.rng))
            else:
                keys = [(game, agent.id) for game, agent in batch]
                actions = self._act(opponent, keys, behaviour.stack(messages, ()), masks)
                self.league.count(0, len(batch))
            for (game, agent), action in zip(batch, actions, strict=True):
                game.actions[agent.id] = action

    def count(self, steps: int) -> bool:
        """Count the learner's steps. True if it changes sides now."""
        league, progress = self.league, self.league.progress
        if league.pool.model is None:
            return False
        league.count(steps, 0)
        league.log()
        if progress.steps_in_turn <= self._team_change:
            return False
        progress.turn, progress.steps_in_turn = progress.turn + 1, 0
        league.swap()
        return True

    def _act(self, opponent: Opponent, keys: list[Seat], obs: Arrays, masks: np.ndarray) -> Sequence[Action]:
        player = self.league.opponents.agent_of(opponent.snapshot)
        blank = np.zeros(player.state_dict()["memory"].shape[1], np.float32)
        before = [self._playing[key][1] for key in keys]
        player.load_state_dict({"memory": [blank if memory is None else memory for memory in before]})
        actions, memories = player.act(obs, masks, deterministic=False), player.state_dict()["memory"]
        self._playing.update({key: (opponent, memory) for key, memory in zip(keys, memories, strict=True)})
        return actions
