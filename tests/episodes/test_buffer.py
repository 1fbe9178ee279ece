import multiprocessing
import subprocess
import sys
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from recall_rl import EpisodeBuffer
from recall_rl.base.arrays import map_arrays
from tests.episodes.numbered import assert_same, codes, episode

LENGTHS = st.lists(st.integers(1, 12), min_size=1, max_size=25)


def filled(lengths, parts=False, masks=False, extras=False, **settings):
    buffer = EpisodeBuffer(**settings)
    for number, length in enumerate(lengths):
        assert buffer.add_episode(**episode(number, length, parts, masks, extras)) == number
    return buffer


def window(arrays, start, rows, fill=0):
    def cut(array):
        padded = np.full((rows, *array.shape[1:]), fill, array.dtype)
        padded[: len(array) - start] = array[start : start + rows]
        return padded

    return map_arrays(cut, arrays)


@given(LENGTHS, st.integers(1, 9), st.none() | st.integers(1, 6), st.booleans(), st.booleans())
def test_a_row_is_a_padded_piece_of_one_episode(lengths, size, capacity, parts, masks):
    buffer = filled(lengths, parts, masks, extras=parts, sequence_length=4, capacity_episodes=capacity, batch_size=6)
    batch = buffer.sample_sequences(None, rng=0, sequence_length=size)
    assert batch["mask"].shape == (6, size)
    for row, code in enumerate(codes(batch["obs"])[:, 0]):
        number, start = divmod(code - 1, 1000)
        assert number in buffer.episodes
        source = episode(number, lengths[number], parts, masks, extras=parts)
        source |= {"done": source["terminated"] | source["truncated"], "mask": np.ones(lengths[number], bool)}
        expected = {"obs": window(source.pop("obs"), start, size + 1)}
        if (allowed := source.pop("action_masks")) is not None:
            expected["action_masks"] = window(allowed, start, size + 1, fill=True)
        expected |= {name: window(arrays, start, size) for name, arrays in source.items() if arrays is not None}
        assert_same({name: map_arrays(lambda a, row=row: a[row], arrays) for name, arrays in batch.items()}, expected)
        assert batch["mask"][row].sum() == min(size, lengths[number])


@given(LENGTHS, st.none() | st.integers(1, 8), st.none() | st.integers(12, 50), st.booleans())
def test_the_oldest_episodes_go_first(lengths, capacity_episodes, capacity_steps, named):
    buffer, held = EpisodeBuffer(capacity_episodes, capacity_steps=capacity_steps), {}
    for number, length in enumerate(lengths):
        name = f"run-{number}" if named else None
        held[buffer.add_episode(**episode(number, length), episode_id=name)] = (number, length)
        while len(held) > (capacity_episodes or 99) or sum(n for _, n in held.values()) > (capacity_steps or 999):
            gone = next(iter(held))
            del held[gone]
            assert gone not in buffer.episodes
        assert list(buffer.episodes) == list(held)
    for key, (number, length) in held.items():
        assert_same(vars(buffer.episodes[key]), episode(number, length))
        assert buffer.episodes[key].length == length
    assert Counter(key for split in ("train", "val", "test") for key in buffer.episode_ids(split)) == Counter(
        list(held)
    )
    assert (buffer.summary()["episodes"], buffer.summary()["env_steps"]) == (
        len(held),
        sum(n for _, n in held.values()),
    )


@pytest.mark.parametrize("default_length", [1, 4, 32])
def test_steps_are_covered_as_documented(default_length):
    lengths, size = [1, 3, 7, 20], 4
    batch = filled(lengths, sequence_length=default_length).sample_sequences(None, 200_000, 0, sequence_length=size)
    counts = np.bincount(batch["actions"][batch["mask"]])
    windows = counts[counts > 0] / 200_000 * sum(length + size - 1 for length in lengths)
    expected = [4] + [6] * 3 + [4, 5, 6, 10, 6, 5, 4] + [4, 5, 6, 7] + [4] * 12 + [7, 6, 5, 4]
    np.testing.assert_allclose(windows, expected, rtol=0.03)


def test_splits_depend_on_the_id_alone_and_samples_stay_in_them():
    buffer = filled([1] * 1000)
    assert [len(buffer.episode_ids(split)) for split in ("train", "val", "test")] == pytest.approx([800, 100, 100], 0.2)
    # From the first bytes of SHA-256 of each number in decimal.
    assert [key for key in buffer.episode_ids("val") if key < 30] == [2, 15]
    assert [key for key in buffer.episode_ids("test") if key < 30] == [5, 6, 20]
    for split in ("train", "val", "test"):
        drawn = buffer.sample_sequences(split, 12_000, rng=0)["actions"][:, 0] // 1000
        assert set(drawn.tolist()) == set(buffer.episode_ids(split))
    assert filled([1] * 30, split_fractions=(0, 1, 0)).episode_ids("val") == list(range(30))


