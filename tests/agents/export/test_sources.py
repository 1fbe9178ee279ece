"""The python, c and gdscript targets."""

import runpy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from recall_rl import make
from recall_rl.agents.cores.stack import CORES
from recall_rl.agents.learners.registry import LEARNERS
from tests.agents.export.models import Session, build, exported, vec
from tests.agents.export.sources import SUFFIXES, TARGETS, assert_plays_as_the_model, flat, play
from tests.tasks import ACTION_SPACES, OBSERVATION_SPACES, Anything, Gates

HYBRID = ACTION_SPACES["hybrid tuple"]
every_target = pytest.mark.parametrize("target", TARGETS)


def extractor(*layers):
    class Mine(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 6)
            self.layers = nn.Sequential(nn.Linear(3, 6), *layers)

        def forward(self, observations):
            return self.layers(observations)

    return Mine


@every_target
@pytest.mark.parametrize("algo", LEARNERS)
def test_what_make_builds(algo, target, tmp_path):
    env = Anything(action_space=HYBRID)
    model = make(env, algo, seed=0, use_kernels=False)
    for tensor in model.policy.parameters():
        tensor.data += 0.05 * torch.randn_like(tensor)
    assert_plays_as_the_model(model, env, target, tmp_path)


@every_target
@pytest.mark.parametrize("core", CORES)
def test_every_core(core, target, tmp_path):
    env = Anything(action_space=HYBRID)
    assert_plays_as_the_model(build(env, core=core, memory_size=8, previous_action=True), env, target, tmp_path)


@every_target
def test_every_space(target, tmp_path):
    """Each is a part of one Dict, whose keys are not in alphabetical order."""
    large = () if target == "python" else ("small image", "deep grid", "float image", "nested")
    parts = [(name, space) for name, space in OBSERVATION_SPACES.items() if name not in large]
    env = Anything(spaces.Dict(parts), spaces.Dict(list(ACTION_SPACES.items())))
    model = build(env, normalize_observations=True, previous_action=True)
    assert_plays_as_the_model(model, env, target, tmp_path, steps=12)


@every_target
@pytest.mark.parametrize("source", ["method", "observation"])
def test_masks(source, target, tmp_path):
    env = Gates(source, spaces.MultiDiscrete([4, 3]))
    assert_plays_as_the_model(build(env, previous_action=True), env, target, tmp_path)


@every_target
def test_a_users_extractor_of_common_layers(target, tmp_path):
    activations = nn.ELU(), nn.LeakyReLU(), nn.SiLU(), nn.Softplus(), nn.Softmax(-1), nn.BatchNorm1d(6), nn.ReLU()
    layers = [layer for activation in activations for layer in (nn.Linear(6, 6), nn.LayerNorm(6), activation)]
    env = Anything(action_space=HYBRID)
    assert_plays_as_the_model(build(env, features_extractor_class=extractor(*layers)), env, target, tmp_path)


@every_target
def test_sampled_play_follows_the_model_and_its_seed(target, tmp_path):
    env = Anything(action_space=spaces.Tuple([spaces.Discrete(4), spaces.Box(-50, 50, (2,))]))
    model, path = build(env), tmp_path / f"policy{SUFFIXES[target]}"
    model.policy.log_std.data -= 3  # so that the bounds clip nothing
    model.export(path, target=target)
    step = {"obs": np.float32([0.5, -1, 0]), "masks": [[True, False, True, True]], "starts": True}
    runs = [(1, 2000), (1, 20), (2, 20)]
    actions = play(path, env, [one for seed, count in runs for one in [step | {"seed": seed}] + [step] * (count - 1)])
    drawn, again, other = np.split(actions, [2000, 2020])
    assert (again == drawn[:20]).all()
    assert (other[:, 1] != again[:, 1]).all()

    feed = {"obs": step["obs"][None], "action_masks": np.array(step["masks"]), "episode_start": np.ones(1, bool)}
    wanted = Session(exported(model, tmp_path))(feed | {"state_in": np.zeros((1, 6), np.float32)})
    shares = np.bincount(drawn[:, 0].astype(int), minlength=4) / len(drawn)
    assert shares[1] == 0
    np.testing.assert_allclose(shares, torch.tensor(wanted["logits"][0]).softmax(0), atol=0.04)
    noise = (drawn[:, 1:] - wanted["mean"]) / wanted["std"]
    np.testing.assert_allclose([noise.mean(axis=0), *np.cov(noise.T)], [[0, 0], [1, 0], [0, 1]], atol=0.12)


