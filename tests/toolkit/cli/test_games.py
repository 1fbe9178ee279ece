"""Teams, curricula and Unity games on the command line."""

import json
import shlex
from pathlib import Path

import pytest

import recall_rl
from recall_rl.config.yaml_text import parse_yaml, to_yaml
from recall_rl.runs.env_names import kind_of, needs_naming
from recall_rl.runs.files.progress import read_progress
from tests.envs.godot.watch import assert_all_ended, posix_only
from tests.envs.unity.stand_in import command
from tests.toolkit.cli.commands import TINY, error_of, run, succeed

TRAINER = """
behaviors:
  %s:
    trainer_type: %s
    hyperparameters: {batch_size: 32, buffer_size: 64, num_epoch: 1}
    network_settings: {hidden_units: 8, memory: {memory_size: 8, sequence_length: 8}}
    max_steps: 400
    summary_freq: 100
engine_settings: {time_scale: 5}
environment_parameters:
  length:
    curriculum:
      - {name: short, value: 2, completion_criteria: {behavior: %s, measure: progress, threshold: 0.5}}
      - {name: long, value: 3}
  mass: 2
"""


def trainer(behavior, kind="ppo"):
    Path("trainer.yaml").write_text(TRAINER % (behavior, kind, behavior))
    return "--config", "trainer.yaml"


def built(scenes, **options):
    """The stand-in, laid out as Unity lays out a build."""
    Path("Game_Data").mkdir(exist_ok=True)
    Path("pids").mkdir(exist_ok=True)
    words = shlex.join(command(scenes, pids=Path("pids").absolute(), **options))
    Path("Game.x86_64").write_text(f'#!/bin/sh\nexec {words} "$@"\n')
    Path("Game.x86_64").chmod(0o755)
    return "Game.x86_64"


def column(name):
    return [row[name] for row in read_progress(Path("run/progress.csv")) if name in row]


@posix_only
def test_a_unity_build_trains_from_a_trainer_file_and_resumes_after_its_crash():
    words = *trainer("Hallway"), "--out", "run", "--seed", 0, "--set", "eval_episodes=0"
    result = run("train", built("hallway+gazer", crash=230), *words)
    assert result.status == 1
    assert "Unity game 0 (Game.x86_64) exited with status 3" in result.err
    assert 200 < recall_rl.load("run/model.zip").num_timesteps < 400
    assert_all_ended(Path("pids"), 2)
    before = len(column("lesson/length"))
    succeed("train", built("hallway+gazer"), *words, "--resume")
    lessons = column("lesson/length")
    assert (lessons[0], set(lessons[before:])) == (0, {1})
    assert 0 < max(column("game/Goal/Correct")) <= 1 < max(column("game/Goal/Count"))
    told = [json.loads(text) for file in Path("pids").iterdir() if (text := file.read_text())]
    assert {"time_scale": [5], "length": [3], "mass": [2]}.items() <= max(told, key=len).items()
    assert "mean" in succeed("eval", "run", "--env", "Game", "--episodes", 3).out.lower()


@posix_only
def test_poca_trains_the_groups_of_a_unity_game():
    succeed("train", built("dungeon"), *trainer("Dungeon", "poca"), "--out", "run", "--set", "eval_episodes=3")
    assert recall_rl.load("run/model.zip").policy.privileged_size == 3


def test_which_names_are_unity_games():
    Path("Hallway_Data").mkdir()
    Path("Hallway.x86_64").touch()
    Path("Windows/Game_Data").mkdir(parents=True)
    Path("Windows/Game.exe").touch()
    Path("Mac.app/Contents/Resources/Data").mkdir(parents=True)
    names = "Hallway", "Hallway.exe", "Hallway.x86_64 -level 2", "Mac.app/", "unity:any program", "unity-editor"
    assert {kind_of(name) for name in (*names, "Windows")} == {"unity"}
    assert kind_of("Other.x86_64") == "godot"
    assert [needs_naming(name) for name in names] == [True] * 5 + [False]


def test_a_game_with_no_two_sides_is_a_team():
    pytest.importorskip("mpe2")
    words = "train", "mpe2.simple_spread_v4", "--out", "run", "--env-arg", "max_cycles=5", *TINY
    succeed(*words, "--steps", 100)
    config = parse_yaml(Path("run/config.yaml").read_text())
    assert (config["team"], config["n_envs"], config["policy_kwargs"]["privileged_size"]) == (True, 2, 54 + 3)
    succeed(*words, "--steps", 300, "--resume")
    assert column("time/total_timesteps")[-1] == 384
    assert "random" not in succeed("eval", "run", "--env", words[1], "--episodes", 3).err


def test_a_curriculum_from_yaml_is_logged_and_scored_at_its_last_lesson():
    lessons = [{"value": 0.5, "progress": 0.5}, {"value": 0.01}]
    Path("run.yaml").write_text(to_yaml({"env_parameters": {"x_threshold": {"lessons": lessons}}}))
    succeed("train", "CartPole-v1", "--config", "run.yaml", "--steps", 256, "--out", "run", "--seed", 0, *TINY)
    assert sorted(set(column("lesson/x_threshold"))) == [0, 1]
    assert json.loads(succeed("eval", "run", "--json").out)["mean_return"] < 6
    assert "Did you mean 'gravity'" in error_of("train", "CartPole-v1", "--set", "env_parameters.gravty=1")


def test_a_trainer_files_parameters_that_another_env_lacks_get_a_notice():
    words = "train", "CartPole-v1", *trainer("Pole"), "--out", "run", "--set", "eval_episodes=0"
    assert "environment_parameters.mass has no effect" in succeed(*words).err
    assert list(parse_yaml(Path("run/config.yaml").read_text())["env_parameters"]) == ["length"]
    succeed(*words, "--resume", "--steps", 500)
