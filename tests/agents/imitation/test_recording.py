import numpy as np
import pytest
import stable_baselines3 as sb3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from recall_rl import RewardWrapper, record
from tests.tasks import ACTION_SPACES, OBSERVATION_SPACES, Anything, Gates, quick_model
from tests.wrappers.rewards.samples import Spy
from tests.wrappers.rewards.stairs import HEIGHTS, Stairs


def test_episodes_are_whole_and_raw_whatever_wraps_the_env():
    venv = VecNormalize(RewardWrapper(make_vec_env(Stairs, 2), [Spy(100)]))
    episodes = list(record(venv, lambda obs: obs[0], 3).episodes.values())
    assert [(one.terminated[-1], one.truncated[-1]) for one in episodes] == [(0, 1), (0, 1), (1, 0)]
    for episode in episodes:
        assert episode.obs[:, 0].tolist() == HEIGHTS.tolist()
        assert episode.actions.tolist() == episode.obs[:-1].tolist()
        assert episode.rewards.tolist() == [1] * 5
        assert episode.action_masks is None


@pytest.mark.parametrize("kind", ["model", "agent", "stock"])
def test_a_trained_agent_acts_as_it_would_alone(kind):
    venv = VecNormalize(make_vec_env(Stairs))
    model = sb3.PPO("MlpPolicy", venv, n_steps=64, n_epochs=1) if kind == "stock" else quick_model("ppo", venv)
    model.learn(16)
    wanted, state = [], None
    for height in HEIGHTS[:-1]:
        action, state = model.predict(venv.normalize_obs(height[None]), state, deterministic=True)
        wanted.append(action)
    for env in Stairs(), venv:
        for episode in record(env, model.agent() if kind == "agent" else model, 2).episodes.values():
            np.testing.assert_allclose(episode.actions, wanted, atol=1e-6)


@pytest.mark.parametrize("source", ["method", "info", "observation"])
def test_masks_are_obeyed_and_kept(source):
    for episode in record(Gates(source), quick_model("ppo", Gates(source)), 3, deterministic=False).episodes.values():
        assert episode.action_masks[np.arange(4), episode.actions].all()
        assert episode.action_masks[:4].sum() == 8


def test_a_function_gets_the_env_s_own_observations_and_is_reset():
    env = Anything(OBSERVATION_SPACES["nested"], ACTION_SPACES["hybrid nested"])

    class Script:
        resets = 0

        def reset(self):
            self.resets += 1

        def __call__(self, obs):
            assert env.observation_space["arm"][0].contains(obs["arm"][0])
            return env.action_space.sample()

    script = Script()
    episodes = record(env, script, 4).episodes.values()
    assert script.resets == 4
    assert np.concatenate([one.actions["a/1"] for one in episodes]).tolist() == [one["a"][1] for one in env.actions]


def test_a_seed_repeats_the_episodes_of_an_id():
    first, second = (record("CartPole-v1", lambda obs: 0, 1, seed=3).episodes[0] for _ in range(2))
    np.testing.assert_array_equal(first.obs, second.obs)


@pytest.mark.parametrize(
    ("agent", "episodes", "error", "message"),
    [(lambda obs: 0, 0, ValueError, "episodes"), ("run.zip", 1, TypeError, "Expected an Agent")]
    + [(lambda obs, bad=bad: bad, 1, ValueError, "not an action of") for bad in (2, 0.5, None, (0, None))],
)
def test_bad_input_is_named(agent, episodes, error, message):
    with pytest.raises(error, match=message):
        record("CartPole-v1", agent, episodes)


@pytest.mark.parametrize("method", ["act", "predict"])
def test_an_agent_s_method_starts_each_episode_with_an_empty_memory(method):
    model = quick_model("ppo", Stairs())
    wanted = record(Stairs(), model, 1).episodes[0].actions
    function = model.agent().act if method == "act" else model.predict
    np.testing.assert_allclose(record(Stairs(), function, 2).episodes[1].actions, wanted, atol=1e-7)


def test_wrappers_outside_vec_normalize_still_apply():
    venv = VecFrameStack(scaler := VecNormalize(make_vec_env(Stairs)), 2)
    episode = record(venv, lambda obs: obs[:1], 1).episodes[0]
    assert episode.obs.tolist() == [[0, 0], [0, 1], [1, 2], [2, 3], [3, 4], [4, 5000]]
    with pytest.raises(ValueError, match="inside VecNormalize"):
        record(venv, quick_model("ppo", venv), 1)
    assert venv.venv is scaler


@pytest.mark.parametrize(
    "action", [(1.5, [3, 3], [0, 1]), (0, [3, 3], [0, 1]), (1, [3, np.nan], [0, 1]), (1, [3, 3]), None, {"a": 1}]
)
def test_each_part_of_a_hybrid_action_is_checked(action):
    with pytest.raises(ValueError, match="not an action of"):
        record(Anything(action_space=ACTION_SPACES["hybrid tuple"]), lambda obs: action, 1)
