"""The parts of `make`'s default, each beside a control that lacks it."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import recall_rl
from recall_rl.builder import plan
from tests.tasks import Gates

SMALL = {"memory_size": 32, "seed": 0}


def actor_settings(model, rollouts):
    """The discount and lambda of each rollout."""
    found = []
    for _ in range(rollouts):
        model.learn(1, reset_num_timesteps=False)
        found.append(model.get_modules()["Module:Credit"].setting(model.rollout_buffer))
    return found


def test_the_run_drops_the_discount_where_an_action_decides_only_its_own_reward():
    model = recall_rl.make("recall/Beacon-v0", env_kwargs={"length": 64, "rate": 0.005}, learning_rate=0.0, **SMALL)
    found = actor_settings(model, 12)
    assert found[0] == (model.gamma, model.gae_lambda)
    assert min(found)[0] == 0


def test_the_run_raises_lambda_where_the_reward_comes_late():
    model = recall_rl.make("recall/KeyDoor-v0", env_kwargs={"length": 30, "noise": 0.02}, learning_rate=0.0, **SMALL)
    found = actor_settings(model, 8)
    assert min(found) == (model.gamma, model.gae_lambda)
    assert found[-1][1] >= 0.98


@pytest.mark.parametrize("has_bonus", [True, False])
def test_only_the_novelty_bonus_opens_the_lock(has_bonus):
    options = {"n_envs": 16, "n_steps": 42, "memory_size": 128, "learning_rate": 3e-3, "seed": 0}
    model = recall_rl.make("recall/Lock-v0", **options, **{} if has_bonus else {"novelty_bonus": 0.0})
    is_open = False
    while model.num_timesteps < 30_000 and not is_open:
        model.learn(1, reset_num_timesteps=False)
        is_open = np.mean([episode["r"] for episode in model.ep_info_buffer]) > 0.5
    assert is_open == has_bonus


def test_the_bonus_is_gone_at_once_where_rewards_vary():
    first, second = (recall_rl.make("recall/Bandit-v0", novelty_bonus=size, **SMALL).learn(1) for size in (0.0, 1.0))
    np.testing.assert_array_equal(first.rollout_buffer.advantages, second.rollout_buffer.advantages)


@pytest.mark.parametrize("task", ["recall/Lock-v0", "recall/Homing-v0", Gates])
def test_kernels_and_torch_learn_the_same(task):
    options = {"n_envs": 4, "n_steps": 42, "learning_rate": 1e-3, "n_epochs": 1, **SMALL}
    fast, plain = (recall_rl.make(task, use_kernels=flag, **options).learn(600) for flag in (True, False))
    assert (fast.compute_path().name, plain.compute_path().name) == ("kernels", "torch")
    for name in "Policy", "Module:Credit", "Module:Search":
        states = (model.get_modules()[name].state_dict() for model in (fast, plain))
        torch.testing.assert_close(*states, rtol=1e-2, atol=2e-4)


def test_the_barrier_lifts_a_rare_choice_that_the_entropy_leaves():
    def lift(ratio):
        options = {"n_envs": 4, "ent_coef": 0.1, "barrier_ratio": ratio, "extrinsic_strength": 0, "n_steps": 20}
        model = recall_rl.make("recall/Bandit-v0", learning_rate=3e-3, **options, **SMALL)
        model.policy.action_net.bias.data[0] = -30
        return model.learn(1).policy.action_net.bias[0].item() + 30

    assert lift(0.0) < 1e-3 < 0.03 < lift(1.0)


def test_a_resumed_run_is_the_same_run(tmp_path):
    model = recall_rl.make("recall/Lock-v0", n_envs=4, n_steps=42, **SMALL).learn(600)
    model.save(tmp_path / "model.zip")
    model.learn(600, reset_num_timesteps=False)
    again = recall_rl.load(tmp_path / "model.zip", plan("recall/Lock-v0", n_envs=4).env)
    again.learn(600, reset_num_timesteps=False)
    assert model.get_modules()["Module:Search"].share > 0
    for name in "Policy", "Module:Credit", "Module:Search":
        torch.testing.assert_close(*(one.get_modules()[name].state_dict() for one in (model, again)), rtol=0, atol=0)


def test_the_constructor_has_none_of_it():
    model = recall_rl.RecurrentPPO("MemoryPolicy", gym.make("CartPole-v1"))
    assert (model.adaptive_credit, model.novelty_bonus, model.barrier_ratio) == (False, 0, 0)
    assert not model.policy.previous_action


@pytest.mark.parametrize(
    ("given", "off"),
    [
        ({"gae_lambda": 0.8}, "adaptive_credit"),
        ({"ent_coef": 0.1}, "barrier_ratio"),
        ({"reward_providers": [recall_rl.RND()]}, "novelty_bonus"),
        ({"core": "none"}, "previous_action"),
        ({"policy_kwargs": {"enable_critic_lstm": False}}, "shared_lstm"),
    ],
)
def test_the_default_gives_way(given, off):
    default, changed = (plan("CartPole-v1", **options).settings for options in ({}, given))
    assert (default | default["policy_kwargs"])[off]
    assert not (changed | changed["policy_kwargs"]).get(off)


def test_make_says_what_it_chose_and_why(capsys):
    recall_rl.make("CartPole-v1", verbose=1, gamma=0.9)
    said = capsys.readouterr().out
    for words in "the default", "500 steps, from the env's time limit", "gamma=0.9 (yours)", "rewards frequent":
        assert words in said
    assert "the preset for Memory1D-v0" in plan("Memory1D-v0").reasons[0]
