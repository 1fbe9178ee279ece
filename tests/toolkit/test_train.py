"""`recall_rl.train`, and what a run measures and says."""

import functools
import json
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import threadpoolctl
import torch

import recall_rl
from recall_rl.runs import evaluations
from recall_rl.runs.files.folder import RunFolder
from recall_rl.runs.files.progress import STEPS, columns
from recall_rl.runs.results.curves import run_figure
from tests.toolkit.cli.commands import error_of, succeed

TINY = {"core": "gru", "memory_size": 8, "memory_horizon": 8, "n_steps": 32, "batch_size": 32, "n_epochs": 1}
TINY |= {"seed": 0, "out": "a"}
FOLDER = RunFolder(Path("a"))
NAME = f"{__name__}:Coins"


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Coins(gym.Env):
    """Every step pays `pay`, and `bonus` more for action 1."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, length=4, pay=0.5, bonus=0.0):
        self.length, self.pay, self.bonus = length, pay, bonus

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.age += 1
        done = self.age == self.length
        info = {"speed": 3, "name": "text", "score": {"coins": self.age}} | ({"success": True} if done else {})
        return np.float32([self.age % 2]), self.pay + self.bonus * action, done, False, info


@pytest.mark.parametrize(
    "build",
    [
        lambda: Coins,
        lambda: lambda: Coins(),
        Coins,
        lambda: gym.vector.SyncVectorEnv([Coins] * 2),
        lambda: recall_rl.make(Coins, n_envs=2).env,
    ],
    ids=["class", "function", "env", "vector", "vec_env"],
)
def test_any_env_gives_a_run_that_the_commands_read(build):
    model = recall_rl.train(build(), steps=64, eval_episodes=4, verbose=0, **TINY)
    steps = model.num_timesteps
    assert FOLDER.read_summary()["steps"] == steps >= 64
    assert FOLDER.read_summary()["score"]["returns"] == [2.0] * 4
    assert model.learn(1, reset_num_timesteps=False).num_timesteps > steps  # its envs are still open
    assert "--env" in error_of("eval", "a")
    assert json.loads(succeed("eval", "a", "--env", NAME, "--episodes", 2, "--json").out)["mean_return"] == 2
    assert (
        f"from step {steps:,} " in succeed("train", "--resume", "--out", "a", "--env", NAME, "--steps", steps + 1).out
    )


def test_it_trains_as_make_does_and_resumes():
    settings = {name: value for name, value in TINY.items() if name != "out"} | {"n_envs": 2, "learning_rate": 1e-3}
    settings |= {"ent_coef": 0.01, "env_kwargs": {"step_size": 0.5}}
    plain = recall_rl.make("Memory1D-v0", **settings).learn(256)
    recall_rl.train("Memory1D-v0", steps=128, out="a", eval_every=64, eval_episodes=2, **settings)
    with pytest.raises(FileExistsError, match="resume=True"):
        recall_rl.train("Memory1D-v0", out="a")
    resumed = recall_rl.train("Memory1D-v0", steps=256, out="a", resume=True)
    assert all(map(torch.equal, plain.policy.parameters(), resumed.policy.parameters()))
    succeed("plot", "a", "--env", "Memory1D-v0")


def test_objects_reach_the_model_and_the_config_says_that_it_lacks_them():
    objects = {"learning_rate": lambda left: 0.25 * left, "reward_providers": [recall_rl.RND(strength=0.1)]}
    model = recall_rl.train("Memory1D-v0", steps=32, n_envs=1, eval_episodes=0, **objects, **TINY)
    assert (model.lr_schedule(1), model.reward_providers[0].strength) == (0.25, 0.1)
    assert "learning_rate, reward_providers in Python" in error_of("train", "--config", "a/config.yaml", "--out", "b")
    assert "from step 32" in succeed("train", "--resume", "--out", "a", "--steps", 64).out


@pytest.mark.parametrize("thing", [42, None, {"a": 1}, object(), dict])
def test_what_is_no_env_gets_a_message(thing):
    with pytest.raises(ValueError, match="is not an env"):
        recall_rl.train(thing)
    assert not list(Path().iterdir())


def test_a_mistake_leaves_the_earlier_run_as_it_was():
    recall_rl.train(functools.partial(Coins, length=3), steps=32, n_envs=1, eval_episodes=0, verbose=0, **TINY)
    model = FOLDER.model.read_bytes()
    for name in "callback", "policy_kwargs", "total_timesteps", "resume":
        with pytest.raises(ValueError, match=name):
            recall_rl.train(Coins, out="a", force=True, **{name: 3})
    with pytest.raises(ValueError, match="trained with env_kwargs.length=3"):
        recall_rl.train(functools.partial(Coins, length=9), out="a", resume=True)
    assert FOLDER.model.read_bytes() == model


def test_a_run_says_what_was_chosen_and_never_passes_its_total(capsys):
    recall_rl.train(Coins, steps=100, n_envs=2, gamma=0.9, **TINY)
    printed = capsys.readouterr().out
    for part in "core gru", "horizon 8", "discount 0.9", "2 x 32 steps", "2 updates", "random policy scores 2.000":
        assert part in printed
    assert "It computes in kernels" in printed
    assert "gamma=0.9 (yours)" in printed
    assert max(map(int, re.findall(r"(\d+)/100 steps", printed))) == 100
    assert "[reward_never_varied]" in printed
    assert "success 1.000" in printed


def test_numbers_in_info_reach_the_log_and_the_plot():
    recall_rl.train(Coins, steps=128, n_envs=2, verbose=0, **TINY)
    rows = FOLDER.read_rows()
    found = {name: value for name, value in rows[-1].items() if name.startswith("info/")}
    assert found == {"info/speed": 3, "info/score/coins": 4, "info/success": 1}
    assert rows[-1]["info_per_step/score/coins"] == 2.5
    panels = run_figure(rows, "").axes
    assert {panel.get_title("left") for panel in panels[1:]} == found.keys()
    assert panels[0].get_xlim() == (0, pytest.approx(128, rel=0.05))


def test_the_step_that_a_vector_env_spends_on_a_reset_is_not_logged():
    recall_rl.train(gym.vector.SyncVectorEnv([Coins] * 2), steps=64, eval_episodes=0, verbose=0, **TINY)
    assert {(row["rollout/reward_per_step"], row["rollout/reward_min"]) for row in FOLDER.read_rows()} == {(0.5, 0.5)}


def test_evaluation_uses_its_own_arguments_and_keeps_the_best_model():
    options = {"env_kwargs": {"bonus": 1.0}, "eval_env_kwargs": {"bonus": -1.0, "length": 2}, "learning_rate": 0.01}
    recall_rl.train(Coins, steps=640, n_envs=2, eval_every=64, eval_episodes=2, **options, **TINY)
    steps, scores, lengths = columns(FOLDER.read_rows(), "eval/mean_reward", "eval/mean_ep_length")
    assert (steps.tolist(), set(lengths), scores[-1]) == (list(range(64, 641, 64)), {2}, -1)
    assert recall_rl.load(FOLDER.best_model).num_timesteps == steps[scores.argmax()]
    with pytest.raises(ValueError, match="Did you mean 'length'"):
        recall_rl.train(Coins, eval_every=64, eval_env_kwargs={"lenght": 2}, out="b")


def test_an_env_that_never_ends_has_a_reward_per_step(monkeypatch, capsys):
    monkeypatch.setattr(evaluations, "cut_for", lambda length: 50)
    recall_rl.train(Coins, steps=128, n_envs=2, env_kwargs={"length": None}, eval_seconds=0.05, **TINY)
    assert [(row[STEPS], row["rollout/reward_per_step"]) for row in FOLDER.read_rows()] == [(64, 0.5), (128, 0.5)]
    score, printed = FOLDER.read_summary()["score"], capsys.readouterr().out
    assert (score["reward_per_step"], score["cut_short"], score["out_of_time"]) == (0.5, 1, True)
    for part in "earns 0.500 a step", "were cut off", "time for scoring ran out", "[episodes_never_end]":
        assert part in printed


def test_a_long_episode_is_scored_whole():
    recall_rl.train(Coins, steps=32, n_envs=1, env_kwargs={"length": 10_050}, eval_episodes=1, verbose=0, **TINY)
    score = FOLDER.read_summary()["score"]
    assert (score["lengths"], score["mean_return"], score["cut_short"]) == ([10_050], 5025, 0)


def test_cloning_shows_its_loss(capsys):
    recall_rl.record(Coins(), lambda obs: 1, 3).save("demos")
    recall_rl.train(Coins, steps=256, n_envs=2, demos="demos", eval_episodes=0, log_every=1, **TINY)
    assert "cloning/loss" in {panel.get_title("left") for panel in run_figure(FOLDER.read_rows(), "").axes}
    assert re.search(r"cloning loss \d", capsys.readouterr().out)


@pytest.mark.parametrize("count", [1, 2])
def test_threads_hold_for_torch_and_numpy_until_the_run_ends(tmp_path, count):
    def counts():
        pools = threadpoolctl.threadpool_info()
        return {torch.get_num_threads(), *(pool["num_threads"] for pool in pools if "numpy" in pool["filepath"])}

    before, seen = counts(), set()
    recall_rl.train("Simple1D-v0", steps=4, out=tmp_path, threads=count, callback=lambda *_: seen.update(counts()) or 1)
    assert seen == {count}
    assert counts() == before
