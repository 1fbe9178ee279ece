"""`train`, the command and diagnosis with a learner of a user's, a subclass, and SB3's own algorithms."""

import json
from pathlib import Path

import gymnasium as gym
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch

import recall_rl
from recall_rl.agents.learners.registry import LEARNERS
from recall_rl.diagnosis import examination
from recall_rl.runs.files.folder import RunFolder
from recall_rl.runs.files.progress import STEP_REWARD, STEPS
from tests.agents.learners.toy import Toy
from tests.tasks import Anything, Gates
from tests.toolkit.cli.commands import error_of, succeed
from tests.toolkit.runs.tiny import FOLDER, NAME, TINY, Pay, contents, resume, score

COMMON = {"out": "a", "steps": 32, "seed": 0, "eval_episodes": 2, "verbose": 0}
ON_POLICY, OFF_POLICY = {"n_steps": 16, "batch_size": 16}, {"learning_starts": 28, "batch_size": 4, "buffer_size": 99}


class Mine(recall_rl.RecurrentPPO):
    def __init__(self, *arguments, weight=1.0, **settings):
        self.weight = weight
        super().__init__(*arguments, **settings)


class Push(Pay):
    action_space = gym.spaces.Box(-1, 1, (1,))


@pytest.fixture(autouse=True)
def _short_play(monkeypatch):
    monkeypatch.setattr(examination, "EPISODES", 8)
    monkeypatch.setitem(LEARNERS, "toy", "tests.agents.learners.toy:Toy")


@pytest.mark.parametrize(
    ("algo", "name", "settings"),
    [
        ("toy", "toy", {"width": 4}),
        (Toy, "toy", {}),
        (Mine, f"{__name__}:Mine", TINY | {"weight": 2.0}),
        (sb3.PPO, "stable_baselines3:PPO", ON_POLICY),
        (sb3.DQN, "stable_baselines3:DQN", OFF_POLICY),
        ("stable_baselines3:SAC", "stable_baselines3:SAC", OFF_POLICY | {"reward_providers": {"rnd": True}}),
        (sb3_contrib.RecurrentPPO, "sb3_contrib:RecurrentPPO", ON_POLICY | {"n_epochs": 1}),
    ],
    ids=["registered", "learner", "subclass", "ppo", "dqn", "sac", "contrib"],
)
def test_any_algorithm_gives_a_run_that_every_command_takes(algo, name, settings, capsys):
    env = Push if name.endswith("SAC") else Pay
    model = recall_rl.train(env, algo, env_kwargs={"pay": 2, "length": 3}, **COMMON | settings | {"verbose": 1})
    assert "random policy scores 6.000" in capsys.readouterr().out
    assert not isinstance(algo, type) or type(model).__name__ == algo.__name__
    assert (FOLDER.read_config()["algo"], score()) == (name, 6)
    assert type(resume(env, algo=algo)) is type(model)
    assert (FOLDER.read_rows()[-1][STEPS], FOLDER.read_rows()[-1][STEP_REWARD]) == (64, 2)
    assert recall_rl.diagnose("a", env).scores["sampled"] == 6

    words = "--env", f"{env.__module__}:{env.__name__}"
    assert json.loads(succeed("eval", "a", *words, "--episodes", 2, "--json").out)["mean_return"] == 6
    assert "from step 64" in succeed("train", *words, "--algo", name, "--out", "a", "--resume", "--steps", 96).out
    succeed("train", *words, "--algo", name, "--config", "a/config.yaml", "--out", "b", "--steps", 32)
    again, first = (
        recall_rl.load(path).policy.parameters() for path in ("b/model.zip", "a/checkpoints/model_32_steps")
    )
    assert all(map(torch.equal, again, first))


def test_a_subclass_keeps_its_own_argument_and_no_file_imports_it():
    assert recall_rl.train(Pay, Mine, weight=2.0, **TINY).weight == 2
    before = contents()
    for words in ("--out", "a", "--resume"), ("--config", "a/config.yaml", "--out", "b"):
        assert f"name it yourself: --algo {__name__}:Mine" in error_of("train", NAME, *words)
    for algo in None, "ppo":
        with pytest.raises(ValueError, match="algo"):
            resume(algo=algo)
    assert contents() == before
    assert resume(algo=Mine).weight == 2


def test_a_stock_run_is_the_run_that_sb3_makes_and_meets_the_same_final_episodes():
    plain = sb3.PPO("MlpPolicy", Anything(), seed=0, **ON_POLICY).learn(32)
    model = recall_rl.train(Anything, sb3.PPO, **COMMON | ON_POLICY)
    assert all(map(torch.equal, model.policy.parameters(), plain.policy.parameters()))
    recall_rl.train(Anything, **TINY | {"out": "b"})
    assert FOLDER.read_summary()["score"]["returns"] == RunFolder(Path("b")).read_summary()["score"]["returns"]


def test_a_stock_algorithm_gets_masks_a_curriculum_and_a_policy_for_its_observations():
    recall_rl.train(Gates, sb3_contrib.MaskablePPO, **COMMON | ON_POLICY)  # a forbidden action would raise
    assert "from_training" not in FOLDER.read_summary()["score"]
    lessons = {"pay": {"lessons": [{"value": 3.0, "progress": 0.4}, {"value": 1.0}]}}
    recall_rl.train(Pay, sb3.PPO, env_parameters=lessons, **COMMON | ON_POLICY | {"steps": 64, "force": True})
    assert [row[STEP_REWARD] for row in FOLDER.read_rows()][::3] == [3, 1]
    nested = gym.spaces.Dict(a=gym.spaces.Discrete(2))
    recall_rl.train(lambda: Anything(nested), sb3.A2C, **COMMON | {"force": True})
    assert FOLDER.read_config()["policy"] == "MultiInputPolicy"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_step": 8}, "Did you mean 'n_steps'"),
        ({"core": "gru"}, "core needs one of Recall's learners"),
        ({"algo": "stable_baselines3:PP0"}, "Did you mean 'PPO'"),
        ({"algo": dict}, "algo"),
        ({"env": gym.vector.SyncVectorEnv([Pay])}, "spends on resets"),
    ],
)
def test_a_mistake_with_a_stock_algorithm_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        recall_rl.train(**{"env": Pay, "algo": sb3.PPO} | COMMON | changes)
    assert not list(Path().iterdir())
