"""Slots: what is matched, and that the kernels, the learners and the exports all do the same with it."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import recall_rl
from recall_rl.agents.kernels.autograd import run_tower
from recall_rl.agents.kernels.tower import Tower
from recall_rl.agents.networks.slots import Slotted
from recall_rl.agents.networks.timelines import Packed
from recall_rl.base.pieces import Pieces
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.base.spaces.slots import match_slots
from tests.test_manual import blocks


def box(*shape):
    return spaces.Box(-1, 1, shape)


class Noise(gym.Env):
    """Random observations, rewards and masks."""

    def __init__(self, observations, actions):
        self.observation_space, self.action_space, self._spec = observations, actions, ActionSpec(actions)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.observation_space.sample(), self.np_random.normal(), self.np_random.random() < 0.1, False, {}

    def action_masks(self):
        masks = self.np_random.random(self._spec.mask_size) < 0.8
        masks[self._spec.edges[:-1]] = True
        return masks


KINDS = {
    "arms": (spaces.Discrete(2), spaces.Discrete(10)),
    "cells": (spaces.Discrete(3), spaces.MultiDiscrete([4, 5])),
    "cards": (spaces.MultiDiscrete([3] * 18), spaces.Discrete(18)),
    "queue": (spaces.Dict(jobs=box(6, 3), clock=box(2)), spaces.Discrete(7)),
    "board": (spaces.Box(0, 2, (3, 3), np.int8), spaces.Discrete(10)),
    "hybrid": (box(6, 2), spaces.Tuple([box(2), spaces.Discrete(2), spaces.Discrete(6), spaces.Discrete(3)])),
}


def model_of(kind, algo="ppo", **settings):
    settings |= {"learning_starts": 64, "batch_size": 16} if algo == "predictive" else {}
    return recall_rl.make(lambda: Noise(*KINDS[kind]), algo, seed=0, n_envs=2, memory_size=16, **settings)


def matched(observations, actions, stated=True):
    return match_slots(ObservationSpec(observations), ActionSpec(actions), stated)


@pytest.mark.parametrize("kind", KINDS)
def test_the_kernels_give_torchs_outputs_and_gradients(kind):
    core = model_of(kind).policy.memory_actor
    for tensor in core.parameters():
        tensor.data += 0.1 * torch.randn_like(tensor)
    pieces = Pieces(np.array([5, 9, 1, 5]))
    inputs, state = torch.randn(20, core.input_size), torch.randn(4, core.state_size)
    state[:, : core.memory.state_size] = 0
    weights, results = torch.randn(20, core.memory_size), []
    for outputs in (
        run_tower(Tower.of([core]), inputs, state, pieces.sizes),
        Packed(pieces, False).run(core, inputs, state)[0],
    ):
        results.append([outputs, *torch.autograd.grad((outputs * weights).sum(), list(core.parameters()))])
    for ours, theirs in zip(*results, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4 * theirs.abs().max().item())


@pytest.mark.parametrize("algo", ["ppo", "predictive"])
@pytest.mark.parametrize("kind", KINDS)
def test_training_on_kernels_follows_torch(kind, algo):
    steps = 72 if algo == "predictive" else 128
    models = [model_of(kind, algo, use_kernels=use, bfloat16=False).learn(steps) for use in (True, False)]
    assert [model.compute_path().name for model in models] == ["kernels", "torch"]
    fresh = model_of(kind, algo).policy.state_dict()
    for (name, ours), theirs in zip(models[0].policy.named_parameters(), models[1].policy.parameters(), strict=True):
        assert (ours - theirs).abs().mean() <= 0.1 * (theirs - fresh[name]).abs().mean(), name


@pytest.mark.parametrize("algo", ["ppo", "predictive"])
@pytest.mark.parametrize("kind", ["cells", "queue", "hybrid"])
def test_a_checkpoint_and_every_export_act_as_the_model_does(kind, algo, tmp_path):
    """An export is compared with torch before it is written."""
    model, env = model_of(kind, algo).learn(128), Noise(*KINDS[kind])
    model.save(tmp_path / "model.zip")
    for target, suffix in {
        "onnx": "onnx",
        "godot": "onnx",
        "unity": "onnx",
        "python": "py",
        "c": "h",
        "gdscript": "gd",
    }.items():
        model.export(tmp_path / f"{target}.{suffix}", target)
    agents = [model.agent(), *(recall_rl.Agent.load(tmp_path / name) for name in ("model.zip", "onnx.onnx"))]
    env.reset(seed=0)
    for _ in range(10):
        obs, masks = env.observation_space.sample(), env.action_masks()
        first, *others = (spaces.flatten(env.action_space, agent.act(obs, masks)) for agent in agents)
        np.testing.assert_allclose(others, [first] * 2, atol=1e-4)


@pytest.mark.parametrize(
    ("observations", "actions", "expected"),
    [
        (box(4), spaces.Discrete(4), None),
        (box(3), spaces.Discrete(8), None),
        (box(3), spaces.MultiDiscrete([3, 3]), None),
        (spaces.Dict(action_mask=box(7), state=box(2)), spaces.Discrete(7), None),
        (box(3), spaces.Discrete(20_000), None),
        (spaces.Box(0, 255, (40, 40, 3), np.uint8), spaces.Discrete(18), None),
        (box(3), box(12), None),
        (box(3), spaces.Discrete(9), (9, (), [])),
        (box(6, 7, 2), spaces.Discrete(7), (7, (), [(7, 12)])),
        (box(2, 3, 3), spaces.Discrete(9), (9, (3, 3), [(9, 2)])),
        (box(3, 3), spaces.MultiDiscrete([3, 3]), (9, (3, 3), [(9, 1)])),
        (spaces.Discrete(2), spaces.MultiDiscrete([8, 6]), (48, (8, 6), [])),
        (box(12, 3), spaces.MultiDiscrete([12, 4]), (12, (), [(12, 3)])),
        (spaces.Dict(jobs=box(12, 3), misc=box(3, 4)), spaces.Discrete(12), (12, (), [(12, 3), (12, 1)])),
        (spaces.Discrete(12), spaces.Discrete(12), (12, (), [(12, 1)])),
        (spaces.MultiDiscrete([5] * 10), spaces.Discrete(11), (11, (), [(10, 5)])),
        (spaces.Tuple([box(2)] * 6), spaces.Discrete(6), (6, (), [(6, 2)])),
    ],
)
def test_what_is_matched(observations, actions, expected):
    match = matched(observations, actions)
    assert (match and (match.size, match.grid, [part.table.shape for part in match.parts])) == expected


def test_entries_line_up_in_the_order_of_their_numbers():
    names = [f"job{number}" for number in range(12)]
    assert matched(spaces.Dict({name: box(2) for name in names}), spaces.Discrete(12)).parts[0].keys == tuple(names)


def test_a_match_can_be_stated_or_turned_off():
    observations, actions = spaces.Dict(jobs=box(4, 4)), spaces.Discrete(4)
    assert matched(observations, actions, {"jobs": 1}).parts[0].table[0].tolist() == [0, 4, 8, 12]
    assert matched(box(3), spaces.Discrete(30), False) is None
    for stated, message in ({"job": 0}, "Did you mean 'jobs'"), ({"jobs": 2}, "does not fit"), ("yes", "slots must be"):
        with pytest.raises(ValueError, match=message):
            matched(observations, actions, stated)


def test_make_says_what_it_matched(capsys):
    model_of("queue", verbose=1)
    assert "7 choices. Each sees its part of the observation['jobs'] along axis 0" in capsys.readouterr().out


def test_rows_share_their_units():
    encoder = model_of("queue").learn(128).policy.features_extractor
    units = encoder.standardizer.units[:, encoder.columns_of(["jobs"])].reshape(3, 6, 3)
    torch.testing.assert_close(units, units[:, :1].expand_as(units))
    assert (units[2, 0, 0] != units[2, 0, 1:]).all()


def test_sb3s_interface_scores_cells_jointly():
    policy = model_of("cells").policy
    pair = (torch.zeros(policy.lstm_hidden_state_shape),) * 2
    distribution, _ = policy.get_distribution(torch.zeros(1), pair, torch.ones(1))
    chances = torch.stack([distribution.log_prob(torch.tensor([cell])).exp() for cell in np.ndindex(4, 5)])
    assert chances.sum().item() == pytest.approx(1)
    assert distribution.entropy().item() == pytest.approx(-(chances * chances.log()).sum().item(), rel=1e-5)


class NoRepeats(gym.Env):
    """Each cell pays once, and nothing shows which have. Random play scores 0.65."""

    observation_space, action_space = spaces.Discrete(1), spaces.MultiDiscrete([5, 5])

    def reset(self, *, seed=None, options=None):
        self.cells = []
        return 0, {}

    def step(self, action):
        self.cells.append(tuple(action))
        return 0, (self.cells.count(self.cells[-1]) == 1) / 25, len(self.cells) == 25, False, {}


@pytest.mark.parametrize(
    ("algo", "steps", "settings"), [("ppo", 5_000, {}), ("predictive", 1_200, {"learning_starts": 100})]
)
@pytest.mark.parametrize("slots", [True, False])
def test_only_slots_learn_at_once_not_to_choose_a_cell_twice(algo, steps, settings, slots):
    model = recall_rl.make(NoRepeats, algo, seed=0, slots=slots, memory_size=16, **settings).learn(steps)
    assert (recall_rl.evaluate(model, NoRepeats(), 10, deterministic=False, warn=False)[0] > 0.85) == slots


def test_a_match_by_chance_hides_no_small_value():
    encoder = recall_rl.make(Noise(box(8), spaces.Discrete(9))).policy.features_extractor
    rows = np.float32(np.random.default_rng(0).normal(size=(500, 8)) * np.logspace(-3, 4, 8) + np.arange(8))
    encoder.observe(rows)
    assert (encoder.flat_features(rows).std(axis=0) > 0.15).all()


@pytest.mark.parametrize("algo", ["ppo", "predictive"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((box(3), spaces.Discrete(8)), (box(3), spaces.Discrete(9))),
        ((box(3), spaces.Discrete(9)), (box(3), spaces.Discrete(8))),
        ((box(7), spaces.Discrete(9)), (box(8), spaces.Discrete(9))),
        ((box(10, 3), spaces.Discrete(10)), (box(12, 3), spaces.Discrete(12))),
        ((box(3), spaces.MultiDiscrete([4, 5])), (box(3), spaces.MultiDiscrete([7, 6]))),
    ],
)
def test_an_older_agent_carries_over_to_other_sizes(before, after, algo, tmp_path):
    (old := recall_rl.make(Noise(*before), algo, seed=0, memory_size=16)).save(tmp_path / "old.zip")
    new = recall_rl.make(Noise(*after), seed=1, init_path=tmp_path / "old.zip").learn(8 * (algo != "ppo"))
    had, has = (dict(model.policy.named_parameters()) for model in (old, new))
    assert all(torch.equal(had[name], has[name]) for name in had if name.endswith(("hidden.weight", "weight_hh_l0")))


def test_the_manuals_example_learns_and_says_what_the_page_does(capsys):
    ((_, _, text),), names = blocks("how-to/slots.md"), {}
    exec(text.replace("verbose=1", "verbose=1, seed=0"), names)
    assert "Slots: one for each of 12 choices" in capsys.readouterr().out
    assert recall_rl.evaluate(names["model"], names["Queue"](), 100, warn=False)[0] > 0.85  # chance is 0.5


@pytest.mark.parametrize("algo", ["ppo", "predictive"])
@pytest.mark.parametrize("game", ["SelfPlay", "Team"])
def test_games_have_slots_too(game, algo):
    pettingzoo = pytest.importorskip("pettingzoo")
    kind, name, options = (
        ("aec", "tictactoe_v3", {}) if game == "SelfPlay" else ("parallel", "rps_v2", {"num_actions": 9})
    )
    env = getattr(recall_rl, game)(lambda: pettingzoo.make(kind, f"classic/{name}", **options))
    model = recall_rl.make(env, algo, seed=0, memory_size=16, **{"learning_starts": 32} if algo == "predictive" else {})
    (slots,) = (module for module in model.policy.modules() if isinstance(module, Slotted))
    before = slots.mix.weight.clone()
    assert model.learn(128).compute_path().name == "kernels"
    assert not torch.equal(slots.mix.weight, before)
