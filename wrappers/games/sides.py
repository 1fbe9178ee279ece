"""The observations and action masks of a PettingZoo game's agents, as arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from recall_rl.base.arrays import Arrays, unnamed
from recall_rl.base.spaces.actions import MASK_KEY, ActionSpec, mask_in, mask_keys
from recall_rl.base.spaces.observations import ObservationSpec, Sensor
from recall_rl.wrappers.vector.conversion import converted
from recall_rl.wrappers.vector.masks import METHOD


class Side:
    """Seats that one policy can play."""

    def __init__(self, name: str, seats: Sequence[Any], game: Any) -> None:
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

    def masks(self, observations: Sequence[Any], infos: Sequence[dict[str, Any]]) -> np.ndarray:
        """Bool [n, mask_size], from each observation or else its info."""
        found = [self._find_mask(observation, info) for observation, info in zip(observations, infos, strict=True)]
        masks = None
        if any(mask is not None for mask in found):
            masks = self.actions.masks([self._everything if mask is None else mask for mask in found], len(found))
        return np.ones((len(found), self.actions.mask_size), np.bool_) if masks is None else masks

    def _find_mask(self, observation: Any, info: dict[str, Any]) -> Any:
        """Wherever `MaskReader` would find the learner's."""
        if self._mask_keys and self._mask_keys != [MASK_KEY]:  # under the plural, or in a part for each branch
            parts = self.observations.flatten(observation)
            return np.ravel(mask_in({key: np.array([parts[key]]) for key in self._mask_keys}, self.actions))  # type: ignore[arg-type]
        if type(observation) is not np.ndarray and isinstance(observation, Mapping) and MASK_KEY in observation:
            return observation[MASK_KEY]
        return info.get(MASK_KEY, info.get(METHOD))


def _stack(sensor: Sensor, values: list[Any], envs: Sequence[int]) -> np.ndarray:
    try:
        rows = np.array(values)
        if rows.shape[1:] == sensor.shape and (
            rows.dtype == sensor.dtype or rows.dtype.kind == sensor.dtype.kind == "f"
        ):
            return rows.astype(sensor.dtype, copy=False)
    except ValueError:  # their shapes differ
        pass
    return np.array([converted(sensor, value, env) for value, env in zip(values, envs, strict=True)], sensor.dtype)
