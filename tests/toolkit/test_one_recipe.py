"""The network follows from the spaces, the rest from the run's episodes, and nothing from the budget."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers

import recall_rl
from recall_rl.agents.learners.horizon import Horizon
from recall_rl.agents.learners.ppo.pace import FIRST_ROLLOUT
from recall_rl.builder import plan
from recall_rl.config.layers import layered
from tests.tasks import Anything

ADAPTIVE = ["n_steps", "batch_size", "sequence_length", "gamma", "learning_rate", "ent_coef", "barrier_ratio"]
SMALL = {"memory_size": 16, "seed": 0}


def cue(length=8):
    return gym.make("MemoryCue-v0", length=length, distractors=1)


def in_other_units():
    space = gym.spaces.Box(-np.inf, np.inf, (3,))
    return wrappers.TransformObservation(cue(), lambda obs: 300 * obs + 5000, space)


# How to build each, its seed, and what its returns are multiplied by and then have added.
VARIANTS = {
    "as it is": (cue, 0, 1, 0),
    "rewards times 1,000": (lambda: wrappers.TransformReward(cue(), lambda reward: 1000 * reward), 0, 1000, 0),
    "other units": (in_other_units, 0, 1, 0),
    "an unused time limit": (lambda: wrappers.TimeLimit(cue(), 129), 0, 1, 0),
    "one more step": (lambda: cue(9), 0, 1, 0),
    "another seed": (cue, 1, 1, 0),
    "a constant added": (lambda: wrappers.TransformReward(cue(), lambda reward: reward + 20), 0, 1, 160),
}


def trained(variant, **settings):
    env, seed, scale, offset = VARIANTS[variant]
    model = recall_rl.make(env, seed=seed, policy_kwargs={"previous_action": False}, **settings).learn(8_000)
    return (np.mean([episode["r"] for episode in model.ep_info_buffer]) - offset) / scale


@pytest.mark.parametrize("variant", VARIANTS)
def test_what_should_not_matter_changes_neither_the_settings_nor_the_result(variant):
    for algo in "ppo", "sac", "predictive":
        assert plan(VARIANTS[variant][0], algo).settings == plan(cue, algo).settings
    assert trained(variant) > 0.7


def test_that_result_needs_the_memory():
    assert trained("as it is", core="none") < 0.3


class Endless(gym.Env):
    observation_space, action_space, steps = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2), 0

    def reset(self, *, seed=None, options=None):
        return np.float32([0]), {}

    def step(self, action):
        type(self).steps += 1
        return np.float32([0]), 0.0, False, False, {}


@pytest.mark.parametrize("algo", ["ppo", "sac", "predictive"])
def test_no_step_is_spent_before_training(algo):
    counted = type("Counted", (Endless,), {"steps": 0})
    model = recall_rl.make(counted, algo)
    assert counted.steps == 0
    assert model.learn(100).num_timesteps == counted.steps <= FIRST_ROLLOUT


def test_a_small_budget_gets_many_updates():
    model = recall_rl.make("CartPole-v1", **SMALL).learn(20_000)
    assert model.learner.n_updates >= 25 * model.n_epochs
    assert model.n_steps > 2 * plan("CartPole-v1").settings["n_steps"]


def test_many_short_calls_are_the_same_run_as_one_long_one():
    whole, pieces = recall_rl.make(cue, **SMALL).learn(6_000), recall_rl.make(cue, **SMALL)
    while pieces.num_timesteps < 6_000:
        pieces.learn(60, reset_num_timesteps=False)
    assert all(map(torch.equal, whole.policy.parameters(), pieces.policy.parameters()))
    assert pieces.policy.optimizer.param_groups[0]["lr"] == pieces.learning_rate < 3e-3


@pytest.mark.parametrize("n_envs", [2, 16])
def test_rollouts_come_to_hold_whole_episodes_where_rewards_are_far_apart(n_envs):
    model = recall_rl.make(lambda: cue(700), n_envs=n_envs, **SMALL).learn(4 * 700 * n_envs)
    assert (model.n_steps, model.sequence_length, model.gamma) == (700, 700, 1 - 1 / 700)
    assert model.rollout_buffer.episode_starts[0].all()


def test_they_stay_short_where_rewards_are_frequent():
    model = recall_rl.make("recall/KeyDoor-v0", env_kwargs={"length": 700}, n_envs=2, **SMALL).learn(4200)
    assert model.sequence_length < 700 / 4
    assert model.gamma == 0.995


def test_rollouts_of_frames_stop_growing_early():
    def size(space):
        model = recall_rl.make(lambda: Anything(space), **SMALL).learn(1)
        model.learner.adaptation.horizon.steps = 3_000_000
        return model.learner.adapted()["n_steps"] * model.n_envs

    frames = max(size(gym.spaces.Box(0, 255, shape, np.uint8)) for shape in [(40, 40, 3), (40, 40), (2, 40, 40, 3)])
    assert frames <= 2_200 < 12_000 < size(gym.spaces.Box(0, 1, (3,)))


class Stateful(gym.Wrapper):
    state_space = gym.spaces.Box(0, 1, (1,))

    def state(self):
        return np.float32([0])


@pytest.mark.parametrize(
    ("env", "hint", "gamma"),
    [
        (lambda: gym.make("Pendulum-v1", max_episode_steps=40), None, 0.95),
        (lambda: gym.make("Pendulum-v1", max_episode_steps=40), 400, 0.9975),
        (lambda: cue(40), None, 0.9875),
    ],
    ids=["frequent rewards", "a hint", "one late reward"],
)
def test_with_a_state_the_discount_is_short_unless_causes_lie_far_back(env, hint, gamma):
    options = {"memory_horizon": hint} if hint else {}
    model = recall_rl.make(lambda: Stateful(env()), n_envs=2, **options, **SMALL).learn(1_000)
    assert model.gamma == pytest.approx(gamma)


def test_a_gap_beyond_the_memory_is_named(monkeypatch):
    monkeypatch.setattr("recall_rl.base.footprint.MINIBATCH_BYTES", 20_000)
    with pytest.warns(UserWarning, match="reaches back only"):
        recall_rl.make(lambda: cue(300), n_envs=2, **SMALL).learn(1500)


def test_sacs_window_follows_the_gap():
    model = recall_rl.make(lambda: cue(100), "sac", learning_starts=1000, **SMALL)
    assert (model.sequence_length, model.learn(250).sequence_length, model.gamma) == (64, 100, 0.99)


def test_the_gap_goes_by_changes_of_reward_and_leaves_out_idle_rows():
    horizon, rewards, marks = Horizon(), np.full((20, 2), 7.0), np.arange(20)[:, None] + np.zeros(2)
    rewards[[4, 12], 0] = 8
    active = np.column_stack([np.ones(20, bool), np.arange(20) >= 10])
    horizon.observe(np.zeros((3, 2)), rewards, marks == 0, marks == 19, active)
    assert (horizon.steps, horizon.length, horizon.gap) == (30, 15, 10)


@pytest.mark.parametrize("name", [*ADAPTIVE, "gae_lambda"])
def test_giving_one_setting_changes_that_one(name):
    value = 0.5 if name in ("gamma", "learning_rate", "ent_coef", "gae_lambda") else 8
    default, changed = plan(cue).settings, plan(cue, **{name: value}).settings
    assert changed == default | {name: value, "adaptive": [one for one in ADAPTIVE if one != name]}
    assert getattr(recall_rl.make(cue, **{name: value}, **SMALL).learn(3_000), name) == value


def test_the_barrier_rises_unless_it_is_given():
    models = [recall_rl.make(cue, **given, **SMALL).learn(200) for given in ({}, {"barrier_ratio": 4})]
    ratios = [model.learner.objective().barrier_coef / model.ent_coef for model in models]
    assert ratios == pytest.approx([0.5, 4], abs=0.01)


def test_a_setting_that_is_changed_later_stays(tmp_path):
    model = recall_rl.make(cue, **SMALL).learn(500)
    model.ent_coef, model.lr_schedule = 0.2, lambda _: 1e-5
    model.learn(500, reset_num_timesteps=False)
    assert (model.ent_coef, model.policy.optimizer.param_groups[0]["lr"]) == (0.2, 1e-5)
    model.n_steps = 5
    model.save(tmp_path / "model")
    again = recall_rl.load(tmp_path / "model", model.env, gamma=0.5).learn(500, reset_num_timesteps=False)
    assert (again.n_steps, again.gamma, again.ent_coef) == (5, 0.5, 0.2)
    assert again.adaptive == ["batch_size", "sequence_length", "barrier_ratio"]


def test_a_flag_over_a_runs_config_stays():
    assert (
        layered({"adaptive": ADAPTIVE}, {"gamma": 0.5, "rollout_size": 64})["adaptive"] == ADAPTIVE[1:3] + ADAPTIVE[4:]
    )


def test_a_model_that_is_loaded_with_one_env_keeps_its_rollout(tmp_path):
    model = recall_rl.make("CartPole-v1", **SMALL).learn(2000)
    model.save(tmp_path / "model")
    again = recall_rl.load(tmp_path / "model", gym.make("CartPole-v1")).learn(1, reset_num_timesteps=False)
    assert again.n_steps >= 0.7 * 16 * model.n_steps


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"adaptive": ["tau"]}, "adaptive must"), ({"adaptive": ["sequence_length"]}, "must then be a number")],
)
def test_what_cannot_adapt_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        recall_rl.RecurrentPPO("MemoryPolicy", cue(), **settings)


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_a_hint_holds_the_discount_up_whatever_else_is_given(algo):
    assert (
        recall_rl.make(cue, algo, memory_horizon=1000, batch_size=32, n_envs=1, **SMALL).learn(1).learn(20).gamma
        == 0.999
    )


def test_load_fixes_what_it_is_given_even_at_its_present_value(tmp_path):
    recall_rl.make(cue, **SMALL).save(tmp_path / "model")
    model = recall_rl.load(tmp_path / "model", cue(50), gamma=0.95, batch_size=4).learn(500)
    assert (model.gamma, model.batch_size, model.sequence_length) == (0.95, 4, 4)


def test_settings_that_do_not_adapt_get_usual_values():
    settings = plan(cue, adaptive=None).settings
    assert [settings[name] for name in ADAPTIVE[:4]] == [128, 256, 64, 0.99]
