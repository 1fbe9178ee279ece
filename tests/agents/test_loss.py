"""`loss` is what the kernels compute, and overriding it takes effect."""

import functools

import pytest
import torch

import recall_rl
from recall_rl.agents.cores.stack import CORES
from recall_rl.agents.learners.sac.update import SoftUpdate
from tests.tasks import ACTION_SPACES, Anything, quick_model

WITHOUT_KERNELS = {"attention"}


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_every_core_has_the_gradients_of_plain_torch(algo, core, monkeypatch):
    if algo == "sac":  # its parts are descended in turn, and only their gradients are wanted
        monkeypatch.setattr(SoftUpdate, "descend", lambda *_: None)
    gradients = []
    for use_kernels in True, False:
        env, options = Anything(action_space=ACTION_SPACES["hybrid tuple"]), {"core": core, "previous_action": True}
        model = quick_model(algo, env, policy_kwargs=options, batch_size=16, learning_rate=0.0, use_kernels=use_kernels)
        assert model.compute_path().name == ("kernels" if use_kernels and core not in WITHOUT_KERNELS else "torch")
        named = model.learn(16).policy.named_parameters()
        gradients.append({name: tensor.grad for name, tensor in named if tensor.requires_grad})
    assert all(gradient.any() for name, gradient in gradients[1].items() if "weight" in name)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


class QuietPPO(recall_rl.RecurrentPPO):
    weight = 0.0

    def loss(self, batch, outputs):
        activity = outputs.memory.square().mean()
        self.log_terms(activity=activity)
        return super().loss(batch, outputs) + self.weight * activity


class QuietSAC(recall_rl.RecurrentSAC):
    weight = 0.0

    def loss(self, part, batch, outputs):
        activity = outputs.memory[:, :8].square().mean()
        self.log_terms(activity=activity)
        return super().loss(part, batch, outputs) + self.weight * activity * (part == "actor")


@pytest.mark.parametrize("algorithm", [QuietPPO, QuietSAC])
def test_an_added_term_is_learned_and_logged(algorithm):
    activities = []
    for weight in 0.0, 100.0:
        own = {"n_steps": 16} if algorithm is QuietPPO else {"learning_starts": 8}
        options = {"memory_size": 8, "net_arch": [8]}
        model = algorithm("MemoryPolicy", Anything(), 0.01, batch_size=16, policy_kwargs=options, seed=0, **own)
        model.weight = weight
        assert str(model.compute_path()) == "torch, since loss is overridden"
        activities.append(model.learn(64, log_interval=None).logger.name_to_value["train/activity"])
    assert activities[1] < 0.2 * activities[0]


def test_the_entropy_coefficient_follows_a_schedule(tmp_path):
    model = quick_model("ppo", Anything(), ent_coef=lambda left: 0.1 + left)
    assert model.learn(32).logger.name_to_value["train/ent_coef"] == pytest.approx(0.1)
    model.save(tmp_path / "model")
    assert recall_rl.load(tmp_path / "model").ent_coef(0.5) == pytest.approx(0.6)


@pytest.mark.parametrize("use_kernels", [True, False])
def test_a_number_kept_as_loss_is_no_override(use_kernels, tmp_path):
    model = quick_model("ppo", Anything(), use_kernels=use_kernels)
    model.loss = 0.25
    model.learn(16).save(tmp_path / "model")
    assert model.compute_path().name == ("kernels" if use_kernels else "torch")
    assert recall_rl.load(tmp_path / "model").loss == 0.25


def test_make_takes_a_subclass_whose_loss_is_wrapped():
    class Broken(recall_rl.RecurrentPPO):
        @functools.wraps(recall_rl.RecurrentPPO.loss)
        def loss(self, batch, outputs):
            return outputs.values

    with pytest.raises(TypeError, match="loss must return a tensor of one number"):
        recall_rl.make(Anything(), Broken, n_steps=16, batch_size=16, memory_size=8).learn(1)
