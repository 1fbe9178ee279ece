"""The kernels against torch."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import recall_rl
from recall_rl.agents.acting.actor import ActorPolicy, Sequences, unroll
from recall_rl.agents.kernels.autograd import twin_of
from recall_rl.agents.learners.predictive.acting import KernelActor
from recall_rl.agents.learners.predictive.prediction import Windows, prediction_loss
from recall_rl.base.pieces import Pieces
from tests.tasks import Anything, Gates, Trace

SMALL = {"learning_starts": 48, "batch_size": 20, "width": 24, "memory_size": 16, "updates_per_step": 0.5}
HYBRID = spaces.Dict(speed=spaces.Box(-1, 1, (2,)), gear=spaces.MultiDiscrete([2, 3]))
ENVS = {
    "values": lambda: Anything(action_space=spaces.Box(-3, 1, (2,))),
    "choices": Anything,
    "bits": lambda: Anything(action_space=spaces.MultiBinary(3)),
    "hybrid": lambda: Anything(spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(0, 5, (2,))), HYBRID),
    "masks": Gates,
}


@pytest.mark.parametrize("kind", ENVS)
def test_both_updates_have_the_same_gradients(kind):
    found = {}
    for path in "kernels", "torch":
        model = recall_rl.make(ENVS[kind], "predictive", seed=0, **SMALL).learn(96)
        model.use_kernels, learner = path == "kernels", model.learner
        table = learner.replay_buffer.table.table
        assert model.compute_path().name == path
        update, nets, rows = learner._update, learner.networks, table.steps[:40]
        torch.manual_seed(0)
        inputs, rewards = update.critic_inputs(table.beliefs[rows], table.actions[rows])
        values = update.next_values(*table.seen_at(rows))
        ent_coefs, pulls = np.full(len(learner.progress.log_ent_coefs), 0.3), table.actions[:9].std(axis=0)
        entropies = update.train_actor(*table.seen_at(rows), ent_coefs, table.actions[rows], pulls)
        loss = update.train_critics(inputs, table.actions[rows], values + 1)
        gradients = [one.grad.clone() for one in (*nets.explorer.head.parameters(), *nets.critics.parameters())]
        found[path] = inputs, rewards, values, entropies, loss, *gradients
    for ours, theirs in zip(found["kernels"], found["torch"], strict=True):
        assert np.abs(np.asarray(theirs)).max() > 0
        np.testing.assert_allclose(ours, theirs, rtol=2e-3, atol=1e-5)


@pytest.mark.parametrize("kind", ["values", "hybrid"])
def test_the_memory_s_loss_has_the_same_gradients_on_kernels(kind):
    model, found, used = recall_rl.make(ENVS[kind], "predictive", seed=0, **SMALL).learn(96), [], []
    nets, table = model.learner.networks, model.replay_buffer.table.table
    starts, sizes = Windows(table.rows, 8).draw()

    def twins(module):
        used.append(twin_of(module))
        return used[-1]

    for nets.actor.memory.use_kernels in True, False:
        loss = prediction_loss(nets, table, pieces := Pieces(sizes), pieces.indices(starts), twins=twins)
        found.append(torch.autograd.grad(loss, [*nets.actor.memory.parameters(), *nets.predictor.hidden.parameters()]))
    assert [bool(tower) for tower in used] == [True, True]
    torch.testing.assert_close(*found, rtol=2e-3, atol=1e-5)


@pytest.mark.parametrize("previous_step", [True, False])
@pytest.mark.parametrize("kind", ["values", "choices"])
def test_acting_unrolling_and_the_table_agree(kind, previous_step):
    model = recall_rl.make(ENVS[kind], "predictive", seed=0, n_envs=3, previous_step=previous_step, **SMALL).learn(60)
    actor, table = model.learner.actor, model.replay_buffer.table.table
    starts = np.flatnonzero(table.rows["first"])
    pieces = Pieces(table.left[starts] + 1)
    rows = pieces.indices(starts)
    sequences = Sequences(pieces, table.rows["obs"][rows], np.roll(table.rows["actions"], -1, axis=0)[rows], None)
    cached = actor.distribution(torch.from_numpy(table.beliefs[rows]), None).outputs
    torch.testing.assert_close(unroll(actor, sequences).outputs, cached, atol=1e-5, rtol=1e-4)
    stepping = type("Stepping", (type(actor),), {"unroll": property()})
    stepped = unroll(stepping(actor.observations, actor.actions, actor.memory, actor.head), sequences)
    torch.testing.assert_close(stepped.outputs, cached, atol=1e-5, rtol=1e-4)

    state = np.zeros((2, actor.state_size), np.float32)
    for obs in table.rows["obs"][:10].reshape(5, 2, -1):
        ours, theirs = (policy(actor).act(obs, state, None, True) for policy in (KernelActor, ActorPolicy))
        np.testing.assert_allclose(np.hstack(ours), np.hstack(theirs), atol=1e-5)
        state = ours[1]


def test_a_core_without_kernels_trains_in_torch():
    model = recall_rl.make(Anything, "predictive", core=Trace, seed=0, **SMALL)
    before = model.policy.memory.core.layers[0].write.weight.clone()
    assert "Trace" in model.learn(64).compute_path().reason
    assert not torch.equal(before, model.policy.memory.core.layers[0].write.weight)


@pytest.mark.parametrize(("limit", "discount"), [(30, 0), (120, 0.9)])
def test_only_a_short_time_limit_counts_as_an_ending(limit, discount):
    options = {"env_kwargs": {"max_episode_steps": limit}, "learning_starts": 128}
    table = recall_rl.make("Pendulum-v1", "predictive", **SMALL | options).learn(136).replay_buffer.table.table
    assert table.returns(0.9, 1)[2][limit - 2 : limit].tolist() == pytest.approx([0.9, discount])
