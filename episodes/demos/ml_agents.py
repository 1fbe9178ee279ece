"""Unity ML-Agents `.demo` files: a header, a Brain message at byte 33, the records, and mostly the header again."""

import warnings
from array import array
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from recall_rl.episodes.demos import limits
from recall_rl.episodes.demos.ml_agents_records import Behaviour, Record, observations
from recall_rl.episodes.demos.protobuf import Message, message_classes
from recall_rl.episodes.demos.reading import prefixed
from recall_rl.episodes.episode import Episode, finished_episode

HEADER_BYTES = 33
_HEADER = message_classes({"Header": "version 1 int32, steps 3 int32, episodes 4 int32"})["Header"]
# How a header begins: version 1, then the tag of its name. No record begins so.
HEADER_START = b"\x08\x01\x12"


class CutShortError(ValueError):
    """The file ends in the middle of a message."""


def read_ml_agents(path: Path) -> Iterator[Episode]:
    with open(path, "rb") as file:
        steps, is_closed = _header(file.read(HEADER_BYTES))
    data = limits.read_file(path, limits.DEMO_FILE_BYTES)
    with prefixed("it is cut short or damaged before its first record"):
        start, end = _frame_at(data, HEADER_BYTES)
    if not (positions := _find_records(path, data, end, steps, is_closed)):
        return
    index = 0
    try:
        behaviour = Behaviour(Message(data[start:end]), _message_at(data, positions[0]))
        first = behaviour.record(_message_at(data, positions[0]))
        last = behaviour.record(_message_at(data, positions[index := len(positions) - 1]))
        shapes, state_bytes = _shapes(first), sum(part.nbytes for part in first.obs.values())
        limits.check_claim(len(positions) * (state_bytes + behaviour.mask_size), len(data))
        # Unity writes a record before it decides, so a record holds the action that led to it. In the files that Unity
        # converted in November 2019 it holds the action that follows it, which leaves the last record with none.
        is_converted = not (behaviour.has_typed_actions or len(last.continuous) or len(last.discrete))
        records: list[Record] = []
        for index, position in enumerate(positions):
            records.append(record := behaviour.record(_message_at(data, position)))
            if _shapes(record) != shapes:
                raise ValueError(f"its sensors are {_shapes(record)!r:.200}, but the first record has {shapes!r:.200}")
            if record.done or index == len(positions) - 1:
                if len(records) > 1:  # an episode can end before its first decision
                    yield _episode(behaviour, records, is_converted)
                records = []
    except ValueError as error:
        raise ValueError(f"at or before record {index}: {error}") from None


def _header(data: bytes) -> tuple[int, bool]:
    """The number of records, and whether the recording was closed, which that of a game that crashes never is."""
    if len(data) < HEADER_BYTES:
        raise ValueError(f"it is cut short: it has {len(data)} bytes, and the header of a .demo file takes 33")
    with prefixed("it is not a .demo file, or its header is damaged"):
        header = (message := _message_at(data, 0)).parse(_HEADER)
        if not message or header.steps < 0 or header.episodes < 0:
            raise ValueError("it is blank or has a negative count")
    if header.version not in (0, 1):
        raise ValueError(f"its header has the version {header.version}, but only 0 and 1 are known")
    return header.steps, bool(header.steps or header.episodes)


def _find_records(path: Path, data: bytes, position: int, steps: int, is_closed: bool) -> "array[int]":
    """Where each record is. Nothing is decoded yet, so a cut file is refused at once."""
    positions = array("q")
    while not _is_trailer(data, position):
        try:
            start, end = _frame_at(data, position)
            if start == end:
                raise ValueError("it is blank")
        except ValueError as error:
            if isinstance(error, CutShortError) and positions and not is_closed:
                warnings.warn(
                    f"The recording {path} was never closed. Its {len(positions):,} whole records are kept, "
                    f"and its last {len(data) - position:,} bytes left out.",
                    stacklevel=2,
                )
                break
            raise ValueError(f"it is cut short or damaged at record {len(positions)} of {steps}: {error}") from None
        positions.append(position)
        position = end
        if len(positions) > steps > 0:
            raise ValueError(f"it is damaged: it goes on after the {steps} records that its header counts")
    if len(positions) < steps:
        raise ValueError(f"it is cut short: it has {len(positions)} of the {steps} records that its header counts")
    return positions


def _is_trailer(data: bytes, position: int) -> bool:
    """Whether all that is left is the second copy of the header, or the start of it, or nothing."""
    if len(data) - position >= HEADER_BYTES:
        return False
    return data.startswith(HEADER_START, position) or data.startswith(data[position:], 1)


def _frame_at(data: bytes, position: int) -> tuple[int, int]:
    """The start and end of the message whose length is written at `position`, seven bits to a byte."""
    length = 0
    for index, byte in enumerate(data[position : position + 10]):
        length |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            start = position + index + 1
            if start + length > len(data):
                raise CutShortError(f"a part claims {length:,} bytes where {len(data) - start:,} are left")
            return start, start + length
    if position + 10 <= len(data):
        raise ValueError("a number runs on for more than 10 bytes")
    raise CutShortError("a number is cut off")


def _message_at(data: bytes, position: int) -> Message:
    start, end = _frame_at(data, position)
    return Message(data[start:end])


def _shapes(record: Record) -> dict[str, tuple[tuple[int, ...], str]]:
    return {key: (part.shape, part.dtype.char) for key, part in record.obs.items()}


def _episode(behaviour: Behaviour, records: list[Record], is_converted: bool) -> Episode:
    forbidden = [record.forbidden or [False] * behaviour.mask_size for record in records]
    masks = np.logical_not(forbidden) if any(record.forbidden for record in records) else None
    actions = behaviour.actions(records[:-1] if is_converted else records[1:])
    rewards, terminated = [record.reward for record in records[1:]], records[-1].done > records[-1].max_step_reached
    return finished_episode(observations(records), actions, rewards, terminated, action_masks=masks)
