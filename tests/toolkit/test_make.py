import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import recall_rl
from recall_rl.builder import plan
from recall_rl.presets.settings import read_preset
from tests.tasks import Anything, Gates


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
def test_every_form_of_env_finds_its_preset(env, algo):
    found, expected = plan(env, algo), plan("Memory1D-v0", algo)
    assert found.settings == expected.settings
    assert found.steps < plan("CartPole-v1", algo).steps


def test_the_horizon_comes_from_the_argument_the_time_limit_or_probes():
    def horizon(*arguments, **settings):
        setup = plan(*arguments, **settings)
        return setup.settings["policy_kwargs"]["memory_horizon"], setup.probe_steps

    assert horizon(Anything, memory_horizon=77) == (77, 0)
    assert horizon(lambda: gym.wrappers.TimeLimit(Anything(), 300)) == (300, 128)  # a look at its rewards
    assert horizon(lambda: gym.wrappers.TimeLimit(Anything(), 100)) == (100, 100)
    assert horizon(Anything, env_kwargs={"limit": 1500, "end_chance": 0}) == (1024, 1024)  # it pays often
    assert horizon("MemoryCue-v0", env_kwargs={"length": 1500}) == (1500, 1500)
    assert horizon(Gates, env_kwargs={"length": 6})[0] == 6


def test_a_longer_horizon_lengthens_the_rollout_window_and_discount():
    short, long = (recall_rl.make(Anything, memory_horizon=horizon) for horizon in (40, 400))
    assert long.n_steps > short.n_steps
    assert long.sequence_length > short.sequence_length
    assert long.gamma > short.gamma


def test_probes_leave_normalisation_statistics_alone():
    env = VecNormalize(make_vec_env(Anything, 2))
    assert plan(env).probe_steps > 0
    assert env.obs_rms.count < 1


def test_overrides_win_and_policy_kwargs_merge():
    preset = recall_rl.make("Memory1D-v0").policy_kwargs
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


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_a_similar_name_gets_no_preset(algo):
    space = gym.spaces.Discrete(2)
    assert (
        read_preset(algo, "Maze1D-v0", space)
        == read_preset(algo, None, space)
        != read_preset(algo, "Memory1D-v0", space)
    )


@pytest.mark.parametrize(
    ("n_envs", "options", "expected"),
    [
        (8, {}, (256, 64, 256)),
        (32, {}, (64, 64, 256)),
        (256, {}, (32, 32, 1024)),
        (1024, {}, (32, 32, 1024)),
        (256, {"memory_horizon": 100}, (100, 100, 1024)),
        (256, {"sequence_length": 64}, (64, 64, 1024)),
    ],
)
def test_more_envs_shorten_the_rollout_but_not_below_a_stated_horizon(n_envs, options, expected):
    settings = plan(gym.make_vec("CartPole-v1", n_envs), **options).settings
    assert (settings["n_steps"], settings["sequence_length"], settings["batch_size"]) == expected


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


@pytest.mark.parametrize(
    ("env", "options", "expected"),
    [
        ("MountainCarContinuous-v0", {}, ("gru", 2, 8, True)),
        ("MountainCarContinuous-v0", {"memory_horizon": 200}, ("gru", 200, 200, True)),
        ("MountainCarContinuous-v0", {"sequence_length": 32}, ("gru", 2, 32, True)),
        ("MountainCarContinuous-v0", {"policy_kwargs": {"features_extractor_class": object}}, ("gru", 2, 8, None)),
        ("MountainCar-v0", {}, ("dual", 200, 200, True)),
        ("MountainCar-v0", {"memory_size": 2}, ("gru", 200, 200, True)),
    ],
)
def test_sac_takes_short_windows_for_continuous_control_alone(env, options, expected):
    settings = plan(env, "sac", **options).settings
    names = "core", "memory_horizon", "sequence_length", "normalize_observations"
    assert tuple(map((settings | settings["policy_kwargs"]).get, names)) == expected


@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        (None, {}, (16, False, 16)),
        (None, {"memory_size": 64, "burn_in": 4, "policy_kwargs": {"previous_action": True}}, (64, True, 4)),
        (None, {"memory_horizon": 200}, (48, True, None)),
        ((48, 48, 3), {}, (48, True, None)),
    ],
)
def test_sac_takes_a_small_core_for_control_from_numbers(shape, options, expected):
    env = gym.make("MountainCarContinuous-v0")
    if shape:
        frame = np.full(shape, 200, np.uint8)
        env = gym.wrappers.TransformObservation(env, lambda _: frame, spaces.Box(0, 255, shape, np.uint8))
    settings = plan(env, "sac", **options).settings
    names = "memory_size", "previous_action", "burn_in"
    assert tuple(map((settings | settings["policy_kwargs"]).get, names)) == expected
