"""The parts of `make`'s default, each beside a control that lacks it."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.callbacks import BaseCallback

import recall_rl
from recall_rl.agents.learners.ppo.growth import count_rollouts, largest_growth
from recall_rl.builder import plan
from tests.tasks import Gates

SMALL = {"memory_size": 32, "seed": 0}


def still(n_steps):
    return SMALL | {"n_envs": 32, "n_steps": n_steps, "gamma": 0.99, "learning_rate": 0.0}


def actor_settings(model, rollouts):
    """The discount and lambda of each rollout."""
    found = []
    for _ in range(rollouts):
        model.learn(1, reset_num_timesteps=False)
        found.append(model.get_modules()["Module:Credit"].setting(model.rollout_buffer))
    return found


def test_the_run_drops_the_discount_where_an_action_decides_only_its_own_reward():
    model = recall_rl.make("recall/Beacon-v0", env_kwargs={"length": 64, "rate": 0.005}, **still(64))
    found = actor_settings(model, 12)
    assert found[0] == (model.gamma, model.gae_lambda)
    assert min(found)[0] == 0


def test_the_run_raises_lambda_where_the_reward_comes_late():
    model = recall_rl.make("recall/KeyDoor-v0", env_kwargs={"length": 30, "noise": 0.02}, **still(60))
    found = actor_settings(model, 8)
    assert min(found) == (model.gamma, model.gae_lambda)
    assert found[-1][1] >= 0.98


@pytest.mark.parametrize("has_bonus", [True, False])
def test_only_the_novelty_bonus_opens_the_lock(has_bonus):
    options = {"n_envs": 16, "n_steps": 42, "memory_size": 128, "seed": 0} | ({} if has_bonus else {"novelty_bonus": 0})
    model = recall_rl.make("recall/Lock-v0", **options).learn(30_000)
    assert (np.mean([episode["r"] for episode in model.ep_info_buffer]) > 0.5) == has_bonus


def test_the_bonus_is_gone_at_once_where_rewards_vary():
    first, second = (
        recall_rl.make("recall/Bandit-v0", novelty_bonus=size, **still(60)).learn(1) for size in (0.0, 1.0)
    )
    np.testing.assert_array_equal(first.rollout_buffer.advantages, second.rollout_buffer.advantages)


@pytest.mark.parametrize("task", ["recall/Lock-v0", "recall/Homing-v0", Gates])
def test_kernels_and_torch_learn_the_same(task):
    options = {"n_envs": 4, "n_steps": 42, "learning_rate": 1e-3, "n_epochs": 1, "bfloat16": False, **SMALL}
    fast, plain = (recall_rl.make(task, use_kernels=flag, **options).learn(600) for flag in (True, False))
    assert (fast.compute_path().name, plain.compute_path().name) == ("kernels", "torch")
    for name in "Policy", "Module:Credit", "Module:Search":
        states = (model.get_modules()[name].state_dict() for model in (fast, plain))
        torch.testing.assert_close(*states, rtol=1e-2, atol=2e-4)


def test_the_barrier_lifts_a_rare_choice_that_the_entropy_leaves():
    def lift(ratio):
        options = {"n_envs": 4, "ent_coef": 0.1, "barrier_ratio": ratio, "extrinsic_strength": 0, "n_steps": 20}
        options |= {"batch_size": 10, "focus_entropy": False}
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
    assert model.get_modules()["Module:Search"].share(1) > 0
    for name in "Policy", "Module:Credit", "Module:Search":
        torch.testing.assert_close(*(one.get_modules()[name].state_dict() for one in (model, again)), rtol=0, atol=0)


def test_the_constructor_has_none_of_it():
    model = recall_rl.RecurrentPPO("MemoryPolicy", gym.make("CartPole-v1"))
    assert (model.adaptive_credit, model.novelty_bonus, model.barrier_ratio) == (False, 0, 0)
    assert (model.rollout_growth, model.center_values, model.policy.previous_action) == (1, False, False)
    assert len(model.policy.optimizer.param_groups) == 1


@pytest.mark.parametrize("use_kernels", [True, False])
@pytest.mark.parametrize(("width", "shares"), [(8, [1, 0.25, 0.5, 1]), (0, [1, 1, 1, 1])])
def test_wide_layers_of_the_heads_take_shorter_steps(width, shares, use_kernels, tmp_path):
    policy = {"full_rate_width": width, "net_arch": [16], "optimizer_kwargs": {"eps": 1e-12}}
    one_step = {"n_envs": 2, "n_steps": 16, "batch_size": 32, "n_epochs": 1, "learning_rate": 0.01}
    built = recall_rl.make("CartPole-v1", policy_kwargs=policy, use_kernels=use_kernels, **one_step, **SMALL)
    built.save(tmp_path / "model")
    model = recall_rl.load(tmp_path / "model", built.env)
    before = {name: tensor.clone() for name, tensor in model.policy.state_dict().items()}
    after = model.learn(32).policy.state_dict()
    names = "memory_actor.layers.0.sees.0.weight", "mlp_extractor.policy_net.0.weight", "action_net.weight"
    # Adam's first step moves each weight by its rate.
    rates = [float((after[name] - before[name]).abs().max()) for name in (*names, "action_net.bias")]
    assert rates == pytest.approx([0.01 * share for share in shares], rel=1e-3)
    assert model.learn(64).policy.optimizer.param_groups[-1]["lr"] == pytest.approx(0.01 * shares[2])


@pytest.mark.parametrize(
    ("given", "off"),
    [
        ({"core": "none"}, "previous_action"),
        ({"core": "none"}, "slots"),
        ({"policy_kwargs": {"enable_critic_lstm": False}}, "shared_lstm"),
    ],
)
def test_the_default_leaves_out_what_cannot_go_with_a_setting(given, off):
    default, changed = (plan("CartPole-v1", **options).settings for options in ({}, given))
    assert (default | default["policy_kwargs"])[off]
    assert not (changed | changed["policy_kwargs"]).get(off)


def test_make_says_what_it_chose_and_why(capsys):
    recall_rl.make("CartPole-v1", verbose=1, gamma=0.9)
    said = capsys.readouterr().out
    for words in "the default", "gamma=0.9 (yours)", "follow the run's episodes: n_steps":
        assert words in said


class Corridor(gym.Env):
    """Ten steps that show a count. Each pays `usual`, and the last one `last`."""

    observation_space, action_space = gym.spaces.Box(0, 10, (1,)), gym.spaces.Discrete(2)

    def __init__(self, usual, last, is_cut=False):
        self.usual, self.last, self.is_cut = usual, last, is_cut

    def reset(self, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        ends = self.time == 10
        reward = self.last if ends else self.usual
        return np.float32([self.time]), reward, ends and not self.is_cut, ends and self.is_cut, {}


@pytest.mark.parametrize(
    ("usual", "last", "returns"), [(0, 1, True), (-1, -1, True), (0, -1, False), (1, 1, False)], ids=str
)
def test_the_bonus_returns_when_good_news_stop_but_not_when_bad_news_do(usual, last, returns):
    model = recall_rl.make(lambda: Corridor(usual, last), n_envs=8, n_steps=200, n_epochs=1, **SMALL).learn(1)
    search = model.get_modules()["Module:Search"]
    assert search.share(1) == 0
    for env in model.env.envs:
        env.unwrapped.last, env.unwrapped.is_cut = usual, True
    model.learn(1)
    assert (search.share(1) > 0.9, search.share(0)) == (returns, 0)


def test_going_back_earns_less_than_going_on():
    model = recall_rl.make(lambda: Corridor(0, 0), n_envs=2, n_steps=10, **SMALL)
    rollout = model.rollout_buffer
    # The first env goes there and back.
    rollout.observations[:, :, 0] = np.transpose([[0, 1, 0, 1, 0, 2, 3, 4, 2, 3], [0, 1, 2, 3, 4, 2, 3, 4, 1, 4]])
    bonus = model.get_modules()["Module:Search"](rollout, np.zeros(2, bool), 1.0)
    assert (bonus[1:4, 0] < 0).all()
    assert (bonus[1:4, 1] > 0).all()


@pytest.mark.parametrize("is_cut", [True, False])
@pytest.mark.parametrize("centers", [True, False])
def test_centered_values_leave_no_mean_advantage(centers, is_cut):
    options = {"learning_rate": 0.0, "adaptive_credit": False, "novelty_bonus": 0.0, "gamma": 0.9, "n_steps": 25}
    options["policy_kwargs"] = {"normalize_observations": False}
    model = recall_rl.make(lambda: Corridor(1, 1, is_cut), center_values=centers, **options, **SMALL).learn(1)
    rollout = model.rollout_buffer
    assert (abs(rollout.advantages.mean()) < 1e-4) == centers
    first = torch.zeros(1, 1), (torch.zeros(model.policy.lstm_hidden_state_shape),) * 2, torch.ones(1)
    assert model.policy.predict_values(*first).item() == pytest.approx(rollout.values[0, 0], abs=1e-4)


class Sizes(BaseCallback):
    def __init__(self):
        super().__init__()
        self.sizes = []

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        self.sizes.append(len(self.model.rollout_buffer.rewards))


def growing(**options):
    return recall_rl.make("recall/Lock-v0", n_envs=2, n_steps=4, batch_size=4, n_epochs=1, **options, **SMALL)


def test_rollouts_and_minibatches_double_and_the_run_still_ends_on_time():
    model = growing(rollout_growth=3).learn(8 * 311, watch := Sizes())
    assert watch.sizes == [4] * 100 + [8] * 100 + [12] * 3 + [8]
    assert (model.num_timesteps, count_rollouts(8 * 311, 8, 3)) == (8 * 311, len(watch.sizes))
    assert [largest_growth(8 * rollouts, 8, 3) for rollouts in (101, 102, 302, 311, 10**6)] == [1, 2, 2, 3, 3]
    steps = {int(state["step"]) for state in model.policy.optimizer.state.values()}
    assert steps == {2 * len(watch.sizes)}


@pytest.mark.parametrize("total", [8 * 303.0, np.int64(8 * 303)])
def test_a_total_that_is_no_int_still_ends_on_time(total):
    assert growing(rollout_growth=4).learn(total).num_timesteps == total


@pytest.mark.parametrize("name", ["novelty_bonus", "barrier_ratio"])
def test_an_infinite_weight_is_refused_by_name(name):
    with pytest.raises(ValueError, match=f"{name} must be a finite number"):
        growing(**{name: np.inf})


def test_sizes_may_be_numpy_integers():
    assert recall_rl.make("recall/Lock-v0", n_envs=2, n_steps=np.int64(16), **SMALL).learn(1).num_timesteps == 32


def test_a_run_that_has_grown_resumes_exactly(tmp_path):
    model = growing(rollout_growth=2, learning_rate=1e-3).learn(848)
    model.save(tmp_path / "model.zip")
    model.learn(64, reset_num_timesteps=False)
    again = recall_rl.load(tmp_path / "model.zip", plan("recall/Lock-v0", n_envs=2).env)
    again.learn(64, watch := Sizes(), reset_num_timesteps=False)
    assert watch.sizes == [8] * 4
    torch.testing.assert_close(model.policy.state_dict(), again.policy.state_dict(), rtol=0, atol=0)
