"""Training in the real engine."""

import time
from contextlib import closing

import numpy as np
import pytest

from recall_rl import GodotVecEnv
from recall_rl.agents.export.engines.sync_script import write_sync_script
from tests.envs.godot.engine import needs_godot, new_game

pytestmark = needs_godot
CLOCK = {"class": "clock.gd"}


def test_a_fresh_project_is_imported_and_runs_fast_with_the_same_physics_step(tmp_path):
    with closing(GodotVecEnv(new_game(tmp_path, [CLOCK], is_imported=False), action_repeat=900)) as env:
        began, first = time.monotonic(), env.reset()["obs"]
        assert time.monotonic() - began < 7  # 900 frames are 15 s of the game's time
    np.testing.assert_allclose(first, [[899, 1 / 60]], rtol=1e-6)


def test_the_first_script_error_is_shown_with_its_place_and_the_rest_are_counted(tmp_path, caplog):
    with closing(GodotVecEnv(new_game(tmp_path, [CLOCK | {"has_typo": True}]))) as env:
        env.game_log.keep_in(tmp_path / "game.log")
        env.reset()
        for _ in range(30):
            env.step([0])
    first, rest = caplog.messages
    assert "'trun'" in first
    assert "res://clock.gd:24" in first
    assert "29 more" in rest
    log = (tmp_path / "game.log").read_text()
    assert (log.count("Godot Engine"), log.count("SCRIPT ERROR")) == (1, 30)


@pytest.mark.parametrize(
    ("script", "error"), [("broken.gd", "Parse Error.*broken.gd:2"), ("lost.gd", "non-existent.*lost.gd")]
)
def test_a_game_that_cannot_start_is_not_awaited(script, error, tmp_path, monkeypatch):
    monkeypatch.setattr("recall_rl.envs.link.SILENCE_AFTER_ERROR", 0.3)
    command = new_game(tmp_path, [CLOCK], script)
    (tmp_path / "broken.gd").write_text("extends Node\nvar speed = unknown")
    with pytest.raises(RuntimeError, match=f"did not connect .* after an error.*{error}"):
        GodotVecEnv(command, connect_timeout=60)


@pytest.mark.parametrize("action_repeat", [1, 4])
def test_the_script_tells_time_limits_from_endings(action_repeat, tmp_path):
    """The first is reset once its limit has passed, and says nothing. The last sets `done` as it reaches its limit."""
    agents = [CLOCK | options for options in ({}, {"dies_at": 6}, {"dies_at": 12, "reset_after": 12})]
    agents = [{"reset_after": 10} | agent for agent in agents]
    write_sync_script(tmp_path / "policy.onnx", is_gdscript=False)
    with closing(GodotVecEnv(new_game(tmp_path, agents, "recall_sync.gd"), action_repeat=action_repeat)) as env:
        env.reset()
        steps = [env.step([0, 0, 0]) for _ in range(48 // action_repeat)]
    silent, dying, prompt = ([infos[row] for _, _, dones, infos in steps if dones[row]] for row in range(3))
    assert [info["TimeLimit.truncated"] for info in silent + dying + prompt] == [True] * 4 + [False] * 8 + [True] * 4
    assert [info["terminal_observation"]["obs"][0] for info in silent + prompt] == [10] * 4 + [11] * 4
