"""ML-Agents' compressed observations: PNGs back to back, each with three channels of one image."""

import io
import struct
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

from recall_rl.episodes.demos import limits

SIGNATURE = b"\x89PNG\r\n\x1a\n"
# The chunks that decide the pixels. The others are never handed to the decoder.
PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"IDAT", b"IEND")


def decode_image(data: bytes, shape: Sequence[int], mapping: Sequence[int]) -> np.ndarray:
    """uint8 [H, W, C], whether `shape` is (H, W, C) or, as from release 21, (C, H, W).

    Output channel k is the mean of the decoded channels that `mapping` sends to k; -1 drops one.
    """
    pngs = list(_split(data))
    sizes = {_size(png) for png in pngs}
    if len(sizes) != 1:
        raise ValueError("the PNGs of one image differ in size" if sizes else "an image is missing")
    size = sizes.pop()
    if len(shape) != 3 or size not in (tuple(shape[:2]), tuple(shape[1:])):
        raise ValueError(f"a PNG of height and width {size} does not fit the stated shape {tuple(shape)}")
    channels = shape[2] if tuple(shape[:2]) == size else shape[0]
    decoded = 3 * len(pngs)
    if not 0 < channels <= decoded:
        raise ValueError(f"{len(pngs)} PNG(s) cannot hold the {channels} channels of the shape {tuple(shape)}")
    if mapping and (len(mapping) != decoded or set(mapping) - {-1} != set(range(channels))):
        raise ValueError(f"the channel mapping {mapping!r:.80} does not turn {decoded} channels into {channels}")
    limits.check_claim(size[0] * size[1] * decoded, len(data))

    pixels = np.concatenate([_pixels(png) for png in pngs], axis=2)
    sources: list[list[int]] = [[] for _ in range(channels)]
    for source, target in enumerate(mapping or ([0, 0, 0] if channels == 1 else range(channels))):
        if target >= 0:
            sources[target].append(source)
    if sources == [[channel] for channel in range(decoded)]:
        return pixels
    means = [np.rint(pixels[..., group].mean(axis=2, dtype=np.float32)).astype(np.uint8) for group in sources]
    return np.stack(means, axis=2)


def _split(data: bytes) -> Iterator[bytes]:
    """Each PNG, with its checksums verified: Pillow skips those of the pixels."""
    position = 0
    while position < len(data):
        if not data.startswith(SIGNATURE, position):
            raise ValueError("an image is not a PNG")
        position += len(SIGNATURE)
        chunks, kind = [SIGNATURE], b""
        while kind != b"IEND":
            end = position + 12 + int.from_bytes(data[position : position + 4])
            if end > len(data):
                raise ValueError("a PNG is cut off")
            chunk, position = data[position:end], end
            if zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
                raise ValueError("a PNG fails its checksum")
            kind = chunk[4:8]
            if (kind == b"IHDR") != (len(chunks) == 1) or (kind == b"IHDR" and len(chunk) != 25):
                raise ValueError("a PNG does not start with its one header")
            if kind in PIXEL_CHUNKS:
                chunks.append(chunk)
        yield b"".join(chunks)


def _size(png: bytes) -> tuple[int, int]:
    width, height, depth = struct.unpack_from(">IIB", png, 16)
    if not 0 < width * height <= limits.IMAGE_PIXELS:
        raise ValueError(f"a PNG has {width}×{height} pixels, and the limit is {limits.IMAGE_PIXELS:,} in all")
    if depth != 8:
        raise ValueError(f"a PNG has {depth} bits a channel instead of 8")
    return height, width


def _pixels(png: bytes) -> np.ndarray:
    try:
        with Image.open(io.BytesIO(png), formats=["PNG"]) as image:
            return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    except (OSError, SyntaxError):
        raise ValueError("a PNG cannot be decoded") from None
