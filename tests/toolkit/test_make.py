import gymnasium as gym
import pytest
from stable_baselines3.common.env_util import make_vec_env

import recall_rl
from recall_rl.builder import plan
from tests.tasks import Anything


@pytest.mark.parametrize("algo", ["ppo", "sac"])
@pytest.mark.parametrize(
    "env",
    [
        "Memory1D-v0",
        "recall_rl:Memory1D-v0",
        lambda: gym.make("Memory1D-v0"),
        gym.make("Memory1D-v0"),
        make_vec_env("Memory1D-v0"),
    ],
)
def test_every_form_of_env_gets_the_same_network(env, algo):
    found, expected = plan(env, algo), plan("Simple1D-v0", algo)
    assert (found.settings, found.steps) == (expected.settings, expected.steps)


def test_a_longer_horizon_lengthens_the_rollout_window_and_discount():
    short, long = (recall_rl.make(Anything, memory_horizon=horizon) for horizon in (40, 400))
    assert long.n_steps > short.n_steps
    assert long.sequence_length > short.sequence_length
    assert long.gamma > short.gamma


def test_overrides_win_and_policy_kwargs_merge():
    preset = recall_rl.make("Memory1D-v0", core="rnn").policy_kwargs
    model = recall_rl.make("Memory1D-v0", n_envs=3, core="rnn", gamma=0.5, policy_kwargs={"n_lstm_layers": 2})
    assert (model.n_envs, model.gamma) == (3, 0.5)
    assert model.policy_kwargs == preset | {"core": "rnn", "n_lstm_layers": 2}
    assert recall_rl.make("Memory1D-v0", policy="MlpLstmPolicy").policy.lstm_actor.hidden_size == 256


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_the_preset_gives_way_to_a_batch_size_or_a_window(algo):
    assert recall_rl.make("CartPole-v1", algo, batch_size=4).sequence_length == 4
    assert recall_rl.make("Memory1D-v0", algo, sequence_length=5000).batch_size == 5000


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("Memory1D-v0", {"algo": "pop"}, "Did you mean 'ppo'"),
        ("Memory1D-v0", {"learnin_rate": 1}, "Did you mean 'learning_rate'"),
        ("Memory1D-v0", {"previous_action": False}, "a setting of the policy: pass policy_kwargs"),
        ("Memory1D-v0", {"n_envs": 0}, "n_envs must be"),
        ("Memory1D-v0", {"memory_horizon": 0}, "memory_horizon must be"),
        ("Memory1D-v0", {"policy": "MlpLstmPolicy", "core": "gru"}, "settings of MemoryPolicy"),
        (Anything(), {"n_envs": 2}, "Pass an id or a function"),
        (Anything(), {"env_kwargs": {"limit": 2}}, "already built"),
        (None, {}, "Expected a Gymnasium env"),
    ],
)
def test_mistakes_are_named(env, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        recall_rl.make(env, **settings)


@pytest.mark.parametrize(
    ("space", "options", "device"),
    [
        (None, {}, "cpu"),
        (None, {"algo": "sac"}, "cpu"),
        (None, {"device": "cuda"}, "cuda"),
        (None, {"core": "attention"}, None),
        (None, {"device": "auto"}, "cpu"),
        (None, {"policy": "MlpLstmPolicy"}, "cpu"),
        (None, {"use_kernels": False}, None),
        (gym.spaces.Box(0, 255, (36, 36, 3), "uint8"), {}, "cpu"),
    ],
)
def test_a_network_that_the_kernels_cover_stays_on_the_cpu(space, options, device):
    assert plan(Anything(space), memory_horizon=4, **options).settings.get("device") == device
