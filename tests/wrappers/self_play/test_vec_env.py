"""What the learner sees of a game."""

from functools import partial

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces
from pettingzoo.test import api_test, parallel_api_test
from stable_baselines3.common.vec_env import VecFrameStack

import recall_rl
from benchmarks.self_play_games import Chests, TwoLines
from recall_rl import SelfPlay
from recall_rl.wrappers.games.self_play import vec_env
from tests.tasks import ACTION_SPACES, OBSERVATION_SPACES
from tests.wrappers.self_play.games import InTurn, Together, attached, both_algorithms, both_kinds, idle, ppo

RED_AND_BLUE = ("red_0", "blue_0", "red_1", "blue_1", "blue_2")


def started(kind, n_envs=1, team=None, **game):
    env = SelfPlay(partial(kind, **game), n_envs, team)
    env.reset()
    return env


@pytest.mark.filterwarnings("ignore")
def test_the_games_of_these_tests_keep_to_the_pettingzoo_api():
    api_test(InTurn(pay=[{"a": 1}, {"a": 2, "b": 3}, {}, {}], agents="abc", exits={"b": 2}), 20)
    api_test(Chests(), 20)
    parallel_api_test(Together(exits={"b": 2}), 20)
    parallel_api_test(TwoLines(), 20)


def test_the_learner_plays_both_seats_and_gets_what_arrives_on_the_opponents_turn():
    pay = [{"a": 1, "b": 10}, {"a": 2, "b": 20}, {"a": 4, "b": 40}, {"a": 8, "b": 80}]
    outcomes = idle(started(InTurn, pay=pay), 4)
    seen = [(infos[0]["seat"], rewards[0], dones[0]) for _, rewards, dones, infos in outcomes]
    assert seen == [("a", 3, False), ("a", 12, True), ("b", 70, False), ("b", 80, True)]
    episodes = [infos[0]["episode"] for *_, infos in outcomes[1::2]]
    assert [(episode["r"], episode["l"]) for episode in episodes] == [(15, 2), (150, 2)]


@both_kinds
def test_the_learner_sees_its_own_seats_observations_and_makes_its_moves(kind):
    env = SelfPlay(kind, 2, "b")
    obs, made = env.reset(), []
    for step in range(8):
        made.append((obs[1].tolist(), step % 4))
        obs, *_ = env.step([0, step % 4])
    moves = [move for game in env.get_attr("history", 1)[0] for move in game]
    assert [(view.tolist(), action) for agent, view, action in moves if agent == "b"] == made


@both_kinds
@pytest.mark.parametrize("truncates", [False, True])
def test_an_ending_comes_with_its_last_observation(kind, truncates):
    finals = []

    class Watched(kind):
        def _move(self, actions):
            super()._move(actions)
            finals.append(self.views["a"])

    obs, _, dones, (info,) = idle(started(Watched, team=0, pay=[{}], truncates=truncates), 1)[0]
    assert (dones[0], info["TimeLimit.truncated"]) == (True, truncates)
    assert info["terminal_observation"].tolist() == finals[0].tolist() != obs[0].tolist()


@both_kinds
def test_a_learner_that_is_out_early_waits_for_the_result(kind):
    env = started(kind, team="a", pay=[{"a": 1}, {}, {}, {"b": 2}], exits={"a": 1})
    _, rewards, dones, infos = idle(env, 1)[0]
    assert (rewards[0], dones[0], infos[0]["game_result"]) == (1, True, "loss")


def test_a_game_that_goes_on_for_ever_without_the_learner_is_given_up(monkeypatch):
    monkeypatch.setattr(vec_env, "MOST_IDLE_MOVES", 20)
    _, _, dones, infos = idle(started(Together, team="a", pay=[{}] * 100, exits={"a": 1}), 1)[0]
    assert (dones[0], infos[0]["game_result"], infos[0]["TimeLimit.truncated"]) == (True, None, False)
    with pytest.raises(RuntimeError, match="40 moves with no turn for 'b'"):
        started(InTurn, team="b", pay=[{}])


