"""Objects that need code, on a model and in its settings. None makes a save fail, and a save changes none."""

import argparse
import enum
import random
import threading
import warnings
from functools import partial, reduce

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from recall_rl import Agent, CheckpointError, RecurrentPPO, load, save
from tests.agents.checkpoints.models import MEMORY, ROLLOUT, numbers, play, ppo, sac, task

CALLS = 0


class Mode(enum.IntEnum):
    FAST = 1


class Marked(torch.Tensor):
    pass


class Unreadable(dict):
    def items(self):
        raise OSError("the database is gone")

    def __reduce__(self):
        raise OSError("the database is gone")


def stock():
    return sb3.PPO("MlpPolicy", task(), policy_kwargs={"net_arch": [4]}, **ROLLOUT)


def loop():
    (items := []).extend([items, items])
    return items


def deep():
    return reduce(lambda inner, _: [inner], range(100_000), 0)


@pytest.mark.parametrize("build", [ppo, sac, stock])
def test_objects_come_back_when_trusted_and_are_named_when_not(path, build):
    model = build()
    model.rnd, model.args, model.mode = torch.nn.Linear(2, 1), argparse.Namespace(eta=0.1), Mode.FAST
    model.marked, model.mixed = torch.ones(2).as_subclass(Marked), np.array([None, 2])
    model._saved_rule, model.kind = lambda x: x + 1, np.dtype(object)
    model.rnd.bias.data[:] = torch.nan
    save(model, path)
    with pytest.warns(UserWarning, match="does not come back.*trusted=True") as caught:
        assert numbers(load(path)) == numbers(model)
    names = {"rnd", "args", "mode", "marked", "mixed", "_saved_rule", "kind"}
    assert {str(warning.message).split("'")[1] for warning in caught} == names
    loaded = load(path, trusted=True)
    assert (loaded.args.eta, loaded.mode, loaded._saved_rule(1), loaded.mixed.tolist()) == (0.1, 1, 2, [None, 2])
    assert (type(loaded.marked), loaded.kind) == (Marked, object)
    assert torch.equal(loaded.rnd.weight, model.rnd.weight)


@pytest.mark.parametrize("build", [threading.Lock, lambda: Unreadable(a=1), lambda: (x for x in "a"), loop, deep])
def test_what_cannot_even_be_pickled_is_left_out_with_a_warning(path, trained, build):
    trained.extra = {"inside": build()}
    with pytest.warns(UserWarning, match=r"model\.zip is saved without the attributes \['extra'\]"):
        trained.save(path)
    with pytest.warns(UserWarning, match="'extra' does not come back"):
        assert numbers(load(path, trusted=True)) == numbers(trained)
    assert load(path, custom_objects={"extra": 3}).extra == 3


class Curious(RecurrentPPO):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.rnd = torch.nn.Linear(2, 1)
        self._rnd_optimizer = torch.optim.Adam(self.rnd.parameters())

    def teach(self):
        self.rnd.zero_grad()
        self.rnd(torch.ones(2)).square().backward()
        self._rnd_optimizer.step()
        return self.rnd.weight.tolist()


@pytest.mark.parametrize("trusted", [False, True])
def test_what_a_subclass_builds_takes_its_saved_state(path, trusted):
    model = Curious("MemoryPolicy", task(), policy_kwargs=dict(MEMORY), **ROLLOUT)
    model.teach()
    model.save(path)
    with warnings.catch_warnings(action="error"):
        assert Curious.load(path, trusted=trusted).teach() == model.teach()


def test_a_module_that_is_passed_again_takes_its_saved_state(path, trained):
    trained.rnd = torch.nn.Linear(2, 1)
    trained.save(path)
    assert torch.equal(load(path, custom_objects={"rnd": torch.nn.Linear(2, 1)}).rnd.weight, trained.rnd.weight)
    with pytest.warns(UserWarning, match="'rnd' does not fit"):
        load(path, custom_objects={"rnd": torch.nn.Linear(3, 1)})


class Pretrained(BaseFeaturesExtractor):
    def __init__(self, space, net, args):
        super().__init__(space, 3)
        self.net, self.scale = net, args.scale

    def forward(self, observations):
        return self.scale * self.net(observations)


@pytest.mark.parametrize("build", [ppo, sac])
def test_what_the_extractor_was_built_with_comes_back_when_trusted(path, build):
    arguments = {"net": torch.nn.Linear(1, 3), "args": argparse.Namespace(scale=5.0)}
    options = {"features_extractor_class": Pretrained, "features_extractor_kwargs": arguments}
    model = build(task(discrete=False), policy_kwargs=MEMORY | options).learn(32)
    model.save(path)
    with pytest.raises(CheckpointError, match="custom_objects={'net'.*trusted=True"):
        load(path)
    load(path, trusted=True).save(path)
    assert numbers(load(path, trusted=True)) == numbers(model)
    assert play(Agent.load(path, trusted=True)) == play(model.agent())


class Decay:
    def __init__(self, held=None):
        self.calls, self.held = 0, held

    def __call__(self, progress):
        self.calls += 1
        return 0.5**self.calls


def decay_in_a_global(progress):
    global CALLS
    CALLS += 1
    return 0.5**CALLS


def decay_in_a_closure():
    calls = []
    return lambda progress: calls.append(progress) or 0.5 ** len(calls)


@pytest.mark.parametrize(
    "build",
    [
        Decay,
        lambda: Decay(threading.Lock()),
        lambda: Decay().__call__,
        lambda: partial(Decay()),
        lambda: decay_in_a_global,
        decay_in_a_closure,
    ],
)
def test_a_save_does_not_advance_a_schedule_that_keeps_state(path, build):
    model = ppo(learning_rate=(schedule := build()))
    before = schedule(1.0)
    model.save(path)
    assert schedule(1.0) == before / 2 == load(path).lr_schedule(0.3)


def test_a_random_schedule_keeps_its_trend_and_draws_nothing(path):
    model = ppo(learning_rate=lambda progress: progress * random.uniform(0.9, 1.1))
    before = random.getstate()
    model.save(path)
    assert random.getstate() == before
    assert load(path).lr_schedule(0.1) == pytest.approx(0.1, rel=0.11)
