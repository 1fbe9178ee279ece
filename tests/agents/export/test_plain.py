import json

import numpy as np
import onnx
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

import recall_rl
from recall_rl import Agent
from recall_rl.agents.cores.stack import CORES
from tests.agents.export.models import Session, assert_close, build, exported, play_side_by_side, vec
from tests.tasks import ACTION_SPACES, OBSERVATION_SPACES, Anything, Gates

HYBRID = ACTION_SPACES["hybrid tuple"]
CAMERA = spaces.Box(0, 255, (36, 40, 3), np.uint8)


def round_trip(folder, env, **options):
    model = build(env, **options)
    play_side_by_side(model, Agent.load(exported(model, folder)), env)


@pytest.mark.parametrize("algo", ["ppo", "sac"])
@pytest.mark.parametrize("core", CORES)
def test_every_core(core, algo, tmp_path):
    options = {"memory_size": 8, "n_lstm_layers": 2, "previous_action": True}
    round_trip(tmp_path, Anything(action_space=HYBRID), algo=algo, core=core, **options)


@pytest.mark.parametrize("name", OBSERVATION_SPACES)
def test_every_observation_space(name, tmp_path):
    round_trip(tmp_path, Anything(OBSERVATION_SPACES[name]), normalize_observations=True)


@pytest.mark.parametrize("name", ACTION_SPACES)
def test_every_action_space(name, tmp_path):
    round_trip(tmp_path, Anything(action_space=ACTION_SPACES[name]), previous_action=True)


@pytest.mark.parametrize("name", ["box", "integer box", "float64 matrix", "multibinary", "discrete from 5"])
def test_sac_action_spaces(name, tmp_path):
    round_trip(tmp_path, Anything(action_space=ACTION_SPACES[name]), algo="sac", core="none")


@pytest.mark.parametrize(
    ("algo", "policy", "space", "options"),
    [
        ("ppo", "MlpLstmPolicy", spaces.MultiDiscrete([2, 3]), {"lstm_hidden_size": 5, "n_lstm_layers": 2}),
        ("ppo", "CnnLstmPolicy", CAMERA, {"lstm_hidden_size": 5, "share_features_extractor": False}),
        ("ppo", "MultiInputLstmPolicy", spaces.Dict(eye=CAMERA, phase=spaces.Discrete(3)), {"lstm_hidden_size": 5}),
        ("sac", "MlpPolicy", spaces.Box(-1, 1, (3,)), {}),
    ],
)
def test_stock_policies(algo, policy, space, options, tmp_path):
    round_trip(tmp_path, Anything(space, ACTION_SPACES["box"]), algo=algo, policy=policy, **options)


@pytest.mark.parametrize(("algo", "options"), [("ppo", {"squash_output": True}), ("ppo", {}), ("sac", {})])
def test_state_dependent_exploration(algo, options, tmp_path):
    env = Anything(action_space=spaces.Box(np.float32([-1000, 3]), np.float32([1000, 7])))
    round_trip(tmp_path, env, algo=algo, settings={"use_sde": True}, **options)


@pytest.mark.parametrize("source", ["method", "observation"])
def test_masks(source, tmp_path):
    round_trip(tmp_path, Gates(source, spaces.MultiDiscrete([4, 3])), previous_action=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_vec_normalize_is_inside_and_keeps_a_small_spread_about_a_large_mean(dtype, tmp_path):
    space = spaces.Dict(far=spaces.Box(1000, 1000.1, (2,), dtype), phase=spaces.Discrete(2))
    env = VecNormalize(vec(observation_space=space, action_space=HYBRID), norm_obs_keys=["far"], clip_obs=1.5)
    env.obs_rms["far"].mean[:], env.obs_rms["far"].var[:] = 1000.05001, 0.02**2
    model = build(env)
    play_side_by_side(model, Agent.load(exported(model, tmp_path)), Anything(space, HYBRID))


def test_the_tensors_and_metadata(tmp_path):
    space = spaces.Dict([("speed", spaces.Box(-np.inf, np.inf, (2,))), ("eye", OBSERVATION_SPACES["small image"])])
    path = exported(build(Anything(space, HYBRID), normalize_observations=True), tmp_path)
    session, model = Session(path), onnx.load(path)
    assert list(tmp_path.iterdir()) == [path]
    assert model.ir_version <= 9
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 15)]
    assert session.inputs == {
        "obs/speed": ("float", ["batch", 2]),
        "obs/eye": ("uint8", ["batch", 20, 20, 3]),
        "state_in": ("float", ["batch", 6]),
        "episode_start": ("bool", ["batch"]),
        "action_masks": ("bool", ["batch", 7]),
    }
    assert session.outputs == {
        "action/0": ("int64", ["batch"]),
        "action/1": ("float", ["batch", 2]),
        "action/2": ("int8", ["batch", 2]),
        "state_out": ("float", ["batch", 6]),
        "mean": ("float", ["batch", 2]),
        "std": ("float", ["batch", 2]),
        "logits": ("float", ["batch", 7]),
    }
    fields = json.loads(model.metadata_props[0].value, parse_constant=pytest.fail)
    assert fields["inputs"] == list(session.inputs)
    assert (fields["channels_last"], fields["normalized"], fields["mask_branches"]) == (["eye"], ["speed"], [3, 2, 2])


@pytest.mark.parametrize("rows", [1, 7])
def test_the_file_alone_repeats_predict_with_resets_and_masks(rows, tmp_path):
    model, rng = build(Anything(action_space=HYBRID), core="lstm", previous_action=True), np.random.default_rng(0)
    session, pair = Session(exported(model, tmp_path)), None
    state, starts = np.full((rows, 21), np.nan, np.float32), np.ones(rows, bool)
    for _ in range(12):
        obs, masks = rng.uniform(-1, 1, (rows, 3)).astype(np.float32), np.ones((rows, 7), bool)
        masks[np.arange(rows), rng.integers(7, size=rows)] = False
        outputs = session({"obs": obs, "state_in": state, "episode_start": starts, "action_masks": masks})
        actions, pair = model.predict(obs, pair, starts, deterministic=True, action_masks=masks)
        assert_close(list(zip(*(outputs[f"action/{part}"] for part in range(3)), strict=True)), actions)
        state, starts = outputs["state_out"], rng.random(rows) < 0.3


def test_a_loaded_model_still_takes_images_with_channels_last(tmp_path):
    build(Anything(OBSERVATION_SPACES["small image"])).save(tmp_path / "run.zip")
    session = Session(exported(recall_rl.load(tmp_path / "run.zip"), tmp_path))
    assert session.inputs["obs"] == ("uint8", ["batch", 20, 20, 3])


@pytest.mark.parametrize("target", ["onnx", "unity", "godot"])
def test_export_leaves_training_as_it_was(target, tmp_path):
    def train(between):
        model = build(vec(action_space=spaces.Box(-1, 1, (2,))), normalize_observations=True).learn(16)
        between(model)
        return model.learn(16, reset_num_timesteps=False).policy.state_dict()

    torch.testing.assert_close(train(lambda model: exported(model, tmp_path, target)), train(id), rtol=0, atol=0)
