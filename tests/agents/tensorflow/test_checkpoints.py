from copy import deepcopy

import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env

import recall_rl
from tests.agents.tensorflow.models import build, learnt, needs_tensorflow

pytestmark = needs_tensorflow


def task():
    return make_vec_env("Memory1D-v0", 2, seed=0)


def test_a_resumed_run_is_the_same_run(tmp_path):
    options = {"core": "gru", "shared_lstm": True, "normalize_observations": True}
    model = build(task(), policy_kwargs=options).learn(64)
    model.save(tmp_path / "run.zip")
    model.learn(64, reset_num_timesteps=False)
    resumed = recall_rl.load(tmp_path / "run.zip", task())
    assert resumed.framework == "tensorflow"
    torch.testing.assert_close(learnt(resumed.learn(64, reset_num_timesteps=False)), learnt(model), rtol=0, atol=0)


@pytest.mark.parametrize(("first", "second"), [("torch", "tensorflow"), ("tensorflow", "torch")])
def test_a_checkpoint_continues_in_the_other_framework(first, second, tmp_path):
    model = build(task(), framework=first, policy_kwargs={"core": "none"}, learning_rate=0.01).learn(64)
    model.save(tmp_path / "run.zip")
    loaded = recall_rl.load(tmp_path / "run.zip", task(), framework=second)
    assert loaded.framework == second

    batch, before = next(model.rollout_buffer.minibatches(None, model.learner.objective())), deepcopy(learnt(model))
    for one in model, loaded:
        one.learner.make_update()(batch)
    torch.testing.assert_close(learnt(loaded), learnt(model), rtol=1e-3, atol=2e-6)
    assert learnt(loaded)[1][0]["step"] == before[1][0]["step"] + 1 == 9
    assert loaded.learn(32, reset_num_timesteps=False).num_timesteps == 96
