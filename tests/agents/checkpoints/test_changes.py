"""Models that their users have changed, and loads that change them."""

import dataclasses

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor

from recall_rl import CheckpointCallback, CheckpointError, EpisodeBuffer, RecordEpisodes, RecurrentSAC, load
from tests.tasks import Anything, quick_model


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_another_number_of_envs_keeps_the_policy_object(algo):
    model = quick_model(algo, Anything())
    policy = model.policy
    model.set_env(make_vec_env(Anything, 2))
    assert model.learn(32).policy is policy


def test_a_resume_from_further_back_leaves_the_later_files_alone(tmp_path):
    quick_model("ppo", Anything()).learn(48, CheckpointCallback(16, tmp_path))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    model = load(tmp_path / "rl_model_16_steps.zip", Anything(), learning_rate=0.1)
    with pytest.warns(UserWarning, match="not this run's file"):
        model.learn(64, CheckpointCallback(16, tmp_path, keep_checkpoints=1), reset_num_timesteps=False)
    assert {path: path.read_bytes() for path in before} == before


def test_new_optimizer_options_take_effect(tmp_path):
    model = quick_model("ppo", Anything()).learn(16)
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model", policy_kwargs=model.policy_kwargs | {"optimizer_kwargs": {"weight_decay": 0.1}})
    assert loaded.policy.optimizer.param_groups[0]["weight_decay"] == 0.1
    assert loaded.policy.optimizer.state


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adamax, torch.optim.AdamW])
def test_a_replaced_optimizer_does_not_cost_the_weights(kind, tmp_path):
    model = quick_model("ppo", Anything())
    model.policy.optimizer = kind(model.policy.parameters())
    model.learn(16).save(tmp_path / "model")
    with pytest.warns(UserWarning, match="starts fresh"):
        loaded = load(tmp_path / "model", Anything())
    np.testing.assert_array_equal(loaded.policy.parameters_to_vector(), model.policy.parameters_to_vector())
    loaded.learn(16)


def test_repeating_ent_coef_keeps_what_was_learnt(tmp_path):
    model = quick_model("sac", Anything()).learn(32)
    model.save(tmp_path / "model")
    assert load(tmp_path / "model", ent_coef="auto").log_ent_coef == model.log_ent_coef != 0


@dataclasses.dataclass
class Options:
    width: int


class Configured(FlattenExtractor):
    def __init__(self, space, options):
        super().__init__(space)


def test_an_object_in_the_settings_is_asked_for_at_load(tmp_path):
    options = {"features_extractor_class": Configured, "features_extractor_kwargs": {"options": Options(3)}}
    quick_model("ppo", Anything(), policy_kwargs=options).save(tmp_path / "model")
    with pytest.raises(CheckpointError, match="custom_objects={'options'"):
        load(tmp_path / "model")
    assert load(tmp_path / "model", custom_objects={"options": Options(3)}).policy.features_dim == 3


@pytest.mark.parametrize("n_steps", [1, 3])
def test_recurrent_sac_opens_a_stock_sac(n_steps, tmp_path):
    stock = stable_baselines3.SAC(
        "MlpPolicy", "Pendulum-v1", n_steps=n_steps, buffer_size=9, policy_kwargs={"net_arch": [4]}
    )
    stock.save(tmp_path / "stock")
    ours, obs = RecurrentSAC.load(tmp_path / "stock", gym.make("Pendulum-v1")), np.float32([0.6, 0.8, 1])
    np.testing.assert_allclose(
        ours.predict(obs, deterministic=True)[0], stock.predict(obs, deterministic=True)[0], atol=1e-6
    )


def test_a_recorded_run_resumes_exactly(tmp_path):
    def env():
        return RecordEpisodes(make_vec_env("Memory1D-v0"), EpisodeBuffer())

    model = quick_model("ppo", env()).learn(16)
    model.save(tmp_path / "model")
    expected = model.learn(32, reset_num_timesteps=False).policy.parameters_to_vector()
    found = load(tmp_path / "model", env()).learn(32, reset_num_timesteps=False).policy.parameters_to_vector()
    np.testing.assert_array_equal(found, expected)
