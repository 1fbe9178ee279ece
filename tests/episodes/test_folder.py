import hashlib
import json
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recall_rl import EpisodeBuffer
from tests.episodes.numbered import assert_same, episode

MANIFEST = "episode_buffer.json"


@pytest.fixture
def buffer(tmp_path):
    """Two episodes, saved in `tmp_path`."""
    buffer = EpisodeBuffer()
    for number in range(2):
        buffer.add_episode(**episode(number, 3))
    buffer.save(tmp_path)
    return buffer


def edit_manifest(folder, **fields):
    (folder / MANIFEST).write_text(json.dumps(json.loads((folder / MANIFEST).read_text()) | fields))


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(1, 6), st.none() | st.text(max_size=3) | st.integers(-2, 9)), max_size=9),
    st.none() | st.integers(1, 4),
    st.booleans(),
    st.booleans(),
)
def test_a_loaded_buffer_goes_on_like_the_original(episodes, capacity, parts, masks):
    original = EpisodeBuffer(capacity, 3, 5, capacity_steps=20, split_fractions=(0.5, 0.3, 0.2))
    for number, (length, key) in enumerate(episodes):
        original.add_episode(
            **episode(number, length, parts, masks), episode_id=None if key in original.episodes else key
        )
    with tempfile.TemporaryDirectory() as folder:
        original.save(folder)
        loaded = EpisodeBuffer.load(folder)
    for number in (20, 21, 22):
        assert list(loaded.episodes) == list(original.episodes)
        assert loaded.episode_ids("val") == original.episode_ids("val")
        for key, stored in original.episodes.items():
            assert_same(vars(loaded.episodes[key]), vars(stored))
        assert len({each.add_episode(**episode(number, 6, parts, masks)) for each in (original, loaded)}) == 1
        assert_same(loaded.sample_sequences(None, rng=0), original.sample_sequences(None, rng=0))


def test_format_version_1_opens():
    buffer = EpisodeBuffer.load(Path(__file__).parent / "version_1")
    assert (buffer.capacity_episodes, buffer.sequence_length, buffer.batch_size) == (2, 4, 8)
    assert list(buffer.episodes) == ["café", 2]
    assert_same(vars(buffer.episodes["café"]), episode(1, 2, parts=True, masks=True))
    assert_same(vars(buffer.episodes[2]), episode(2, 3, parts=True, masks=True))


def test_saving_again_replaces_only_the_previous_save(buffer, tmp_path):
    others = {"notes.txt", "episodes-0123456789abcdef.npz"}
    for name in others:
        (tmp_path / name).write_text("mine")
    buffer.add_episode(**episode(2, 3))
    buffer.save(tmp_path)
    assert list(EpisodeBuffer.load(tmp_path).episodes) == [0, 1, 2]
    assert len(set(os.listdir(tmp_path)) - others) == 2
    assert all((tmp_path / name).read_text() == "mine" for name in others)


def test_every_moment_of_a_save_leaves_a_whole_buffer(buffer, tmp_path, monkeypatch):
    seen = []

    def look_first(function):
        def call(*arguments):
            seen.append(len(EpisodeBuffer.load(tmp_path).episodes))
            return function(*arguments)

        return call

    buffer.add_episode(**episode(2, 3))
    for name in ("fsync", "replace", "unlink"):
        monkeypatch.setattr(os, name, look_first(getattr(os, name)))
    buffer.save(tmp_path)
    assert seen == sorted(seen)
    assert set(seen) == {2, 3}


@pytest.mark.parametrize(
    ("suffix", "replaced", "episodes"), [(".npz", False, 2), (".json", False, 2), (".json", True, 3)]
)
def test_an_interrupted_save_tidies_up(buffer, tmp_path, monkeypatch, suffix, replaced, episodes):
    def replace(source, target, replace=os.replace):
        if replaced or target.suffix != suffix:
            replace(source, target)
        if target.suffix == suffix:
            raise KeyboardInterrupt

    buffer.add_episode(**episode(2, 3))
    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(KeyboardInterrupt):
        buffer.save(tmp_path)
    assert len(EpisodeBuffer.load(tmp_path).episodes) == episodes
    assert len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"format": "other"}, "not written by EpisodeBuffer.save"),
        ({"version": 2}, "format version 2.*upgrade"),
        ({"archive": "notes.txt"}, "not the name of an archive"),
    ],
)
def test_a_foreign_or_newer_manifest_is_neither_read_nor_replaced(buffer, tmp_path, fields, message):
    edit_manifest(tmp_path, **fields)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=message):
        EpisodeBuffer.load(tmp_path)
    with pytest.raises(FileExistsError, match=message):
        buffer.save(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"version": "1"}, "its version is '1'"),
        ({"ids": [0]}, "1 ids.* for 2 episodes"),
        ({"ids": [0, 0]}, "1 of them distinct"),
        ({"ids": "ab"}, "ids must be a list"),
        ({"capacity_steps": 5}, "exceed its capacity"),
        ({"batch_size": "8"}, "batch_size must be an integer"),
        ({"archive": "episodes-0123456789abcdef.npz"}, "is missing"),
    ],
)
def test_a_damaged_manifest_is_refused(buffer, tmp_path, fields, message):
    edit_manifest(tmp_path, **fields)
    with pytest.raises(ValueError, match=f"is damaged: .*{message}"):
        EpisodeBuffer.load(tmp_path)


@pytest.mark.parametrize(
    ("pattern", "message"), [("*.json", "not valid JSON"), ("*.npz", "does not match the checksum")]
)
def test_a_cut_file_is_refused(buffer, tmp_path, pattern, message):
    (path,) = tmp_path.glob(pattern)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=message):
        EpisodeBuffer.load(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps/actions": np.array([None] * 6)}, "Object arrays cannot be loaded"),
        ({"episodes/length": np.array([3, 4])}, "does not fit 2 episodes of 7 steps"),
        ({"episodes/length": np.array([6, 0])}, "not positive"),
        ({"finals/obs": np.full((2, 2), np.nan, np.float32)}, "NaN"),
        ({"steps/values": np.zeros(6)}, "not those of episodes"),
    ],
)
def test_an_archive_with_wrong_arrays_is_refused(buffer, tmp_path, change, message):
    (path,) = tmp_path.glob("*.npz")
    with np.load(path) as archive:
        arrays = dict(archive)
    np.savez(path, **arrays | change)
    edit_manifest(tmp_path, sha256=hashlib.sha256(path.read_bytes()).hexdigest())
    with pytest.raises(ValueError, match=message):
        EpisodeBuffer.load(tmp_path)


def test_a_wrong_path_is_explained(buffer, tmp_path):
    (tmp_path / "empty").mkdir()
    for name, message in [("empty", f"has no {MANIFEST}"), ("nowhere", "no such folder"), (MANIFEST, "is a file")]:
        with pytest.raises(OSError, match=message):
            EpisodeBuffer.load(tmp_path / name)
    with pytest.raises(NotADirectoryError, match="is a file"):
        buffer.save(tmp_path / MANIFEST)
