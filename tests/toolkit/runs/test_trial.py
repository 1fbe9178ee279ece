"""The trial at a run's end, which chooses between the likeliest and sampled actions."""

import json
import shutil
import time
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3

import recall_rl
from recall_rl import Agent
from recall_rl.runs.evaluations import Evaluator
from tests.agents.predictive.test_twins import SMALL
from tests.toolkit.cli.commands import ROOT, error_of, succeed
from tests.toolkit.runs.tiny import FOLDER, Pay, resume, train

OBS = np.zeros(2, np.float32)


class Pennies(gym.Env):
    """An opponent expects the last action again, even that of the last episode. No memory helps, and chance does."""

    observation_space, action_space = gym.spaces.Box(0, 1, (2,)), gym.spaces.Discrete(4)
    last = 0

    def __init__(self, pay=1.0, ends=True):
        self.pay, self.ends = pay, ends

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return OBS, {}

    def step(self, action):
        reward, self.last = self.pay * float(action != self.last), action
        return OBS, reward, self.ends, False, {}


class Dice(Pennies):
    def step(self, action):
        return OBS, self.np_random.normal(size=4)[action], True, False, {}


NAME = f"{__name__}:Pennies"


def score():
    return FOLDER.read_summary()["score"]


def samples(agent, **options):
    return len({int(agent.act(OBS, **options)) for _ in range(30) if agent.reset() is None}) > 1


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("ppo", {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "core": "gru", "memory_size": 8}),
        ("sac", {"learning_starts": 60, "batch_size": 4, "core": "gru", "memory_size": 8}),
        ("predictive", SMALL),
        (sb3.PPO, {"n_steps": 32, "batch_size": 32}),
    ],
)
def test_sampled_play_is_stored_where_it_wins(algo, settings):
    model = recall_rl.train(Pennies, algo, out="a", steps=64, seed=0, n_envs=1, eval_episodes=60, **settings)
    assert (score()["deterministic"], score()["episodes"]) == (False, 60)
    assert min(score()["mean_return"], score()["trial"]["sampled"]) > 0.4 > score()["trial"]["deterministic"]
    recall_rl.save(recall_rl.load(FOLDER.model), "again.zip")
    for agent in Agent.load(FOLDER.model), Agent.load("again.zip"):
        assert samples(agent)
        assert not samples(agent, deterministic=True)
    assert recall_rl.evaluate(model, Pennies(), 40, seed=0)[0] > 0.4
    assert recall_rl.evaluate(model, Pennies(), 40, deterministic=True)[0] < 0.1
    if algo is not sb3.PPO:
        assert samples(model.agent())
        model.save("bare.zip")  # without the replay buffer
        (loaded := recall_rl.load("bare.zip")).set_env(gym.vector.SyncVectorEnv([Pennies] * 2))
        assert samples(loaded.agent())


@pytest.mark.parametrize(("env", "env_kwargs"), [(Pennies, {"pay": -1.0}), (Pay, {}), (Dice, {})])
def test_a_loss_or_a_tie_keeps_the_likeliest_actions(env, env_kwargs):
    model = train(env, env_kwargs=env_kwargs, eval_episodes=60, seed=1)
    assert score()["deterministic"]
    assert (score()["trial"]["sampled"] > score()["trial"]["deterministic"]) == (env is Dice)  # by luck
    assert not samples(model.agent())
    assert not samples(Agent.load(FOLDER.model))


def test_an_endless_env_is_tried_in_stretches():
    train(Pennies, env_kwargs={"ends": False}, core="none", eval_episodes=10, eval_seconds=0.3)
    assert not score()["deterministic"]


def test_the_score_has_other_episodes_and_a_seed_repeats_all():
    seeds = []

    class Noted(Pennies):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    train(Noted, eval_episodes=40)
    first, (*_, sampled, likeliest, final) = score(), [seed for seed in seeds if seed is not None]
    assert sampled == likeliest != final
    train(Noted, eval_episodes=40, force=True)
    assert score() == first


@pytest.mark.parametrize(("eval_episodes", "played"), [(0, 0), (9, 10), (20, 41), (None, 81)])
def test_the_trial_keeps_to_the_budget_of_steps(eval_episodes, played, monkeypatch):
    steps, step = [], Pennies.step
    monkeypatch.setattr(Pennies, "step", lambda *arguments: steps.append(1) or step(*arguments))
    train(Pennies, steps=80, n_steps=40, batch_size=40, eval_episodes=eval_episodes)
    assert len(steps) == 80 + played  # of which one warms up
    assert ("trial" in score()) == (played > 10)


def test_a_slow_env_s_trial_and_score_share_the_time(monkeypatch):
    waited, step = [0.0], Pennies.step
    monkeypatch.setattr(time, "monotonic", lambda: waited[0])
    monkeypatch.setattr(Pennies, "step", lambda *arguments: waited.__setitem__(0, waited[0] + 1) or step(*arguments))
    train(Pennies, eval_episodes=100, eval_seconds=80)
    assert not score()["deterministic"]
    assert waited[0] - 32 < 85


