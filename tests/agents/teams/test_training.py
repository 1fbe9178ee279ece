from functools import partial
from itertools import groupby

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.utils import LinearSchedule

import recall_rl
from recall_rl import SelfPlay, play, train_teams
from tests.wrappers.self_play.games import InTurn, Together, ppo, sac, weights

UNEVEN = partial(InTurn, pay=[{}, {}, {}, {"a": 1, "b": -1}], sizes={"a": 3}, masks="info")


def env_for(team, game=UNEVEN, **settings):
    return SelfPlay(game, 2, team, **{"save_steps": 40} | settings)


def turns(models, total_timesteps, team_change=None):
    """Train, and return each turn's team and steps."""
    steps = []
    callbacks = [lambda *_, name=model.env._team.name: steps.append(name) or True for model in models]
    train_teams(models, total_timesteps, team_change, callbacks=callbacks)
    return [(name, 2 * len(list(group))) for name, group in groupby(steps)]


def test_teams_take_turns_with_any_algorithms():
    models = [ppo(env_for("b")), sac(env_for("a"))]
    assert turns(models, 160, 64) == [("b", 64), ("a", 64)] * 2 + [("b", 32), ("a", 32)]
    losing, winning = (model.env for model in models)
    assert losing.elo < 1200 < winning.elo
    assert [len(env._league.pool.snapshots) for env in (losing, winning)] == [4, 4]


def test_a_turn_is_five_saves_by_default():
    assert turns([ppo(env_for(team, save_steps=10)) for team in "ab"], 96) == [
        ("a", 64),
        ("b", 64),
        ("a", 32),
        ("b", 32),
    ]


def test_a_turn_begins_with_a_swap_to_the_other_teams_model_and_moves_its_rating():
    first, second = models = [ppo(env_for(team, play_against_latest_model_ratio=1)) for team in "ab"]
    train_teams(models, 64, 32)
    opponent = second.env._matches[0].opponent.snapshot
    np.testing.assert_array_equal(
        np.concatenate([w.numpy().ravel() for w in opponent.weights.values()]), weights(first)
    )
    assert first.env.elo + second.env.elo == pytest.approx(2400)
    assert first.env.elo > 1225  # 64 wins, half of them in the other team's turns


def test_a_schedule_spans_all_turns():
    rates = []
    models = [ppo(env_for(team), learning_rate=LinearSchedule(0.04, 0, 1)) for team in "ab"]
    train_teams(
        models,
        128,
        32,
        callbacks=[None, lambda *_: rates.append(models[0].policy.optimizer.param_groups[0]["lr"]) or True],
    )
    assert rates[::16] == pytest.approx([0.03, 0.02, 0.01, 0])


@pytest.mark.parametrize("last_step", [20, 32])
def test_a_callback_stops_both(last_step):
    models = [ppo(env_for(team)) for team in "ab"]
    train_teams(models, 128, 32, callbacks=[None, lambda *_: models[1].num_timesteps < last_step])
    assert [model.num_timesteps for model in models] == [32, last_step]


def test_callbacks_can_be_by_team_and_steps_can_be_floats():
    models, seen = {team: ppo(env_for(team)) for team in "ba"}, []
    train_teams(models, 64.0, 32.0, callbacks={"a": lambda *_: seen.append(models["b"].num_timesteps) or True})
    assert seen == [32] * 16 + [64] * 16
    with pytest.raises(ValueError, match="Unknown team 'c'"):
        train_teams(models, 1, callbacks={"c": None})


def test_an_update_at_the_end_of_a_turn_is_logged_in_the_next(capsys):
    models = [ppo(env_for("a"), verbose=1), ppo(env_for("b"))]
    train_teams(models, 96, 32)
    assert capsys.readouterr().out.count("n_updates") == 2  # as in one `learn` of three rollouts
    logger = models[0].logger
    assert models[0].learn(0).logger is not logger


