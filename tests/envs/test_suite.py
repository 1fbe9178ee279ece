"""Each task of the suite has the best score that it states, and a control that falls far short of it."""

import collections

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from recall_rl.envs import SUITE

NAMES = [name for names in SUITE.values() for name in names]
each_task = pytest.mark.parametrize("name", NAMES)


def build(name, **options):
    return gym.make(f"recall/{name}-v0", **({"length": 300} if name == "Beacon" else {}) | options).unwrapped


def returns(env, player, steps=12_000):
    """`player` maps the episode's observations so far to an action."""
    env.reset(seed=0)
    env.action_space.seed(0)
    totals = []
    while steps > 0:
        seen, total, done = [env.reset()[0]], 0.0, False
        while not done:
            observation, reward, done, _, _ = env.step(player(seen))
            seen.append(observation)
            total, steps = total + reward, steps - 1
        totals.append(total)
    return np.array(totals)


@pytest.mark.filterwarnings("error")
@each_task
def test_gymnasium_accepts_the_task(name):
    check_env(build(name))


@each_task
def test_the_best_player_has_the_best_score_and_chance_does_not(name):
    env = build(name)
    best = returns(env, lambda _: env.best_action())
    assert best.mean() == pytest.approx(env.best_score, abs=3 * best.std() / len(best) ** 0.5 + 1e-6)
    assert returns(env, lambda _: env.action_space.sample(), 6000).mean() < 0.3 * env.best_score


@each_task
def test_the_best_player_uses_only_what_it_has_seen(name):
    env, choices = build(name, **{"length": 8} if name in ("Beacon", "RuleSwitch", "Tally") else {}), {}

    def player(seen):
        action = env.best_action()
        assert np.array_equal(choices.setdefault(np.array(seen).tobytes(), action), action)
        return action

    returns(env, player, 3000)


@pytest.mark.parametrize("name", ["Parity", "Lookup", "Tally", "Bandit", "RuleSwitch", "Beacon"])
def test_the_present_observation_does_not_give_the_answer_away(name):
    env, votes = build(name), collections.defaultdict(collections.Counter)

    def teacher(seen):
        votes[seen[-1].tobytes()][env.best_action()] += 1
        return env.best_action()

    returns(env, teacher)
    score = returns(env, lambda seen: max(counts := votes[seen[-1].tobytes()], key=counts.get, default=0)).mean()
    assert score < 0.3 * env.best_score


def test_homing_shows_nothing_of_the_way_home():
    env = build("Homing")
    env.reset(seed=0)
    observations = [env.step(np.zeros(2))[0] for _ in range(20)]
    assert np.array_equal(observations[9:], [[0, 0, 1]] * 11)
    assert abs(returns(env, lambda _: np.zeros(2)).mean()) < 0.15


@each_task
def test_a_state_restores_the_episode(name):
    env, other = build(name), build(name)
    env.reset(seed=1)
    env.step(env.best_action())
    other.load_state_dict(env.state_dict())
    while env.running:
        action = env.best_action()
        np.testing.assert_equal(env.step(action), other.step(action))


@each_task
def test_misuse_is_named(name):
    env = build(name)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)
    env.reset(seed=0)
    with pytest.raises(ValueError, match="The action must be"):
        env.step(99)
