import json
import os
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from recall_rl import RecurrentSAC
from tests.agents.tensorflow.models import build, needs_tensorflow, shake
from tests.tasks import ACTION_SPACES, OBSERVATION_SPACES, Anything, Gates

pytestmark = needs_tensorflow


def export(model, path):
    model.export(path, target="tensorflow")


def play(path, model, env):
    """Episodes in `env` with the SavedModel alone. Each action must be the one that `model.agent()` takes."""
    import tensorflow as tf

    loaded, metadata = tf.saved_model.load(path), json.loads((path / "assets.extra/recall.json").read_text())
    agent, state = model.agent(), tf.fill((1, metadata["state_size"]), np.nan)  # episode_start must clear even this
    (obs, info), is_start, episodes = env.reset(seed=1), True, 0
    while episodes < 4:
        inputs = {name: obs[key] if key else obs for name, key in metadata["observation_inputs"].items()}
        masks = info.get("action_mask", np.ones(sum(metadata["mask_branches"]))).astype(bool)
        inputs |= {"episode_start": is_start} | ({"action_masks": masks} if masks.size else {})
        batch = {name: tf.constant(np.asarray(value)[None]) for name, value in inputs.items()}
        outputs = loaded.signatures["serving_default"](**batch, state_in=state)
        action, state = outputs["action"].numpy()[0], outputs["state_out"]
        np.testing.assert_allclose(action, agent.act(obs, info.get("action_mask")), rtol=1e-4, atol=1e-4, strict=True)
        obs, _, terminated, truncated, info = env.step(action)
        if is_start := bool(terminated or truncated):
            (obs, info), episodes = env.reset(), episodes + 1
            agent.reset()


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


ODD_KEYS = spaces.Dict({"Left eye": spaces.Box(90, 99, (2,)), "left-eye": spaces.Discrete(3, start=2)})
CASES = {
    "masks": (partial(Gates, "info", ACTION_SPACES["multidiscrete"]), "tensorflow", {"previous_action": True}),
    "masks in the observation": (partial(Gates, "observation"), "torch", {"core": "rnn"}),
    "box": (
        partial(Anything, ODD_KEYS, ACTION_SPACES["box"]),
        "torch",
        {"core": "gru", "previous_action": True, "normalize_observations": True},
    ),
    "integers": (
        partial(Anything, OBSERVATION_SPACES["integer box"], ACTION_SPACES["integer box"]),
        "torch",
        {"core": "none", "optimizer_class": torch.optim.RMSprop},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_it_plays_as_the_model_does(name, tmp_path):
    env, framework, options = CASES[name]
    model = shake(build(env, framework=framework, policy_kwargs=options))
    model.learn(32 if framework == "torch" else 0)
    generators = np.random.get_state()[1:3], torch.get_rng_state().numpy()
    export(model, tmp_path / "new" / "policy")
    np.testing.assert_equal((np.random.get_state()[1:3], torch.get_rng_state().numpy()), generators)
    play(tmp_path / "new" / "policy", model, env())


def test_vec_normalize_is_inside(tmp_path):
    env = partial(Anything, spaces.Box(1e6, 1e6 + 1, (2,), np.float64), ACTION_SPACES["float64 matrix"])
    model = build(VecNormalize(make_vec_env(env, 2), clip_obs=1.0), "MlpLstmPolicy", "torch")
    model.get_vec_normalize_env().obs_rms.count = 0
    export(shake(model, 0.1).learn(32), tmp_path)
    play(tmp_path, model, env())


def test_an_earlier_export_is_replaced_only_by_a_good_one(tmp_path, monkeypatch):
    env, target = partial(Anything, action_space=ACTION_SPACES["box"]), tmp_path / "policy"
    model = build(env, framework="torch", policy_kwargs={"core": "rnn", "activation_fn": torch.nn.ReLU})
    export(model, target)
    before = files(tmp_path)
    shake(model)

    with monkeypatch.context() as patch:
        patch.setattr("tensorflow.nn.relu", lambda x: x)
        with pytest.raises(RuntimeError, match="does not match torch.*its mean had"):
            export(model, target)
    assert files(tmp_path) == before

    def rename(source, destination, rename=os.replace):
        if source.suffix == ".partial":
            raise OSError("the disk is gone")
        rename(source, destination)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", rename)
        with pytest.raises(OSError, match="the disk is gone"):
            export(model, target)
    assert files(tmp_path) == before

    export(model, target)
    assert list(tmp_path.iterdir()) == [target]
    play(target, model, env())

    (target / "variables" / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="holds variables/notes.txt"):
        export(model, target)


def test_an_export_that_forgot_resets_is_caught(tmp_path, monkeypatch):
    import tensorflow as tf

    model, where = shake(build(framework="torch")), tf.where
    monkeypatch.setattr(tf, "where", lambda test, x, y: y if isinstance(x, float) else where(test, x, y))
    with pytest.raises(RuntimeError, match="does not match torch"):
        export(model, tmp_path / "policy")
    assert not list(tmp_path.iterdir())


def test_what_is_not_an_export_is_left_alone(tmp_path):
    model, other = build(framework="torch"), tmp_path / "saved_model.pb"
    other.write_text("someone else's")
    with pytest.raises(FileExistsError, match="holds saved_model.pb"):
        export(model, tmp_path)
    with pytest.raises(NotADirectoryError, match="a SavedModel is a folder"):
        export(model, other)
    with pytest.raises(ValueError, match="does not support RecurrentSAC in TensorFlow"):
        export(RecurrentSAC("MemoryPolicy", Anything(action_space=ACTION_SPACES["box"])), tmp_path / "policy")
    assert files(tmp_path) == {other: b"someone else's"}
