"""What travels beside the steps: the engine's settings and env parameters to the game, and its statistics back."""

import struct
import uuid
from collections.abc import Iterator

from recall_rl.wrappers.curriculum.lessons import Sampler

ENGINE = uuid.UUID("e951342c-4f7e-11ea-b238-784f4387d1f7").bytes_le
PARAMETERS = uuid.UUID("534c891e-810f-11ea-a9d0-822485860400").bytes_le
STATISTICS = uuid.UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520").bytes_le
LATEST, SUM = 1, 2  # how a statistic is summed up; the others are averaged


def engine_settings(time_scale: float, width: int, height: int) -> bytes:
    """With the quality level and the frame rates that `mlagents-learn` sets."""
    resolution, speed = struct.pack("<3i", 0, width, height), struct.pack("<if", 2, time_scale)
    quality, target_rate, capture_rate = (struct.pack("<2i", *pair) for pair in ((1, 5), (3, -1), (4, 60)))
    return b"".join(_framed(ENGINE, one) for one in (resolution, quality, speed, target_rate, capture_rate))


def parameter(name: str, sampler: Sampler, seed: int) -> bytes:
    """The game draws from a distribution itself, whenever it reads the parameter."""
    kind, values = sampler
    if kind == "choice" or isinstance(values, str) or not name.isascii():
        raise ValueError(
            f"Unity cannot take the env parameter {name!r}: it needs a name in ASCII, and a number, uniform or gaussian"
        )
    if kind == "constant":
        body = struct.pack("<if", 0, values)
    elif kind == "gaussian":
        body = struct.pack("<3i2f", 1, seed, 1, *values)
    elif len(values) == 1:
        body = struct.pack("<3i2f", 1, seed, 0, *values[0])
    else:
        ends = [end for interval in values for end in interval]
        body = struct.pack(f"<4i{len(ends)}f", 1, seed, 2, len(ends), *ends)
    return _framed(PARAMETERS, struct.pack("<i", len(name)) + name.encode() + body)


def statistics(data: bytes) -> Iterator[tuple[str, float, int]]:
    """Each one's name, value and way of summing up. A game's own channels are passed over. Raises `struct.error`."""
    position = 0
    while position < len(data):
        channel, length = struct.unpack_from("<16sI", data, position)
        (body,) = struct.unpack_from(f"{length}s", data, position + 20)
        position += 20 + length
        if channel == STATISTICS:
            (size,) = struct.unpack_from("<I", body)
            name, value, summing = struct.unpack_from(f"<{size}sfi", body, 4)
            yield name.decode(errors="replace"), value, summing


def _framed(channel: bytes, body: bytes) -> bytes:
    return channel + struct.pack("<i", len(body)) + body
