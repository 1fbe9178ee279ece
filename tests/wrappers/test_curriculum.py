import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.vec_env import DummyVecEnv

import recall_rl
from benchmarks.team_games import TIGHTROPE_LESSONS, Passwords, Tightrope
from recall_rl import Curriculum, SelfPlay, Team
from recall_rl.wrappers.curriculum.lessons import read_parameters
from recall_rl.wrappers.curriculum.wrapper import Course


def drawn(sampler, count=600):
    env = Curriculum(Tightrope(), {"length": sampler})
    env.seed(0)
    return np.array([(env.reset(), env.get_attr("left")[0])[1] for _ in range(count)])


def test_each_reset_sees_a_new_draw():
    values = drawn({"uniform": [[0, 1], [7, 10]]})
    assert ((values <= 1) | ((values >= 7) & (values <= 10))).all()
    assert (values <= 1).mean() == pytest.approx(0.25, abs=0.06)  # by width, as in Unity
    assert (values == drawn({"uniform": [[0, 1], [7, 10]]})).all()
    values = drawn({"gaussian": [5, 2]})
    assert (values.mean(), values.std()) == pytest.approx((5, 2), abs=0.3)
    assert set(drawn({"choice": [3, 4]}, 30)) == {3, 4}


@pytest.mark.parametrize(
    "build",
    [
        lambda: gym.vector.SyncVectorEnv([Tightrope] * 2),
        lambda: Team(Passwords, 1),
        lambda: SelfPlay(Passwords, 2),
    ],
)
def test_parameters_reach_every_kind_of_env(build):
    env = Curriculum(build(), {"length": 3})
    env.reset()
    assert env.get_attr("length") == [3, 3]


def test_lessons_end_as_in_ml_agents():
    first = {"value": 1, "reward": 0.8, "episodes": 2, "smoothing": True}
    other = {"value": 1, "progress": 0.5, "episodes": 4}
    course = Course(read_parameters({"a": {"lessons": [first, {"value": 2}]}, "b": {"lessons": [other, {"value": 2}]}}))
    course.returns.append(1)
    assert not course.advance(0.9)  # too few episodes
    course.returns.extend([0, 0, 1, 1, 1, 1])  # the window is the largest that any lesson names
    assert not course.advance(0.5)  # smoothed, the reward is 0.75, and the progress is not above its threshold
    assert course.advance(0.5)
    assert not course.advance(0.9)  # the episodes start again for all
    course.returns.extend([0] * 4)
    assert course.advance(0.9)
    assert course.numbers == {"a": 1, "b": 1}


@pytest.mark.parametrize("build", [lambda: gym.make("CartPole-v1"), lambda: Team(Passwords, 1)])
def test_a_lesson_may_end_on_progress_and_cut_the_running_episodes(build):
    lessons = [{"value": 50, "progress": 0.5, "reset": True}, {"value": 40}]
    env, cuts = Curriculum(build(), {"length": {"lessons": lessons}}), []
    model = recall_rl.RecurrentPPO("MemoryPolicy", env, n_steps=20, batch_size=20, n_epochs=1, seed=1)
    model.learn(20 * env.num_envs, lambda names, _: cuts.append(names["transition"].truncated.all()) or True)
    assert np.flatnonzero(cuts).tolist() == [11 if env.num_envs == 1 else 12]
    assert env.get_attr("length")[0] == 40


def test_a_curriculum_solves_what_the_same_steps_without_one_do_not_and_survives_a_resume(tmp_path):
    model = recall_rl.make(Tightrope, seed=0, env_parameters=TIGHTROPE_LESSONS).learn(20_000)
    assert recall_rl.evaluate(model, Tightrope(), 20)[0] > 0.9
    assert recall_rl.evaluate(recall_rl.make(Tightrope, seed=0).learn(20_000), Tightrope(), 20)[0] < 0.1
    model.save(tmp_path / "model.zip")
    env = Curriculum(Tightrope(), TIGHTROPE_LESSONS)
    recall_rl.load(tmp_path / "model.zip", env).learn(1, lambda *_: False, reset_num_timesteps=False)
    assert (env.lessons, env.get_attr("length")) == ({"length": 2}, [20])


