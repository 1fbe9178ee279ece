import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

import recall_rl
from recall_rl import MemoryPolicy, RecurrentPPO
from tests.tasks import ACTION_SPACES, OBSERVATION_SPACES, Anything, quick_model

QUICK = {"n_steps": 16, "batch_size": 8, "n_epochs": 1, "seed": 0, "device": "cpu"}


def train_and_play(model, env):
    before = model.policy.parameters_to_vector()
    after = model.learn(32).policy.parameters_to_vector()
    assert np.isfinite(after).all()
    assert (after != before).any()
    obs, _ = env.reset(seed=0)
    agent, state = model.agent(), None
    for _ in range(3):
        action, state = model.predict(obs, state, deterministic=True)
        np.testing.assert_equal(played := agent.act(obs), action)
        obs, *_ = env.step(played)  # SB3's `predict` gives arrays with no axes, which some envs refuse
    assert np.isfinite(recall_rl.evaluate(model, env, 2)[0])


@pytest.mark.parametrize("policy", ["MemoryPolicy", "MlpLstmPolicy", "CnnLstmPolicy", "MultiInputLstmPolicy"])
@pytest.mark.parametrize("name", OBSERVATION_SPACES)
def test_observation_spaces(name, policy):
    options = {"normalize_observations": True} if policy == "MemoryPolicy" else {"lstm_hidden_size": 8}
    model = RecurrentPPO(policy, Anything(OBSERVATION_SPACES[name]), policy_kwargs=options, **QUICK)
    train_and_play(model, Anything(OBSERVATION_SPACES[name]))


@pytest.mark.parametrize("use_kernels", [True, False])
@pytest.mark.parametrize("name", ACTION_SPACES)
def test_action_spaces(name, use_kernels):
    env = make_vec_env(lambda: Anything(action_space=ACTION_SPACES[name]), 2)
    model = RecurrentPPO("MemoryPolicy", env, policy_kwargs={"previous_action": True}, use_kernels=use_kernels, **QUICK)
    train_and_play(model, Anything(action_space=ACTION_SPACES[name]))


def test_a_users_vec_env_may_have_tuple_observations():
    env = make_vec_env(lambda: Anything(OBSERVATION_SPACES["tuple"]), 2)
    train_and_play(RecurrentPPO("MemoryPolicy", env, **QUICK), Anything(OBSERVATION_SPACES["tuple"]))


@pytest.mark.parametrize("name", ["discrete", "multidiscrete", "dict", "small image", "integer box"])
@pytest.mark.parametrize("core", ["gru", "none"])
def test_memory_policy_under_stock_recurrent_ppo(name, core):
    options = {"core": core, "memory_size": 5, "previous_action": True, "n_lstm_layers": 2}
    env = make_vec_env(lambda: Anything(OBSERVATION_SPACES[name]), 2)
    model = sb3_contrib.RecurrentPPO(MemoryPolicy, env, policy_kwargs=options, **QUICK | {"learning_rate": 0.0})
    model.learn(64)
    # With unchanged weights, training must find exactly the probabilities that acting did.
    assert model.logger.name_to_value["train/approx_kl"] < 1e-9
    assert np.isfinite(recall_rl.evaluate(model, env, 2)[0])


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Anything(spaces.Dict(path=spaces.Sequence(spaces.Discrete(2)))), r"observation\['path'\].*not supported"),
        (Anything(action_space=spaces.Box(-np.inf, 1, (1,))), "finite lower and upper bound"),
        (Anything(action_space=spaces.Text(3)), "The action space must be"),
    ],
)
def test_unsupported_spaces_are_named(env, message):
    with pytest.raises(ValueError, match=message):
        RecurrentPPO("MemoryPolicy", env)


@pytest.mark.parametrize("name", OBSERVATION_SPACES)
def test_sac_observation_spaces(name):
    for policy in "MemoryPolicy", "MlpPolicy", "CnnPolicy", "MultiInputPolicy":
        options = {"normalize_observations": True} if policy == "MemoryPolicy" else {}
        model = quick_model("sac", Anything(OBSERVATION_SPACES[name]), policy, options, train_freq=16)
        train_and_play(model, Anything(OBSERVATION_SPACES[name]))


@pytest.mark.parametrize("use_kernels", [True, False])
@pytest.mark.parametrize("name", ACTION_SPACES)
def test_sac_action_spaces(name, use_kernels):
    env = make_vec_env(lambda: Anything(action_space=ACTION_SPACES[name]), 2)
    model = quick_model("sac", env, policy_kwargs={"previous_action": True}, use_kernels=use_kernels)
    train_and_play(model, Anything(action_space=ACTION_SPACES[name]))


def test_every_popgym_task_builds_and_trains():
    """One difficulty of each: the others differ only in sizes."""
    pytest.importorskip("popgym")
    tasks = [name for name in gym.registry if name.startswith("popgym-") and name.endswith("Easy-v0")]
    assert len(tasks) >= 14
    for task in tasks:
        model = recall_rl.make(task, seed=0, n_envs=2, n_steps=16, memory_horizon=16, learning_rate=1e-3)
        train_and_play(model, gym.make(task))