def test_a_game_that_ends_before_the_learners_turn_is_a_result_but_no_episode():
    env = SelfPlay(partial(InTurn, pay=[{"a": -1, "b": 1}]), 1)
    attached(env)
    assert [(rewards[0], infos[0]["seat"]) for _, rewards, _, infos in idle(env, 3)] == [(-1, "a")] * 3
    assert (env._league.progress.wins, env._league.progress.losses) == (3, 3)


@both_kinds
@both_algorithms
@pytest.mark.parametrize("masks", ["observation", "info"])
def test_masks_apply_to_both_sides(kind, build, masks):
    env = SelfPlay(partial(kind, masks=masks), 3, swap_steps=20, save_steps=20)
    build(env).learn(96)  # the game raises at a forbidden move
    assert {action for game in env.get_attr("history")[0] for *_, action in game} == {0, 1, 2, 3}
    assert np.sum(env.env_method("action_masks"), axis=1).tolist() == [2, 2, 2]
    with pytest.raises(AssertionError, match="forbidden"):
        env.step(env.action_masks().argmin(axis=1))


@both_kinds
@pytest.mark.parametrize("key", ["action_mask", "action_masks"])
@pytest.mark.parametrize("in_parts", [False, True])
def test_opponents_obey_every_form_of_mask_that_the_learner_does(kind, key, in_parts):
    class Renamed(kind):
        def observation_space(self, agent):
            return spaces.Dict({key: spaces.Dict(move=spaces.MultiBinary(4)) if in_parts else spaces.MultiBinary(4)})

        def _deal(self):
            super()._deal()
            self.views = {agent: {key: {"move": mask} if in_parts else mask} for agent, mask in self.allowed.items()}

    env = SelfPlay(partial(Renamed, masks="observation"), 2)
    ppo(env).learn(32)  # the game raises at a forbidden move
    assert env.action_masks().sum(axis=1).tolist() == [2, 2]


@both_kinds
def test_the_learner_takes_every_seat_of_larger_teams_in_turn(kind):
    env = SelfPlay(partial(kind, agents=RED_AND_BLUE, pay=[{}] * 5, masks="info"), 1)
    attached(env)
    seats = [infos[0]["seat"] for _, _, dones, infos in idle(env, 30) if dones[0]]
    assert seats[:6] == ["red_0", "blue_0", "red_1", "blue_1", "red_0", "blue_2"]


@pytest.mark.parametrize(
    "given",
    [{"observations": OBSERVATION_SPACES[name]} for name in ("nested", "small image", "discrete from 5")]
    + [{"actions": ACTION_SPACES[name]} for name in ("box", "scalar box", "multidiscrete", "hybrid nested")],
)
def test_other_spaces(given):
    class Lenient(Together):
        def step(self, actions):  # a VecEnv's batch cannot hold arrays with no axes
            return super().step({k: np.asarray(v) if isinstance(v, np.floating) else v for k, v in actions.items()})

    model = recall_rl.make(SelfPlay(partial(Lenient, **given), 2), memory_size=8, n_steps=32, n_epochs=1).learn(1)
    assert model.env.unwrapped._league.progress.draws == 16


@pytest.mark.parametrize("view", [np.zeros(1), np.zeros(3), "ab"])
def test_an_observation_outside_its_space_is_refused(view):
    env = started(Together, 2, "a")
    env.set_attr("_deal", lambda: env._tables[1].game.views.update(a=view), 1)
    with pytest.raises(ValueError, match="Env 1 returned an observation"):
        idle(env, 1)


def test_without_a_model_the_opponents_are_random_and_nothing_counts():
    model = recall_rl.make(env := SelfPlay(Chests, 2, save_steps=1), memory_size=8)
    returns, lengths = recall_rl.evaluate(model, env, 40, return_episode_rewards=True)
    assert (set(returns), set(lengths)) == ({-1, 0, 1}, {6})
    assert env._league.state_dict() == SelfPlay(Chests)._league.state_dict()


