"""Whatever scores, diagnoses or goes on with a run does so in that run's env, or refuses."""

import functools
import json
import time

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import recall_rl
from recall_rl.diagnosis import examination
from recall_rl.diagnosis.evidence import rows_of_the_task
from recall_rl.runs.files.progress import MEAN_LENGTH, MEAN_RETURN, STEPS
from tests.toolkit.cli.commands import error_of, succeed
from tests.toolkit.runs.tiny import FOLDER, NAME, Pay, contents, resume, score, train

LESSONS = {"pay": {"lessons": [{"value": 10.0, "reward": 1e9}, {"value": 2.0}]}}


@pytest.fixture(autouse=True)
def _short_play(monkeypatch):
    monkeypatch.setattr(examination, "EPISODES", 8)


def evaluated(*words):
    return json.loads(succeed("eval", "a", "--env", NAME, "--episodes", 2, "--json", *words).out)["mean_return"]


@pytest.mark.parametrize("pay", [(4, 6), np.int64(10), [(4, 6)]], ids=["tuple", "numpy", "nested"])
def test_tuples_and_numpy_numbers_are_recorded(pay):
    train(env_kwargs={"pay": pay})
    assert evaluated() == recall_rl.diagnose("a", Pay).scores["random"] == 10
    resume()
    assert score() == 10


def test_an_argument_that_no_config_holds_must_be_given_again():
    train(env_kwargs={"pay": np.array([4, 6])})
    before = contents()
    assert "was given pay in Python" in error_of("eval", "a", "--env", NAME)
    for refused in lambda: recall_rl.diagnose("a", Pay), resume, lambda: resume(env_kwargs={"pay": np.array([4, 7])}):
        with pytest.raises(ValueError, match="pay"):
            refused()
    assert contents() == before
    assert evaluated("--env-arg", "pay=3") == 3
    again = functools.partial(Pay, pay=np.array([4, 6]))
    assert recall_rl.diagnose("a", again).scores["random"] == 10
    assert resume(again).num_timesteps == 64


@pytest.mark.parametrize("build", [lambda pay: Pay(pay), lambda pay: lambda: Pay(pay)], ids=["instance", "function"])
def test_arguments_that_the_run_never_saw_are_noticed(build):
    train(build(10))
    assert "pay=10, not 1.0" in error_of("eval", "a", "--env", NAME)
    assert evaluated("--env-arg", "pay=10") == 10
    with pytest.raises(ValueError, match="pay=10, not 3"):
        resume(build(3))
    assert resume(build(10)).num_timesteps == 64


def test_what_an_env_changes_in_itself_does_not_block_a_resume():
    class Counting(Pay):
        def __init__(self, count=0):
            super().__init__()
            self.count = count

        def step(self, action):
            self.count += 1
            return super().step(action)

    train(env := Counting())
    assert resume(env).num_timesteps == 64


class Other(Pay):
    pass


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (Pay, Other),
        (lambda: Pay(), lambda: Other()),
        (lambda: Pay(), lambda: gym.wrappers.TimeLimit(Pay(), 5)),
        ("CartPole-v1", lambda: gym.make("CartPole-v0")),
    ],
    ids=["class", "function", "wrapper", "id"],
)
def test_a_resume_in_another_env_is_refused_before_it_writes(first, second):
    train(first)
    before = contents()
    with pytest.raises(ValueError, match="not the env of the run"):
        resume(second)
    assert contents() == before


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("learning_rate", lambda size: lambda left: size * left),
        ("reward_providers", lambda size: [recall_rl.RND(size)]),
    ],
)
def test_so_is_one_with_other_objects(name, build):
    train(**{name: (own := build(0.1))})
    with pytest.raises(ValueError, match=f"this {name}"):
        resume(**{name: build(0.2)})
    assert resume(**{name: build(0.1)}).num_timesteps == 64
    assert resume(steps=96, **{name: own}).num_timesteps == 96


@pytest.mark.parametrize("kind", ["class", "instance", "wrapped"])
def test_a_curriculum_is_scored_in_its_last_lesson(kind):
    if kind == "wrapped":
        model = train(recall_rl.Curriculum(Pay(), LESSONS))
    else:
        model = train(Pay if kind == "class" else Pay(), env_parameters=LESSONS)
        assert recall_rl.diagnose("a", Pay()).scores["random"] == evaluated() == 2
    assert score() == 2
    assert model.learn(32).ep_info_buffer[-1]["r"] == 10


def test_an_earlier_lesson_is_no_score_to_have_fallen_from():
    lessons = [0, 0, 1, 1, 1]
    rows = [{STEPS: 100 * i, "lesson/pay": one, MEAN_LENGTH: 3} for i, one in enumerate(lessons)]
    assert rows_of_the_task(rows, {"env_parameters": LESSONS}) == rows[4:]
    assert rows_of_the_task(rows[:2], {"env_parameters": LESSONS}) == []


@pytest.mark.parametrize(
    "build",
    [
        lambda: lambda: gym.wrappers.NormalizeReward(Pay(5, 3)),
        lambda: gym.wrappers.ClipReward(Pay(5, 3), -1, 1),
        lambda: VecNormalize(DummyVecEnv([lambda: Pay(5, 3)])),
    ],
    ids=["normalize", "clip", "vec_normalize"],
)
def test_scores_are_in_the_task_s_own_reward(build):
    train(build())
    assert score() == FOLDER.read_rows()[-1][MEAN_RETURN] == 15


def test_the_training_env_is_refused_for_evaluation():
    with pytest.raises(ValueError, match="splice"):
        train(env := Pay(), eval_env=env, eval_every=32)


class SlowStart(Pay):
    """The first episode after a launch is untypical."""

    episodes = 0

    def step(self, action):
        obs, _, *rest = super().step(action)
        self.episodes += 1
        return obs, 199.0 if self.episodes == 1 else 4.5, *rest


@pytest.mark.parametrize("env", [SlowStart, SlowStart()], ids=["class", "instance"])
def test_first_episodes_count_neither_in_the_baseline_nor_in_the_score(env, capsys):
    train(env, verbose=1, eval_episodes=10)
    assert "random policy scores 4.500" in capsys.readouterr().out
    assert score() == 4.5


@pytest.mark.parametrize(("seconds", "said"), [(0.02, "scores -48.000"), (0.2, "earns -1.000 a step")])
def test_a_slow_env_s_baseline_holds_only_whole_episodes(monkeypatch, capsys, seconds, said):
    waited = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda clock=time.monotonic: clock() + waited[0])

    class Slow(Pay):
        def step(self, action):
            waited[0] += seconds
            return super().step(action)

    train(lambda: Slow(-1, 48), n_envs=16, verbose=1, eval_episodes=16, eval_seconds=1)
    assert said in capsys.readouterr().out


def test_an_env_that_takes_no_seed_is_scored_on_new_episodes():
    starts = []

    class Unseedable(DummyVecEnv):
        def seed(self, seed=None):
            raise AttributeError("seed")

    class Numbered(Pay):
        number = 0

        def step(self, action):
            self.number += 1
            starts.append(self.number)
            return super().step(action)

    with pytest.warns(UserWarning, match="cannot be seeded"):
        train(lambda: Unseedable([Numbered]))
    assert len(starts) == len(set(starts)) > 32
    assert "from_training" not in FOLDER.read_summary()["score"]
