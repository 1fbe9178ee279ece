import pytest
from stable_baselines3.common.vec_env import DummyVecEnv

from recall_rl.envs.cue import MemoryCue
from recall_rl.wrappers.vectorize import SerialVecEnv, vectorize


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
