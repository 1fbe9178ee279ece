import struct
import zlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from recall_rl import read_demos
from tests.episodes.demos import writers as w

RGB = w.picture(0)


def two_records(sensors, second=None):
    records = [w.pair(w.info(each), [0.5]) for each in (sensors, second or sensors)]
    return w.demo(w.brain(1), records)


@pytest.mark.parametrize("layout", w.LAYOUTS)
def test_every_layout_pairs_an_observation_with_the_action_chosen_for_it(read, layout):
    episodes = read(w.counting_demo(layout))
    # Record 4 ends an episode that had no decision.
    for episode, seen in zip(episodes, [np.arange(4), np.arange(5, 8), np.arange(8, 11)], strict=True):
        assert_array_equal(episode.obs, np.stack([seen, -seen], 1).astype(np.float32), strict=True)
        assert_array_equal(episode.actions, np.stack([seen % 3, seen % 2], 1)[:-1], strict=True)
        assert_array_equal(episode.rewards, seen[1:] / 2)
        assert_array_equal(episode.action_masks, np.arange(5) != (seen[:, None] + 1) % 3)
    assert [(e.terminated[-1], e.truncated[-1]) for e in episodes] == [(True, False), (False, True), (False, True)]


def test_hybrid_actions_and_named_sensors_are_dicts(read):
    [episode] = read(w.hybrid_demo())
    assert list(episode.obs) == ["eye", "speed"]
    assert_array_equal(episode.obs["eye"], np.stack([w.picture(i) for i in range(4)]), strict=True)
    assert episode.actions["continuous"].tolist() == [[0, -1], [0.125, -1], [0.25, -1]]
    assert episode.actions["discrete"].tolist() == [[0], [1], [0]]
    assert episode.action_masks is None


def test_sensors_without_distinct_names_are_numbered_and_empty_ones_dropped(read):
    [episode] = read(two_records([w.vector([1], b"a"), w.vector([]), w.vector([[2, 3], [4, 5]], b"a")]))
    assert {key: part[0].tolist() for key, part in episode.obs.items()} == {"obs_0": [1], "obs_2": [[2, 3], [4, 5]]}


@pytest.mark.parametrize(
    ("shape", "mapping", "groups"),
    [
        ((4, 6, 3), (), [[0], [1], [2]]),
        ((3, 4, 6), (), [[0], [1], [2]]),
        ((4, 6, 1), (), [[0, 1, 2]]),
        ((5, 4, 6), (), [[0], [1], [2], [3], [4]]),
        ((2, 4, 6), (0, 0, 0, 1, 1, 1), [[0, 1, 2], [3, 4, 5]]),
        ((4, 6, 3), (2, -1, 0, 1, -1, -1), [[2], [3], [0]]),
    ],
)
def test_images_come_channels_last_with_their_channels_mapped(read, shape, mapping, groups):
    pixels = w.picture(1, (4, 6, 6))
    data = w.png(pixels[..., :3]) + (w.png(pixels[..., 3:]) if max(map(max, groups)) > 2 else b"")
    [episode] = read(two_records([w.camera(data, shape, mapping)]))
    expected = np.stack([pixels[..., group].mean(axis=2).round() for group in groups], axis=2)
    assert_array_equal(episode.obs[0], expected.astype(np.uint8), strict=True)


@pytest.mark.parametrize("cameras_in_brain", [True, False])
def test_images_of_the_oldest_layout(read, cameras_in_brain):
    brain = w.brain(1, typed=False) + (w.field(4, w.field(1, 6) + w.field(2, 4)) if cameras_in_brain else b"")
    image = w.field(2, w.png(RGB)) if cameras_in_brain else w.field(13, w.camera(w.png(RGB), (4, 6, 3)))
    [episode] = read(w.demo(brain, [w.floats(1, [7]) + w.floats(4, [i]) + image for i in range(2)]))
    assert_array_equal(episode.obs["obs_0"][1], RGB)
    assert (episode.obs["obs_1"].tolist(), episode.actions.tolist()) == ([[7], [7]], [[1]])


def test_unpacked_lists_unknown_fields_and_masks_of_another_size(read):
    sensor = w.field(1, 2) + w.field(4, w.field(1, 1.5) + w.field(1, 2.5)) + w.varint(99 << 3 | 1) + bytes(8)
    record = w.field(1, w.info([sensor], forbidden=[1])) + w.field(2, w.field(7, 200))
    [episode] = read(w.demo(w.brain(0, (300,)), [record] * 2))
    assert (episode.obs[0].tolist(), episode.actions.tolist(), episode.action_masks) == ([1.5, 2.5], [[200]], None)


