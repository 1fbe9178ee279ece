"""A game's description of its agents, as Gymnasium spaces."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from recall_rl.envs.godot.channel import GameFault

MAX_AGENTS = 100_000
# Values in one agent's observation, or in its action. A 4K colour image has 25 million.
MAX_VALUES = 2**25
_MAX_AXES = 8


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


def read_layout(message: dict[str, Any]) -> Layout:
    n_agents = _count("n_agents", message.get("n_agents"), MAX_AGENTS)
    observations = _shared_entries(message, "observation_space", n_agents)
    actions = _shared_entries(message, "action_space", n_agents)
    names = message.get("agent_policy_names", ["shared_policy"] * n_agents)
    if not (isinstance(names, list) and len(names) == n_agents and all(isinstance(name, str) for name in names)):
        raise GameFault(f"sent agent_policy_names that are not {n_agents} names: {names!r:.80}")
    # Given pairs, Gymnasium does not sort the keys.
    return Layout(
        n_agents,
        spaces.Dict([(key, _observation_space(key, entry)) for key, entry in observations.items()]),
        spaces.Dict([(key, _action_space(key, entry)) for key, entry in actions.items()]),
        tuple(names),
    )


def _shared_entries(message: dict[str, Any], field: str, n_agents: int) -> dict[str, dict[str, Any]]:
    """Older plugins send one space, and newer ones a list with one for each agent."""
    entries = message.get(field)
    if isinstance(entries, list):
        if len(entries) != n_agents:
            raise GameFault(f"has {n_agents} agents but sent {len(entries)} entries in {field}")
        for agent, other in enumerate(entries):
            if other != entries[0]:
                raise GameFault(
                    f"has agents that differ in their {field}, so one policy cannot drive them: "
                    f"agent 0 has {entries[0]!r:.200} and agent {agent} has {other!r:.200}"
                )
        entries = entries[0]
    if not (isinstance(entries, dict) and entries and all(isinstance(entry, dict) for entry in entries.values())):
        raise GameFault(f"sent an {field} that is not a dictionary of named parts: {entries!r:.80}")
    total = sum(math.prod(_shape(key, entry)) for key, entry in entries.items())
    if total > MAX_VALUES:
        raise GameFault(f"declared an {field} of {total:,} values, and the limit is {MAX_VALUES:,}")
    return entries


def _observation_space(key: str, entry: dict[str, Any]) -> spaces.Space:
    kind = entry.get("space")
    if kind == "discrete":
        return spaces.Discrete(_length(key, entry))
    if kind != "box":
        raise GameFault(f"declared the observation {key!r} with the space {kind!r:.40}, not 'box' or 'discrete'")
    shape = _shape(key, entry)
    if is_image(key):
        return spaces.Box(0, 255, shape, np.uint8)
    # The plugin does not hold observations to any range, so there are only the bounds that the game declares.
    bounds = entry.get("low", -math.inf), entry.get("high", math.inf)
    try:
        with np.errstate(over="ignore"):
            low, high = (np.broadcast_to(np.asarray(bound, np.float32), shape) for bound in bounds)
        return spaces.Box(low, high, shape, np.float32)
    except (ValueError, TypeError, OverflowError):
        raise GameFault(f"declared the observation {key!r} with unusable low and high: {bounds!r:.80}") from None


def _action_space(key: str, entry: dict[str, Any]) -> spaces.Space:
    kind = entry.get("action_type")
    if kind == "discrete":
        return spaces.Discrete(_length(key, entry))
    if kind == "continuous":
        return spaces.Box(-1, 1, (_length(key, entry),), np.float32)
    raise GameFault(f"declared the action {key!r} with the action_type {kind!r:.40}, not 'discrete' or 'continuous'")


def _shape(key: str, entry: dict[str, Any]) -> tuple[int, ...]:
    size = entry.get("size")
    axes = size if isinstance(size, list) else [size]
    if not 1 <= len(axes) <= _MAX_AXES:
        raise GameFault(f"gave the size of {key!r} as {size!r:.40}, which does not have 1 to {_MAX_AXES} axes")
    return tuple(_count(f"the size of {key!r}", axis, MAX_VALUES) for axis in axes)


def _length(key: str, entry: dict[str, Any]) -> int:
    shape = _shape(key, entry)
    if len(shape) > 1:
        raise GameFault(f"gave the size of {key!r} as {list(shape)}, where one number is needed")
    return shape[0]


def _count(name: str, value: Any, limit: int) -> int:
    """Whole floats count too: the camera sensor takes its size from a Vector2."""
    if type(value) not in (int, float) or not 1 <= value <= limit or value != int(value):
        raise GameFault(f"gave {name} as {value!r:.40}, not a whole number from 1 to {limit:,}")
    return int(value)
