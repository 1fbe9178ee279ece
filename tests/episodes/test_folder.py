import hashlib
import json
import os
import pickle
import shutil
import tempfile
import tracemalloc
from multiprocessing.reduction import ForkingPickler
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


@pytest.fixture
def first_version(tmp_path):
    return shutil.copytree(Path(__file__).parent / "version_1", tmp_path / "old")


def assert_alike(found, expected):
    for split in None, "train", "val", "test":
        assert found.episode_ids(split) == expected.episode_ids(split)
    for key, stored in expected.episodes.items():
        assert_same(vars(found.episodes[key]), vars(stored))
    if len(expected):
        assert_same(found.sample_sequences(None, rng=0), expected.sample_sequences(None, rng=0))


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.bin"))


def edit_manifest(folder, **fields):
    (folder / MANIFEST).write_text(json.dumps(json.loads((folder / MANIFEST).read_text()) | fields))


ADDED = st.tuples(
    st.integers(1, 6),
    st.none() | st.text(max_size=3) | st.integers(-2, 9),
    st.sampled_from([None, "val"]),
    st.booleans(),
)


@settings(max_examples=25, deadline=None)
@given(
    st.lists(ADDED | ADDED.map(tuple) | st.sampled_from(["save", "map", "read"]), min_size=4, max_size=20),
    st.none() | st.integers(1, 4),
    st.booleans(),
)
def test_a_buffer_that_is_saved_and_loaded_at_any_time_goes_on_like_one_that_never_is(events, capacity, parts):
    plain, stored = (
        EpisodeBuffer(capacity, 3, 5, capacity_steps=20, split_fractions=(0.5, 0.3, 0.2)) for _ in range(2)
    )
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for number, event in enumerate([*events, "map"]):
            if isinstance(event, str):
                stored.save(folder)
                stored = stored if event == "save" else EpisodeBuffer.load(folder, memory_map=event == "map")
            else:
                length, key, split, masks = event
                fields = episode(number, length, parts, masks, extras=parts)
                fields |= {"episode_id": None if key in plain.episodes else key, "split": split}
                assert stored.add_episode(**fields) == plain.add_episode(**fields)
            assert_alike(stored, plain)


def test_format_version_1_opens_and_goes_on_in_its_folder(first_version):
    buffer = EpisodeBuffer.load(first_version)
    assert (buffer.capacity_episodes, buffer.sequence_length, buffer.batch_size) == (2, 4, 8)
    assert list(buffer.episodes) == ["café", 2]
    assert_same(vars(buffer.episodes["café"]), episode(1, 2, parts=True, masks=True))
    assert_same(vars(buffer.episodes[2]), episode(2, 3, parts=True, masks=True))
    assert buffer.add_episode(**episode(3, 9, parts=True)) == 3
    buffer.save(first_version)
    assert_alike(EpisodeBuffer.load(first_version), buffer)
    assert not list(first_version.glob("*.npz"))


def test_a_buffer_that_the_first_release_pickled_goes_on():
    buffer = pickle.loads((Path(__file__).parent / "version_1.pkl").read_bytes())
    twin = EpisodeBuffer(5, 4, 8)
    for number in range(9):
        twin.add_episode(**episode(number, 3), episode_id="café" if number == 5 else None)
    assert buffer.add_episode(**episode(8, 3)) == 8
    assert_alike(buffer, twin)


def test_saving_and_loading_copy_little_and_one_more_episode_costs_one(tmp_path, monkeypatch):
    def peak_of(call):
        tracemalloc.start()
        try:
            return call(), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setattr("recall_rl.episodes.folder.CHUNK_BYTES", 2**16)
    buffer, fields = EpisodeBuffer(), episode(0, 20) | {"obs": np.ones((21, 10_000), np.uint8)}
    for _ in range(40):
        buffer.add_episode(**fields)
    size = buffer.summary()["bytes"]
    assert peak_of(lambda: buffer.save(tmp_path))[1] < size / 20
    loaded, peak = peak_of(lambda: EpisodeBuffer.load(tmp_path))
    assert peak < size / 20
    archive, before = set(tmp_path.iterdir()), stored_bytes(tmp_path)
    assert peak_of(lambda: (loaded.add_episode(**fields), loaded.save(tmp_path)))[1] < size / 10
    assert set(tmp_path.iterdir()) == archive
    assert stored_bytes(tmp_path) - before == pytest.approx(before / 40, rel=0.001)
    assert len(ForkingPickler.dumps(loaded)) < size / 400  # what a worker is sent, the new episode included
    assert_alike(pickle.loads(ForkingPickler.dumps(loaded)), loaded)
    pickled = pickle.dumps(loaded)
    EpisodeBuffer().save(tmp_path)
    assert_alike(pickle.loads(pickled), loaded)


def test_evicted_episodes_leave_the_folder(tmp_path):
    buffer, sizes = EpisodeBuffer(3), []
    for number in range(12):
        buffer.add_episode(**episode(number, 50))
        buffer.save(tmp_path)
        sizes.append(stored_bytes(tmp_path))
    assert max(sizes) < 2.05 * sizes[2]