@every_target
def test_a_model_that_samples_does_so_unless_it_is_told(target, tmp_path):
    env = Anything(action_space=HYBRID)
    model, path = build(env), tmp_path / f"policy{SUFFIXES[target]}"
    model.policy.plays_sampled = True
    model.export(path, target=target)
    step = {"obs": np.float32([0.5, -1, 0]), "masks": None, "starts": True}
    steps = [one for way in ("act", "sample", "likeliest") for one in [step | {"seed": 1, "way": way}] + [step] * 19]
    own, sampled, likeliest = np.split(play(path, env, steps), 3)
    assert (own == sampled).all()
    assert len(np.unique(own, axis=0)) > 1
    wanted = flat(model.agent().act(step["obs"], deterministic=True), HYBRID)
    np.testing.assert_allclose(likeliest, [wanted] * 20, atol=1e-4)


@every_target
def test_names_stay_text(target, tmp_path):
    names = ['"""\n#error\nx', "*/ ??/", "$body \\", "é🙂'{0}@"]
    env = Anything(*(spaces.Dict([(name, spaces.Box(-1, 1, (1,))) for name in names]) for _ in range(2)))
    assert_plays_as_the_model(build(env), env, target, tmp_path)


@pytest.mark.parametrize("target", SUFFIXES)
def test_a_part_that_cannot_be_printed_is_named(target, tmp_path):
    class Running(nn.Module):
        def forward(self, values):
            return values.cumsum(1)

    model = build(features_extractor_class=extractor(Running()))
    with pytest.raises(ValueError, match=r"operator CumSum.*are Mine, Running\. Export it as ONNX"):
        model.export(tmp_path / f"policy{SUFFIXES[target]}", target=target)
    assert not list(tmp_path.iterdir())


def test_a_network_too_large_for_gdscript_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"operations a decision \(the limit is 500,000\).*target='godot'"):
        build(net_arch=[720, 720]).export(tmp_path / "policy.gd", target="gdscript")


def test_a_suffix_of_another_target_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"'onnx' writes a \.onnx file, not policy\.py"):
        build().export(tmp_path / "policy.py")


def test_only_python_keeps_a_small_change_on_a_large_offset(tmp_path):
    env = Anything(spaces.Box(1e9, 1e9 + 1, (2,), np.float64), HYBRID)
    normalized = VecNormalize(vec(observation_space=env.observation_space, action_space=HYBRID))
    normalized.obs_rms.mean[:], normalized.obs_rms.var[:] = 1e9 + 0.5, 0.1
    model = build(normalized)
    assert_plays_as_the_model(model, env, "python", tmp_path)
    with pytest.raises(ValueError, match=r"varies too little.*float32"):
        model.export(tmp_path / "policy.h", target="c")


def test_the_python_file_names_bad_input(tmp_path):
    model = build(Anything(OBSERVATION_SPACES["dict"]))
    model.policy.requires_masks = True
    model.export(tmp_path / "policy.py", target="python")
    act, obs = runpy.run_path(tmp_path / "policy.py")["Policy"]().act, {"a": [0, 1], "b": [0.0, 0.0]}
    for arguments, message in [
        ((obs,), "needs masks="),
        ((obs, [1, 1]), "masks of 3 values, not 2"),
        ((obs, [0, 0, 0]), "forbid every"),
        (({"a": [0, 1]}, [1, 1, 1]), r"no observation\['b'\]"),
        ((obs | {"b": [0.0]}, [1, 1, 1]), r"observation\['b'\] must be finite numbers of the shape \(2,\)"),
        ((obs | {"b": [0.0, np.nan]}, [1, 1, 1]), "must be finite"),
    ]:
        with pytest.raises(ValueError, match=message):
            act(*arguments)
