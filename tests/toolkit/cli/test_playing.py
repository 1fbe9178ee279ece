import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import recall_rl
from recall_rl.runs import viewing
from tests.toolkit.cli.commands import TINY, error_of, succeed


def score(*words):
    return json.loads(succeed("eval", *words, "--json").out)


def test_forgetting_shows_that_the_agent_remembers(demo):
    assert score(demo[0], "--forget-every", 5)["mean_return"] > 0.99  # an episode has five steps
    assert score(demo[0], "--forget-every", 1)["mean_return"] < 0.5


def test_eval_is_seeded_and_takes_the_options(demo):
    words = demo[0], "--episodes", 20, "--sample", "--forget-every", 1, "--env-arg", "num_show_steps=0"
    first = score(*words)
    assert first == score(*words)
    assert first["returns"] != score(*words, "--seed", 1)["returns"]
    assert first["mean_return"] == pytest.approx(np.mean(first["returns"]))
    assert len(first["lengths"]) == first["episodes"] == 20
    assert "3 were cut off at 2 steps" in succeed("eval", demo[0], "--episodes", 3, "--max-steps", 2).out


def test_a_model_outside_its_run_needs_an_env(demo):
    shutil.copy(demo[0] / "model.zip", "agent.zip")
    assert "--env" in error_of("eval", "agent.zip")
    assert score("agent", "--env", "Memory1D-v0")["mean_return"] > 0.99
    assert "acts in Discrete(2)" in error_of("eval", "agent.zip", "--env", "Memory1D-v0", "--env-arg", "discrete=false")
    assert "shape" in error_of("eval", "agent.zip", "--env", "CartPole-v1")


def test_an_export_scores_as_its_checkpoint(demo):
    pytest.importorskip("onnxruntime")
    shutil.copytree(demo[0], "a")
    assert str(Path("a/model.onnx")) in succeed("export", "a").out
    assert score("a/model.onnx", "--forget-every", 2)["returns"] == score("a", "--forget-every", 2)["returns"]
    assert "exists already" in error_of("export", "a")
    assert "Did you mean 'unity'" in error_of("export", "a", "--target", "unty")
    assert "action_space: Discrete(2)" in succeed("inspect", "a/model.onnx").out


def test_a_gif_has_a_frame_for_each_step_and_ending(demo):
    result = score(demo[0], "--episodes", 2, "--gif", "a.gif")
    with Image.open("a.gif") as gif:
        assert gif.n_frames == sum(result["lengths"]) + 2
    assert ".gif" in error_of("eval", demo[0], "--gif", "a.png")


def test_a_gif_of_a_game_shows_how_it_ended():
    pytest.importorskip("pettingzoo")
    succeed("train", "classic/tictactoe_v3", "--out", "a", *TINY, "--steps", 64)
    result = score("a", "--episodes", 2, "--gif", "a.gif")
    with Image.open("a.gif") as gif:
        assert gif.n_frames == sum(result["lengths"]) + 2


def test_a_window_shows_each_step_and_needs_a_display(demo, monkeypatch):
    from matplotlib import image, pyplot

    pyplot.switch_backend("agg")
    assert "--gif" in error_of("eval", demo[0], "--window")
    shown, set_data = set(), image.AxesImage.set_data
    monkeypatch.setattr(viewing, "_check_display", lambda: None)
    monkeypatch.setattr(
        image.AxesImage, "set_data", lambda own, frame: shown.add(frame.tobytes()) or set_data(own, frame)
    )
    assert len(score(demo[0], "--window", "--episodes", 1)["lengths"]) == 1
    assert len(shown) == 6
    assert not pyplot.get_fignums()


def test_recorded_episodes_are_those_that_eval_scores_and_can_be_cloned(demo):
    succeed("record", demo[0], "--episodes", 20, "--out", "demos")
    facts = json.loads(succeed("inspect", "demos", "--json").out)
    assert (facts["kind"], facts["episodes"], facts["observations"]) == ("demonstrations", 20, "float32 [1]")
    assert facts["return"]["mean"] == pytest.approx(score(demo[0], "--episodes", 20)["mean_return"])
    assert "exists already" in error_of("record", demo[0], "--out", "demos")
    succeed("train", "Memory1D-v0", *TINY, "--steps", 64, "--demos", "demos", "--out", "a")
    assert len(recall_rl.load("a/checkpoints/model_64_steps.zip").cloning.demos.episodes) == 20


def test_inspect_reads_runs_and_checkpoints(demo):
    from stable_baselines3 import PPO

    facts = json.loads(succeed("inspect", demo[0], "--json").out)
    assert (facts["status"], facts["env"], facts["model"]["action_space"]) == ("finished", "Memory1D-v0", "Discrete(2)")
    assert facts["model"]["settings"]["clip_range"] == 0.2
    PPO("MlpPolicy", "CartPole-v1", gamma=0.5).save("stock")
    assert "gamma: 0.5" in succeed("inspect", "stock.zip").out
    Path("cut.zip").write_bytes((demo[0] / "model.zip").read_bytes()[:2000])
    assert "truncated" in error_of("inspect", "cut.zip")
    assert "format is unknown" in error_of("inspect", demo[0] / "curve.png")