def test_two_buffers_that_save_to_one_folder_never_mix(buffer, tmp_path):
    other = EpisodeBuffer.load(tmp_path)
    for number, each in enumerate([buffer, other, buffer, other], 2):
        each.add_episode(**episode(number, 3))
        each.save(tmp_path)
        assert_alike(EpisodeBuffer.load(tmp_path), each)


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


@pytest.mark.parametrize("appends", [True, False])
@pytest.mark.parametrize("replaced", [True, False])
def test_an_interrupted_save_tidies_up_and_the_next_is_whole(buffer, tmp_path, monkeypatch, appends, replaced):
    def replace(source, target, replace=os.replace):
        if replaced:
            replace(source, target)
        raise KeyboardInterrupt

    buffer.add_episode(**episode(2, 3, masks=not appends))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(os, "replace", replace)
        buffer.save(tmp_path)
    loaded = EpisodeBuffer.load(tmp_path)
    assert (len(loaded), len(os.listdir(tmp_path))) == (2 + replaced, 2)
    loaded.add_episode(**episode(7, 2))
    expected = pickle.loads(pickle.dumps(loaded))
    loaded.save(tmp_path)
    assert_alike(EpisodeBuffer.load(tmp_path), expected)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"format": "other"}, "not written by EpisodeBuffer.save"),
        ({"version": 3}, "format version 3.*upgrade"),
        ({"archive": "notes.txt"}, "not the name of an archive"),
    ],
)
def test_a_foreign_or_newer_manifest_is_neither_read_nor_replaced(buffer, tmp_path, fields, message):
    edit_manifest(tmp_path, **fields)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(ValueError, match=message):
        EpisodeBuffer.load(tmp_path)
    with pytest.raises(FileExistsError, match=message):
        buffer.save(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"version": "1"}, "its version is '1'"),
        ({"evicted": 2}, "2 of its 2 episodes count as evicted"),
        ({"columns": []}, ""),
        ({"columns": {"steps/obs": {"dtype": "O", "shape": [1]}}}, "does not hold the object"),
        ({"capacity_steps": 5}, "exceed its capacity"),
        ({"batch_size": "8"}, "batch_size must be an integer"),
        ({"archive": "episodes-0123456789abcdef"}, "is missing"),
    ],
)
def test_a_damaged_manifest_is_refused(buffer, tmp_path, fields, message):
    edit_manifest(tmp_path, **fields)
    with pytest.raises(ValueError, match=f"is damaged: .*{message}"):
        EpisodeBuffer.load(tmp_path)


@pytest.mark.parametrize(
    ("pattern", "end", "message"),
    [("*.json", b"", "not valid JSON"), ("*/0.bin", b"", "does not hold"), ("*/0.bin", b"123456789", "checksum")],
)
def test_a_cut_or_changed_file_is_refused_and_the_next_save_mends_it(buffer, tmp_path, pattern, end, message):
    (path,) = tmp_path.glob(pattern)
    path.write_bytes(path.read_bytes()[:-9] + end)
    os.utime(path, (0, 0))  # a file system's clock may be too coarse to show the change
    with pytest.raises(ValueError, match=message):
        EpisodeBuffer.load(tmp_path)
    if path.suffix == ".bin":
        buffer.save(tmp_path)
        assert_alike(EpisodeBuffer.load(tmp_path), buffer)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps/rewards": np.array([None] * 5)}, "Object arrays cannot be loaded"),
        ({"episodes/length": np.array([3, 4])}, "does not fit 2 episodes of 7 steps"),
        ({"episodes/length": np.array([5, 0])}, "not positive"),
        ({"finals/obs/state": np.full((2, 2), np.nan, np.float32)}, "NaN"),
        ({"steps/values": np.zeros(5)}, "not those of episodes"),
    ],
)
def test_an_archive_with_wrong_arrays_is_refused(first_version, change, message):
    (path,) = first_version.glob("*.npz")
    with np.load(path) as archive:
        arrays = dict(archive)
    np.savez(path, **arrays | change)
    with pytest.raises(ValueError, match="does not match the checksum"):
        EpisodeBuffer.load(first_version)
    edit_manifest(first_version, sha256=hashlib.sha256(path.read_bytes()).hexdigest())
    with pytest.raises(ValueError, match=message):
        EpisodeBuffer.load(first_version)


def test_a_wrong_path_is_explained(buffer, tmp_path):
    (tmp_path / "empty").mkdir()
    for name, message in [("empty", f"has no {MANIFEST}"), ("nowhere", "no such folder"), (MANIFEST, "is a file")]:
        with pytest.raises(OSError, match=message):
            EpisodeBuffer.load(tmp_path / name)
    with pytest.raises(NotADirectoryError, match="is a file"):
        buffer.save(tmp_path / MANIFEST)
