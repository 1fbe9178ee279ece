"""What the messages of a `.demo` file mean, in each of its layouts.

A record is a bare AgentInfo up to ML-Agents 0.11, and from 0.12 a pair of an AgentInfo and an action. The action is a
list of floats until late 2020, and after that a list of continuous values and one of discrete choices.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from recall_rl.base.arrays import SINGLE, Arrays, unnamed
from recall_rl.episodes.columns import combine
from recall_rl.episodes.demos import limits
from recall_rl.episodes.demos.png import decode_image
from recall_rl.episodes.demos.protobuf import Message, message_classes

# The keys of a hybrid action.
CONTINUOUS, DISCRETE = "continuous", "discrete"

# Unity records whatever Heuristic() returns.
ADVICE = "Make Heuristic() agree with the Behavior Parameters, and record again"

_MESSAGES = message_classes(
    {
        "Brain": "old_sizes 3 *int32, old_cameras 4 *Camera, old_is_continuous 6 int32, actions 9 ActionSizes",
        "Camera": "width 1 int32, height 2 int32, is_grey 3 bool",
        "ActionSizes": "continuous 1 int32, branch_count 2 int32, branches 3 *int32",
        "Pair": "info 1 Info, action 2 Action",
        "Info": (
            "old_vector 1 *float, old_images 2 *bytes, old_action 4 *float, reward 7 float, done 8 bool, "
            "max_step_reached 9 bool, forbidden 11 *bool, sensors 13 *Sensor"
        ),
        "Action": "old_values 1 *float, continuous 6 *float, discrete 7 *int32",
        "Sensor": "shape 1 *int32, compression 2 int32, png 3 bytes, floats 4 Floats, mapping 5 *int32, name 8 bytes",
        "Floats": "data 1 *float",
    }
)


class Record(NamedTuple):
    obs: dict[str, np.ndarray]
    continuous: np.ndarray  # float32; both are empty if the record has no action
    discrete: np.ndarray  # int64
    reward: float
    done: bool
    max_step_reached: bool
    forbidden: list[bool]  # the branches side by side; empty if the record has no mask


class Behaviour:
    """Decodes the records of one file, given its Brain message and its first record."""

    def __init__(self, description: Message, first: Message) -> None:
        brain = description.parse(_MESSAGES["Brain"])
        self.has_typed_actions = bool(brain.actions.continuous or brain.actions.branch_count)
        if self.has_typed_actions:
            self.continuous, self.branches = brain.actions.continuous, brain.actions.branches[:]
        elif brain.old_is_continuous:
            self.continuous, self.branches = sum(brain.old_sizes[:1]), []
        else:
            self.continuous, self.branches = 0, brain.old_sizes[:]
        if self.continuous < 0 or min(self.branches, default=1) < 1 or not (self.continuous or self.branches):
            raise ValueError(f"its actions have {self.continuous} continuous values and branches {self.branches!r:.80}")
        self.mask_size = sum(self.branches)
        self.is_paired = max(first.field_numbers(), default=0) <= 2
        self._camera_shapes = [(one.height, one.width, 1 if one.is_grey else 3) for one in brain.old_cameras]

    def record(self, message: Message) -> Record:
        parsed = message.parse(_MESSAGES["Pair" if self.is_paired else "Info"])
        info = parsed.info if self.is_paired else parsed
        mask = info.forbidden[:]
        mask = mask if len(mask) == self.mask_size and any(mask) else []
        obs, action = self._observation(info), self._action(parsed)
        return Record(obs, *action, info.reward, info.done, info.max_step_reached, mask)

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
            raise ValueError(f"the action {action!r:.80} lies outside the branches {self.branches!r:.80}. {ADVICE}")
        if self.continuous:
            return {CONTINUOUS: continuous, DISCRETE: discrete} if self.branches else continuous
        return discrete

    def _action(self, record: Any) -> tuple[np.ndarray, np.ndarray]:
        if self.is_paired and (record.action.continuous or record.action.discrete):
            return _floats(record.action.continuous), np.array(record.action.discrete[:], np.int64)
        values = _floats(record.action.old_values if self.is_paired else record.old_action)
        choices = values[self.continuous :].tolist()
        if not all(choice.is_integer() and abs(choice) < 2**31 for choice in choices):
            raise ValueError(f"the action {choices!r:.80} is not a list of indices. {ADVICE}")
        return values[: self.continuous], np.array(choices, np.int64)

    def _observation(self, info: Any) -> dict[str, np.ndarray]:
        names = [sensor.name.decode(errors="replace") for sensor in info.sensors]
        arrays = [_sensor_values(sensor) for sensor in info.sensors]
        if not self.is_paired:
            images = info.old_images
            if len(images) != len(self._camera_shapes):
                raise ValueError(f"it has {len(images)} image(s) for {len(self._camera_shapes)} camera(s)")
            arrays += [decode_image(image, shape, []) for image, shape in zip(images, self._camera_shapes, strict=True)]
            arrays.append(_floats(info.old_vector))
        if not arrays:
            raise ValueError("it has no observation")
        if len({name for name in names if name and name.isprintable()}) < len(arrays):
            names = [f"obs_{index}" for index in range(len(arrays))]
        # Old versions write a vector sensor even if it is empty.
        parts = {name: array for name, array in zip(names, arrays, strict=True) if array.size}
        return parts if len(parts) > 1 else {SINGLE: next(iter(parts.values()), arrays[0])}


def observations(records: list[Record]) -> Arrays:
    return unnamed(combine(np.array, [record.obs for record in records]))


def _floats(values: Any) -> np.ndarray:
    return np.array(values[:], np.float32)


def _sensor_values(sensor: Any) -> np.ndarray:
    shape = sensor.shape[:]
    if not 0 < len(shape) <= limits.SENSOR_AXES or min(shape) < 0:
        raise ValueError(f"a sensor has the shape {shape!r:.80}")
    if compression := sensor.compression:
        if compression != 1:
            raise ValueError(f"a sensor has the unknown compression {compression}")
        return decode_image(sensor.png, shape, sensor.mapping[:])
    values = _floats(sensor.floats.data)
    if len(values) != math.prod(shape):
        raise ValueError(f"a sensor of shape {tuple(shape)} has {len(values)} values")
    return values.reshape(shape) if len(values) else values
