import pickle

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from recall_rl.episodes.ring import Ring


@given(st.lists(st.tuples(st.integers(1, 70), st.integers(0, 60), st.sampled_from(["", "release", "pickle"]))))
def test_rows_survive_wrapping_growing_and_shrinking(changes):
    ring = Ring()
    for pushed, dropped, then in changes:
        ring.head += min(dropped, len(ring))
        new = np.arange(ring.tail, ring.tail + pushed)
        ring.push({"twice": 2 * new, "pair": np.stack([new, -new], axis=1)})
        if then == "release":
            ring.release()
            assert ring.nbytes <= 1.1 * 24 * len(ring)
        elif then == "pickle":
            ring = pickle.loads(pickle.dumps(ring, protocol=5))
        held = np.arange(ring.head, ring.tail)
        assert ring.read("twice").tolist() == (2 * held).tolist()
        assert ring.take("pair", ring.slots(held)).tolist() == [[p, -p] for p in held]
        assert ring.search("twice", 2 * held).tolist() == ring.search("twice", 2 * held + 1).tolist() == held.tolist()