def test_the_games_are_reached_as_in_any_vec_env():
    env = SelfPlay(lambda: pettingzoo.make("aec", "classic/tictactoe_v3", render_mode="rgb_array", screen_height=60), 2)
    env.reset()
    assert env.get_attr("spec")[0].id == "tictactoe_v3"
    assert env.render().shape == (120, 60, 3)
    env.set_attr("note", 3, 1)
    assert (env.get_attr("note", 1), env.has_attr("note")) == ([3], False)
    env = SelfPlay(Together, 2)
    env.close()
    assert env.get_attr("is_closed") == [True, True]


def test_teams_can_be_named():
    env = SelfPlay(partial(Together, agents=("x", "y", "z")), 2, "pair", teams={"lone": ["y"], "pair": ["x", "z"]})
    env.reset()
    assert [info["seat"] for info in env.reset_infos] == ["x", "z"]


@pytest.mark.parametrize(
    ("game", "options", "message"),
    [
        ({"agents": ("p_0", "p_1", "p_2")}, {}, "exactly two teams, but this game has 3"),
        ({"agents": ("red_0", "red_1", "blue_0", "green_0")}, {}, "has 3: .'red', 'blue', 'green'"),
        ({"agents": ("alone",)}, {}, "this game has 1"),
        ({}, {"teams": {"x": ["a"], "y": ["c"]}}, "each of the game's agents once"),
        ({}, {"teams": {"x": ["a", "b"], "y": ["b"]}}, "each of the game's agents once"),
        ({}, {"teams": [["a"], ["b"]]}, "teams must map"),
        ({}, {"team": "c"}, "Unknown team 'c'"),
        ({}, {"team": 2}, "Unknown team 2"),
        ({"sizes": {"a": 3}}, {}, "different spaces.*train_teams"),
        ({"agents": RED_AND_BLUE, "sizes": {"red_1": 3}}, {}, "One policy plays all of team 'red'"),
        ({}, {"result": "returns"}, "Did you mean 'return'"),
        *(({}, {name: 0}, name) for name in ("n_envs", "save_steps", "swap_steps", "window")),
        ({}, {"window": 2.5}, "window"),
        *(({}, {"play_against_latest_model_ratio": ratio}, "ratio must be") for ratio in (-0.1, 1.1, np.nan)),
        *(({}, {"initial_elo": elo}, "initial_elo") for elo in (np.inf, np.nan, "1200")),
    ],
)
def test_bad_games_and_settings_are_refused(game, options, message):
    with pytest.raises(ValueError, match=message):
        SelfPlay(partial(Together, **game), **options)


def test_misuse_is_named():
    game = Together()
    with pytest.raises(TypeError, match="must be a function"):
        SelfPlay(game)
    with pytest.raises(ValueError, match="one game twice"):
        SelfPlay(lambda: game)
    with pytest.raises(TypeError, match="PettingZoo game"):
        SelfPlay(lambda: gym.make("Simple1D-v0"))
    with pytest.raises(RuntimeError, match="call reset"):
        SelfPlay(Together, 1).step([0])
    with pytest.raises(ValueError, match="each of 1 games"):
        started(Together).step([0, 0])
    with pytest.raises(ValueError, match="gave 'b' the reward nan"):
        idle(started(Together, pay=[{"b": np.nan}]), 1)
    with pytest.raises(ValueError, match="inside make_game"):
        attached(VecFrameStack(SelfPlay(Together, 1), 2))
    with pytest.raises(ValueError, match="train_teams instead of calling learn"):
        ppo(SelfPlay(partial(Together, sizes={"a": 3}), 1, "a")).learn(1)


@pytest.mark.parametrize(
    ("method", "change"),
    [
        ("reset", lambda outcome: outcome[0]),
        ("reset", lambda outcome: None),
        ("step", lambda outcome: outcome[:4]),
        ("step", lambda outcome: (*outcome[:2], False, False, {})),
    ],
)
def test_a_parallel_game_with_another_api_is_named(method, change):
    class Other(Together):
        pass

    setattr(Other, method, lambda *given, **named: change(getattr(Together, method)(*given, **named)))
    with pytest.raises(TypeError, match=f"{method}.. must return .observations, .*each a dict by agent"):
        idle(started(Other), 1)
