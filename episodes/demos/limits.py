"""How much a demonstration file may ask for. Each size that a file states is checked before it is allocated."""

from pathlib import Path

from recall_rl.base.footprint import machine_bytes

MIB, GIB = 2**20, 2**30

DEMO_FILE_BYTES = 4 * GIB
# Parsed JSON or CSV takes several times the room of its text.
TEXT_FILE_BYTES = GIB
ARRAY_BYTES = 16 * GIB
# Deflate, which PNG and HDF5 use, packs at most 1,032 bytes into one.
EXPANSION = 1_100
IMAGE_PIXELS = 4_096 * 4_096
SENSOR_AXES = 8


def read_file(path: Path, limit: int) -> bytes:
    if (size := path.stat().st_size) > limit:
        raise ValueError(f"it has {size:,} bytes, and the limit for such a file is {limit:,}; split the recording")
    if size > (free := machine_bytes()[0]):
        raise ValueError(f"it has {size:,} bytes, and only {free:,} of memory are free; split the recording")
    return path.read_bytes()


def check_total(array_bytes: int) -> None:
    if array_bytes > ARRAY_BYTES:
        raise ValueError(f"the episodes need {array_bytes:,} bytes or more, and the limit is {ARRAY_BYTES:,}")


def check_claim(array_bytes: int, file_bytes: int) -> None:
    """Refuse arrays that are too large, or that so small a file cannot hold."""
    if array_bytes > EXPANSION * file_bytes + MIB:
        raise ValueError(f"it is damaged: {file_bytes:,} bytes claim to hold {array_bytes:,} bytes of arrays")
    check_total(array_bytes)
