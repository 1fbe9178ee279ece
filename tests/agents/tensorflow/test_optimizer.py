from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from tests.agents.tensorflow.models import build, learnt, needs_tensorflow, shake
from tests.tasks import ACTION_SPACES, OBSERVATION_SPACES, Anything, Gates

pytestmark = needs_tensorflow

CASES = {
    "lstm, masks, multidiscrete": (
        partial(Gates, "observation", ACTION_SPACES["multidiscrete"]),
        "MemoryPolicy",
        {"core": "lstm", "previous_action": True, "shared_lstm": True},
    ),
    "gru, box, normalised": (
        partial(Anything, OBSERVATION_SPACES["dict"], ACTION_SPACES["box"]),
        "MemoryPolicy",
        {"core": "gru", "previous_action": True, "normalize_observations": True, "share_features_extractor": False},
    ),
    "two rnn layers, critic without memory": (
        partial(Anything, OBSERVATION_SPACES["discrete from 5"]),
        "MemoryPolicy",
        {"core": "rnn", "n_lstm_layers": 2, "enable_critic_lstm": False, "activation_fn": nn.ReLU},
    ),
    "none, multibinary": (partial(Gates, "info", ACTION_SPACES["multibinary"]), "MemoryPolicy", {"core": "none"}),
    "sb3-contrib's shared lstm": (
        partial(Anything, OBSERVATION_SPACES["float64 matrix"]),
        "MlpLstmPolicy",
        {"shared_lstm": True, "enable_critic_lstm": False, "n_lstm_layers": 2},
    ),
}


def pair(env=Anything, policy="MemoryPolicy", options=None, **settings):
    """A TensorFlow model with a rollout, and a torch one with the same weights and moments."""
    model = shake(build(env, policy, policy_kwargs=options, **settings)).learn(32)
    reference = build(env, policy, "torch", options, **settings)
    reference.set_parameters(deepcopy(model.get_parameters()))
    return model, reference


def compare_updates(model, reference):
    reference.use_kernels = False
    assert [one.compute_path().name for one in (model, reference)] == ["tensorflow", "torch"]
    ours, theirs = model.learner.make_update(), reference.learner.make_update()
    history, rng = [], np.random.default_rng(0)
    for batch in model.rollout_buffer.minibatches(12, model.learner.objective()):
        # As if the policy had moved since, so that the ratio is clipped on both sides.
        noise = rng.normal(0, 0.2, len(batch.returns)).astype(np.float32)
        batch = batch._replace(old_log_probs=batch.old_log_probs + noise)
        history.append(ours(batch))
        assert history[-1] == pytest.approx(reference.learner.descend(theirs, batch), rel=1e-4, abs=1e-6)
        torch.testing.assert_close(learnt(model), learnt(reference), rtol=1e-3, atol=2e-6)
    return history


@pytest.mark.parametrize("name", CASES)
def test_losses_weights_and_moments_agree_with_torch(name):
    settings = {"learning_rate": 0.02, "ent_coef": 0.1, "clip_range_vf": 0.1, "sequence_length": 5}
    model, reference = pair(*CASES[name], **settings)
    assert max(statistics["clip_fraction"] for statistics in compare_updates(model, reference)) > 0

    # Acting: torch, given the rollout that TensorFlow collected, finds the same probabilities and values.
    model.lr_schedule = lambda _: 0.0
    reference.set_parameters(deepcopy(model.get_parameters()))
    model.learn(32, reset_num_timesteps=False)
    reference.use_kernels, seen = False, []
    reference.learner.own_loss = lambda _, outputs: seen.append(outputs) or 0 * outputs.values.sum()
    for batch in model.rollout_buffer.minibatches(None, model.learner.objective()):
        reference.learner.make_update()(batch)
        np.testing.assert_allclose(batch.old_values, seen[-1].values.detach(), rtol=1e-4, atol=1e-5)
        np.testing.assert_allclose(batch.old_log_probs, seen[-1].log_probs.detach(), rtol=1e-4, atol=1e-5)


def test_frozen_weights_and_parameter_groups():
    model, reference = pair(options={"core": "none"}, max_grad_norm=100.0)
    for policy in model.policy, reference.policy:
        policy.action_net.requires_grad_(False)
        tensors = list(policy.parameters())
        groups = [{"params": tensors[:3], "lr": 0.05, "betas": (0.5, 0.9)}, {"params": tensors[3:-1], "eps": 0.01}]
        policy.optimizer = torch.optim.Adam(groups)
    frozen = model.policy.action_net.weight.clone()
    compare_updates(model, reference)
    assert torch.equal(model.policy.action_net.weight, frozen)


def test_a_step_that_is_not_taken_changes_nothing(monkeypatch):
    model, reference = pair(options={"core": "none"})
    optimizer, before = model.learner.make_update(), deepcopy(learnt(model))
    batch = next(model.rollout_buffer.minibatches(None, model.learner.objective()))

    strict = batch.objective._replace(target_kl=0.01)
    assert optimizer(batch._replace(old_log_probs=batch.old_log_probs + 1, objective=strict))["approx_kl"] > 0.1
    with pytest.raises(FloatingPointError, match="gradient is NaN or infinite"):
        optimizer(batch._replace(returns=batch.returns * np.float32(1e30)))

    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("recall_rl.agents.tensorflow.mirror.Mirror.push", interrupt)
        with pytest.raises(KeyboardInterrupt):
            optimizer(batch)
    torch.testing.assert_close(learnt(model), before, rtol=0, atol=0)
    compare_updates(model, reference)
