"""The opponents, their ratings, and both across a checkpoint."""

import csv
import random
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecNormalize

import recall_rl
from recall_rl import Agent, SelfPlay
from recall_rl.agents.acting.kernel_runner import KernelRunner
from recall_rl.wrappers.games.self_play import league as league_module
from tests.wrappers.self_play.games import (
    InTurn,
    Together,
    attached,
    both_algorithms,
    both_kinds,
    idle,
    ppo,
    resumable,
    weights,
)

A_WINS = [{}, {}, {}, {"a": 1, "b": -1}]


def memory_after(agent, views):
    agent.reset()
    for view in views:
        agent.act(view, np.ones(4))
    return agent._state[0].copy()


def pool_of(model):
    """Each snapshot's rating, and what it makes of some observations."""
    pool = model.env.unwrapped._league.pool
    return [(one.rating, memory_after(pool.agent_of(one), np.eye(2)).tolist()) for one in pool.snapshots]


@both_kinds
@both_algorithms
def test_an_opponent_is_frozen_with_its_own_memory_and_normalisation(kind, build):
    env = SelfPlay(partial(kind, pay=[{"a": 1}] * 14), 3, "a", swap_steps=10**6, play_against_latest_model_ratio=1)
    normalized = VecNormalize(env)
    normalized.obs_rms.mean += 3
    model = build(normalized)
    frozen = model.agent()
    model.learn(96)
    for table in env._tables:
        assert len(table.game.history) > 2
        views = [view for agent, view, _ in table.game.history[-1] if agent == "b"]
        np.testing.assert_allclose(table.memories["b"], memory_after(frozen, views), atol=1e-5)
        assert not np.allclose(table.memories["b"], memory_after(model.agent(), views), atol=1e-3)


def test_opponents_act_in_one_batch_on_kernels_and_are_never_trained_on(monkeypatch):
    batches, act = [], KernelRunner.act
    monkeypatch.setattr(KernelRunner, "act", lambda self, obs, *rest: batches.append(len(obs)) or act(self, obs, *rest))
    env = SelfPlay(Together, 5, "a")
    model = ppo(env).learn(80)
    assert batches == [5] * 16
    own = [view for game in env.get_attr("history", 2)[0] for agent, view, _ in game if agent == "a"]
    np.testing.assert_array_equal(model.rollout_buffer.observations[:, 2], own)


def test_a_swap_waits_for_the_end_of_the_episode(monkeypatch):
    agents, act = [], Agent.act
    monkeypatch.setattr(Agent, "act", lambda self, *arguments: agents.append(self) or act(self, *arguments))
    env = SelfPlay(Together, 1, swap_steps=5, play_against_latest_model_ratio=1)
    attached(env)
    idle(env, 20)  # swaps fall due in steps 6, 12 and 18, and games start after steps 4, 8, 12 and 16
    assert list(Counter(agents).values()) == [8, 8, 4]
    assert agents == sorted(agents, key=agents.index)


def test_swaps_count_the_opponents_steps_and_saves_the_learners():
    game = partial(Together, agents=("cat_0", "mouse_0", "mouse_1"))
    env = SelfPlay(game, 2, "cat", save_steps=10, swap_steps=100, window=3)
    attached(env)
    sizes = [idle(env, 1) and len(env._league.pool.snapshots) for _ in range(18)]
    assert sizes == [1] * 5 + [2] * 6 + [3] * 7
    assert env._league.progress.steps_since_swap == 18 * 4
    assert env._league.pool.snapshots[0].number > 1  # the initial policy has left the window


def test_teammates_follow_the_learner(monkeypatch):
    monkeypatch.setattr(league_module, "TEAMMATE_STEPS", 3)
    env = SelfPlay(partial(Together, agents=("cat_0", "mouse_0", "mouse_1")), 1, "mouse")
    model = ppo(env).learn(32)
    idle(env, 8)
    memories = {seat[:3]: memory_after(one.agent, np.eye(2)).tolist() for seat, one in env._tables[0].players.items()}
    assert memories["mou"] == memory_after(model.agent(), np.eye(2)).tolist() != memories["cat"]


@pytest.mark.parametrize("ratio", [0, 0.25, 1])
def test_opponents_are_the_latest_by_the_ratio_and_otherwise_any_snapshot(ratio):
    league = attached(SelfPlay(Together, 1, play_against_latest_model_ratio=ratio)).env._league
    league.pool.add()
    league.pool.freeze = lambda: "latest"
    drawn = Counter(league.swap() or league.opponent().snapshot for _ in range(2000))
    shares = [drawn[one] / 2000 for one in ("latest", *league.pool.snapshots)]
    assert shares == pytest.approx([ratio, (1 - ratio) / 2, (1 - ratio) / 2], abs=0.04)


@both_algorithms
def test_a_snapshot_leaves_the_random_generators_alone(build):
    def run(save_steps):
        env = SelfPlay(partial(Together, pay=A_WINS), 2, save_steps=save_steps, play_against_latest_model_ratio=1)
        model = build(env).learn(96)
        return len(env._league.pool.snapshots), [
            *weights(model),
            random.random(),
            np.random.rand(),
            torch.rand(()).item(),
        ]

    (many, busy), (one, quiet) = run(3), run(1000)
    assert (many, one) == (10, 1)
    assert busy == quiet


