from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from torch import nn

import recall_rl
from recall_rl.agents.acting.agent import Agent
from recall_rl.agents.acting.runners import runner_of
from tests.agents.tensorflow.models import build, learnt, needs_tensorflow, shake
from tests.tasks import Anything

pytestmark = needs_tensorflow
NO_MEMORY = {"core": "none"}


def score(model, deterministic):
    """The mean return of 100 fresh episodes, played side by side in TensorFlow."""
    agent, envs = Agent(model.learner.explorer()), [gym.make("Memory1D-v0") for _ in range(100)]
    obs = np.array([env.reset(seed=1000 + index)[0] for index, env in enumerate(envs)])
    running, total = set(range(len(envs))), 0.0
    while running:
        actions = agent.act(obs, deterministic=deterministic)
        for index in list(running):
            obs[index], reward, terminated, truncated, _ = envs[index].step(actions[index])
            total += reward
            if terminated or truncated:
                running.remove(index)
    return total / len(envs)


@pytest.mark.parametrize(("core", "should_solve"), [("lstm", True), ("none", False)])
@pytest.mark.long
def test_memory1d_is_learnt_with_memory_only(core, should_solve):
    model = recall_rl.make(
        "Memory1D-v0", framework="tensorflow", core=core, seed=0, policy_kwargs={"previous_action": False}
    )
    assert score(model, deterministic=False) < 0.5
    model.learn(3_000)
    assert (score(model, deterministic=True) > 0.9 and score(model, deterministic=False) > 0.8) == should_solve


def test_torch_neither_acts_nor_differentiates_and_a_seed_repeats(monkeypatch):
    def forbidden(*_, **__):
        raise AssertionError("torch was used")

    results = []
    for _ in range(2):
        model = build(policy_kwargs=NO_MEMORY)
        before, generator = model.policy.parameters_to_vector(), torch.get_rng_state()
        with monkeypatch.context() as patch:
            for owner, name in (nn.Module, "__call__"), (torch.Tensor, "backward"), (torch.optim.Adam, "step"):
                patch.setattr(owner, name, forbidden)
            results.append(learnt(model.learn(64)))
        assert (model.policy.parameters_to_vector() != before).all()
        assert torch.equal(torch.get_rng_state(), generator)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_every_kind_of_change_in_torch_is_noticed():
    options = NO_MEMORY | {"normalize_observations": True}
    model, other = build(policy_kwargs=options), shake(build(framework="torch", policy_kwargs=options)).learn(32)
    policy, obs, state = model.policy, np.float32([[0.5, -1, 0.2]]), np.zeros((1, 0), np.float32)
    changes = [
        lambda: policy.value_net.bias.data.add_(1),
        lambda: model.set_parameters(other.get_parameters()),
        lambda: policy.features_extractor.observe(np.float32([[4, 5, 6], [0, 1, 2]])),
        lambda: setattr(policy.features_extractor, "mean", torch.ones(3)),
        lambda: setattr(policy, "value_net", nn.Linear(5, 1)),
    ]
    for change in changes:
        before = model.learner.explorer().values(obs, state)
        change()
        after = model.learner.explorer().values(obs, state)
        assert after != before
        np.testing.assert_allclose(after, runner_of(policy).values(obs, state), rtol=1e-4, atol=1e-5)


def test_a_callbacks_edit_counts_from_the_next_step():
    class Insist(BaseCallback):
        def _on_step(self):
            self.model.policy.action_net.bias.data[:] = 100 * torch.eye(3)[self.n_calls % 3]
            return True

    model = build(policy_kwargs=NO_MEMORY).learn(32, Insist())
    assert (np.arange(1, 16) % 3 == model.rollout_buffer.actions[1:, :, 0].T).all()


def test_a_copy_of_the_model_learns_on_its_own():
    model = build(policy_kwargs=NO_MEMORY)
    before = model.policy.parameters_to_vector()
    assert (deepcopy(model).learn(32).policy.parameters_to_vector() != before).any()
    assert (model.policy.parameters_to_vector() == before).all()


@pytest.mark.parametrize("space", [spaces.MultiDiscrete([2, 4]), spaces.Box(-3, 1, (2,))], ids=["choices", "box"])
def test_actions_follow_torchs_distribution(space):
    model = shake(build(lambda: Anything(action_space=space), policy_kwargs=NO_MEMORY), 0.5)
    rows, spec = 20_000, model.learner.explorer().actions
    masks = np.tile([True, True, True, False, True, True], (rows, 1)) if spec.branches else None
    inputs = np.ones((rows, 3), np.float32), np.zeros((rows, 0), np.float32), masks
    ours, theirs = (runner.explore(*inputs) for runner in (model.learner.explorer(), runner_of(model.policy)))
    ours, theirs = (spec.one_hot(one.actions) if spec.branches else one.actions for one in (ours, theirs))
    scale = theirs.std(axis=0)  # zero for the forbidden choice
    assert (np.abs(ours.mean(axis=0) - theirs.mean(axis=0)) <= 0.05 * scale).all()
    assert (np.abs(np.cov(ours.T) - np.cov(theirs.T)) <= 0.15 * np.outer(scale, scale)).all()
    modes = (
        runner.act(*inputs, deterministic=True)[0] for runner in (model.learner.explorer(), runner_of(model.policy))
    )
    np.testing.assert_allclose(*modes, rtol=1e-4, atol=1e-5)

    model.policy.action_net.bias.data[0] = np.nan
    with pytest.raises(FloatingPointError, match="NaN or infinite"):
        model.learner.explorer().explore(*inputs)