def test_a_chosen_split_overrules_the_id_until_its_episode_goes():
    buffer = EpisodeBuffer(3)
    for number, split in enumerate(["test", "test", "train", None, "val"]):
        buffer.add_episode(**episode(number, 2), split=split)
    assert [buffer.episode_ids(split) for split in ("train", "val", "test")] == [[2, 3], [4], []]
    assert set(buffer.sample_sequences("val")["actions"][:, 0] // 1000) == {4}
    assert len(buffer) == 3
    assert repr(buffer) == (
        "<EpisodeBuffer: 3 episodes (2 train, 1 val, 0 test), 6 steps, obs float32[2], actions int32[], "
        "rewards float32[]>"
    )


@given(LENGTHS, st.integers(1, 9), st.integers(1, 5))
def test_a_pass_visits_each_step_of_its_split_once(lengths, size, rows):
    buffer = filled(lengths, capacity_episodes=9)
    for split in [None, *(name for name in ("train", "val", "test") if buffer.episode_ids(name))]:
        batches = list(buffer.iterate_sequences(split, rows, sequence_length=size))
        assert all(batch["mask"].shape == (rows, size) for batch in batches[:-1])
        seen = np.concatenate([batch["actions"][batch["mask"]] for batch in batches])
        assert_same(seen, np.concatenate([buffer.episodes[key].actions for key in buffer.episode_ids(split)]))


@pytest.mark.parametrize("workers", ["fork", pytest.param("spawn", marks=pytest.mark.long)])
def test_a_data_loader_s_workers_give_each_step_once(workers, tmp_path):
    if workers not in multiprocessing.get_all_start_methods():
        pytest.skip(f"No {workers} here")
    filled([3, 9, 1, 7], parts=True, extras=True).save(tmp_path)
    buffer = EpisodeBuffer.load(tmp_path)
    buffer.add_episode(**episode(4, 5, parts=True, extras=True))
    dataset = buffer.dataset(None, sequence_length=4)
    batches = list(DataLoader(dataset, 2, shuffle=True, num_workers=2, multiprocessing_context=workers))
    assert batches[0]["obs"]["arm/camera"].shape == (2, 5, 3, 4, 5)
    seen = sorted(value for batch in batches for value in batch["extras"]["value"][batch["mask"]].tolist())
    assert seen == [value for stored in buffer.episodes.values() for value in stored.extras["value"]]
    assert len(list(dataset)) == len(dataset) == 9


def test_a_dataset_whose_episodes_have_gone_says_so():
    buffer = filled([2, 2], capacity_episodes=2)
    dataset = buffer.dataset(None)
    buffer.add_episode(**episode(2, 2))
    with pytest.raises(RuntimeError, match="dropped episodes"):
        list(dataset)


def test_the_rng_or_else_the_global_seed_decides_the_batch():
    buffer = filled([12] * 9, sequence_length=2)
    assert_same(buffer.sample_sequences(rng=np.random.default_rng(3)), buffer.sample_sequences(rng=3))
    np.random.seed(0)
    first, second = buffer.sample_sequences(), buffer.sample_sequences()
    np.random.seed(0)
    assert_same(buffer.sample_sequences(), first)
    assert not np.array_equal(first["obs"], second["obs"])


@pytest.mark.parametrize(
    ("lengths", "split", "message"),
    [([], "train", "empty buffer"), ([2], "val", "'val' split is empty"), ([2], "valid", "Did you mean 'val'")],
)
def test_an_empty_or_unknown_split_is_refused(lengths, split, message):
    with pytest.raises(ValueError, match=message):
        filled(lengths).sample_sequences(split)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"obs": np.zeros((3, 2), np.float32)}, r"obs must have T\+1 = 4 rows.* has 3"),
        ({"obs": np.zeros((4, 3), np.float32)}, r"shape \(3,\), but the buffer holds shape \(2,\)"),
        ({"obs": np.full((4, 2), 0.1)}, "dtype float64, but the buffer holds float32"),
        ({"obs": {"a": np.zeros((4, 2))}}, r"has actions, obs\['a'\], rewards, but"),
        ({"obs": {"a": {"b": np.zeros(4)}}}, r"obs\['a'\] must be an array of numbers"),
        ({"obs": {}}, "one or more keys"),
        ({"obs": [[0, 0], [0, 0], [0], [0, 0]]}, "rows of obs differ in shape"),
        ({"obs": np.float32([[0, 0], [0, 0], [0, np.nan], [0, 0]])}, "obs has a NaN or infinite value in row 2"),
        ({"actions": [1, 2]}, "actions must have T = 3 rows"),
        ({"actions": [1, 2, 2**40]}, "dtype int64, but the buffer holds int32"),
        ({"actions": [1.0, 2.0, 3.0]}, "dtype float64, but the buffer holds int32"),
        ({"rewards": [0, 1e300, 0]}, "rewards has a NaN or infinite value in row 1"),
        ({"rewards": np.zeros((3, 1))}, r"rewards must have shape \(T,\)"),
        ({"rewards": []}, "at least one step"),
        ({"terminated": [0, 1, 0]}, "terminated is True at step 1"),
        ({"terminated": True}, "a row for each step"),
        ({"truncated": [0, 0]}, r"truncated must have shape \(3,\)"),
        ({"truncated": [0, 0, 2]}, "only True and False"),
        ({"done": [0, 0, 0]}, "done must equal"),
        ({"action_masks": np.ones((2, 3))}, r"action_masks must have shape \(4, choices\)"),
        ({"action_masks": np.ones((4, 2))}, r"action_masks has shape \(2,\)"),
        ({"episode_id": np.int64(0)}, "already holds an episode with the id 0"),
        ({"split": "valid"}, "Did you mean 'val'"),
        ({"extras": np.zeros(3)}, "extras must be a dict"),
        ({"extras": {"value": np.zeros(4)}}, r"extras\['value'\] must have T = 3 rows"),
        ({"extras": {"value": np.zeros(3)}}, r"has actions, extras\['value'\], obs, rewards, but"),
        ({"episode_id": 1.5}, "string or an integer"),
        (episode(5, 7), "7 steps does not fit capacity_steps=6"),
    ],
)
def test_a_bad_episode_changes_nothing(change, message):
    buffer, untouched = (filled([2, 3], masks=True, capacity_episodes=2, capacity_steps=6) for _ in range(2))
    with pytest.raises(ValueError, match=message):
        buffer.add_episode(**episode(2, 3) | change)
    assert buffer.summary() == untouched.summary()
    assert_same(buffer.sample_sequences(None, rng=0), untouched.sample_sequences(None, rng=0))
    assert buffer.add_episode(**episode(2, 3)) == 2


