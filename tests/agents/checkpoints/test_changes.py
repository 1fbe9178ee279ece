"""Models that their users have changed, and loads that change them."""

import dataclasses
import json
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor

from recall_rl import (
    Agent,
    CheckpointCallback,
    CheckpointError,
    EpisodeBuffer,
    RecordEpisodes,
    RecurrentPPO,
    RecurrentSAC,
    load,
    make,
    save,
)
from tests.agents.checkpoints.models import MEMORY, ROLLOUT, numbers, play, ppo, rewrite, sac, task, weights
from tests.agents.learners.toy import Toy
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


@pytest.mark.parametrize("write", [save, BaseAlgorithm.save], ids=["recall", "sb3"])
def test_a_file_chooses_no_folder_to_write_to(write, path):
    model = stable_baselines3.PPO("MlpPolicy", "CartPole-v1", tensorboard_log=str(path.parent / "theirs"))
    write(model, path)
    assert load(path).tensorboard_log is None
    assert load(path, tensorboard_log="mine").tensorboard_log == "mine"


def test_set_parameters_takes_those_of_a_model_with_another_rate():
    old, new = make(Anything, seed=0, n_envs=1), make(Anything, seed=1, n_envs=1, learning_rate=1e-4)
    new.set_parameters(old.get_parameters())
    assert torch.equal(weights(new), weights(old))
    assert new.learn(1).policy.optimizer.param_groups[0]["lr"] == 1e-4


def test_a_new_rate_holds_for_sacs_memory_too(path):
    sac(core_learning_rate=0.01, learning_rate=0.1).save(path)
    assert load(path).core_learning_rate == load(path, learning_rate=0.1).core_learning_rate == 0.01
    model = load(path, task(), learning_rate=1e-6).learn(24)
    assert {group["lr"] for group in model.actor.optimizer.param_groups} == {1e-6}


class Guessing(RecurrentPPO):
    def add_layer(self, activation=torch.nn.Tanh):
        self.policy.guess = torch.nn.Sequential(torch.nn.Linear(8, 2), activation(), torch.nn.LayerNorm(2))
        self.policy.scale = torch.nn.Parameter(torch.ones(2))
        self.policy.optimizer.add_param_group({"params": [*self.policy.guess.parameters(), self.policy.scale]})

    def loss(self, batch, outputs):
        return super().loss(batch, outputs) + (self.policy.scale * self.policy.guess(outputs.memory)).mean()


class InConstructor(Guessing):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.add_layer()


class InSetup(Guessing):
    def _setup_model(self):
        super()._setup_model()
        self.add_layer()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("algorithm", [Guessing, InConstructor, InSetup])
def test_an_added_layer_comes_back_and_learns_on(algorithm, path):
    model = algorithm("MemoryPolicy", task(), policy_kwargs=MEMORY | {"core": "gru"}, **ROLLOUT)
    if algorithm is Guessing:
        model.add_layer()
    model.learn(32).save(path)
    assert play(Agent.load(path)) == play(model.agent())
    expected = numbers(model.learn(32, reset_num_timesteps=False))
    load(path).save(path)
    assert numbers(load(path, task()).learn(32, reset_num_timesteps=False)) == expected


def test_an_added_layer_that_holds_code_is_asked_for(path, trained):
    trained.policy.guess = layer = torch.nn.Linear(1, 1)
    layer.register_forward_hook(lambda *_: None)
    trained.save(path)
    with pytest.raises(CheckpointError, match="custom_objects={'guess'.*trusted=True"):
        load(path)
    for options in {"trusted": True}, {"custom_objects": {"guess": torch.nn.Linear(1, 1)}}:
        assert torch.equal(load(path, **options).policy.guess.weight, layer.weight)


def test_a_stored_layer_cannot_replace_a_method(path, trained):
    trained.policy.guess = torch.nn.Linear(1, 1)
    trained.save(path)
    rewrite(path, {"additions.json": lambda tree: tree["layers"]["guess"]["attributes"].update(forward=1)})
    with pytest.raises(CheckpointError, match="holds more than data"):
        load(path)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_plain_learner_is_saved_by_its_parts(path):
    model = make(task(), Toy, seed=0, width=4).learn(256)
    model.save(path)
    assert play(Agent.load(path)) == play(model.agent())
    loaded = load(path, task())
    assert (type(loaded), loaded.width, numbers(loaded)) == (type(model), 4, numbers(model))
    with pytest.raises(CheckpointError, match="not a RecurrentPPO"):
        RecurrentPPO.load(path)


class Steps(list):
    def size(self):
        return len(self)

    def state_dict(self):
        return {"steps": list(self)}

    def load_state_dict(self, state):
        self[:] = state["steps"]


class Replaying(Toy):
    """It learns from random old steps, and has a second network with an optimiser of its own."""

    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.replay_buffer, self.baseline = Steps(), torch.nn.Linear(1, 1)
        self.baseline_optimizer = torch.optim.RMSprop(self.baseline.parameters())

    def update(self):
        self.replay_buffer += self.steps
        self.steps = [self.replay_buffer[row] for row in np.random.randint(len(self.replay_buffer), size=16)]
        self.baseline_optimizer.zero_grad()
        self.baseline(torch.tensor(self.steps[0][0])).square().mean().backward()
        self.baseline_optimizer.step()
        return super().update()

    def parts(self):
        return super().parts() | {"Baseline": self.baseline, "Optimizer:Baseline": self.baseline_optimizer}


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_learner_with_a_replay_resumes_exactly_from_its_parts(path):
    model = make(task(), Replaying, seed=0).learn(64)
    model.save(path, include=["replay_buffer"])
    model.save(without := path.with_name("without.zip"))
    expected = numbers(model.learn(64, reset_num_timesteps=False))
    assert numbers(load(path, task()).learn(64, reset_num_timesteps=False)) == expected
    assert numbers(load(without, task()).learn(64, reset_num_timesteps=False)) != expected


@pytest.mark.parametrize("build", [ppo, sac, lambda: make(task(), Toy)], ids=["ppo", "sac", "toy"])
def test_beside_declared_parts_only_sb3s_plain_values_and_the_users_are_stored(build, path):
    (model := build().learn(32)).mine = 3
    model.learner.undeclared = torch.nn.Linear(1, 1)
    model.save(path)
    state = json.loads(zipfile.ZipFile(path).read("state.json"))
    assert state["attributes"]["mine"] == 3
    assert not state["objects"]
    assert not any(isinstance(value, dict) and value for value in state["attributes"].values())
    assert not hasattr(load(path).learner, "undeclared")
