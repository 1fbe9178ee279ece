import dataclasses
import json
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest

import recall_rl
from recall_rl.config.wrappers import read_wrappers
from recall_rl.config.yaml_text import parse_yaml, to_yaml
from tests.toolkit.cli.commands import TINY, error_of, succeed

OWN = "tests.toolkit.cli.test_wrappers:Paid"
LIMIT = "gymnasium.wrappers:TimeLimit"


class Paid(gym.RewardWrapper):
    def __init__(self, env, wage=1):
        super().__init__(env)
        self._wage = wage

    def reward(self, reward):
        return self._wage


def config_of(run):
    return parse_yaml(Path(run, "config.yaml").read_text(encoding="utf-8"))


def mean_return(*words):
    return json.loads(succeed("eval", *words, "--episodes", 1, "--json").out)["mean_return"]


@pytest.mark.parametrize(
    "text",
    [
        "a.b:C(size=(4, 4), mode='near', on=True)",
        " a.b.C( size=[4,4], mode=near, on=true ) ",
        "a.b:C,size=[4,4],mode=near,on=True",
        {"a.b.C": {"size": [4, 4], "mode": "near", "on": True}},
    ],
)
def test_ways_to_write_a_wrapper(text):
    assert read_wrappers([text]) == [{"a.b:C": {"size": [4, 4], "mode": "near", "on": True}}]


@pytest.mark.parametrize("text", ["C", "a:C(4)", "a:C(x=f(1))", "a:C(x=1)(y=2)", "a:C(**x)", 3, {"a:C": [1]}])
def test_what_is_no_wrapper(text):
    with pytest.raises(ValueError, match="should"):
        read_wrappers([text])


def test_wrappers_are_stored_and_repeated():
    wrappers = "--wrapper", f"{LIMIT}(max_episode_steps=3)", "--wrapper", f"{OWN}(wage=5)"
    succeed("train", "CartPole-v1", *TINY, *wrappers, "--steps", 64, "--out", "run")
    assert config_of("run")["wrappers"] == [{LIMIT: {"max_episode_steps": 3}}, {OWN: {"wage": 5}}]
    for command in ("eval", "run"), ("train", "--out", "run", "--resume"), ("train", "--config", "run/config.yaml"):
        assert f"name it yourself: --wrapper {OWN}" in error_of(*command)
    assert mean_return("run", "--wrapper", OWN) == 15
    assert mean_return("run", "--wrapper", f"{LIMIT}(max_episode_steps=2)") == 2
    assert f"which had {LIMIT}" in succeed("eval", "run", "--episodes", 1, "--wrapper", f"{OWN}(wage=0)").err
    built = recall_rl.make_env(run="run", wrappers=[OWN])
    built.reset(seed=0)
    assert [built.step(0)[1:4] for _ in range(3)][-1] == (5, False, True)
    succeed("train", "--out", "run", "--resume", "--steps", 128, "--wrapper", OWN)
    assert json.loads(Path("run/run.json").read_text(encoding="utf-8"))["score"]["mean_return"] == 15
    assert "it was trained with" in error_of("train", "--out", "run", "--resume", "--wrapper", f"{OWN}(wage=6)")


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        ("gymnasium.wrappers:TimeLimt", "Did you mean 'TimeLimit'"),
        (f"{OWN}(wages=3)", "unexpected keyword argument 'wages'"),
        ("nowhere:Wrapper", "Cannot import nowhere"),
    ],
)
def test_a_bad_wrapper_is_named(wrapper, message):
    assert message in error_of("train", "CartPole-v1", "--wrapper", wrapper)


def test_a_file_cannot_choose_the_program_that_vizdoom_starts():
    Path("doom.yaml").write_text("env: VizdoomBasic-v1\nenv_kwargs: {vizdoom_path: ./other}", encoding="utf-8")
    assert "would start a program" in error_of("train", "--config", "doom.yaml")


