"""What the messages of a `.demo` file mean, in each of its layouts.

A record is a bare AgentInfo up to ML-Agents 0.11, and from 0.12 a pair of an AgentInfo and an action. The action is a
list of floats until late 2020, and after that a list of continuous values and one of discrete choices.
"""

import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from recall_rl.base.arrays import SINGLE, Arrays, unnamed
from recall_rl.episodes.demos import limits
from recall_rl.episodes.demos.png import decode_image
from recall_rl.episodes.demos.protobuf import Message

# The keys of a hybrid action.
CONTINUOUS, DISCRETE = "continuous", "discrete"


class BrainField(IntEnum):
    OLD_ACTION_SIZES = 3
    OLD_CAMERAS = 4  # each: 1 width, 2 height, 3 grey
    OLD_IS_CONTINUOUS = 6
    ACTION_SPEC = 9  # 1 continuous values, 2 branches, 3 branch sizes


class InfoField(IntEnum):
    OLD_VECTOR = 1
    OLD_IMAGES = 2
    OLD_ACTION = 4
    REWARD = 7
    DONE = 8
    MAX_STEP_REACHED = 9
    MASK = 11
    OBSERVATIONS = 13


class ActionField(IntEnum):
    OLD_VALUES = 1
    CONTINUOUS = 6
    DISCRETE = 7


class SensorField(IntEnum):
    SHAPE = 1
    COMPRESSION = 2
    PNG = 3
    FLOATS = 4
    CHANNEL_MAPPING = 5
    NAME = 8


class BadActionError(ValueError):
    """A sound record of an action that the agent does not have. Unity records whatever Heuristic() returns."""

    def __str__(self) -> str:
        return f"{self.args[0]}. Make Heuristic() agree with the Behavior Parameters, and record again"


class Record(NamedTuple):
    obs: dict[str, np.ndarray]
    continuous: np.ndarray  # float32; both are empty if the record has no action
    discrete: np.ndarray  # int64
    reward: float
    done: bool
    max_step_reached: bool
    forbidden: list[int]  # the branches side by side; empty if the record has no mask


class Behaviour:
    """Decodes the records of one file, given its Brain message and its first record."""

    def __init__(self, brain: Message, first: Message) -> None:
        spec = brain.message(BrainField.ACTION_SPEC)
        self.has_typed_actions = bool(spec.integer(1) or spec.integer(2))
        sizes = brain.integers(BrainField.OLD_ACTION_SIZES)
        if self.has_typed_actions:
            self.continuous, self.branches = spec.integer(1), spec.integers(3)
        elif brain.integer(BrainField.OLD_IS_CONTINUOUS):
            self.continuous, self.branches = sum(sizes[:1]), []
        else:
            self.continuous, self.branches = 0, sizes
        if self.continuous < 0 or min(self.branches, default=1) < 1 or not (self.continuous or self.branches):
            raise ValueError(f"its actions have {self.continuous} continuous values and branches {self.branches!r:.80}")
        self.mask_size = sum(self.branches)
        self.is_paired = max(first.fields, default=0) <= 2
        self._camera_shapes = [
            (camera.integer(2), camera.integer(1), 1 if camera.integer(3) else 3)
            for camera in map(Message, [] if self.is_paired else brain.blobs(BrainField.OLD_CAMERAS))
        ]

    def record(self, message: Message) -> Record:
        info = message.message(1) if self.is_paired else message
        mask = info.integers(InfoField.MASK)
        return Record(
            self._observation(info),
            *self._action(message),
            info.real(InfoField.REWARD),
            bool(info.integer(InfoField.DONE)),
            bool(info.integer(InfoField.MAX_STEP_REACHED)),
            mask if len(mask) == self.mask_size and any(mask) else [],
        )

    def actions(self, records: list[Record]) -> Arrays:
        """The records' actions: float32 [T, n], int64 [T, branches], or a dict of both kinds."""
        expected = (self.continuous, len(self.branches))
        for record in records:
            if (found := (len(record.continuous), len(record.discrete))) != expected:
                raise ValueError(f"an action has {found} continuous and discrete values instead of {expected}")
        continuous = np.array([record.continuous for record in records])
        discrete = np.array([record.discrete for record in records])
        if (outside := ((discrete < 0) | (discrete >= self.branches)).any(axis=1)).any():
            action = discrete[outside.argmax()].tolist()
            raise BadActionError(
                f"the action {action!r:.80} lies outside the branches {self.branches!r:.80}, whose choices count from 0"
            )
        if self.continuous:
            return {CONTINUOUS: continuous, DISCRETE: discrete} if self.branches else continuous
        return discrete

    def _action(self, message: Message) -> tuple[np.ndarray, np.ndarray]:
        if self.is_paired:
            action = message.message(2)
            continuous, discrete = action.reals(ActionField.CONTINUOUS), action.integers(ActionField.DISCRETE)
            if len(continuous) or discrete:
                return continuous, np.array(discrete, np.int64)
            values = action.reals(ActionField.OLD_VALUES)
        else:
            values = message.reals(InfoField.OLD_ACTION)
        choices = values[self.continuous :].tolist()
        if not all(choice.is_integer() and abs(choice) < 2**31 for choice in choices):
            raise BadActionError(f"the action {values.tolist()!r:.80} is not {self.continuous} values and then indices")
        return values[: self.continuous], np.array(choices, np.int64)

    def _observation(self, info: Message) -> dict[str, np.ndarray]:
        sensors = [Message(blob) for blob in info.blobs(InfoField.OBSERVATIONS)]
        names = [sensor.blob(SensorField.NAME).decode(errors="replace") for sensor in sensors]
        arrays = [_sensor_values(sensor) for sensor in sensors]
        if not self.is_paired:
            images = info.blobs(InfoField.OLD_IMAGES)
            if len(images) != len(self._camera_shapes):
                raise ValueError(f"it has {len(images)} image(s) for {len(self._camera_shapes)} camera(s)")
            arrays += [decode_image(image, shape, []) for image, shape in zip(images, self._camera_shapes, strict=True)]
            arrays.append(info.reals(InfoField.OLD_VECTOR))
        if not arrays:
            raise ValueError("it has no observation")
        if len({name for name in names if name and name.isprintable()}) < len(arrays):
            names = [f"obs_{index}" for index in range(len(arrays))]
        # Old versions write a vector sensor even if it is empty.
        parts = {name: array for name, array in zip(names, arrays, strict=True) if array.size}
        return parts if len(parts) > 1 else {SINGLE: next(iter(parts.values()), arrays[0])}


def observations(records: list[Record]) -> Arrays:
    return unnamed({key: np.array([record.obs[key] for record in records]) for key in records[0].obs})


def _sensor_values(sensor: Message) -> np.ndarray:
    shape = sensor.integers(SensorField.SHAPE)
    if not 0 < len(shape) <= limits.SENSOR_AXES or min(shape) < 0:
        raise ValueError(f"a sensor has the shape {shape!r:.80}")
    if compression := sensor.integer(SensorField.COMPRESSION):
        if compression != 1:
            raise ValueError(f"a sensor has the unknown compression {compression}")
        return decode_image(sensor.blob(SensorField.PNG), shape, sensor.integers(SensorField.CHANNEL_MAPPING))
    values = sensor.message(SensorField.FLOATS).reals(1)
    if len(values) != math.prod(shape):
        raise ValueError(f"a sensor of shape {tuple(shape)} has {len(values)} values")
    return values.reshape(shape) if len(values) else values
