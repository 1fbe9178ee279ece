"""ML-Agents' compressed observations: PNGs back to back, each with three channels of one image."""

import io
from collections.abc import Iterator, Sequence

import numpy as np
from PIL.PngImagePlugin import ChunkStream, PngImageFile

from recall_rl.episodes.demos import limits


def decode_image(data: bytes, shape: Sequence[int], mapping: Sequence[int]) -> np.ndarray:
    """uint8 [H, W, C], whether `shape` is (H, W, C) or, as from release 21, (C, H, W).

    Output channel k is the mean of the decoded channels that `mapping` sends to k; -1 drops one.
    """
    try:
        return _decode(list(_opened(data)), shape, mapping, len(data))
    except (OSError, SyntaxError) as error:
        raise ValueError(f"a PNG cannot be decoded ({error})") from None


def _decode(pngs: list[PngImageFile], shape: Sequence[int], mapping: Sequence[int], file_bytes: int) -> np.ndarray:
    sizes = {(png.height, png.width) for png in pngs}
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
    limits.check_claim(size[0] * size[1] * decoded, file_bytes)

    pixels = np.concatenate([np.asarray(png if png.mode == "RGB" else png.convert("RGB")) for png in pngs], axis=2)
    sources: list[list[int]] = [[] for _ in range(channels)]
    for source, target in enumerate(mapping or ([0, 0, 0] if channels == 1 else range(channels))):
        if target >= 0:
            sources[target].append(source)
    if sources == [[channel] for channel in range(decoded)]:
        return pixels
    means = [np.rint(pixels[..., group].mean(axis=2, dtype=np.float32)).astype(np.uint8) for group in sources]
    return np.stack(means, axis=2)


def _opened(data: bytes) -> Iterator[PngImageFile]:
    stream = io.BytesIO(data)
    while (start := stream.tell()) < len(data):
        stream.seek(start + 8)  # past the signature
        ChunkStream(stream).verify()  # up to the last chunk's checksum; decoding skips those of the pixels
        png = PngImageFile(io.BytesIO(data[start : stream.seek(4, io.SEEK_CUR)]))
        if png.width * png.height > limits.IMAGE_PIXELS:
            raise ValueError(f"a PNG has {png.width}×{png.height} pixels, and the limit is {limits.IMAGE_PIXELS:,}")
        if png.mode.startswith("I"):
            raise ValueError("a grey PNG has 16 bits instead of 8")
        yield png
