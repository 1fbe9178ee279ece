"""The sides of a PettingZoo game: who plays with whom, and their observations and action masks as arrays."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from recall_rl.base.arguments import unknown_name
from recall_rl.base.arrays import Arrays, unnamed
from recall_rl.base.spaces.actions import MASK_KEY, ActionSpec, mask_in, mask_keys
from recall_rl.base.spaces.observations import ObservationSpec, Sensor
from recall_rl.wrappers.games.game import Seat
from recall_rl.wrappers.vector.batched import Info, mask_of
from recall_rl.wrappers.vector.conversion import converted

Lineup = Mapping[str, Sequence[Seat]]  # by team


class Side:
    """Seats that one policy can play."""

    def __init__(self, name: str, seats: Sequence[Seat], game: Any) -> None:
        self.name, self.seats = name, tuple(seats)
        self.spaces, *others = [(game.observation_space(seat), game.action_space(seat)) for seat in seats]
        for seat, spaces in zip(seats[1:], others, strict=True):
            if spaces != self.spaces:
                raise ValueError(
                    f"One policy plays all of team {name!r}, but {seats[0]!r} has the spaces {self.spaces} and "
                    f"{seat!r} has {spaces}"
                )
        self.observations, self.actions = ObservationSpec(self.spaces[0]), ActionSpec(self.spaces[1])
        self._everything = np.ones(self.actions.mask_size, np.bool_)
        self._mask_keys = mask_keys(self.observations.sensors)

    def stack(self, observations: Sequence[Any], envs: Sequence[int]) -> Arrays:
        """The games' own observations as a new flat batch. `envs` numbers them, for messages."""
        spec, keys = self.observations, self.observations.sensors.keys()
        rows = [one if type(one) is dict and one.keys() == keys else spec.flatten(one) for one in observations]
        return unnamed({key: _stack(spec.sensors[key], [row[key] for row in rows], envs) for key in keys})

    def masks(self, observations: Sequence[Any], infos: Sequence[Info]) -> np.ndarray:
        """Bool [n, mask_size], from each observation or else its info."""
        found = [self._find_mask(observation, info) for observation, info in zip(observations, infos, strict=True)]
        masks = None
        if any(mask is not None for mask in found):
            masks = self.actions.masks([self._everything if mask is None else mask for mask in found], len(found))
        return np.ones((len(found), self.actions.mask_size), np.bool_) if masks is None else masks

    def _find_mask(self, observation: Any, info: Info) -> Any:
        """Wherever `MaskReader` would find the learner's."""
        if self._mask_keys and self._mask_keys != [MASK_KEY]:  # under the plural, or in a part for each branch
            parts = self.observations.flatten(observation)
            return np.ravel(mask_in({key: np.array([parts[key]]) for key in self._mask_keys}, self.actions))  # type: ignore[arg-type]
        if type(observation) is not np.ndarray and isinstance(observation, Mapping) and MASK_KEY in observation:
            return observation[MASK_KEY]
        return mask_of(info)


def find_teams(game: Any, lineup: Lineup | None) -> tuple[Side, Side]:
    """Unless `lineup` says, two seats are two teams, and more are grouped by name: "red_0", "red_1", "blue_0"."""
    seats = list(game.possible_agents)
    if lineup is None:
        lineup = {str(seat): [seat] for seat in seats} if len(seats) == 2 or is_one_team(seats) else _by_name(seats)
    elif not isinstance(lineup, Mapping) or not all(isinstance(one, list | tuple) and one for one in lineup.values()):
        raise ValueError(f"teams must map each team's name to a list of its agents, not {lineup!r:.200}")
    if len(lineup) != 2:
        raise ValueError(
            f"Self-play needs exactly two teams, but this game has {len(lineup)}: {list(lineup)!r:.200}. "
            "If its agents do form two teams, name them: teams={'red': [...], 'blue': [...]}. "
            "If they all cooperate, use Team, or on the command line --set team=true."
        )
    listed = [seat for members in lineup.values() for seat in members]
    if len(listed) != len(seats) or any(seat not in listed for seat in seats):
        raise ValueError(f"teams must list each of the game's agents once: {seats!r:.200}, not {listed!r:.200}")
    first, second = (Side(str(name), members, game) for name, members in lineup.items())
    return first, second


def is_one_team(seats: list[Seat]) -> bool:
    """Whether the names show no two sides: they are all alike but for a number, and are not just two."""
    return len(seats) != 2 and len(_by_name(seats)) == 1


def _by_name(seats: list[Seat]) -> Lineup:
    groups: dict[str, list[Seat]] = {}
    for seat in seats:
        groups.setdefault(re.sub(r"[_ -]?\d+$", "", str(seat)), []).append(seat)
    return groups


def team_index(teams: tuple[Side, Side], team: object) -> int:
    """0 or 1, for a team's name or position."""
    names = [one.name for one in teams]
    if str(team) in names:
        return names.index(str(team))
    if isinstance(team, Integral) and not isinstance(team, bool) and int(team) in (0, 1):
        return int(team)
    raise ValueError(unknown_name("team", team, names))


def _stack(sensor: Sensor, values: list[Any], envs: Sequence[int]) -> np.ndarray:
    with contextlib.suppress(ValueError):  # their shapes differ
        rows = np.array(values)
        is_exact = rows.dtype == sensor.dtype or rows.dtype.kind == sensor.dtype.kind == "f"
        if is_exact and rows.shape[1:] == sensor.shape:
            return rows.astype(sensor.dtype, copy=False)
    return np.array([converted(sensor, value, env) for value, env in zip(values, envs, strict=True)], sensor.dtype)