@pytest.mark.parametrize(
    ("env", "package", "preprocessing", "shape"),
    [
        ("MiniGrid-MemoryS7-v0", "minigrid", "minigrid", (7, 7, 3)),
        ("ALE/Pong-v5", "ale_py", "atari", (1, 84, 84)),
        ("MinAtar/Breakout-v1", "minatar", "minatar", (10, 10, 4)),
        ("VizdoomBasic-v1", "vizdoom", "vizdoom", (3, 60, 80)),
    ],
)
def test_a_family_needs_no_script(env, package, preprocessing, shape):
    pytest.importorskip(package)
    succeed("train", env, *TINY, "--set", "n_envs=1", "--set", "eval_episodes=0", "--steps", 32, "--out", "run")
    assert config_of("run")["preprocessing"] == preprocessing
    (sensor,) = recall_rl.load("run/model.zip").policy.features_extractor.images.values()
    assert sensor.shape == shape
    succeed("eval", "run", "--episodes", 1, "--max-steps", 3, "--gif", "play.gif")
    succeed("eval", shutil.copy("run/model.zip", "."), "--env", env, "--episodes", 1, "--max-steps", 3)
    succeed("train", "--out", "run", "--resume", "--steps", 64)
    for options in {"env": env}, {"run": "run"}:
        with recall_rl.make_env(**options) as built:
            assert recall_rl.Agent.load("run/model.zip").act(built.reset()[0]) in built.action_space


def test_a_wrapper_that_cannot_take_the_mission_is_named():
    pytest.importorskip("minigrid")
    message = error_of("train", "MiniGrid-MemoryS7-v0", "--wrapper", "gymnasium.wrappers:FlattenObservation")
    assert "FlattenObservation cannot take this env" in message
    assert "ImgObsWrapper" in message


def test_preprocessing_that_cannot_apply_is_refused():
    assert "needs an Atari game" in error_of("train", "CartPole-v1", "--set", "preprocessing=atari")
    with pytest.raises(ValueError, match="needs the env's id"):
        recall_rl.train(lambda: gym.make("CartPole-v1"), preprocessing="minigrid", out="run")


def test_an_atari_id_needs_no_version():
    pytest.importorskip("ale_py")
    env = recall_rl.make_env("ALE/Pong")
    assert (env.observation_space.shape, env.metadata["render_fps"]) == ((84, 84, 1), 15)


def test_an_older_atari_id_needs_no_import():
    pytest.importorskip("ale_py")
    script = "import recall_rl; print(recall_rl.make_env('Pong-v4').observation_space.shape)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "(84, 84, 1)"


def test_an_own_env_with_an_atari_name_is_not_preprocessed(monkeypatch):
    monkeypatch.setitem(gym.registry, "Pong-v0", dataclasses.replace(gym.spec("CartPole-v1"), id="Pong-v0"))
    assert recall_rl.make_env("Pong-v0").observation_space.shape == (4,)


@pytest.mark.parametrize(("env", "message"), [(None, "takes an id"), (".", "run="), ("godot-editor", "only Gymnasium")])
def test_what_make_env_cannot_build(env, message):
    with pytest.raises(ValueError, match=message):
        recall_rl.make_env(env)


def test_a_stored_config_without_preprocessing_has_none():
    pytest.importorskip("minigrid")
    succeed("train", "MiniGrid-Empty-5x5-v0", *TINY, "--steps", 64, "--out", "run")
    config = config_of("run")
    del config["preprocessing"], config["policy_kwargs"]["features_extractor_kwargs"]
    Path("old.yaml").write_text(to_yaml(config), encoding="utf-8")
    succeed("train", "--config", "old.yaml", "--out", "again")
    assert "preprocessing" not in config_of("again")
    assert not recall_rl.load("again/model.zip").policy.features_extractor.patches


def test_a_missing_package_gets_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    assert "pip install ale-py opencv-python-headless" in error_of("train", "ALE/Missing-v5")
