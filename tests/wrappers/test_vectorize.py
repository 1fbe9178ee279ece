import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import vector
from stable_baselines3.common.vec_env import DummyVecEnv

import recall_rl
from recall_rl.envs.cue import MemoryCue
from recall_rl.wrappers.vectorize import SerialVecEnv, vectorize
from tests.tasks import Counter
from tests.wrappers.vector_envs import each_mode, sync


class ReusesItsInfo(MemoryCue):
    def __init__(self):
        super().__init__()
        self.info = {"actions": []}

    def step(self, action):
        self.info["actions"].append(int(action))
        self.info["count"] = len(self.info["actions"])
        return *super().step(action)[:4], self.info


@pytest.mark.parametrize("kind", [DummyVecEnv, SerialVecEnv])
def test_later_steps_leave_earlier_infos_alone(kind):
    venv = vectorize(kind([ReusesItsInfo] * 2))
    venv.reset()
    infos = venv.step([0, 1])[3]
    venv.step([1, 1])
    assert type(infos) is list
    assert infos == [{"actions": [action], "count": 1, "TimeLimit.truncated": False} for action in (0, 1)]


@pytest.mark.parametrize("kind", [DummyVecEnv, SerialVecEnv])
def test_a_reset_leaves_the_final_observation_alone(kind):
    venv = vectorize(kind([lambda: Counter(2)]))
    first, second, (third, _, _, [info]) = venv.reset(), venv.step([0])[0], venv.step([0])
    assert [first.item(), second.item(), info["terminal_observation"].item(), third.item()] == [0, 1, 2, 0]
    assert type(info) is dict


@pytest.mark.parametrize(
    ("thing", "message"),
    [(3, "not 3"), (MemoryCue, "That is a class"), (type("Duck", (), {"step": None})(), "Duck must be a subclass")],
)
def test_what_is_no_env_is_named(thing, message):
    with pytest.raises(TypeError, match=message):
        vectorize(thing)


@each_mode
def test_a_vector_envs_reset_leaves_the_final_observation_alone(mode):
    venv = vectorize(env := sync(lambda: Counter(2), 1, mode))
    venv.reset()
    assert [venv.step_batch([0]).final_obs.item() for _ in range(2)] == [1, 2]
    assert type(env.envs[0]) is Counter


def cart_pole():
    return gym.make("CartPole-v1", max_episode_steps=5)


def episodes_of(env):
    venv = vectorize(env)
    venv.reset()
    steps = [venv.step_batch(np.full(venv.num_envs, step % 2)) for step in range(18)]
    return [(episode["r"], episode["l"]) for step in steps for episode in step.episodes][:3]


@each_mode
@pytest.mark.parametrize(
    "wrap",
    [
        vector.RecordEpisodeStatistics,
        lambda env: vector.ClipReward(env, 0, 0.1),
        lambda env: vector.NormalizeReward(vector.RecordEpisodeStatistics(env)),
        lambda env: vector.RecordEpisodeStatistics(vector.NormalizeReward(env)),
    ],
)
def test_a_vector_envs_episodes_are_whole_and_in_the_tasks_own_reward(mode, wrap):
    assert episodes_of(wrap(SyncVectorEnv([cart_pole], autoreset_mode=mode))) == [(5, 5)] * 3


def test_an_envs_episodes_are_in_the_tasks_own_reward():
    doubled = gym.wrappers.TransformReward(cart_pole(), lambda reward: 2 * reward)
    env = gym.wrappers.TimeLimit(gym.wrappers.ClipReward(gym.wrappers.NormalizeReward(doubled), -1, 1), 4)
    assert episodes_of(env) == episodes_of(env) == [(8, 4)] * 3


@pytest.mark.parametrize(
    "build",
    [
        lambda one: one,
        lambda one: DummyVecEnv([one]),
        lambda one: SyncVectorEnv([one]),
        lambda _: vector.ClipAction(gym.make_vec("Pendulum-v1", 2)),
    ],
)
def test_the_bounds_under_clip_action_are_learned(build):
    env = build(lambda: gym.wrappers.ClipAction(gym.make("Pendulum-v1")))
    model = recall_rl.make(env, n_steps=8, batch_size=8, memory_size=8, memory_horizon=8)
    assert model.action_space == gym.make("Pendulum-v1").action_space


@pytest.mark.parametrize(
    "methods",
    [
        {"reset": lambda self: np.zeros(2)},
        {"reset": lambda self, seed=None, options=None: np.zeros(2)},
        {"step": lambda self, action: (np.zeros(2), 0.0, False, {})},
    ],
)
def test_the_old_interface_is_named(methods):
    with pytest.raises(TypeError, match="old OpenAI Gym"):
        episodes_of(type("Old", (MemoryCue,), methods)())


def test_any_seed_fits_ales_vector_env():
    venv = vectorize(pytest.importorskip("ale_py.vector_env").AtariVectorEnv("pong", 2))
    venv.seed(2**31 - 1)
    assert len(venv.reset()) == 2
