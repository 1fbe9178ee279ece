import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

VARIANTS = [
    *[
        (task, {"discrete": d, "visual": v})
        for task in ("Simple1D-v0", "Memory1D-v0")
        for d in (True, False)
        for v in (True, False)
    ],
    ("MemoryCue-v0", {}),
    ("MemoryCue-v0", {"length": 1, "distractors": 3}),
]


def play(env, action):
    """Observations and rewards of an episode in which `action(goal)` is repeated."""
    observations, rewards, done = [env.reset(seed=0)[0]], [], False
    while not done:
        observation, reward, terminated, truncated, _ = env.step(action(env.unwrapped.goal))
        observations.append(observation)
        rewards.append(reward)
        done = terminated or truncated
    return np.array(observations), rewards


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("task", "kwargs"), VARIANTS)
def test_gymnasium_accepts_the_task(task, kwargs):
    check_env(gym.make(task, **kwargs).unwrapped)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("discrete", [True, False])
def test_ten_steps_reach_a_wall(discrete, sign):
    env = gym.make("Simple1D-v0", discrete=discrete)
    observations, rewards = play(env, lambda goal: int(sign * goal > 0) if discrete else np.float32([sign * goal]))
    assert rewards == [-0.001] * 9 + [sign * 1.011]
    assert (observations == env.unwrapped.goal).all()


def test_standing_still_is_truncated():
    assert play(gym.make("Simple1D-v0", discrete=False), lambda _: np.zeros(1))[1] == [-0.001] * 500


@pytest.mark.parametrize(("kwargs", "shown", "steps"), [({}, 3, 5), ({"num_show_steps": 0, "step_size": 0.3}, 1, 4)])
def test_memory1d_hides_the_goal(kwargs, shown, steps):
    env = gym.make("Memory1D-v0", **kwargs)
    observations, rewards = play(env, lambda goal: int(goal > 0))
    assert observations[:, 0].tolist() == [env.unwrapped.goal] * shown + [0] * (steps + 1 - shown)
    assert rewards[-1] == 1.011


def test_the_image_shows_the_goal_until_it_is_hidden():
    env = gym.make("Memory1D-v0", visual=True)
    images, _ = play(env, lambda _: 0)
    assert np.sign(images[0, :, 10:].mean() - images[0, :, :10].mean()) == env.unwrapped.goal
    assert not images[3:].any()


@pytest.mark.parametrize("sign", [1, -1])
def test_only_the_last_answer_to_the_cue_counts(sign):
    env = gym.make("MemoryCue-v0", length=4, distractors=8)
    observations, rewards = play(env, lambda goal: int(sign * goal > 0))
    assert observations[:4, :2].tolist() == [[env.unwrapped.goal, 0], [0, 0], [0, 0], [0, 1]]
    assert set(observations[:, 2:].flat) == {-1, 1}
    assert rewards == [0, 0, 0, sign]


@pytest.mark.parametrize("task", ["Simple1D-v0", "MemoryCue-v0"])
def test_goals_follow_the_seed_and_are_balanced(task):
    env = gym.make(task)
    goals = [env.reset(seed=seed)[0][0] for seed in range(200)]
    assert goals == [env.reset(seed=seed)[0][0] for seed in range(200)]
    assert abs(np.mean(goals)) < 0.2


@pytest.mark.parametrize("task", ["Memory1D-v0", "MemoryCue-v0"])
@pytest.mark.parametrize("mode", ["ansi", "rgb_array"])
def test_rendering_follows_the_agent(task, mode):
    env = gym.make(task, render_mode=mode)
    env.reset(seed=0)
    before = env.render()
    env.step(1)
    assert not np.array_equal(before, env.render())


def test_state_round_trip():
    first, second = (gym.make("MemoryCue-v0", distractors=16).unwrapped for _ in range(2))
    first.reset(seed=3)
    first.step(0)
    second.load_state_dict(first.state_dict())
    for _ in range(4):
        np.testing.assert_equal(first.step(1), second.step(1))


@pytest.mark.parametrize(
    ("task", "name", "value"),
    [
        *[("Simple1D-v0", "step_size", value) for value in (0, -0.1, 1.5, float("nan"), "0.1")],
        ("Simple1D-v0", "discrete", "no"),
        ("Memory1D-v0", "num_show_steps", -1),
        ("MemoryCue-v0", "length", 0),
        ("MemoryCue-v0", "distractors", 1.5),
    ],
)
def test_bad_arguments_are_named(task, name, value):
    with pytest.raises(ValueError, match=name):
        gym.make(task, **{name: value})


@pytest.mark.parametrize(
    ("discrete", "action"),
    [
        (True, 2),
        (True, -1),
        (True, 0.5),
        (True, None),
        (True, np.array([0, 1])),
        (False, [np.nan]),
        (False, [0.1, 0.1]),
    ],
)
def test_a_bad_action_is_refused_and_changes_nothing(discrete, action):
    env = gym.make("Simple1D-v0", discrete=discrete).unwrapped
    env.reset(seed=0)
    before = env.state_dict()
    with pytest.raises(ValueError, match="The action must be"):
        env.step(action)
    assert env.state_dict() == before


def test_stepping_a_finished_episode_is_refused():
    env = gym.make("MemoryCue-v0")
    play(env, lambda _: 0)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)
