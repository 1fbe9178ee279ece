"""A user's term brings its own parameters, and leaves the update on kernels."""

import pytest
import torch
from torch import nn

import recall_rl
from recall_rl.agents.learners.sac.update import SoftUpdate
from tests.tasks import ACTION_SPACES, Anything, quick_model

both = pytest.mark.parametrize("algo", ["ppo", "sac"])


class Reconstruction(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.decoder = nn.Linear(width, 3)

    def forward(self, batch, outputs):
        return (self.decoder(outputs.memory[:, :8]) - batch.observations).square().mean()


class Everything(nn.Module):
    def forward(self, batch, outputs):
        if outputs.values is None:  # SAC's
            return outputs.distribution.outputs.square().mean() + outputs.distribution.log_std.exp().mean()
        return (outputs.log_probs * outputs.entropies + outputs.values.sin()).mean()


def gradients(algo, actions, terms, use_kernels, **options):
    torch.manual_seed(0)
    terms = [Reconstruction(8), Everything()] if terms else None
    settings = {"loss_terms": terms, "use_kernels": use_kernels, "learning_rate": 0.0, "batch_size": 16}
    model = quick_model(algo, Anything(action_space=ACTION_SPACES[actions]), policy_kwargs=options, **settings)
    assert model.compute_path().name == ("kernels" if use_kernels else "torch")
    named = nn.ModuleList([model.learn(16).policy, *(terms or ())]).named_parameters()
    return {name: tensor.grad for name, tensor in named if tensor.requires_grad}


@pytest.mark.parametrize("actions", ["hybrid tuple", "multibinary"])
@pytest.mark.parametrize(("algo", "options"), [("ppo", {}), ("ppo", {"shared_lstm": True}), ("sac", {})])
def test_the_kernels_have_the_gradients_of_plain_torch(algo, options, actions, monkeypatch):
    if algo == "sac":
        monkeypatch.setattr(SoftUpdate, "descend", lambda *_: None)
    fast, plain = (gradients(algo, actions, True, use_kernels, **options) for use_kernels in (True, False))
    torch.testing.assert_close(fast, plain, rtol=1e-3, atol=1e-5)
    without = gradients(algo, actions, False, True, **options)
    assert any((fast[name] - gradient).abs().max() > 1e-3 for name, gradient in without.items())


@both
def test_a_term_is_learned_and_logged(algo):
    losses = []
    for rate in 0.0, 0.03:
        model = quick_model(algo, Anything(), loss_terms=[Reconstruction(8)], learning_rate=rate, batch_size=16)
        losses.append(model.learn(800 if algo == "ppo" else 300, log_interval=None).logger.name_to_value)
    assert losses[1]["train/Reconstruction"] < 0.3 * losses[0]["train/Reconstruction"]


@both
def test_a_term_is_saved_and_loaded_with_its_optimiser(algo, tmp_path):
    model = quick_model(algo, Anything(), loss_terms=[Reconstruction(8)]).learn(32)
    model.save(tmp_path / "model")
    loaded = recall_rl.load(tmp_path / "model", Anything())
    torch.testing.assert_close(*(one.loss_terms[0].state_dict() for one in (model, loaded)))
    torch.testing.assert_close(*(one.get_modules()["Optimizer:Loss"].state_dict()["state"] for one in (model, loaded)))
    assert (loaded.learn(32).loss_terms[0].decoder.weight != model.loss_terms[0].decoder.weight).any()


def test_bad_terms_are_named():
    with pytest.raises(ValueError, match="loss_terms must be an instance of Module"):
        quick_model("ppo", Anything(), loss_terms=[lambda batch, outputs: 0])
    with pytest.raises(ValueError, match="lazy"):
        quick_model("ppo", Anything(), loss_terms=[nn.LazyLinear(3)])
    model = quick_model("ppo", Anything())
    model.loss_terms = [Everything()]
    with pytest.raises(ValueError, match="cannot change"):
        model.learn(1)
