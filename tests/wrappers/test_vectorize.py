import pytest
from stable_baselines3.common.vec_env import DummyVecEnv

from recall_rl.envs.cue import MemoryCue
from recall_rl.wrappers.vector.vectorize import SerialVecEnv, vectorize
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
