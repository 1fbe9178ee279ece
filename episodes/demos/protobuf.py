"""Protobuf's wire format, as far as `.demo` files use it.

The protobuf package would need Unity's schemas, in which the three layouts give one field number different types.
"""

import struct

import numpy as np

VARINT, FIXED_64, DELIMITED, FIXED_32 = 0, 1, 2, 5


class CutShortError(ValueError):
    """The data ends in the middle of a value."""


def read_varint(data: bytes, position: int) -> tuple[int, int]:
    """The number at `position`, and the position after it."""
    value = 0
    for index, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    if position + 10 <= len(data):
        raise ValueError("a number runs on for more than 10 bytes")
    raise CutShortError("a number is cut off")


def frame_at(data: bytes, position: int) -> tuple[int, int]:
    """The start and end of the bytes whose length is written at `position`."""
    length, start = read_varint(data, position)
    if start + length > len(data):
        raise CutShortError(f"a part claims {length:,} bytes where {len(data) - start:,} are left")
    return start, start + length


class Message:
    """The fields of one message by number. An absent field reads as zero or empty."""

    __slots__ = ("fields",)

    def __init__(self, data: bytes) -> None:
        self.fields: dict[int, list[int | bytes]] = {}
        position = 0
        while position < len(data):
            tag, position = read_varint(data, position)
            number, wire_type = tag >> 3, tag & 7
            value: int | bytes
            if not number or wire_type not in (VARINT, FIXED_64, DELIMITED, FIXED_32):
                raise ValueError(f"{tag} is not the tag of a field")
            if wire_type == VARINT:
                value, position = read_varint(data, position)
            elif wire_type == DELIMITED:
                start, position = frame_at(data, position)
                value = data[start:position]
            else:
                start, position = position, position + (4 if wire_type == FIXED_32 else 8)
                if position > len(data):
                    raise CutShortError(f"field {number} is cut off")
                value = data[start:position]
            self.fields.setdefault(number, []).append(value)

    def integer(self, number: int) -> int:
        value = self.fields.get(number, (0,))[-1]
        if not isinstance(value, int):
            raise ValueError(f"field {number} is not an integer")
        return _int32(value)

    def integers(self, number: int) -> list[int]:
        """A list, packed or not."""
        values: list[int] = []
        for part in self.fields.get(number, ()):
            if isinstance(part, int):
                values.append(_int32(part))
            elif part.isascii():  # each number is one byte
                values.extend(part)
            else:
                position = 0
                while position < len(part):
                    value, position = read_varint(part, position)
                    values.append(_int32(value))
        return values

    def real(self, number: int) -> float:
        value = self.blob(number) or bytes(4)
        if len(value) != 4:
            raise ValueError(f"field {number} is not a float")
        return struct.unpack("<f", value)[0]

    def reals(self, number: int) -> np.ndarray:
        """A list, packed or not, as float32."""
        data = b"".join(self.blobs(number))
        if len(data) % 4:
            raise ValueError(f"field {number} is not a list of floats")
        return np.frombuffer(data, "<f4")

    def blobs(self, number: int) -> list[bytes]:
        values = self.fields.get(number, [])
        blobs = [value for value in values if isinstance(value, bytes)]
        if len(blobs) < len(values):
            raise ValueError(f"field {number} is an integer where bytes belong")
        return blobs

    def blob(self, number: int) -> bytes:
        return self.blobs(number)[-1] if number in self.fields else b""

    def message(self, number: int) -> "Message":
        return Message(self.blob(number))


def _int32(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31
