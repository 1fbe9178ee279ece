from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3 import SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from recall_rl import EpisodeBuffer, RecordEpisodes
from tests.episodes.numbered import NumberedEnv, assert_same, codes

PPO_SETTINGS = {"n_steps": 16, "batch_size": 32, "n_epochs": 1, "policy_kwargs": {"lstm_hidden_size": 4}}


def started(make_env, buffer):
    env = RecordEpisodes(DummyVecEnv([make_env]), buffer)
    env.reset()
    return env


@pytest.mark.parametrize(
    ("make_model", "parts"),
    [(partial(RecurrentPPO, "MultiInputLstmPolicy", **PPO_SETTINGS), True), (partial(SAC, "MlpPolicy"), False)],
)
def test_raw_episodes_are_recorded_under_stock_algorithms(make_model, parts):
    buffer = EpisodeBuffer()
    env = RecordEpisodes(DummyVecEnv([partial(NumberedEnv, first, parts) for first in (0, 101)]), buffer)
    make_model(VecNormalize(env, norm_obs_keys=["state"] if parts else None), device="cpu").learn(32)
    by_number = {codes(episode.obs)[0] // 1000: episode for episode in buffer.episodes.values()}
    assert sorted(by_number) == [0, 1, 2, 3, 101, 102, 103, 104]
    for number, episode in by_number.items():
        expected = 1000 * number + np.arange(1, 7 if number % 2 else 5)
        assert codes(episode.obs).tolist() == expected.tolist()
        assert episode.rewards.tolist() == expected[1:].tolist()
        assert (episode.terminated[-1], episode.truncated[-1]) == (number % 2 == 0, number % 2 == 1)


def test_unfinished_and_overlong_episodes_are_kept_as_truncated():
    buffer, action = EpisodeBuffer(capacity_steps=4), np.zeros((1, 2))
    env = started(NumberedEnv, buffer)

    def play(steps, then):
        for _ in range(steps):
            action[:] += 0.125  # a caller may reuse its array
            env.step(action)
        then()
        newest = list(buffer.episodes.values())[-1]
        assert newest.truncated[-1]
        return codes(newest.obs).tolist(), newest.actions

    obs, actions = play(2, env.reset)
    assert obs == [1, 2, 3]
    assert_same(actions, np.float32([[0.125] * 2, [0.25] * 2]))
    assert play(4, lambda: None)[0] == [1001, 1002, 1003, 1004, 1005]
    assert play(1, lambda: None)[0] == [1005, 1006]
    assert play(1, env.close)[0] == [2001, 2002]


def test_a_split_and_parts_of_the_info_can_be_chosen():
    class Telling(NumberedEnv):
        def step(self, action):
            *result, _ = super().step(action)
            return *result, {"steps": self.steps, "note": "text"}

    env = RecordEpisodes(DummyVecEnv([Telling]), buffer := EpisodeBuffer(), split="test", info_keys=["steps"])
    env.reset()
    for _ in range(3):
        env.step(np.zeros((1, 2)))
    assert buffer.episode_ids("test") == [0]
    assert_same(buffer.episodes[0].extras, {"steps": np.array([1, 2, 3])})
    env = RecordEpisodes(DummyVecEnv([Telling]), buffer, info_keys=["step"])
    env.reset()
    with pytest.raises(ValueError, match=r"names \['step'\].*'steps'"):
        env.step(np.zeros((1, 2)))


def test_masks_are_those_under_which_each_action_was_chosen():
    class Masked(NumberedEnv):
        def __init__(self):
            super().__init__()
            self.action_space = spaces.Discrete(2)

        def action_masks(self):
            return np.arange(1, 3) != self.steps

    buffer = EpisodeBuffer()
    env = started(Masked, buffer)
    for action in (0, 1, 0):
        env.step(np.array([action]))
    assert buffer.episodes[0].action_masks.tolist() == [[1, 1], [0, 1], [1, 0], [1, 1]]
    assert_same(buffer.episodes[0].actions, np.array([0, 1, 0]))


def test_tuple_observations_and_hybrid_actions_become_dicts():
    class Hybrid(NumberedEnv):
        def __init__(self):
            super().__init__()
            self.observation_space = spaces.Tuple([self.observation_space, spaces.Discrete(6)])
            self.action_space = spaces.Dict({"move": self.action_space, "fire": spaces.Discrete(2)})

        def step(self, action):
            self.steps += 1
            return self._observe(), 0.0, True, False, {}

        def _observe(self):
            return super()._observe(), self.steps

    buffer = EpisodeBuffer()
    started(Hybrid, buffer).step([{"move": [1, -1], "fire": 1}])
    assert_same(buffer.episodes[0].obs, {"0": np.float32([[1], [2]]), "1": np.array([0, 1])})
    assert_same(buffer.episodes[0].actions, {"move": np.float32([[1, -1]]), "fire": np.array([1])})


def test_misuse_is_explained():
    with pytest.raises(TypeError, match="not a NumberedEnv"):
        RecordEpisodes(NumberedEnv(), EpisodeBuffer())
    with pytest.raises(TypeError, match="fills an EpisodeBuffer"):
        RecordEpisodes(DummyVecEnv([NumberedEnv]), [])
    with pytest.raises(RuntimeError, match="Call reset"):
        RecordEpisodes(DummyVecEnv([NumberedEnv]), EpisodeBuffer()).step(np.zeros((1, 2)))
