"""PPO on a slow env, or with few steps, says at once which learner would do better."""

import time

import pytest
import torch

import recall_rl
from tests.toolkit.cli.commands import succeed
from tests.toolkit.runs.tiny import NAME, Pay

SMALL = {"n_envs": 1, "core": "gru", "memory_size": 8, "n_steps": 256, "batch_size": 256, "n_epochs": 1, "seed": 0}


@pytest.fixture
def slow(monkeypatch):
    """An env whose steps take 10 ms, on a clock that nothing else moves."""
    monkeypatch.setattr(time, "monotonic", lambda: Slow.now)

    class Slow(Pay):
        now = 1.0

        def step(self, action):
            Slow.now += 0.01
            return super().step(action)

    return Slow


def stop_at(steps):
    return lambda names, _: names["self"].num_timesteps < steps


def test_a_slow_env_is_named_within_its_first_second(slow, caplog):
    model = recall_rl.make(slow, memory_horizon=8, **SMALL).learn(500_000, stop_at(110))
    assert "about 100 steps a second, so PPO's usual 500,000 would take 83 minutes" in caplog.text
    assert 'make(env, "predictive")' in caplog.text
    model.learn(300)
    assert len(caplog.records) == 1


def test_the_clock_changes_nothing_in_the_run(slow):
    first, second = (recall_rl.make(env, **SMALL).learn(256).policy.parameters() for env in (slow, Pay))
    assert all(map(torch.equal, first, second))


def test_too_few_steps_are_named_before_the_first(caplog):
    recall_rl.make(Pay, **SMALL).learn(20_000, stop_at(1))
    assert "20,000 steps are few for PPO" in caplog.text


def test_nothing_is_said_where_the_learner_suits(caplog):
    recall_rl.make(Pay, **SMALL | {"n_envs": 8}).learn(500_000, stop_at(2000))
    recall_rl.make(Pay, "sac").learn(20_000, stop_at(1))
    recall_rl.RecurrentPPO("MlpLstmPolicy", Pay()).learn(20_000, stop_at(1))
    assert not caplog.records


def test_train_and_the_command_say_it_unless_they_are_silent(slow, capsys, caplog):
    options = {"steps": 500_000, "callback": stop_at(110), "memory_horizon": 8, "eval_episodes": 0, "force": True}
    for verbose in 0, 1:
        recall_rl.train(slow, verbose=verbose, **SMALL | options)
        assert capsys.readouterr().out.count('algo="predictive"') == verbose
    assert not caplog.records
    settings = [word for name in SMALL for word in ("--set", f"{name}={SMALL[name]}")]
    assert "add --algo predictive" in succeed("train", NAME, "--steps", 256, "--out", "b", *settings).out
