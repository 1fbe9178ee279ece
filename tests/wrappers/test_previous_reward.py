import gymnasium as gym
import pytest

from recall_rl import PreviousReward
from tests.tasks import OBSERVATION_SPACES, Anything


@pytest.mark.parametrize("name", [None, "discrete", "dict", "small image"])
def test_the_last_reward_is_shown_and_a_reset_clears_it(name):
    def shown(obs):
        assert env.observation_space.contains(obs)
        return obs["previous_reward"][0] if name else obs[-1]

    env = PreviousReward(Anything(OBSERVATION_SPACES.get(name)))
    for seed in range(2):
        assert shown(env.reset(seed=seed)[0]) == 0
        obs, reward, *_ = env.step(0)
        assert shown(obs) == pytest.approx(reward)


def test_a_vector_env_is_refused():
    with pytest.raises(TypeError, match="wrap each env first"):
        PreviousReward(gym.make_vec("CartPole-v1", 2))
