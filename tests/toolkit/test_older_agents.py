"""init_path, where the spaces have changed."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import recall_rl
from recall_rl.agents.cores.stack import CORES
from tests.tasks import Anything
from tests.toolkit.cli.commands import succeed
from tests.wrappers.self_play.games import Together

QUICK = {
    "ppo": {"n_envs": 2, "n_steps": 16},
    "sac": {"learning_starts": 16, "batch_size": 16, "train_freq": 8},
    "predictive": {"learning_starts": 32, "batch_size": 16, "updates_per_step": 0.5},
}


def box(*shape):
    return spaces.Box(-1, 1, shape)


OLD = spaces.Dict(b=box(2, 2), c=spaces.Discrete(3), d=box(2)), spaces.Dict(go=spaces.Discrete(3), turn=box(1))
NEW = (
    spaces.Dict(a=box(3), b=box(2, 3), c=spaces.Discrete(4), d=box(2)),
    spaces.Dict(aim=box(2), go=spaces.Discrete(5), turn=box(1)),
)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def older(algo, old=OLD, **settings):
    model = recall_rl.make(lambda: Anything(*old), algo, seed=0, memory_size=12, **QUICK[algo] | settings).learn(64)
    for tensor in model.policy.parameters():  # so that every weight matters
        tensor.data += 0.3 * torch.randn_like(tensor)
    model.save("old.zip")
    return model


def newer(algo, new=NEW, **settings):
    return recall_rl.make(lambda: Anything(*new), init_path="old.zip", seed=1, **QUICK[algo] | settings)


@pytest.mark.parametrize(("algo", "core"), [("sac", "gru"), ("predictive", "dual"), *(("ppo", core) for core in CORES)])
def test_with_more_sensors_and_actions_it_first_plays_as_before(algo, core, capsys):
    first, model = older(algo, core=core), newer(algo)
    assert type(model) is type(first)
    assert "kept 4 of 'b', 3 of 'c', 2 of 'd'; added 2 of 'b', 1 of 'c', 3 of 'a'" in capsys.readouterr().out
    before, now = first.agent(), model.agent()
    NEW[0].seed(0)
    for obs in (NEW[0].sample() for _ in range(12)):
        obs["c"] %= 3
        had, has = before.act({"b": obs["b"][:, :2], "c": obs["c"], "d": obs["d"]}), now.act(obs)
        assert (has["go"], has["turn"]) == (had["go"], pytest.approx(had["turn"], abs=1e-4))
    assert np.mean([now.act(obs, deterministic=False)["go"] >= 3 for _ in range(200)]) < 0.05
    assert model.learn(64).num_timesteps == 64


@pytest.mark.parametrize("algo", ["sac", "predictive"])
def test_the_critics_are_carried_over_too(algo, recwarn):
    first, model = older(algo), newer(algo)
    had, has = (one.learner.networks.critics[0] if algo == "predictive" else one.critic.qf0 for one in (first, model))
    assert any(torch.equal(had[0].weight[:, -1], column) for column in has[0].weight.T)
    assert torch.equal(had[-1].weight, has[-1].weight[:3])
    assert not [one for one in recwarn if "starts fresh" in str(one.message)]


def test_one_sensor_in_the_place_of_another_starts_at_zero(capsys):
    first = older("ppo", (spaces.Dict(a=box(2), b=box(2)), box(1)))
    model = newer("ppo", (spaces.Dict(b=box(2), c=box(2)), box(1)))
    assert "kept 2 of 'b'; added 2 of 'c'; dropped 2 of 'a'" in capsys.readouterr().out
    had, has = (one.policy.memory_actor.layers[0].sees[0].weight for one in (first, model))
    assert torch.equal(has[:, :2], had[:, 2:4])
    assert not has[:, 2:4].any()


def test_a_lone_box_becomes_part_of_a_dict_and_loses_a_choice():
    first = older("ppo", (box(3), spaces.Discrete(3)))
    model = newer("ppo", (spaces.Dict(extra=box(1), old=box(3)), spaces.Discrete(2)))
    obs = np.float32([0.5, -0.2, 0.1])
    masked = first.agent().act(obs, np.array([True, True, False]))
    assert model.agent().act({"old": obs, "extra": obs[:1]}) == masked
    assert torch.equal(model.policy.action_net.weight, first.policy.action_net.weight[:2])


def test_another_team_size():
    def team(names):
        game = Together([dict.fromkeys(names, 0), dict.fromkeys(names, 1)], agents=names)
        game.state = lambda: np.ones(len(names))
        return game

    first = recall_rl.make(recall_rl.Team(lambda: team("ab"), 1), n_steps=16).learn(32)
    first.save("old.zip")
    model = recall_rl.make(recall_rl.Team(lambda: team("abc"), 1), n_steps=16, init_path="old.zip")
    assert model.policy.privileged_size > first.policy.privileged_size
    assert torch.equal(model.policy.action_net.weight, first.policy.action_net.weight)
    model.learn(32)


def test_where_nothing_fits_it_says_what_to_do():
    older("ppo")
    with pytest.raises(recall_rl.CheckpointError, match=r"Nothing of .* observation fits.*earlier names"):
        newer("ppo", (spaces.Dict(x=box(2), y=box(2)), OLD[1]))


def test_other_bounds_and_another_learner_are_named(capsys):
    older("ppo", (box(2), box(1)))
    newer("ppo", (box(2), spaces.Box(-4, 4, (1,))))
    assert "each action keeps its share of the range" in capsys.readouterr().out
    with pytest.raises(recall_rl.CheckpointError, match=r"Cannot start predictive from old\.zip, which holds a ppo"):
        recall_rl.make(lambda: Anything(box(2), box(1)), "predictive", init_path="old.zip")


def test_the_command_takes_the_learner_and_the_network_from_the_file():
    older("sac", (box(2), spaces.Discrete(2)), policy_kwargs={"net_arch": [7], "activation_fn": torch.nn.ELU})
    printed = succeed("train", "CartPole-v1", "--init-from", "old.zip", "--steps", 16, "--out", "a").out
    assert "observation: kept 2; added 2." in printed
    policy = recall_rl.load("a/model.zip").policy
    assert (policy.memory_size, policy.net_arch, policy.activation_fn) == (12, [7], torch.nn.ELU)