@pytest.mark.parametrize(
    "setting",
    [
        {"capacity_episodes": 0},
        {"capacity_steps": 1.5},
        {"sequence_length": 0},
        {"batch_size": None},
        {"split_fractions": (80, 10, 10)},
        {"split_fractions": (0.5, 0.1, 0.1)},
        {"split_fractions": 0.8},
    ],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        EpisodeBuffer(**setting)


def test_automatic_ids_avoid_given_ones():
    buffer = EpisodeBuffer()
    ids = [buffer.add_episode(**episode(n, 1), episode_id=key) for n, key in enumerate([1, None, "1", 0, None])]
    assert ids == list(buffer.episodes) == [1, 2, "1", 0, 4]
    assert [buffer.episodes[key].actions[0] // 1000 for key in ids] == [0, 1, 2, 3, 4]
    with pytest.raises(KeyError):
        buffer.episodes[3]


def test_missing_masks_allow_everything():
    buffer = filled([2])
    assert buffer.episodes[0].action_masks is None
    buffer.add_episode(**episode(1, 2) | {"action_masks": [[1, 0], [0, 1]]})
    buffer.add_episode(**episode(2, 2))
    masks = [stored.action_masks.tolist() for stored in buffer.episodes.values()]
    assert masks == [[[1, 1]] * 3, [[1, 0], [0, 1], [1, 1]], [[1, 1]] * 3]


def test_lists_are_taken_and_arrays_are_never_shared():
    buffer, first = EpisodeBuffer(), np.zeros((2, 1), np.uint8)
    buffer.add_episode({"x": first}, [0], [1], [False], [False])
    buffer.add_episode([{"x": [3]}, {"x": [4]}], [1], [1], [True], [True], done=[True])
    first += 1
    buffer.episodes[0].obs["x"][:] = 9
    assert_same(buffer.episodes[0].obs, {"x": np.uint8([[0], [0]])})
    assert_same(buffer.episodes[1].obs, {"x": np.uint8([[3], [4]])})
    assert [(e.terminated[0], e.truncated[0]) for e in buffer.episodes.values()] == [(False, False), (True, True)]


@pytest.mark.parametrize(
    ("shape", "dtype", "lengths"), [((4,), np.float32, [20] * 900), ((16, 16, 3), np.uint8, [300] * 9 + [7] * 600)]
)
def test_memory_stays_near_the_raw_data(shape, dtype, lengths):
    sources = {n: episode(0, n) | {"obs": np.zeros((n + 1, *shape), dtype)} for n in set(lengths)}
    raw = 600 * sum(array.nbytes for array in sources[lengths[-1]].values() if array is not None)
    tracemalloc.start()
    try:
        buffer = EpisodeBuffer(600)
        for length in lengths:
            buffer.add_episode(**sources[length])
        used = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert raw * 0.9 < buffer.summary()["bytes"] <= used < raw * 1.15


def test_the_buffer_needs_no_torch():
    code = "import sys, recall_rl; recall_rl.EpisodeBuffer(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
