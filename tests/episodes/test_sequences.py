import numpy as np
import pytest
import torch

from recall_rl import EpisodeBuffer
from tests.episodes.numbered import episode


def test_a_batch_becomes_tensors():
    buffer = EpisodeBuffer(sequence_length=4, batch_size=2)
    buffer.add_episode(**episode(0, 3, parts=True, masks=True))
    batch = buffer.sample_sequences()
    tensors = EpisodeBuffer.batch_to_torch(batch)
    assert tensors.keys() == batch.keys()
    assert (tensors["obs"]["arm/camera"].shape, tensors["obs"]["state"].shape) == ((2, 5, 3, 4, 5), (2, 5, 2))
    assert (tensors["actions"]["discrete"].dtype, tensors["actions"]["continuous"].dtype) == (
        torch.int64,
        torch.float64,
    )
    assert tensors["rewards"].tolist() == [[0.25, 0.5, 0.75, 0]] * 2
    assert EpisodeBuffer.batch_to_torch(batch, "meta")["obs"]["state"].is_meta


@pytest.mark.parametrize(
    ("shape", "moved"),
    [((64, 64, 3), True), ((2, 2, 3), True), ((20, 20, 12), True), ((3, 64, 64), False), ((1, 4, 4), False)],
)
def test_images_end_up_with_their_channels_first(shape, moved):
    obs = np.random.default_rng(0).integers(256, size=(2, 3, *shape), dtype=np.uint8)
    tensor = EpisodeBuffer.batch_to_torch({"obs": obs})["obs"]
    np.testing.assert_array_equal(tensor.numpy(), obs.transpose(0, 1, 4, 2, 3) if moved else obs, strict=True)
    assert tensor.is_contiguous()