def test_elo_moves_as_in_ml_agents_and_is_logged(tmp_path):
    env = SelfPlay(partial(Together, pay=A_WINS), 1, "a", initial_elo=1000, play_against_latest_model_ratio=0)
    model = ppo(env)
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(16).logger.close()
    ours = theirs = 1000
    for _ in range(4):
        change = 1 - 1 / (1 + 10 ** ((theirs - ours) / 400))
        ours, theirs = ours + change, theirs - change
    assert (env.elo, env._league.pool.snapshots[0].rating) == pytest.approx((ours, theirs), abs=1e-9)
    (row,) = csv.DictReader((tmp_path / "progress.csv").read_text().splitlines())
    assert [float(row[f"self_play/{name}"]) for name in ("elo", "wins", "draws", "losses")] == [env.elo, 4, 0, 0]
    assert env._league.pool.freeze().rating == env.elo


@both_kinds
@pytest.mark.parametrize(
    ("last", "options", "expected"),
    [
        ({"a": 1, "b": -1}, {}, "win"),
        ({"b": 1}, {}, "loss"),
        ({"a": -0.1, "b": -0.1}, {}, "draw"),
        ({"b": 1}, {"result": "return"}, "win"),
        ({"a": 1, "b": -1}, {"truncates": True}, None),
    ],
)
def test_results(kind, last, options, expected):
    game = partial(kind, pay=[{"a": 5}, {}, {}, last], truncates="truncates" in options)
    env = SelfPlay(game, 1, "a", result=options.get("result", "final_reward"))
    attached(env)
    assert idle(env, 4 if kind is Together else 2)[-1][3][0]["game_result"] == expected
    progress = env._league.progress
    assert [progress.wins, progress.draws, progress.losses] == [name == expected for name in ("win", "draw", "loss")]
    assert env.elo == 1200 + {"win": 0.5, "loss": -0.5}.get(expected, 0)


@both_algorithms
def test_the_pool_and_ratings_survive_a_resume_on_any_number_of_envs(build, tmp_path):
    def env(n_envs):
        return SelfPlay(partial(InTurn, pay=A_WINS), n_envs, "a", save_steps=30, swap_steps=25)

    model = build(VecNormalize(env(2))).learn(128)
    model.save(tmp_path / "run.zip")
    recall_rl.load(tmp_path / "run.zip").save(tmp_path / "copy.zip")  # with no env to hold them
    loaded = recall_rl.load(tmp_path / "copy.zip", env=env(3))
    loaded.learn(0, reset_num_timesteps=False)
    assert pool_of(loaded) == pool_of(model)
    assert len({str(memory) for _, memory in pool_of(loaded)}) == 5
    np.testing.assert_array_equal(weights(loaded), weights(model))
    before, after = model.env.unwrapped, loaded.env.unwrapped
    assert (after.elo, after._league.progress) == (before.elo, before._league.progress)
    assert loaded.learn(48, reset_num_timesteps=False).env.unwrapped.elo > before.elo > 1200


@both_kinds
@pytest.mark.parametrize("agents", [("a", "b"), ("a", "b_0", "b_1")])
def test_a_run_resumes_exactly_if_the_games_can(kind, agents, tmp_path):
    def env():
        game = partial(resumable(kind), pay=[{}] * 6 + A_WINS, masks="info", agents=agents)
        return SelfPlay(game, 3, save_steps=20, swap_steps=10, window=2)

    model = ppo(env()).learn(96)
    model.save(tmp_path / "run.zip")
    model.learn(96, reset_num_timesteps=False)
    loaded = recall_rl.load(tmp_path / "run.zip", env=env()).learn(96, reset_num_timesteps=False)
    np.testing.assert_array_equal(weights(loaded), weights(model))
    assert (loaded.env.elo, pool_of(loaded)) == (model.env.elo, pool_of(model))


def test_a_new_model_on_a_used_env_starts_afresh_and_a_loaded_one_does_not(tmp_path):
    env = SelfPlay(partial(Together, pay=A_WINS), 2, "a", save_steps=10)
    ppo(env).learn(32).save(tmp_path / "run.zip")
    trained = env.elo, len(env._league.pool.snapshots)
    attached(env)
    assert (env.elo, len(env._league.pool.snapshots)) == (1200, 1) != trained
    recall_rl.load(tmp_path / "run.zip", env=env).learn(0)
    assert (env.elo, len(env._league.pool.snapshots)) == trained


def test_state_of_a_later_version_is_refused():
    league = SelfPlay(Together, 1)._league
    with pytest.raises(ValueError, match="newer Recall"):
        league.load_state_dict(league.state_dict() | {"version": 2})


@both_algorithms
def test_a_game_that_a_callback_sets_gets_its_opponents_from_the_model(build):
    first, second = (SelfPlay(partial(InTurn, pay=A_WINS), 2, "a") for _ in range(2))

    class Switch(BaseCallback):
        def _on_step(self):
            if self.num_timesteps == 8:
                self.model.set_env(second)
            return True

    build(first).learn(64, Switch())
    assert second._league.pool.snapshots


def test_a_bare_game_is_told_to_use_self_play():
    with pytest.raises(TypeError, match="or SelfPlay"):
        recall_rl.make(InTurn)


def test_a_compiled_policy_gives_an_agent_with_its_memory():
    model = ppo(SelfPlay(partial(InTurn, pay=A_WINS), 2, "a"))
    expected = memory_after(model.agent(), np.eye(2))
    model.policy = torch.compile(model.policy, backend="eager")
    np.testing.assert_array_equal(memory_after(model.agent(), np.eye(2)), expected)
    assert model.learn(32).env.elo > 1200
