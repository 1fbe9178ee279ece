"""Runs that start from a log, and runs that have a rule to beat."""

import json
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch

import recall_rl
from recall_rl.agents.sb3 import guidance
from tests.toolkit.cli.commands import error_of, succeed
from tests.toolkit.runs.tiny import FOLDER

QUICK = {
    "ppo": {"n_envs": 2, "n_steps": 16, "memory_size": 8},
    "sac": {"learning_starts": 16, "batch_size": 16, "memory_size": 8},
    "predictive": {"memory_size": 16, "width": 32, "batch_size": 32, "updates_per_step": 0.5},
}


class Track(gym.Env):
    """Pays up to 1 for matching what it shows. It draws more random numbers when the action is high."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, sign=1):
        self.sign = sign

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.targets = 0, self.np_random.uniform(-1, 1, (6, 1)).astype(np.float32)
        return self.targets[0], {}

    def step(self, action):
        self.np_random.random(int(action[0] > 0))
        reward, self.steps = 1 - abs(action[0] - self.sign * self.targets[self.steps, 0]), self.steps + 1
        return self.targets[self.steps], float(reward) / 5, self.steps == 5, False, {}


def follow(obs):
    return obs


def log_of(rule, episodes=40):
    played = recall_rl.record(Track(), rule, episodes, seed=99).episodes
    rows = [(day, one.obs[t, 0], one.actions[t, 0], one.rewards[t]) for day, one in played.items() for t in range(5)]
    return pd.DataFrame(rows, columns=["episode", "obs", "action", "reward"])


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    monkeypatch.setattr(guidance, "FEWEST_STEPS", 150)


def train(algo, **settings):
    return recall_rl.train(Track, algo, out="a", seed=0, verbose=0, **QUICK[algo] | settings)


def first_returns(model):
    return np.mean([episode["r"] for episode in model.ep_info_buffer][:10])


@pytest.mark.parametrize("algo", QUICK)
def test_the_first_episodes_are_about_as_good_as_the_log(algo):
    assert first_returns(train(algo, steps=64)) < 0.6
    assert first_returns(train(algo, steps=64, demos=log_of(follow), force=True)) > 0.8


def test_logged_rewards_lead_beyond_the_log():
    rng = np.random.default_rng(0)
    log = log_of(lambda obs: rng.uniform(-0.6, 0.6, 1))
    scores = []
    for demos in log, log.drop(columns="reward"):
        train("predictive", steps=800, demos=demos, force=True)
        scores.append(FOLDER.read_summary()["score"]["mean_return"])
    assert scores[1] < 0.55 < scores[0]


def holds(path, values):
    with zipfile.ZipFile(path) as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    forms = [form for one in values for form in (one.tobytes(), np.float64(one).tobytes(), repr(float(one)).encode())]
    return any(form in content for form in forms)


@pytest.mark.parametrize(
    ("algo", "settings"), [("ppo", {}), ("predictive", {}), ("sac", {"reward_providers": {"gail": {}}})]
)
def test_only_the_checkpoints_hold_the_rows_and_a_resume_needs_no_file(algo, settings):
    (log := log_of(follow, 4)).to_csv("log.csv")
    train(algo, steps=64, demos="log.csv", eval_every=32, **settings)
    log_of(follow, 5).to_csv("log.csv")
    with pytest.raises(ValueError, match=r"log\.csv holds now: it was trained with other rows"):
        train(algo, steps=128, demos="log.csv", resume=True)
    Path("log.csv").unlink()
    values = np.float32(log["obs"])
    assert holds(FOLDER.saved_checkpoints()[0], values)
    assert not any(holds(path, values) for path in (FOLDER.model, FOLDER.best_model))
    shared, whole = recall_rl.load(FOLDER.model, Track()), recall_rl.load(FOLDER.saved_checkpoints()[0])
    assert all(map(torch.equal, shared.policy.parameters(), whole.policy.parameters()))
    if algo != "predictive":
        with pytest.raises(ValueError, match="leaves out the demonstrations"):
            shared.learn(128)
    assert recall_rl.train(Track, out="a", resume=True, steps=128, verbose=0).num_timesteps == 128
    assert holds(FOLDER.saved_checkpoints()[0], values)


def test_the_command_clones_a_log_whose_columns_it_is_told():
    log_of(follow).rename(columns={"obs": "Level", "action": "order"}).to_csv("log.csv", sep=";", decimal=",")
    words = "pretrain", f"{__name__}:Track", "--demos", "log.csv", "--out", "clone.zip"
    assert "demo_columns.observations" in error_of(*words)
    succeed(*words, "--set", "demo_columns={observations: [level], actions: order}")
    assert recall_rl.evaluate(recall_rl.load("clone.zip"), Track())[0] > 0.9


def test_a_rule_plays_the_same_episodes_and_its_score_outlives_it():
    seen = []

    def recording(obs):
        seen.append(obs[0])
        return -obs

    model = train("ppo", steps=64, baseline=recording, eval_episodes=12)
    score, targets = FOLDER.read_summary()["score"], np.reshape(seen[-60:], (12, 5))
    agent, own = model.agent(), []
    for episode in targets:
        agent.reset()
        own.append(np.mean([1 - abs(agent.act(target[None])[0] - target) for target in episode]))
    assert score["returns"] == pytest.approx(own, abs=1e-5)
    gains = own - (1 - 2 * np.abs(targets)).mean(axis=1)
    reach = 2.201 * gains.std(ddof=1) / 12**0.5  # Student's t for 11 degrees of freedom
    assert score["baseline"]["interval"] == pytest.approx([gains.mean() - reach, gains.mean() + reach], abs=1e-4)

    recall_rl.train(Track, out="a", resume=True, steps=128, verbose=0)
    later = FOLDER.read_summary()["score"]["baseline"]
    assert (later["name"], later["mean_return"]) == ("recording", score["baseline"]["mean_return"])
    assert "recording" not in FOLDER.config.read_text()


def test_the_command_says_when_the_agent_is_behind():
    words = "train", f"{__name__}:Track", "--steps", 64, "--set", "n_envs=2", "--out", "a", "--baseline"
    assert "Did you mean 'follow'" in error_of(*words, f"{__name__}:folow")
    printed = succeed(*words, f"{__name__}:follow").out
    assert "[behind_baseline]" in printed
    assert "Baseline: follow scores 1.000 on the same" in printed
    assert json.loads(FOLDER.baseline.read_text())["name"] == "follow"
    assert "behind_baseline" in [finding.code for finding in recall_rl.diagnose("a", Track, seconds=3).findings]


def test_a_faulty_rule_is_found_before_the_training():
    with pytest.raises(ValueError, match="returned 'left', which is not an action"):
        train("ppo", steps=64, baseline=lambda obs: "left")
    assert not FOLDER.files()


def test_an_agent_that_fails_on_other_episodes_is_told_so(capsys):
    settings = {"steps": 512, "demos": log_of(follow), "eval_every": 512, "out": "a", "seed": 0, **QUICK["ppo"]}
    for sign, has_gap in (1, False), (-1, True):
        recall_rl.train(Track, eval_env_kwargs={"sign": sign}, eval_episodes=40, force=True, **settings)
        assert ("[held_out_gap]" in capsys.readouterr().out) == has_gap
    findings = recall_rl.diagnose("a", Track, env_kwargs={"sign": -1}, seconds=3).findings
    assert "held_out_gap" in [finding.code for finding in findings]
