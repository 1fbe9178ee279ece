"""Whatever a user does to a model, it trains with the kernels as it does with `use_kernels=False`."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import example, given, settings
from hypothesis import strategies as st
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from torch import nn
from torch.nn.utils import parametrize, prune

from tests.tasks import Anything, quick_model


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


class Flipped(nn.Linear):
    def forward(self, x):
        return -super().forward(x)


class Parts:
    """What an edit works on: a stack of dense layers, a core, and whatever holds their optimiser."""

    def __init__(self, model, half):
        policy = self.policy = model.policy
        if hasattr(policy, "actor"):
            self.owner = getattr(policy, half)
            self.stack = self.owner.latent_pi if half == "actor" else self.owner.q_networks[1]
            self.core = self.owner.memories[0]
        else:
            self.owner, self.core = policy, getattr(policy, f"memory_{half}")
            self.stack = policy.mlp_extractor.policy_net if half == "actor" else policy.mlp_extractor.value_net
        self.layer, self.weight = self.stack[2], next(self.stack[2].parameters())
        self.optimizer, self.group = self.owner.optimizer, self.owner.optimizer.param_groups[0]
        self.core_weight = next(self.core.parameters())

    def optimize(self, kind=torch.optim.Adam, **options):
        self.owner.optimizer = kind(self.owner.parameters(), **options)


def assign(owner, **values):
    for name, value in values.items():
        setattr(owner, name, value)


def use_in_two_places(p):
    p.stack[1] = nn.Sequential(nn.Tanh(), p.layer, nn.Tanh())


def add_a_layer(p):
    p.stack[1] = nn.Sequential(nn.ReLU(), layer := nn.Linear(8, 8))
    p.optimizer.add_param_group({"params": list(layer.parameters())})


def replace_a_weight(p):
    p.stack[0].weight = nn.Parameter(-p.stack[0].weight.detach())
    p.optimize()


def leave_gradients(p):
    for tensor in p.owner.parameters():
        tensor.grad = torch.ones_like(tensor)


def reverse(tensor):
    tensor.grad.neg_()


# Those that the kernels follow, with whichever optimiser.
FOLLOWED = {
    "freeze a weight": lambda p: p.weight.requires_grad_(False),
    "freeze the core": lambda p: p.core.requires_grad_(False),
    "edit in place": lambda p: p.core_weight.data.neg_(),
    "replace data": lambda p: assign(p.weight, data=-p.weight.data),
    "replace a weight": replace_a_weight,
    "replace a weight alone": lambda p: assign(p.stack[0], bias=nn.Parameter(torch.ones(8))),
    "assign a state dict": lambda p: (p.core.load_state_dict(deepcopy(p.core.state_dict()), assign=True), p.optimize()),
    "share memory": lambda p: p.policy.share_memory(),
    "there and back": lambda p: p.policy.double().float(),
    "leave gradients": leave_gradients,
    "clear the state": lambda p: p.optimizer.state.clear(),
    "reload the state": lambda p: p.optimizer.load_state_dict(deepcopy(p.optimizer.state_dict())),
    "edit the state": lambda p: [
        state["exp_avg"].add_(1) for state in p.optimizer.state.values() if "exp_avg" in state
    ],
    "betas and eps": lambda p: p.group.update(betas=(0.1, 0.5), eps=0.1),
    "weight decay": lambda p: p.group.update(weight_decay=5.0),
    "maximize": lambda p: p.group.update(maximize=True),
    "drop from the optimiser": lambda p: p.group["params"].pop(),
    "new Adam": lambda p: p.optimize(eps=0.1),
    "amsgrad": lambda p: p.optimize(amsgrad=True),
    "AdamW": lambda p: p.optimize(torch.optim.AdamW, weight_decay=20),
    "SGD": lambda p: p.optimize(torch.optim.SGD, momentum=0.9),
    "step hook": lambda p: p.optimizer.register_step_post_hook(lambda *_: p.weight.data.mul_(0.9)),
    "hook before the step": lambda p: p.optimizer.register_step_pre_hook(lambda *_: setattr(p.weight, "grad", None)),
    "add a layer": add_a_layer,
    "another activation": lambda p: p.stack.__setitem__(1, nn.ReLU() if type(p.stack[1]) is nn.Tanh else nn.Tanh()),
}
# Those for which they step aside, and a word of the reason.
DECLINED = {
    "gradient hook": (lambda p: p.weight.requires_grad_().register_hook(torch.neg), "gradient hook"),
    "hook in the core": (lambda p: p.core_weight.requires_grad_().register_hook(torch.neg), "gradient hook"),
    "accumulation hook": (lambda p: p.weight.requires_grad_().register_post_accumulate_grad_hook(reverse), "hook"),
    "forward hook": (lambda p: p.layer.register_forward_hook(lambda _, __, y: -y), "hook"),
    "hook before the core": (lambda p: p.core.register_forward_pre_hook(lambda _, x: (-x[0], *x[1:])), "hook"),
    "backward hook": (lambda p: p.layer.register_full_backward_hook(lambda _, d, __: (-d[0],)), "hook"),
    "own forward": (lambda p: assign(p.stack[1], forward=torch.sin), "forward method"),
    "subclass": (lambda p: assign(p.stack[0], __class__=Flipped), "Flipped"),
    "parametrize": (lambda p: parametrize.register_parametrization(p.layer, "weight", Doubled()), "Parametrized"),
    "prune": (lambda p: prune.l1_unstructured(p.stack[0], "weight", 0.5), "hook"),
    "no bias": (lambda p: assign(p.stack[0], bias=None), "no bias"),
    "strided": (lambda p: assign(p.stack[0].weight, data=p.stack[0].weight.data.T.contiguous().T), "contiguous"),
    "tie": (lambda p: assign(p.stack[0], bias=p.layer.bias), "share a parameter"),
    "use in two places": (use_in_two_places, "share a parameter"),
    "dropout": (lambda p: p.stack.__setitem__(1, nn.Dropout(0.5)), "Dropout"),
}
EDITS = FOLLOWED | {name: edit for name, (edit, _) in DECLINED.items()}


def train(algo, use_kernels, before=(), between=(), during=(), core="gru"):
    """Each edit is (name, half). Returns the model, and how far the last `learn` moved each weight."""
    env = make_vec_env(lambda: Anything(action_space=spaces.Box(-1, 1, (2,))), 2)
    options = {"core": core, "net_arch": [8, 8], "previous_action": True}
    steps = {"ppo": {"n_steps": 4}, "sac": {"learning_starts": 4, "train_freq": 2}}[algo]
    model = quick_model(algo, env, policy_kwargs=options, use_kernels=use_kernels, learning_rate=3e-3, **steps)

    def apply(edits):
        for name, half in edits:
            EDITS[name](Parts(model, half))

    def in_a_step(*_):
        apply(during if model.num_timesteps == 22 else ())
        return True

    apply(before)
    model.learn(16)
    apply(between)
    start = {tensor: tensor.detach().clone() for tensor in model.policy.parameters()}
    model.learn(16, ConvertCallback(in_a_step), reset_num_timesteps=False)
    return model, np.concatenate([(one.detach() - start.get(one, 0)).flatten() for one in model.policy.parameters()])


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", EDITS)
@pytest.mark.parametrize(("algo", "half"), [("ppo", "actor"), ("sac", "critic")])
def test_each_edit_between_two_runs(algo, half, name):
    if algo == "sac" and name in ("add a layer", "parametrize", "prune", "no bias", "tie"):
        with pytest.raises(ValueError, match="no longer match critic_target"):
            train(algo, True, between=[(name, half)])
        half = "actor"
    (model, found), (_, expected) = (train(algo, kernels, between=[(name, half)]) for kernels in (True, False))
    assert distance(found, expected) < 2e-3
    path = model.compute_path()
    assert path.name == ("torch" if name in DECLINED else "kernels")
    assert name not in DECLINED or DECLINED[name][1] in path.reason


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_an_edit_that_was_ignored_would_be_seen(algo):
    ignored, followed = train(algo, True)[1], train(algo, False, between=[("gradient hook", "actor")])[1]
    assert distance(ignored, followed) > 0.05


edits = st.lists(st.tuples(st.sampled_from(list(EDITS)), st.sampled_from(["actor", "critic"])), max_size=2)


@settings(max_examples=40)
@example("sac", [], [("dropout", "actor")], [], "gru")
@given(st.sampled_from(["ppo", "sac"]), edits, edits, edits, st.sampled_from(["gru", "lstm", "linear"]))
def test_any_edits_at_any_time(algo, before, between, during, core):
    results = []
    for use_kernels in True, False:
        try:
            results.append(train(algo, use_kernels, before, between, during, core)[1])
        except Exception as error:  # some edits do not go together
            results.append(type(error))
    if any(isinstance(result, type) for result in results):
        assert results[0] is results[1]
    else:
        assert distance(*results) < 5e-3


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_a_hook_on_every_module_is_run(algo):
    with nn.modules.module.register_module_forward_hook(lambda module, _, y: -y if type(module) is nn.Linear else y):
        (model, found), (_, expected) = (train(algo, use_kernels) for use_kernels in (True, False))
        assert model.compute_path().name == "torch"
    assert distance(found, expected) < 2e-3
    assert model.compute_path().name == "kernels"
