"""One game in steps: which behaviours it has, who asks for a decision, and the answer to each."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

from recall_rl.base.arguments import unknown_name
from recall_rl.envs.unity import side_channels
from recall_rl.envs.unity.behaviour import Action, Controls, split_name
from recall_rl.envs.unity.link import UnityLink
from recall_rl.envs.unity.messages import RESET, AgentInfo, Message

# Agents may take their first decisions at different times, so a game is watched until no new ones have shown up for
# this many exchanges. A behaviour that the user has named is awaited for longer.
QUIET_EXCHANGES, MOST_EXCHANGES = 20, 1000


class Game:
    def __init__(self, link: UnityLink) -> None:
        self.link = link
        self.controls: dict[str, Controls] = {}  # by full name, which includes the team
        self.agents: dict[str, list[AgentInfo]] = {}  # those in the latest output, by full name
        self.actions: dict[int, Action] = {}  # for the next `send`, by agent's id; the others get an idle one
        self.side_channel = b""  # for the next `send`

    def send(self, reset: bool = False) -> None:
        message = Message()
        step = message.input.step
        step.SetInParent()
        step.side_channel, self.side_channel = self.side_channel, b""
        if reset:
            step.command = RESET
        for name, agents in () if reset else self.agents.items():
            if deciding := [agent for agent in agents if not agent.done]:
                items, controls = step.behaviours.add(name=name).actions.items, self.controls[name]
                for agent in deciding:
                    items.add(**controls.fields(self.actions.get(agent.id), agent))
        self.actions = {}
        self.link.send(message)

    def receive(self, timeout: float = 0) -> list[tuple[str, float, int]]:
        """Returns the statistics that came with the output."""
        output = self.link.receive(timeout)
        self.controls |= {behaviour.name: Controls(behaviour) for behaviour in output.greeting.behaviours}
        self.agents = {entry.name: entry.agents.items for entry in output.step.behaviours if entry.agents.items}
        for name in self.agents.keys() - self.controls.keys():
            self.link.fail(f"sent agents of the behaviour {name!r:.80}, which it has not described")
        try:
            return list(side_channels.statistics(output.step.side_channel))
        except struct.error:
            self.link.fail("sent side channel data that is cut off")

    def agents_of(self, behaviour: str) -> Iterator[tuple[str, AgentInfo]]:
        """Those in the latest output, each after its team."""
        for full_name, agents in self.agents.items():
            name, team = split_name(full_name)
            if name == behaviour:
                yield from ((team, agent) for agent in agents)


@dataclass
class Census:
    """What a game has of one behaviour."""

    controls: Controls
    first: AgentInfo
    has_groups: bool = False
    living: dict[str, set[int]] = field(default_factory=dict)  # agents' ids by team
    most: dict[str, int] = field(default_factory=dict)  # at one time, by team


def survey(game: Game, wanted: str | None, timeout: float) -> dict[str, Census]:
    """Reset a game that has just been greeted, and watch it idle. Its scene may take `timeout` to load."""
    found: dict[str, Census] = {}
    quiet = 0
    for exchange in range(MOST_EXCHANGES):
        game.send(reset=not exchange)
        game.receive(0 if exchange else timeout)
        quiet += 1
        for full_name, agents in game.agents.items():
            name, team = split_name(full_name)
            census = found.setdefault(name, Census(game.controls[full_name], agents[0]))
            living = census.living.setdefault(team, set())
            for agent in agents:
                (living.discard if agent.done else living.add)(agent.id)
                census.has_groups |= agent.group > 0
            if len(living) > census.most.get(team, 0):
                census.most[team], quiet = len(living), 0
        if quiet >= QUIET_EXCHANGES and (wanted is None or wanted in found):
            break
    return {name: census for name, census in found.items() if census.most}


def choose_behaviour(found: dict[str, Census], wanted: str | None) -> str:
    if not found:
        raise ValueError("No agent of the game asked for a decision. Does each have a Decision Requester?")
    if wanted is None and len(found) == 1:
        return next(iter(found))
    if wanted is None:
        raise ValueError(f"The game has the behaviours {sorted(found)}. Name one with behavior= or --behavior.")
    if wanted not in found:
        raise ValueError(f"{unknown_name('behavior', wanted, found)} The game has {sorted(found)}.")
    return wanted
