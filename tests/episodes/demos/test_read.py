import json
import os
from pathlib import Path

import numpy as np
import pytest

from recall_rl import read_demos
from recall_rl.base.arrays import named
from recall_rl.episodes.demos import limits
from tests.episodes.demos import writers as w

SAMPLES = Path(__file__).parents[4] / "shared" / "samples"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text()) if SAMPLES.is_dir() else {"demos": {}, "godot": {}}


def lengths(path):
    return [episode.length for episode in read_demos(path).episodes.values()]


def total(arrays):
    return pytest.approx(sum(array.sum(dtype=np.float64) for array in arrays), rel=1e-9)


@pytest.mark.filterwarnings("ignore:The recording .*archer_empty")
@pytest.mark.parametrize("name", EXPECTED["demos"])
def test_real_ml_agents_files(name):
    causal, records = (EXPECTED["demos"][name][key] for key in ("causal", "records"))
    episodes = list(read_demos(SAMPLES / "demos" / name).episodes.values())
    sensors = [part for episode in episodes for part in named(episode.obs).values()]
    assert causal["transitions"] == sum(episode.length for episode in episodes)
    assert causal["sum_vector_obs"] == total(part[:-1] for part in sensors if part.dtype != np.uint8)
    assert causal["sum_actions"] == total(part for episode in episodes for part in named(episode.actions).values())
    assert causal["sum_rewards"] == total(episode.rewards for episode in episodes)
    assert records["sum_png_uint8"] == total(part for part in sensors if part.dtype == np.uint8)
    terminals = records["done"] - records["done_with_no_preceding_decision"] - records["max_step_reached"]
    assert terminals == sum(episode.terminated[-1] for episode in episodes)
    assert bool(records["with_a_masked_action"]) == any(episode.action_masks is not None for episode in episodes)


@pytest.mark.parametrize("name", EXPECTED["godot"])
def test_real_godot_files(name):
    expected, episodes = EXPECTED["godot"][name], read_demos(SAMPLES / "godot" / name).episodes.values()
    assert expected["obs_shapes"] == [list(episode.obs.shape) for episode in episodes]
    assert expected["action_shapes"] == [list(episode.actions.shape) for episode in episodes]
    assert expected["sum_obs"] == total(episode.obs for episode in episodes)
    assert expected["sum_actions"] == total(episode.actions for episode in episodes)


def test_a_folder_joins_its_recordings_in_order_of_name_and_ignores_other_files(tmp_path):
    (tmp_path / "b.DEMO").write_bytes(w.counting_demo("bare", count=2))
    (tmp_path / "a.demo").write_bytes(w.counting_demo("typed"))
    (tmp_path / "c.demo").write_bytes(w.counting_demo("typed", count=0))
    for other in ("a.demo.meta", "._a.demo", "timers.json"):
        (tmp_path / other).write_text("other")
    with pytest.warns(UserWarning, match=r"c\.demo is empty"):
        assert lengths(str(tmp_path)) == [3, 2, 2, 1]
    (tmp_path / "b.DEMO").write_bytes(w.hybrid_demo())
    with pytest.raises(ValueError, match=r"b\.DEMO: an episode does not match the 3 read before it"):
        read_demos(tmp_path)


def test_a_folder_of_godot_files(tmp_path):
    (tmp_path / "a.json").write_bytes(w.godot((4,)))
    (tmp_path / "b.json").write_bytes(b"[]")
    (tmp_path / "c.json").write_bytes(w.godot())
    with pytest.warns(UserWarning, match=r"b\.json is empty"):
        assert lengths(tmp_path) == [4, 3, 2]


def test_a_saved_buffer_by_its_folder_or_either_file(tmp_path):
    (tmp_path / "a.demo").write_bytes(w.counting_demo("typed"))
    read_demos(tmp_path).save(tmp_path / "saved")
    assert [lengths(path) for path in (tmp_path / "saved", *(tmp_path / "saved").iterdir())] == [[3, 2, 2]] * 3


def test_without_a_known_suffix_the_content_decides(read):
    assert (len(read(w.counting_demo("bare"), "a.bytes")), len(read(w.godot(), "b"))) == (3, 2)
    with pytest.raises(ValueError, match="format is unknown"):
        read(b"PK\x03\x04", "model.zip")
    with pytest.raises(ValueError, match="git lfs pull"):
        read(b"version https://git-lfs.github.com/spec/v1\n")


def test_paths_that_hold_no_demonstrations(tmp_path):
    with pytest.raises(FileNotFoundError, match="no such file or folder"):
        read_demos(tmp_path / "missing.demo")
    with pytest.raises(ValueError, match="no demonstrations directly in the folder"):
        read_demos(tmp_path)
    for value in (None, "", 3):
        with pytest.raises(ValueError, match="need the path"):
            read_demos(value)
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe.demo")
        with pytest.raises(ValueError, match="not a regular file"):
            read_demos(tmp_path)


@pytest.mark.parametrize(
    ("limit", "name"),
    [
        ("DEMO_FILE_BYTES", "a.demo"),
        ("TEXT_FILE_BYTES", "a.json"),
        ("ARRAY_BYTES", "a.demo"),
        ("ARRAY_BYTES", "a.json"),
    ],
)
def test_size_limits(read, monkeypatch, limit, name):
    monkeypatch.setattr(limits, limit, 50)
    with pytest.raises(ValueError, match=r"the limit .*is 50"):
        read(w.godot() if name == "a.json" else w.counting_demo("typed"), name)


@pytest.mark.parametrize(
    ("name", "data"), [("long.demo", w.hybrid_demo()), ("long.json", w.godot())], ids=["demo", "json"]
)
def test_a_file_that_outgrows_the_memory_left_is_named(read, monkeypatch, name, data):
    with monkeypatch.context() as patch:
        patch.setattr(limits, "machine_bytes", lambda: (50, 50))
        with pytest.raises(ValueError, match=f"{name}: .* only 50 of memory are free"):
            read(data, name)
    monkeypatch.setattr(limits, "read_file", lambda *_: bytes(2**60))
    with pytest.raises(ValueError, match=f"{name}: it needs more memory"):
        read(data, name)
