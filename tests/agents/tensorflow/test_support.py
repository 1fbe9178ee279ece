import sys
from functools import partial

import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn

import recall_rl
from recall_rl.agents.cores.core import Core
from recall_rl.agents.sb3.policies.lstm import MlpLstmPolicy
from tests.agents.tensorflow.models import build, needs_tensorflow
from tests.tasks import ACTION_SPACES, OBSERVATION_SPACES, Anything


class OwnCore(Core):
    state_size = 0


class OwnExtractor(FlattenExtractor):
    pass


class OwnPolicy(MlpLstmPolicy):
    def predict_values(self, *arguments):
        return 2 * super().predict_values(*arguments)


def options(**policy_kwargs):
    return {"policy_kwargs": policy_kwargs}


REFUSED = {
    r"images \(the observation has the shape \(3, 20, 20\)": {
        "env": partial(Anything, OBSERVATION_SPACES["small image"])
    },
    r"images \(the observation\['a'\]": {"env": partial(Anything, spaces.Dict(a=OBSERVATION_SPACES["float image"]))},
    "hybrid actions": {"env": partial(Anything, action_space=ACTION_SPACES["hybrid tuple"])},
    "gSDE": {"env": partial(Anything, action_space=ACTION_SPACES["box"]), "use_sde": True},
    "the core 'attention'": options(core="attention"),
    "the core 'OwnCore'": options(core=OwnCore),
    "the features extractor OwnExtractor": options(features_extractor_class=OwnExtractor),
    "the layer Softsign": options(activation_fn=nn.Softsign),
    "the optimiser RMSprop": options(optimizer_class=torch.optim.RMSprop),
    "Adam's weight_decay": options(optimizer_kwargs={"weight_decay": 0.1}),
    r"a policy with a forward pass of its own \(OwnPolicy": {"policy": OwnPolicy},
    "the layer LSTM.*dropout": {"policy": "MlpLstmPolicy"} | options(n_lstm_layers=2, lstm_kwargs={"dropout": 0.5}),
    "a layer with no bias": {"policy": "MlpLstmPolicy"} | options(lstm_kwargs={"bias": False}),
}


@needs_tensorflow
@pytest.mark.parametrize("message", REFUSED)
def test_the_constructor_refuses_by_name(message):
    with pytest.raises(ValueError, match=f"does not support {message}"):
        build(**REFUSED[message])


@needs_tensorflow
@pytest.mark.parametrize(
    ("message", "change"),
    [
        (r"torch hooks \(action_net", lambda model: model.policy.action_net.register_forward_hook(print)),
        ("weights of torch.float64", lambda model: model.policy.double()),
    ],
)
def test_a_later_change_is_refused_too(message, change):
    model = build()
    change(model)
    with pytest.raises(ValueError, match=f"does not support {message}"):
        model.learn(32)


@needs_tensorflow
def test_reward_providers_and_cloning_are_refused():
    demos = recall_rl.record(Anything(), build(framework="torch").agent(), 2)
    for name, value in ("reward_providers", [recall_rl.Curiosity()]), ("cloning", recall_rl.Cloning(demos)):
        with pytest.raises(ValueError, match=f'{name}.*framework="torch"'):
            build(**{name: value})
        model = build()
        setattr(model, name, value)
        with pytest.raises(ValueError, match=f'{name}.*framework="torch"'):
            model.learner.explorer()


@needs_tensorflow
def test_activations_match_torch():
    from recall_rl.agents.tensorflow.layers import Chain
    from recall_rl.agents.tensorflow.mirror import Mirror

    x = torch.linspace(-4, 4, 17)[None]
    plain = nn.Identity(), nn.Tanh(), nn.Sigmoid(), nn.ReLU(), nn.SiLU(), nn.GELU()
    for module in *plain, nn.LeakyReLU(0.3), nn.ELU(0.5), nn.GELU("tanh"):
        torch.testing.assert_close(torch.tensor(Chain(Mirror(), [module])(x.numpy()).__array__()), module(x))


def test_without_tensorflow_the_install_command_is_given(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("recall_rl.agents.tensorflow")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "recall-rl\[tensorflow\]"'):
        build()
    assert build(framework="torch").learn(32).num_timesteps == 32