def test_going_on_without_the_curriculum_warns(tmp_path):
    model = recall_rl.make(Tightrope, n_envs=1, n_steps=16, memory_size=8, env_parameters=TIGHTROPE_LESSONS)
    model.learn(16).save(tmp_path / "model.zip")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*env_parameters")
        bare = recall_rl.load(tmp_path / "model.zip", Tightrope())  # it may only be meant to play
        with pytest.raises(UserWarning, match=r"Curriculum\(env, env_parameters\)"):
            bare.learn(16, reset_num_timesteps=False)
        bare.set_env(Curriculum(Tightrope(), TIGHTROPE_LESSONS))
        bare.learn(16, reset_num_timesteps=False)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"lenght": 3}, "Did you mean 'length'"),
        ({"step": 3}, "public attribute of Tightrope"),
        ({"length": [1, 2]}, "env_parameters.length must be a finite number"),
        ({"length": {"uniform": [2, 1]}}, "the low end 2 lies above"),
        ({"length": {"gaussian": [2, -1]}}, r"must be gaussian with \[mean, deviation\]"),
        ({"length": {"choice": []}}, "must be a choice from a list"),
        ({"length": float("nan")}, "must be a finite number"),
        ({"length": {"normal": [2, 1]}}, "Unknown distribution 'normal'"),
        ({"length": {"lessons": [{"value": 1}, {"value": 2}]}}, r"lessons\[0\] needs either reward or progress"),
        (
            {"length": {"lessons": [{"value": 1, "progress": 50}, {"value": 2}]}},
            "progress must be less",
        ),
        ({"length": {"lessons": [{"value": 1, "reward": 1}]}}, "last lesson"),
    ],
)
def test_mistakes_are_named(parameters, message):
    with pytest.raises(ValueError, match=message):
        Curriculum(Tightrope(), parameters)


def test_a_second_curriculum_is_refused():
    with pytest.raises(ValueError, match="has a Curriculum already"):
        Curriculum(Curriculum(Tightrope(), {"length": 2}), {"length": 3})


class Hall(gym.Env):
    observation_space, action_space, length = gym.spaces.Discrete(2), gym.spaces.Discrete(2), 5

    def reset(self, *, seed=None, options=None):
        self.left = self.length
        return 0, {}

    def step(self, action):
        self.left -= 1
        return 0, 0.0, not self.left, False, {}


def test_training_starts_at_the_first_lesson(tmp_path):
    parameters = {"length": {"lessons": [{"value": 3, "reward": 1.0}, {"value": 40}]}}
    options = {"env_parameters": parameters, "n_envs": 2, "memory_size": 8}
    for model in recall_rl.make(Hall, **options).learn(1), recall_rl.train(Hall, steps=1, out=tmp_path, **options):
        assert {episode["l"] for episode in model.ep_info_buffer} == {3}


def test_a_lesson_ends_on_reward_without_a_monitor():
    env = DummyVecEnv([Tightrope] * 2)
    lessons = {"length": {"lessons": [{"value": 2, "reward": -1, "episodes": 3}, {"value": 7}]}}
    recall_rl.make(env, env_parameters=lessons, n_steps=16, batch_size=32, memory_size=8).learn(32)
    assert env.get_attr("length") == [7, 7]


class Saved(Tightrope):
    """Its state leaves out the parameter `pay`."""

    pay = 1.0

    def step(self, action):
        self.left -= 1
        return int(self.np_random.integers(4)), self.pay * action, self.left <= 0, False, {}

    def state_dict(self):
        return {"left": self.left, "generator": self.np_random.bit_generator.state}

    def load_state_dict(self, state):
        self.left, self.np_random.bit_generator.state = state["left"], state["generator"]


def test_a_curriculum_resumes_exactly(tmp_path):
    lessons = {"lessons": [{"value": 3, "reward": 0, "episodes": 8}, {"value": 5}]}
    envs = [Curriculum(Saved(), {"pay": {"uniform": [0, 9]}, "length": lessons}) for _ in range(2)]
    whole = recall_rl.make(envs[0], seed=0, n_steps=16, batch_size=16, memory_size=8).learn(16)
    whole.save(tmp_path / "model.zip")
    whole.learn(32, reset_num_timesteps=False)
    resumed = recall_rl.load(tmp_path / "model.zip", envs[1]).learn(32, reset_num_timesteps=False)
    assert envs[1].lessons["length"] == 1
    assert all(map(torch.equal, whole.policy.parameters(), resumed.policy.parameters()))