def test_the_learning_team_survives_a_resume(tmp_path):
    models = [ppo(env_for(team)) for team in "ab"]
    train_teams(models, 1000, 96, callbacks=[None, lambda *_: models[1].num_timesteps < 64])
    for team, model in zip("ab", models, strict=True):
        model.save(tmp_path / f"{team}.zip")
    loaded = [recall_rl.load(tmp_path / f"{team}.zip", env=env_for(team)) for team in "ab"]
    assert [model.env.elo for model in loaded] == [model.env.elo for model in models]
    assert turns(loaded, 96, 96) == [("b", 32), ("a", 96), ("b", 64)]


def test_a_teams_checkpoint_does_not_silently_play_itself(tmp_path):
    models = [ppo(env_for(team, Together)) for team in "ab"]
    train_teams(models, 32)
    models[0].save(tmp_path / "a.zip")
    with pytest.raises(ValueError, match="needs the other team's model"):
        recall_rl.load(tmp_path / "a.zip", env=env_for("a", Together)).learn(1)


def test_a_teams_checkpoint_warns_in_the_other_seat_and_may_take_both(tmp_path):
    models = [ppo(env_for(team, Together, play_against_latest_model_ratio=1)) for team in "ab"]
    train_teams(models, 32)
    models[1].save(path := tmp_path / "b.zip")
    with pytest.warns(UserWarning, match="learnt to play for team 'b', but its new env has team='a'"):
        recall_rl.load(path, env=env_for("a", Together))
    alone = recall_rl.load(path, env=env_for(None, Together, play_against_latest_model_ratio=1)).learn(0)
    opponent = alone.env._matches[0].opponent.snapshot
    np.testing.assert_array_equal(
        np.concatenate([w.numpy().ravel() for w in opponent.weights.values()]), weights(models[1])
    )


def test_a_new_model_on_a_teams_env_does_not_inherit_its_rival():
    game = partial(UNEVEN, sizes=None)
    first, second = models = [ppo(env_for(team, game, play_against_latest_model_ratio=1)) for team in "ab"]
    train_teams(models, 32)
    elo = second.env.elo
    assert ppo(first.env).learn(32).env.elo > 1200
    assert second.env.elo == elo
    train_teams(models := [ppo(env_for(team)) for team in "ab"], 0)
    with pytest.raises(ValueError, match="needs the other team's model"):
        ppo(models[0].env).learn(1)


class Signal(Together):
    """One round. Each team sees a number, in spaces of its own, and scores by telling whether it is high."""

    def action_space(self, agent):
        return spaces.Discrete(2 if agent == "a" else 3)

    def step(self, actions):
        self.pay = [{agent: float(action == (self.views[agent][0] > 4.5)) for agent, action in actions.items()}]
        return super().step(actions)


def test_both_teams_of_an_asymmetric_game_learn():
    game = partial(Signal, sizes={"a": 1})
    models = {team: recall_rl.make(SelfPlay(game, 8, team), seed=0, memory_size=16, n_steps=16) for team in "ab"}

    def losses():
        rivals = {"a": "b", "b": "a"}
        return [
            play(game, {team: models[team], rivals[team]: None}, 300, deterministic=False, seed=0)[2] for team in "ab"
        ]

    assert min(losses()) > 30
    train_teams(models, 2_000, 400)
    assert max(losses()) < 20


def test_misuse_is_refused():
    a, b = (ppo(env_for(team)) for team in "ab")
    for arguments, message in [
        (([a], 1), "two of Recall's models"),
        (([a, b, b], 1), "two of Recall's models"),
        (([a, a], 1), "Both models play for team 'a'"),
        (({"b": a, "a": b}, 1), "under 'b' has an env for team 'a'"),
        (([a, ppo(env_for(None, Together))], 1), "with team= set"),
        (([a, ppo("Simple1D-v0")], 1), "must be a SelfPlay"),
        (([a, ppo(env_for("b", Together))], 1), "different games"),
        (([a, b], 1, 0), "team_change"),
        (([a, b], -1), "total_timesteps"),
    ]:
        with pytest.raises(ValueError, match=message):
            train_teams(*arguments)
    with pytest.raises(ValueError, match="callbacks must be a pair"):
        train_teams([a, b], 1, callbacks=[None])