def test_a_recording_that_was_never_closed_keeps_its_whole_records(read):
    data = w.counting_demo("typed", closed=False)
    assert [episode.length for episode in read(data)] == [3, 2, 2]
    with pytest.warns(UserWarning, match="never closed. Its 10 whole records are kept"):
        assert [episode.length for episode in read(data[:-5])] == [3, 2, 1]


@pytest.mark.parametrize("layout", w.LAYOUTS)
def test_a_cut_anywhere_in_the_records_is_refused(read, layout):
    data = w.counting_demo(layout, count=3)
    end = len(data) - (0 if layout == "converted" else data[0])
    for size in range(1, end):
        with pytest.raises(ValueError, match=r"expert\.demo: it is cut short"):
            read(data[:size])
    for size in range(end, len(data) + 1):
        assert read(data[:size])[0].length == 2


def claiming(side):
    """A PNG with good checksums whose header claims side × side pixels."""
    data, chunk = w.png(RGB), b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return two_records([w.camera(data[:12] + chunk + zlib.crc32(chunk).to_bytes(4) + data[33:], (side, side, 3))])


DAMAGED = {
    "the file is empty": b"",
    "header is damaged": bytes(100),
    "version 2": b"\x02\x08\x02".ljust(50, b"\0"),
    "11 of the 2147483647 records": w.counting_demo("typed", steps=2**31 - 1),
    "goes on after the 5 records": w.counting_demo("typed", steps=5),
    "claims 1,099,511,627,776 bytes": w.counting_demo("typed")[:33] + w.varint(2**40),
    "more than 10 bytes": w.counting_demo("typed")[:33] + b"\xff" * 99,
    "it is blank": w.counting_demo("typed", closed=False) + bytes(99),
    "shape (100000, 100000) has 1 values": two_records([w.vector([1], shape=(100_000, 100_000))]),
    "record 1: its sensors are": two_records([w.vector([1])], [w.vector([1, 2])]),
    "NaN or infinite": two_records([w.vector([np.nan])]),
    "no observation": two_records([]),
    "bad header checksum": two_records([w.camera(w.png(RGB)[:50] + b"xx" + w.png(RGB)[52:], (4, 6, 3))]),
    "Truncated File Read": two_records([w.camera(w.png(RGB)[:-20], (4, 6, 3))]),
    "does not fit the stated shape": two_records([w.camera(w.png(RGB), (6, 4, 3))]),
    "cannot hold the 99999 channels": two_records([w.camera(w.png(RGB), (4, 6, 99_999))]),
    "channel mapping": two_records([w.camera(w.png(RGB), (4, 6, 3), (0, 1, 2**30))]),
    "cannot be decoded": claiming(50),
    "claim to hold 48,000,000 bytes": claiming(4_000),
    "60000×60000 pixels": claiming(60_000),
    "claim to hold 2,147,483,656": w.demo(w.brain(0, (2**30,)), [w.pair(w.info([w.vector([1])]), discrete=[0])] * 2),
    "[3] lies outside the branches [3]": w.demo(w.brain(0, (3,)), [w.pair(w.info([w.vector([1])]), discrete=[3])] * 2),
    "[0.5] is not a list of indices": w.demo(w.brain(0, (3,), False), [w.pair(w.info([w.vector([1])]), old=[0.5])] * 2),
    "(1, 0) continuous and discrete values": w.demo(w.brain(2), [w.pair(w.info([w.vector([1])]), [1])] * 2),
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_damage_is_named(read, cause):
    with pytest.raises(ValueError, match=r"expert\.demo") as error:
        read(DAMAGED[cause])
    assert cause in str(error.value)


@pytest.mark.parametrize(
    ("is_typed", "action"), [(True, {"discrete": [3]}), (True, {"discrete": [-1]}), (False, {"old": [0.5]})]
)
def test_an_action_outside_its_branch_is_not_called_damage(tmp_path, is_typed, action):
    path = tmp_path / "keys.demo"
    path.write_bytes(w.demo(w.brain(0, (3,), is_typed), [w.pair(w.info([w.vector([1])]), **action)] * 2))
    with pytest.raises(ValueError, match=r"keys\.demo: at or before record.* the action \[.*Heuristic") as error:
        read_demos(path)
    assert "damaged" not in str(error.value)
