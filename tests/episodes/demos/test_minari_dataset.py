"""Each `read_demos` here starts a process."""

import json
import sys

import h5py
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from recall_rl import read_demos
from recall_rl.episodes.demos import minari_dataset
from tests.episodes.demos import writers as w


@pytest.fixture
def dataset(tmp_path):
    return w.minari_dataset(tmp_path / "expert-v0")


def test_episodes_come_in_order_with_flat_keys_masks_and_no_text(tmp_path):
    episodes = list(read_demos(w.minari_dataset(tmp_path / "expert-v0", range(1, 13))).episodes.values())
    assert [episode.length for episode in episodes] == list(range(1, 13))
    assert [(e.terminated[-1], e.truncated[-1]) for e in episodes] == [(True, False), (False, True)] * 6
    second = episodes[1]
    assert {key: part.tolist() for key, part in second.obs.items()} == {
        "arm/0": [[0, 1], [1, 1], [2, 1]],
        "arm/1": [0, 1, 0],
    }
    assert (second.actions.tolist(), second.rewards.tolist()) == ([0, 1], [0.5, 1])
    assert second.action_masks.tolist() == [[True, False, True], [True, True, False], [False, True, True]]


def test_a_missing_package_gives_the_install_command(dataset, monkeypatch):
    monkeypatch.setitem(sys.modules, "minari", None)
    for path in (dataset, dataset / "data", *(dataset / "data").iterdir()):
        with pytest.raises(ImportError, match=r"recall-rl\[minari\]"):
            read_demos(path)


def test_a_cut_file_is_refused(dataset):
    file = dataset / "data" / "main_data.hdf5"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match="expert-v0: it is cut short or damaged"):
        read_demos(dataset)


def test_an_array_larger_than_its_file_is_not_allocated(dataset):
    with h5py.File(dataset / "data" / "main_data.hdf5", "a") as file:
        file["episode_1/rewards"].resize((2**40,))
    with pytest.raises(ValueError, match="claim to hold 8,796,093"):
        read_demos(dataset)


def test_an_array_in_another_file_is_not_followed(dataset):
    with h5py.File(dataset / "data" / "main_data.hdf5", "a") as file:
        file["episode_1/infos/more"] = h5py.ExternalLink("other.hdf5", "/")
    with pytest.raises(ValueError, match="link to data elsewhere"):
        read_demos(dataset)


def test_no_env_is_made_to_find_a_missing_space(dataset):
    file = dataset / "data" / "metadata.json"
    file.write_text(json.dumps({k: v for k, v in json.loads(file.read_text()).items() if k != "action_space"}))
    with pytest.raises(ValueError, match="has no action_space"):
        read_demos(dataset)


def test_a_file_on_which_hdf5_loops_is_given_up(dataset, monkeypatch):
    monkeypatch.setattr(minari_dataset, "PATIENCE_SECONDS", 0.5)
    file = dataset / "data" / "main_data.hdf5"
    data = bytearray(file.read_bytes())
    # HDF5 walks its heap of strings by the size of each entry, so one of size zero holds it in place.
    heap = data.index(b"GCOL")
    data[heap + 16 : heap + 32] = bytes(16)
    file.write_bytes(data)
    # A release of HDF5 that notices this says "cut short or damaged" instead.
    with pytest.raises(ValueError, match="damaged"):
        read_demos(dataset)


@pytest.mark.parametrize("is_jpeg", [False, True], ids=["up to 0.5.2", "0.5.3"])
def test_images_of_releases_that_did_not_note_their_encoding(tmp_path, is_jpeg):
    frames = np.stack([np.full((32, 40, 3), shade, np.uint8) for shade in (10, 100, 250)])
    space = spaces.Dict(eye=spaces.Box(0, 255, (32, 40, 3), np.uint8), room=spaces.Discrete(3))
    storage = MinariStorage.new(tmp_path / "data", space, spaces.Discrete(2), jpeg_encoding=is_jpeg)
    ends = {"terminations": [False, True], "truncations": [False, False]}
    obs = {"eye": frames, "room": np.arange(3)}
    storage.update_episodes([EpisodeBuffer(observations=obs, actions=[0, 1], rewards=[0.0, 1.0], **ends)])
    file = tmp_path / "data" / "metadata.json"
    file.write_text(json.dumps({k: v for k, v in json.loads(file.read_text()).items() if k != "jpeg_encoding"}))
    (episode,) = read_demos(tmp_path).episodes.values()
    np.testing.assert_allclose(episode.obs["eye"].astype(int), frames, atol=int(is_jpeg))
