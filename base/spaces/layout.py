"""Where an image has its channels. The answer is written on its Box, and so is stored with a model's spaces."""

import copy

import numpy as np
from gymnasium import spaces

FEW_CHANNELS = 4


def with_layout(box: spaces.Space, channels_first: bool | None) -> spaces.Space:
    """A copy of an image's Box that says where its channels are, so that nothing guesses. None says nothing."""
    box = copy.copy(box)
    vars(box)["channels_first"] = channels_first
    return box


def stated_layout(space: spaces.Space) -> bool | None:
    """What `with_layout` wrote."""
    return getattr(space, "channels_first", None)


def looks_channels_first(shape: tuple[int, ...]) -> bool:
    """For a Box that says nothing: the odd one out if two sides are equal, and otherwise the smaller end.

    Stored models that state no layout are read by this rule, so it must not change.
    """
    if len(shape) < 3:
        return True
    first, middle, last = shape[-3:]
    return middle == last if middle in (first, last) else first <= last


def is_unclear(shape: tuple[int, ...]) -> bool:
    """Whether either end may well be the channels: no two sides are equal, and neither end is grey or RGB."""
    return len(set(shape[-3:])) == 3 and not {shape[-3], shape[-1]} & {1, 3}


def guess_channels_first(shape: tuple[int, ...], frames: np.ndarray | None) -> bool:
    """`make`'s guess. `frames`, [n, *shape], are needed if the shape `is_unclear`."""
    first, middle, last = shape[-3:]
    if frames is None or not is_unclear(shape):
        return looks_channels_first(shape) and not first == middle == last
    # A board's planes usually mark one kind of thing each, and a cell holds one thing at most.
    is_one_hot = [bool(np.count_nonzero(frames, axis=axis).max() <= 1) for axis in (-3, -1)]
    if is_one_hot[0] != is_one_hot[1]:
        return is_one_hot[0]
    if min(first, last) <= FEW_CHANNELS:
        return first < last
    return abs(np.log(last / middle)) < abs(np.log(first / middle))  # the squarer picture
