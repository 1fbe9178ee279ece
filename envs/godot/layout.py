"""A game's description of its agents, as Gymnasium spaces."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from gymnasium import spaces
from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from recall_rl.envs.godot.channel import Message
from recall_rl.envs.link import GameFault

MAX_AGENTS = 100_000
# Values in one agent's observation, or in its action. A 4K colour image has 25 million.
MAX_VALUES = 2**25
_LISTED = BeforeValidator(lambda value: value if isinstance(value, list) else [value])


@dataclass(frozen=True)
class Layout:
    """Both spaces keep the game's key order, which the plugin's ONNX inference relies on."""

    n_agents: int
    observations: spaces.Dict
    actions: spaces.Dict
    policy_names: tuple[str, ...]

    @property
    def action_space(self) -> spaces.Space:
        """A lone action stands by itself, so that stock algorithms can take it."""
        return next(iter(self.actions.values())) if len(self.actions) == 1 else self.actions


def is_image(key: str) -> bool:
    return "2d" in key


class _Observation(BaseModel):
    size: Annotated[list[Annotated[int, Field(ge=1)]], Field(min_length=1, max_length=8), _LISTED]
    space: Literal["box", "discrete"]
    # The plugin does not hold observations to any range, so there are only the bounds that the game declares.
    low: object = -math.inf
    high: object = math.inf

    def build(self, key: str) -> spaces.Space:
        if self.space == "discrete":
            if len(self.size) > 1:
                raise GameFault(f"gave the size of {key!r} as {self.size}, where one number is needed")
            return spaces.Discrete(self.size[0])
        if is_image(key):
            return spaces.Box(0, 255, self.size, np.uint8)
        try:
            with np.errstate(over="ignore"):
                low, high = (np.broadcast_to(np.asarray(one, np.float32), self.size) for one in (self.low, self.high))
            return spaces.Box(low, high, self.size, np.float32)
        except (ValueError, TypeError, OverflowError):
            raise GameFault(f"gave {key!r} an unusable low and high: {self.low!r:.40}, {self.high!r:.40}") from None


class _Action(BaseModel):
    size: Annotated[list[Annotated[int, Field(ge=1)]], Field(min_length=1, max_length=1), _LISTED]
    action_type: Literal["discrete", "continuous"]

    def build(self, key: str) -> spaces.Space:
        is_discrete = self.action_type == "discrete"
        return spaces.Discrete(self.size[0]) if is_discrete else spaces.Box(-1, 1, self.size, np.float32)


class _Description(BaseModel):
    """Older plugins send one space, and newer ones a list with one for each agent."""

    n_agents: Annotated[int, Field(ge=1, le=MAX_AGENTS)]
    observation_space: Annotated[list[Annotated[dict[str, _Observation], Field(min_length=1)]], _LISTED]
    action_space: Annotated[list[Annotated[dict[str, _Action], Field(min_length=1)]], _LISTED]
    agent_policy_names: list[str] = []


def read_layout(message: Message) -> Layout:
    try:
        game = _Description.model_validate(message)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(part for part in first["loc"] if isinstance(part, str))
        raise GameFault(f"gave {place} as {first['input']!r:.80}: {first['msg']}") from None
    for field in "observation_space", "action_space", "agent_policy_names":
        if isinstance(entries := message.get(field), list) and len(entries) != game.n_agents:
            raise GameFault(f"has {game.n_agents} agents but sent {len(entries)} entries in {field}")
    observations = _space("observation_space", game.observation_space)
    names = game.agent_policy_names or ["shared_policy"] * game.n_agents
    return Layout(game.n_agents, observations, _space("action_space", game.action_space), tuple(names))


def _space(field: str, agents: Sequence[Mapping[str, _Observation | _Action]]) -> spaces.Dict:
    for agent, other in enumerate(agents):
        if other != agents[0]:
            raise GameFault(
                f"has agents that differ in their {field}, so one policy cannot drive them: "
                f"agent 0 has {agents[0]!r:.200} and agent {agent} has {other!r:.200}"
            )
    if (total := sum(math.prod(part.size) for part in agents[0].values())) > MAX_VALUES:
        raise GameFault(f"declared an {field} of {total:,} values, and the limit is {MAX_VALUES:,}")
    return spaces.Dict([(key, part.build(key)) for key, part in agents[0].items()])  # pairs, which it does not sort
