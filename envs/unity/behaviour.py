"""A behaviour's spaces, and its agents' messages as arrays. Images have their channels first."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium import spaces

from recall_rl.base.arrays import SINGLE, Arrays, unnamed
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.layout import with_layout
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.envs.link import GameFault
from recall_rl.envs.unity.messages import PNG, AgentInfo
from recall_rl.episodes.demos.ml_agents_records import CONTINUOUS, DISCRETE
from recall_rl.episodes.demos.png import decode_image

Action = np.ndarray | Mapping[str, np.ndarray]  # a member of `Controls.space()`


def split_name(full_name: str) -> tuple[str, str]:
    """The behaviour and the team in a name such as "Striker?team=1"."""
    name, _, team = full_name.partition("?team=")
    return name, team or "0"


class Controls:
    """A behaviour's actions."""

    def __init__(self, behaviour: Any) -> None:
        sizes, old = behaviour.actions, list(behaviour.old_sizes)
        self._is_old = not (sizes.continuous or sizes.branches)  # before protocol 1.3, a game has one kind only
        self.continuous, self.branches = sizes.continuous, list(sizes.branches)
        if self._is_old:
            self.continuous, self.branches = (sum(old[:1]), []) if behaviour.old_is_continuous else (0, old)

    def space(self) -> spaces.Space:
        parts: dict[str, spaces.Space] = {}
        if self.continuous:
            parts[CONTINUOUS] = spaces.Box(-1, 1, (self.continuous,), np.float32)
        if self.branches:
            is_single = len(self.branches) == 1
            parts[DISCRETE] = spaces.Discrete(self.branches[0]) if is_single else spaces.MultiDiscrete(self.branches)
        return next(iter(parts.values())) if len(parts) == 1 else spaces.Dict(parts)

    def fields(self, action: Action | None, agent: AgentInfo) -> dict[str, list]:
        """Of the message for an action. None idles, with zeros and in each branch the first choice that is allowed."""
        if action is None:
            values, edges = [0.0] * self.continuous, np.cumsum([0, *self.branches]).tolist()
            choices = [max(agent.forbidden[low:high].find(0), 0) for low, high in pairwise(edges)]
        else:
            parts = action if isinstance(action, Mapping) else {CONTINUOUS if self.continuous else DISCRETE: action}
            values, choices = (np.ravel(parts.get(kind, [])).tolist() for kind in (CONTINUOUS, DISCRETE))
            if (len(values), len(choices)) != (self.continuous, len(self.branches)):
                raise ValueError(f"The action {action!r:.80} is not one of {self.space()}")
        return {"continuous": values, "discrete": choices, "old_values": values + choices if self._is_old else []}


class Behaviour:
    """The `Reader` of its agents' messages, built from the first of them."""

    def __init__(self, name: str, controls: Controls, agent: AgentInfo, package: str = "3.0") -> None:
        """`package` is the version of ML-Agents in the game."""
        if not agent.sensors or not (controls.continuous or controls.branches):
            raise GameFault(f"has a behaviour {name!r} with no {'actions' if agent.sensors else 'sensors'}")
        self.name, self._forms = name, _forms(agent)
        names = [sensor.name for sensor in agent.sensors]
        if len({one for one in names if one and one.isprintable() and "." not in one}) < len(names):
            names = [f"obs_{index}" for index in range(len(names))]
        self._keys = names if len(names) > 1 else [SINGLE]
        boxes = [_box(array, package) for array in self._arrays(agent)]
        # From pairs, since a Dict would sort its keys, and an export must number the sensors as the game does.
        space = spaces.Dict(list(zip(names, boxes, strict=True))) if len(boxes) > 1 else boxes[0]
        self.observations, self.actions = ObservationSpec(space), ActionSpec(controls.space())

    def stack(self, observations: Sequence[AgentInfo], envs: Sequence[int]) -> Arrays:
        columns = zip(*map(self._arrays, observations), strict=True)
        return unnamed({key: np.array(column) for key, column in zip(self._keys, columns, strict=True)})

    def masks(self, observations: Sequence[AgentInfo], infos: Sequence[object]) -> np.ndarray:
        size = self.actions.mask_size
        rows = [agent.forbidden if len(agent.forbidden) == size else bytes(size) for agent in observations]
        return np.frombuffer(b"".join(rows), np.uint8).reshape(len(rows), size) == 0

    def _arrays(self, agent: AgentInfo) -> list[np.ndarray]:
        if (forms := _forms(agent)) != self._forms:
            shapes = [[shape for shape, _ in one] for one in (forms, self._forms)]
            raise GameFault(f"has a {self.name!r} agent with the sensors {shapes[0]}, where the first had {shapes[1]}")
        try:
            return [_array(sensor, shape) for sensor, (shape, _) in zip(agent.sensors, forms, strict=True)]
        except ValueError as error:
            raise GameFault(f"sent an observation of {self.name!r} that cannot be read: {error}") from None


def _box(array: np.ndarray, package: str) -> spaces.Space:
    if array.dtype == np.uint8:
        return with_layout(spaces.Box(0, 255, array.shape, np.uint8), channels_first=True)
    box = spaces.Box(-np.inf, np.inf, array.shape, np.float32)
    # Before package 3, an image that is not compressed comes with its channels last.
    return with_layout(box, channels_first=not package.startswith(("1.", "2."))) if array.ndim == 3 else box


def _forms(agent: AgentInfo) -> list[tuple[list[int], int]]:
    return [(sensor.shape[:], sensor.compression) for sensor in agent.sensors]


def _array(sensor: Any, shape: list[int]) -> np.ndarray:
    if sensor.compression == PNG:
        return decode_image(sensor.png, shape, sensor.mapping[:]).transpose(2, 0, 1)
    data = sensor.floats.data
    if len(data) != 4 * math.prod(shape):
        raise ValueError(f"a sensor of shape {tuple(shape)} has {len(data) // 4} values")
    return np.frombuffer(data, "<f4").reshape(shape)
