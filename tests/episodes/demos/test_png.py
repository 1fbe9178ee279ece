import random
import zlib

import numpy as np

from recall_rl.episodes.demos.png import decode_image
from tests.episodes.demos import writers as w


def test_damage_behind_good_checksums_is_decoded_or_refused():
    """Random damage to a file stops at a checksum, so it never reaches the decoder."""
    original, rng, refused = w.png(w.picture(0)), random.Random(0), 0
    chunks = [(12, 29), (37, len(original) - 16)]  # the type and contents of IHDR and IDAT
    for _ in range(2_000):
        data, (start, end) = bytearray(original), rng.choice(chunks)
        data[rng.randrange(start, end)] = rng.choice((rng.randrange(8), rng.randrange(256)))
        data[end : end + 4] = zlib.crc32(data[start:end]).to_bytes(4)
        try:
            image = decode_image(bytes(data), (4, 6, 3), [])
        except ValueError:
            refused += 1
        else:
            assert (image.shape, image.dtype) == ((4, 6, 3), np.uint8)
    assert 0 < refused < 2_000
