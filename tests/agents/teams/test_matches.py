from functools import partial

import numpy as np
import pettingzoo
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.self_play_games import Chests
from recall_rl import Agent, SelfPlay, play
from recall_rl.agents.teams import matches
from tests.tasks import ACTION_SPACES
from tests.wrappers.self_play.games import InTurn, Together, both_algorithms, both_kinds, ppo

A_WINS = [{}, {}, {}, {"a": 1, "b": -1}]


@both_kinds
def test_a_pair_changes_sides_and_a_dict_does_not(kind):
    game = partial(kind, pay=A_WINS, masks="info")
    assert play(game, [None, None], 41) == (21, 0, 20)
    assert play(game, {"b": None, "a": None}, 41) == (0, 0, 41)
    assert play(partial(game, sizes={"a": 3}), [None, None], 5).wins == 5


def test_draws_and_truncated_games():
    assert play(Together, [None, None], 7) == (0, 7, 0)
    with pytest.warns(UserWarning, match="Every game was truncated"):
        assert play(partial(Together, pay=A_WINS, truncates=True), [None, None], 7) == (0, 0, 0)
    assert play(partial(Together, pay=A_WINS[::-1]), {"a": None, "b": None}, 7, result="return") == (7, 0, 0)


def test_a_game_that_may_never_end_is_pointed_out_once(monkeypatch, recwarn):
    monkeypatch.setattr(matches, "LONG_GAME", 4)
    play(Together, [None, None], 40)
    assert not recwarn
    assert play(partial(Together, pay=[{}] * 6), [None, None], 40) == (0, 40, 0)
    assert ["lasted over 4 steps" in str(warning.message) for warning in recwarn] == [True]


@both_kinds
@pytest.mark.parametrize("name", ["box", "scalar box", "multidiscrete", "hybrid nested"])
def test_a_functions_action_reaches_the_game_as_it_is(kind, name):
    game, action = kind(actions=ACTION_SPACES[name]), ACTION_SPACES[name].sample()
    play(lambda: game, {"a": lambda observation, mask: action, "b": None}, 1)
    assert {made is action for agent, _, made in game.history[0] if agent == "a"} == {True}


def test_a_stock_model_plays_with_its_normalisation():
    env = VecNormalize(SelfPlay(Together, 1))
    env.obs_rms.mean += 4.5
    model, game = PPO("MlpPolicy", env, n_steps=64, seed=0, device="cpu"), Together(pay=[{}] * 20)
    play(lambda: game, {"a": model, "b": None}, 1, seed=0)
    views, actions = map(np.array, zip(*[move[1:] for move in game.history[0] if move[0] == "a"], strict=True))
    normalized, raw = (model.predict(obs, deterministic=True)[0].tolist() for obs in (env.normalize_obs(views), views))
    assert actions.tolist() == normalized != raw


def test_scripted_players_in_tic_tac_toe():
    def game():
        return pettingzoo.make("aec", "classic/tictactoe_v3")

    def first_free(observation, mask):
        return mask.argmax()

    def first_cell(observation, mask):
        return 0

    assert play(game, [first_free, first_free], 4) == (2, 0, 2)  # the opener completes a diagonal
    assert play(game, [first_free, first_cell], 4) == (4, 0, 0)  # an illegal move loses


@both_algorithms
def test_a_model_its_agent_and_its_checkpoint_play_alike(build, tmp_path):
    model, rival = build(SelfPlay(Chests, 2)).learn(64), ppo(SelfPlay(Chests, 2), seed=1)
    model.save(tmp_path / "run.zip")
    scores = {play(Chests, [one, rival], 100, seed=0) for one in (model, model.agent(), tmp_path / "run.zip")}
    assert len(scores) == 1
    assert sum(scores.pop()) == 100


def test_a_seed_repeats_the_match_of_an_exported_model(tmp_path):
    pytest.importorskip("onnxruntime")
    ppo(SelfPlay(Chests, 2)).learn(1).export(path := tmp_path / "actor.onnx")
    assert len({play(Chests, [path, None], 100, deterministic=False, seed=0) for _ in range(3)}) == 1


def test_each_game_starts_with_a_fresh_memory_for_each_seat(monkeypatch):
    blank, act = [], Agent.act

    def watch(self, *arguments):
        blank.extend(~self._state.any(axis=1))
        return act(self, *arguments)

    agent = ppo(SelfPlay(InTurn, 1)).agent()
    monkeypatch.setattr(Agent, "act", watch)
    play(InTurn, [agent, agent], 20)
    assert (len(blank), sum(blank)) == (80, 40)


def test_a_seed_repeats_a_match_which_disturbs_nothing():
    agent, games = ppo(SelfPlay(Chests, 1)).agent(), []
    agent.act(Chests.OBSERVATIONS.sample(), np.ones(6))
    memory, generator = agent._state.copy(), torch.get_rng_state()
    first, again, other = (play(Chests, [agent, None], 200, deterministic=False, seed=seed) for seed in (0, 0, 1))
    assert first == again != other
    np.testing.assert_array_equal(agent._state, memory)
    assert torch.equal(torch.get_rng_state(), generator)
    play(lambda: games.append(Together()) or games[-1], [None, None], 2)
    assert [game.is_closed for game in games] == [True, True]


@pytest.mark.parametrize(
    ("agents", "options", "error", "message"),
    [
        ([None], {}, ValueError, "must be a pair"),
        ("ab", {}, ValueError, "must be a pair"),
        ([None, 3], {}, TypeError, "Expected an Agent"),
        ({"a": None, "c": None}, {}, ValueError, "Unknown team 'c'"),
        ({"a": None, 0: None}, {}, ValueError, "Both agents are for team 'a'"),
        ([None, None], {"games": 0}, ValueError, "games must be"),
    ],
)
def test_bad_arguments_are_refused(agents, options, error, message):
    with pytest.raises(error, match=message):
        play(Together, agents, **options)


def test_an_agent_for_another_game_and_a_game_for_three_are_refused():
    with pytest.raises(ValueError, match="does not fit.*Discrete\\(6\\)"):
        play(Together, [ppo(SelfPlay(Chests, 1)), None])
    with pytest.raises(ValueError, match="exactly two teams"):
        play(partial(Together, agents="abc"), [None, None])