def test_the_choice_changes_nothing_else_in_the_file():
    train(Pennies(), eval_episodes=40)  # which plays in the training env
    with zipfile.ZipFile(FOLDER.model) as chosen, zipfile.ZipFile(FOLDER.saved_checkpoints()[0]) as saved:
        assert chosen.namelist() == saved.namelist()
        assert [name for name in saved.namelist() if chosen.read(name) != saved.read(name)] == ["state.json"]
        assert json.loads(chosen.read("state.json"))["policy"] == {"plays_sampled": True}


@pytest.mark.parametrize("algo", ["ppo", sb3.PPO])
def test_further_training_drops_the_choice(algo):
    recall_rl.train(Pennies, algo, out="a", steps=32, seed=0, n_envs=1, n_steps=32, batch_size=32, eval_episodes=40)
    assert not Agent.load(FOLDER.model).deterministic
    resume(Pennies, algo=algo, eval_episodes=0)
    assert Agent.load(FOLDER.model).deterministic


def test_a_run_that_is_stopped_in_its_trial_chooses_when_it_is_resumed(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Evaluator, "_look", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            train(Pennies, eval_episodes=40)
    assert Agent.load(FOLDER.model).deterministic
    resume(Pennies, steps=32)
    assert not Agent.load(FOLDER.model).deterministic


def test_the_best_model_plays_as_it_was_scored_and_a_rule_meets_the_chosen_way():
    train(Pennies, eval_episodes=40, eval_every=32, baseline=lambda obs: 0)
    assert FOLDER.read_rows()[-1]["eval/mean_reward"] < 0.1
    assert Agent.load(FOLDER.best_model).deterministic
    assert score()["baseline"]["difference"] == score()["mean_return"] > 0.4


def test_older_files_take_the_likeliest_actions():
    assert Agent.load(ROOT / "tests/release/0.1.0/run_ppo/model.zip").deterministic
    pytest.importorskip("onnxruntime")
    assert Agent.load(ROOT / "tests/agents/export/version_1.onnx").deterministic


@pytest.mark.parametrize("name", ["model.zip", "model.onnx"])
def test_the_commands_play_the_stored_way_unless_a_flag_says_otherwise(name, capsys):
    train(Pennies, eval_episodes=40, verbose=1)
    assert "40 episodes with sampled actions" in capsys.readouterr().out
    if name.endswith(".onnx"):
        pytest.importorskip("onnxruntime")
        succeed("export", "a")
    words = f"a/{name}", "--env", NAME, "--episodes", 40
    own, sampled, likeliest = (
        json.loads(succeed("eval", *words, "--json", *flag).out) for flag in ([], ["--sample"], ["--deterministic"])
    )
    assert own == sampled  # so the seed repeats the actions too
    assert (own["deterministic"], likeliest["deterministic"]) == (False, True)
    assert own["mean_return"] > 0.4 > likeliest["mean_return"]
    assert "only one of them" in error_of("eval", *words, "--sample", "--deterministic")
    for flag, wanted in ([], own), (["--deterministic"], likeliest):
        assert f"mean return {wanted['mean_return']:.3f}" in succeed("record", *words, "--out", "demos", *flag).out
        shutil.rmtree("demos")


def test_record_samples_by_its_seed_and_predict_keeps_its_meaning():
    model = train(Pennies, eval_episodes=40)

    def recorded(**options):
        return [int(one.actions[0]) for one in recall_rl.record(Pennies(), model, 20, **options).episodes.values()]

    assert recorded(seed=1) == recorded(seed=1) != recorded(seed=2)
    assert len(set(recorded(deterministic=True))) == 1
    assert len({int(model.predict(OBS, None, [True], deterministic=True)[0]) for _ in range(20)}) == 1
    with pytest.raises(ValueError, match="True or False"):
        recorded(deterministic="no")


def test_diagnosis_goes_by_the_stored_way(capsys):
    class Costly(Pennies):
        """Two of the actions cost, so that there is something to learn."""

        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, -3.0 if action > 1 else reward, *rest

    def findings(run, **options):
        return {one.code: one.advice for one in recall_rl.diagnose(run, Costly, **options).findings}

    settings = {"n_envs": 8, "n_steps": 8, "n_epochs": 2, "learning_rate": 0.1, "ent_coef": 0.1}
    settings |= {"normalize_advantage": True, "focus_entropy": False, "barrier_ratio": 0}
    settings["policy_kwargs"] = {"previous_action": False, "full_rate_width": 0}
    train(Costly, steps=2048, eval_episodes=100, verbose=1, **settings)
    assert not score()["deterministic"]
    assert "--sample" not in capsys.readouterr().out
    assert not findings("a").keys() & {"sampled_deterministic_gap", "constant_action"}
    assert "--sample" in findings(FOLDER.saved_checkpoints()[0])["sampled_deterministic_gap"]
    assert "--deterministic" in findings("a", env_kwargs={"pay": -3.0})["sampled_deterministic_gap"]


@pytest.mark.long
def test_with_workers_the_file_keeps_their_states():
    model = train(Pennies, steps=64, workers=2, eval_episodes=40)
    assert samples(model.agent())
    assert samples(Agent.load(FOLDER.model))
    with zipfile.ZipFile(FOLDER.model) as archive:
        assert "workers.json" in archive.namelist()
