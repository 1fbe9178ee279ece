import contextlib
import os
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recall_rl.base.atomic import atomic_write
from recall_rl.base.moments import merge_moments
from recall_rl.base.pieces import Pieces
from recall_rl.base.spaces.actions import ActionSpec
from tests.tasks import ACTION_SPACES


@pytest.mark.parametrize("squashed", [False, True])
@pytest.mark.parametrize("name", ACTION_SPACES)
def test_actions_go_to_the_env_and_back(name, squashed):
    space = ACTION_SPACES[name]
    spec = ActionSpec(space, squashed)
    actions = spec.from_env(spec.to_env(spec.random(50, None, np.random.default_rng(0))))
    assert all(space.contains(spec.single(spec.to_env(row[None]))) for row in actions)
    assert len(np.unique(actions, axis=0)) > 2
    np.testing.assert_allclose(spec.from_env(spec.to_arrays(actions)), actions, atol=1e-6)
    encoded = spec.encode(actions)
    assert np.abs(encoded).max() <= 1
    assert (encoded[:, spec.continuous :].sum(axis=1) == len(spec.branches)).all()


@given(st.lists(st.integers(1, 9), min_size=1, max_size=9))
def test_pieces_are_packed_step_by_step(lengths):
    pieces = Pieces(np.array(lengths))
    expected = sorted((step, -length, piece) for piece, length in enumerate(lengths) for step in range(length))
    assert pieces.indices(100 * np.arange(len(lengths))).tolist() == [100 * piece + step for step, _, piece in expected]
    assert (pieces.pad(np.ones(sum(lengths))).reshape(len(lengths), -1).sum(axis=1) == sorted(lengths)[::-1]).all()


def test_merged_moments_are_those_of_all_rows():
    rows, moments = np.random.default_rng(0).normal(5, 3, (20, 2)), (0.0, 1.0, 0)
    for part in np.split(rows, [1, 8]):
        moments = merge_moments(*moments, part)
    np.testing.assert_allclose(moments[:2], [rows.mean(axis=0), rows.var(axis=0)])


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    def write(content, fails):
        with atomic_write(tmp_path / "file") as file:
            file.write(content)
            if fails:
                raise KeyboardInterrupt

    write(b"old", False)
    with pytest.raises(KeyboardInterrupt):
        write(b"new", True)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}


@pytest.mark.parametrize(("blocked_for", "content"), [(0.01, b"new"), (4, b"new"), (6, b"old")])
def test_a_blocked_replace_is_tried_for_five_seconds(tmp_path, monkeypatch, blocked_for, content):
    def scanned(*paths, replace=os.replace):
        if sum(waits) < blocked_for:
            raise PermissionError(13, "Access is denied")
        replace(*paths)

    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    monkeypatch.setattr(os, "replace", scanned)
    (tmp_path / "file").write_bytes(b"old")
    outcome = pytest.raises(PermissionError) if content == b"old" else contextlib.nullcontext()
    with outcome, atomic_write(tmp_path / "file") as file:
        file.write(b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": content}
