import json
from collections import deque

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from recall_rl import EpisodeBuffer
from recall_rl.agents.checkpoints.trees import TreeReader, TreeWriter

keys = st.sampled_from(["$", "a", "", 0, 1.5, (1, "b"), None])
dtypes = arrays.scalar_dtypes().filter(lambda dtype: dtype.kind in "biufc")
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.binary(max_size=3)
numeric = arrays.arrays(dtypes, arrays.array_shapes(min_dims=0, min_side=0, max_side=7)).map(lambda array: array.T)
trees = st.recursive(
    scalars | numeric | dtypes.flatmap(arrays.from_dtype),
    lambda parts: st.lists(parts) | st.tuples(parts) | st.dictionaries(keys, parts) | st.lists(parts).map(deque),
    max_leaves=6,
)


def round_trip(value):
    writer = TreeWriter()
    text = json.dumps(writer.write(value, "value"), allow_nan=False)
    return TreeReader(lambda: [tensor.clone() for tensor in writer.tensors]).read(json.loads(text))


@given(trees)
def test_values_and_types_come_back(tree):
    with np.printoptions(floatmode="unique"):
        assert repr(round_trip(tree)) == repr(tree)


def test_tensors_and_read_only_arrays_come_back():
    tensor, array = round_trip([torch.arange(3, dtype=torch.bfloat16), np.broadcast_to(np.uint16(7), (9, 9))])
    assert (tensor.dtype, tensor.tolist()) == (torch.bfloat16, [0, 1, 2])
    np.testing.assert_array_equal(array, np.full((9, 9), 7, np.uint16), strict=True)


def test_arrays_of_objects_are_refused():
    with pytest.raises(ValueError, match="not allowed"):
        TreeReader(list).read({"$": "array", "dtype": "|O", "shape": [1], "values": [0]})


@pytest.mark.parametrize("lengths", [[], [3, 1, 40]])
def test_demonstrations_come_back(lengths):
    buffer, rng = EpisodeBuffer(sequence_length=5), np.random.default_rng(0)
    for length in lengths:
        obs = {"a": rng.random((length + 1, 2)), "b": rng.integers(9, size=length + 1)}
        ends, masks = np.arange(length) == length - 1, np.ones((length + 1, 2), bool)
        outcomes = rng.integers(2, size=length), rng.random(length), ends, ends & False
        own = {"episode_id": f"run {length}", "extras": {"cost": rng.random(length)}, "split": "test"}
        buffer.add_episode(obs, *outcomes, action_masks=masks, **own)
    copy = round_trip(buffer)
    assert (copy.episode_ids("test"), copy.sequence_length) == (buffer.episode_ids(), 5)
    if lengths:
        np.testing.assert_equal(copy.sample_sequences(None, 64, 0), buffer.sample_sequences(None, 64, 0))
