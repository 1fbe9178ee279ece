"""Running Unity games as one VecEnv."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from recall_rl.base.arguments import check_flag, check_integer, check_number
from recall_rl.base.arrays import Arrays
from recall_rl.envs.link import GameFault, Launcher, chosen_seed
from recall_rl.envs.process import GamePath
from recall_rl.envs.unity import side_channels
from recall_rl.envs.unity.behaviour import Action, Behaviour
from recall_rl.envs.unity.game import Census, Game, choose_behaviour, survey
from recall_rl.envs.unity.link import UnityLink
from recall_rl.envs.unity.messages import AgentInfo
from recall_rl.envs.unity.rivals import Rivals
from recall_rl.wrappers.curriculum.lessons import Sampler
from recall_rl.wrappers.games.members import MemberVecEnv
from recall_rl.wrappers.games.self_play.league import League, Opponent
from recall_rl.wrappers.vector.batched import BatchStep

EDITOR_TIME_SCALE, FASTEST_TIME_SCALE = 100, 1_000_000  # the editor refuses more; a build has no limit of its own
# The game may go on for this many exchanges in which no learning agent asks for a decision.
MOST_IDLE_EXCHANGES = 100_000


class UnityVecEnv(MemberVecEnv):
    """Each agent of one behaviour, in every game, is a row. The agents of a group learn as those of a `Team` do.

    If a game fails, all of them are stopped and a RuntimeError names the cause.

    :param env_path: A build, or a list of a program and its arguments. None waits for Play in the editor.
    :param n_parallel: How many copies of the build to run.
    :param behavior: The Behavior Name to train, if there are several. Agents of the others get zeros as actions.
    :param seed: Game i is seeded with `seed + i`. None picks one at random.
    :param time_scale: Game seconds for each real second. The editor allows up to 100.
    :param no_graphics: Run a build without a window. Its cameras then see nothing.
    :param self_play: For a behaviour with two teams: ML-Agents' settings of that name, or False to let both teams
        learn at once. By default such a behaviour uses self-play.
    :param max_agents: Rows for each game. By default, as many as learn in its first moments. More agents than
        rows stop the run.
    :param num_areas: For the game's Training Area Replicator.
    :param resolution: The window's width and height.
    :param port: Game i connects to `port + i`. None means free ports, or 5004 for the editor.
    :param timeout: Seconds to wait for a step.
    :param connect_timeout: Seconds to wait for a game to connect, and again for its scene to load.
    """

    def __init__(
        self,
        env_path: GamePath | None = None,
        n_parallel: int = 1,
        *,
        behavior: str | None = None,
        seed: int | None = None,
        time_scale: float = 20,
        no_graphics: bool = False,
        self_play: Mapping[str, Any] | bool | None = None,
        max_agents: int | None = None,
        num_areas: int = 1,
        resolution: Sequence[int] = (84, 84),
        port: int | None = None,
        timeout: float = 60,
        connect_timeout: float = 120,
    ) -> None:
        self._launcher = launcher = Launcher(UnityLink, env_path, n_parallel, port, timeout)
        self.game_log, self._areas = launcher.log, check_integer("num_areas", num_areas, 1)
        self._connect_timeout = check_number("connect_timeout", connect_timeout, 0, above=True)
        if max_agents is not None:
            check_integer("max_agents", max_agents, 1)
        if not isinstance(resolution, list | tuple) or len(resolution) != 2:
            raise ValueError(f"resolution must be a width and a height, not {resolution!r:.80}")
        window = [check_integer("resolution", side, 1) for side in resolution]
        fastest = EDITOR_TIME_SCALE if env_path is None else FASTEST_TIME_SCALE
        time_scale = check_number("time_scale", time_scale, 0, fastest, above=True)
        self._engine = side_channels.engine_settings(time_scale, *window)
        if not isinstance(self_play, Mapping) and self_play is not None:
            check_flag("self_play", self_play)
        rivals = Rivals(self_play if isinstance(self_play, Mapping) else {})
        self._flags = ["-nographics", "-batchmode"] * check_flag("no_graphics", no_graphics)
        # A player writes its log to a file unless it is told otherwise, and an error should quote the last lines.
        self._flags += [] if "-logfile" in map(str.lower, launcher.command) else ["-logFile", "-"]
        self._samplers: dict[str, Sampler] = {}
        self._seed = chosen_seed(seed)
        self._has_played = self._is_stale = False
        with launcher.running(is_starting=True):
            self.behavior, census = self._launch(behavior)
            self._behaviour = Behaviour(self.behavior, census.controls, census.first, launcher.links[0].package)
            self._sides = sorted(census.most)
            if len(self._sides) != 2 and self_play not in (None, False):
                raise ValueError(f"Self-play needs two teams, but {self.behavior!r} has the Team Ids {self._sides}")
        self._rivals = rivals if len(self._sides) == 2 and self_play is not False else None
        self._rows_per_game = max_agents or (max if self._rivals else sum)(census.most.values())
        super().__init__(launcher.count * self._rows_per_game, self._behaviour)
        self.privileged_size = self._pooled_size() if census.has_groups else 0
        if no_graphics and any(sensor.is_pixels for sensor in self._behaviour.observations.sensors.values()):
            warnings.warn("With no_graphics, any camera among the agents' sensors sees nothing", stacklevel=2)

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        """A game takes its seed when it connects, so the next `reset` restarts a build. The editor keeps its own."""
        seeds = super().seed(seed)
        if self._rivals:
            self._rivals.league.rng = np.random.default_rng(seeds[0])
        if self._launcher.command:
            self._is_stale |= self._has_played or seeds[0] != self._seed
            self._seed = int(seeds[0] or 0)
        return seeds

    def set_options(self, options: list[dict] | dict | None = None) -> None:
        if any(options if isinstance(options, list) else [options]):
            raise ValueError("A Unity game takes no reset options. Give it env_parameters instead.")

    def set_parameters(self, samplers: Mapping[str, Sampler]) -> None:
        changed = {name: sampler for name, sampler in samplers.items() if sampler != self._samplers.get(name)}
        for number, game in enumerate(self._games):
            game.side_channel += self._parameters(changed, number)
        self._samplers |= changed
        # A scene may read a parameter only once, as it loads.
        self._is_stale |= bool(changed and self._launcher.command) and not self._has_played

    def attach(self, model: BaseAlgorithm) -> None:
        super().attach(model)
        if self._rivals:
            self._rivals.league.attach(model, None)

    def get_modules(self) -> dict[str, League]:
        return {"Module:SelfPlay": self._rivals.league} if self._rivals else {}

    def close(self) -> None:
        self._launcher.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list:
        if attr_name not in ("observation_space", "action_space", "render_mode", "spec"):
            raise AttributeError(f"A Unity agent has no attribute {attr_name!r} that Python could read")
        return [vars(self).get(attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: object, indices: VecEnvIndices = None) -> None:
        raise AttributeError(f"Cannot set {attr_name!r} in a Unity game. Give it env_parameters instead.")

    def env_method(self, method_name: str, *args: object, indices: VecEnvIndices = None, **kwargs: object) -> list:
        if method_name != "action_masks":  # as sb3-contrib asks for them
            raise AttributeError(f"Cannot call {method_name}() in a Unity game")
        return list(self.action_masks()[list(self._get_indices(indices))])

    def _launch(self, wanted: str | None) -> tuple[str, Census]:
        self._launcher.start(lambda _, port: [*self._flags, "--mlagents-port", str(port)])
        self._games, found = list(map(Game, self._launcher.links)), []
        for number, game in enumerate(self._games):
            game.link.greet(self._seed + number, self._areas, self._connect_timeout)
            game.side_channel = self._engine + self._parameters(self._samplers, number)
            found.append(survey(game, wanted, self._connect_timeout))
        name = choose_behaviour(found[0], wanted)
        return name, max((one[name] for one in found if name in one), key=lambda census: sum(census.most.values()))

    def _parameters(self, samplers: Mapping[str, Sampler], number: int) -> bytes:
        rng = np.random.default_rng([self._seed, number, *"".join(map(repr, samplers.items())).encode()])
        return b"".join(side_channels.parameter(*item, int(rng.integers(2**31))) for item in samplers.items())

    def reset(self) -> Arrays:
        with self._launcher.running():
            if self._is_stale:
                self._launch(self.behavior)
            self._is_stale, self._has_played = False, True
            return super().reset()

    def step_batch(self, actions: Sequence[Action]) -> BatchStep:
        with self._launcher.running():
            return super().step_batch(actions)

    def _start(self) -> None:
        self._seats: dict[tuple[int, int], int] = {}  # the living agents' rows, by game and id
        self._groups: list[tuple[int, int] | None] = [None] * self.num_envs  # each row's game and group
        self._opponents: dict[int, Opponent | None] = {}  # whom each row's episode is against
        self._side = self._sides[self._rivals.side] if self._rivals else None
        if self._rivals:
            self._rivals.forget()
        self._exchange(reset=True)

    def _play(self, actions: Sequence[Action]) -> None:
        for number, agent_id, row in self._asked:
            self._games[number].actions[agent_id] = actions[row]
        steps = len(self._asked)
        self._exchange(reset=False)
        if self._rivals and self._rivals.count(steps):
            self.restart()

    def _exchange(self, reset: bool) -> None:
        """With each game, until one of its learning agents asks for a decision."""
        self._asked: list[tuple[int, int, int]] = []  # game, agent's id and row
        running = dict(enumerate(self._games))
        for exchange in range(MOST_IDLE_EXCHANGES):
            for game in running.values():
                game.send(reset and not exchange)
            others = []
            for number, game in running.items():
                for statistic in game.receive():
                    self._record(*statistic)
                agents = list(game.agents_of(self.behavior))
                self._take(number, [agent for team, agent in agents if self._side in (None, team)])
                others += [(game, agent) for team, agent in agents if self._side not in (None, team)]
            if self._rivals:
                self._rivals.move(self._behaviour, others)
            ready = {number for number, _, _ in self._asked}
            if not (running := {number: game for number, game in running.items() if number not in ready}):
                numbers = {group: row for row, group in enumerate(self._groups) if group}
                self._teams = np.array([numbers[group] if group else row for row, group in enumerate(self._groups)])
                return
        game.link.fail(f"went on for {MOST_IDLE_EXCHANGES:,} steps with no decision for {self.behavior!r}")

    def _take(self, number: int, agents: list[AgentInfo]) -> None:
        """One output of a game. An agent can be in it twice: as it ends an episode, and as it starts the next."""
        reports: dict[int, AgentInfo] = {}  # of the agents that have acted, by row
        for agent in agents:
            if (row := self._seats.get((number, agent.id))) is not None:
                reports.setdefault(row, agent)
        teams: dict[Any, dict[int, AgentInfo]] = {}
        for row, agent in reports.items():
            if not math.isfinite(agent.reward + agent.group_reward):
                raise GameFault(f"gave a {self.behavior!r} agent a reward that is not a finite number")
            teams.setdefault(self._groups[row] or row, {})[row] = agent
        for key, own in teams.items():
            first, size = number * self._rows_per_game, self._rows_per_game
            rows = [row for row in range(first, first + size) if self._groups[row] == key] if key not in own else [key]
            self._settle(number, rows, own)
        for agent in agents:
            if not agent.done:
                self._ask(row := self._seat(number, agent), agent, {})
                self._asked.append((number, agent.id, row))

    def _settle(self, number: int, rows: list[int], reports: dict[int, AgentInfo]) -> None:
        """Pay one team, and let go those that are done. As in MA-POCA, a member also learns from its mates' rewards."""
        individual = sum(agent.reward for agent in reports.values())
        living = [row for row in rows if self._is_alive(row)]
        for row in rows:
            if agent := reports.get(row):
                self._pay(row, agent.reward + agent.group_reward, individual - agent.reward)
            elif row in self._dead and living[0] in reports:  # each living member reports all of the group's reward
                self._credit(row, individual + reports[living[0]].group_reward)
            elif row in self._dead:
                self._pay(row, 0.0, individual * self._dead[row])
            elif row in living:
                self._pay(row, 0.0, individual)
        leaving = {row: agent for row, agent in reports.items() if agent.done}
        for row, agent in leaving.items():
            del self._seats[number, agent.id]
            self._leave(row, agent, {}, agent.interrupted)
        if len(leaving) == len(living):
            survivor = next((row for row, agent in leaving.items() if agent.interrupted), None)
            self._disband(rows, survivor)
            opponent, last = self._opponents.get(living[0]), leaving[living[0]]
            if self._rivals and opponent and survivor is None:
                self._rivals.league.rate(opponent, (float(np.sign(individual + last.group_reward)) + 1) / 2)

    def _seat(self, number: int, agent: AgentInfo) -> int:
        """The agent's row. A newcomer gets a free one, or else a dead mate's; another group's rows come last."""
        group = (number, agent.group) if agent.group else None
        if (row := self._seats.get((number, agent.id))) is None:
            rows = range(number * self._rows_per_game, (number + 1) * self._rows_per_game)
            free = [row for row in rows if not self._is_alive(row)]
            if not free:
                raise GameFault(
                    f"now has more learning agents than the {len(rows)} that there are rows for. "
                    "Set max_agents= (--env-arg max_agents=N) to the most that it can have at one time"
                )
            row = min(free, key=lambda row: (self._groups[row] not in (group, None), row in self._dead))
            if row in self._dead and self._groups[row] != group:
                self._disband([row], None)
            self._seats[number, agent.id] = row
            self._opponents[row] = self._rivals.opponent() if self._rivals else None
        self._groups[row] = group
        return row

    def _record(self, name: str, value: float, summing: int) -> None:
        """One of a game's statistics, in the log of the model that learns here."""
        if (logger := getattr(self.model, "logger", None)) is None:  # `learn` makes it
            return
        key = f"game/{name}"
        if summing == side_channels.SUM:
            logger.record(key, logger.name_to_value.get(key, 0) + value)
        else:
            (logger.record if summing == side_channels.LATEST else logger.record_mean)(key, value)
