import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from recall_rl import EpisodeReplayBuffer
from recall_rl.base.arrays import named
from tests.episodes.numbered import NumberedEnv, assert_same, codes

BOX = spaces.Box(-9, 9, (1,), np.float32)


def small():
    return {"seed": 0, "device": "cpu", "batch_size": 8, "policy_kwargs": {"net_arch": [4]}}


def numbered_envs(count, parts=False):
    return DummyVecEnv([partial(NumberedEnv, 101 * index, parts) for index in range(count)])


def distinct_transitions(model):
    samples = model.replay_buffer.sample(2000, model.get_vec_normalize_env())
    tensors = [tensor for arrays in samples[:5] for _, tensor in sorted(named(arrays).items())]
    return {
        "type": type(samples).__name__,
        "layout": [f"{tensor.dtype} {tensor.shape}" for tensor in tensors],
        "rows": np.unique(torch.cat([tensor.double() for tensor in tensors], dim=1).numpy(), axis=0),
        "position": [model.replay_buffer.size(), model.replay_buffer.pos, model.replay_buffer.full],
    }


def step(value=0.0, **changes):
    """Arguments for `add`, with two envs."""
    obs = np.full((2, 1), value, np.float32)
    arguments = {"obs": obs, "next_obs": obs + 1, "action": np.array([0, 2]), "reward": np.zeros(2)}
    return arguments | {"done": np.zeros(2, bool), "infos": [{}, {}]} | changes


@pytest.mark.parametrize(
    ("n_envs", "parts", "normalize", "timeouts"),
    [(1, False, False, True), (3, True, False, False), (3, False, True, True), (2, True, True, True)],
)
def test_it_holds_the_same_transitions_as_the_stock_buffer(n_envs, parts, normalize, timeouts):
    results = []
    for buffer_class in (None, EpisodeReplayBuffer):
        env = numbered_envs(n_envs, parts)
        env = VecNormalize(env, norm_obs_keys=["state"] if parts else None) if normalize else env
        model = SAC(
            "MultiInputPolicy" if parts else "MlpPolicy",
            env,
            buffer_size=50,
            learning_starts=1000,
            replay_buffer_class=buffer_class,
            replay_buffer_kwargs={"handle_timeout_termination": timeouts},
            **small(),
        )
        # The second call resets the envs in mid-episode.
        results.append(distinct_transitions(model.learn(41).learn(30)))
    assert len(results[0]["rows"]) == 50 // n_envs * n_envs
    assert_same(results[1], results[0])


@pytest.mark.parametrize(("algorithm", "parts"), [(SAC, True), (TD3, False)])
def test_stock_algorithms_train_and_reload_it(algorithm, parts, tmp_path):
    policy = "MultiInputPolicy" if parts else "MlpPolicy"
    model = algorithm(
        policy, numbered_envs(2, parts), learning_starts=8, replay_buffer_class=EpisodeReplayBuffer, **small()
    )
    before = model.policy.parameters_to_vector()
    model.learn(20).save(tmp_path / "model")
    assert not np.array_equal(model.policy.parameters_to_vector(), before)
    model.save_replay_buffer(tmp_path / "buffer")
    model = algorithm.load(tmp_path / "model", numbered_envs(2, parts), device="cpu")
    model.load_replay_buffer(tmp_path / "buffer")
    assert model.learn(10, reset_num_timesteps=False).replay_buffer.size() == 15
    samples = model.replay_buffer.sample(300)
    assert_same(codes(samples.next_observations), codes(samples.observations) + 1)


def test_dqn_gets_integer_actions():
    model = DQN("MlpPolicy", "CartPole-v1", learning_starts=8, replay_buffer_class=EpisodeReplayBuffer, **small())
    actions = model.learn(20).replay_buffer.sample(5).actions
    assert (actions.dtype, actions.shape) == (torch.int64, (5, 1))


def test_a_large_capacity_allocates_nothing_up_front():
    tracemalloc.start()
    try:
        buffer = EpisodeReplayBuffer(1_000_000, spaces.Box(0, 255, (3, 64, 64), np.uint8), spaces.Discrete(3), "cpu", 2)
        buffer.add(**step(obs=np.zeros((2, 3, 64, 64), np.uint8), next_obs=np.ones((2, 3, 64, 64), np.uint8)))
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_masks_follow_their_observations_through_a_state_dict():
    buffer, loaded = (EpisodeReplayBuffer(6, BOX, spaces.Discrete(3), "cpu", 2) for _ in range(2))
    first, second = np.eye(3, dtype=bool)[:2], np.eye(3, dtype=bool)[1:]
    for value in range(3):
        buffer.add(**step(value))
    buffer.add(**step(3, action_masks=first, next_action_masks=second))
    loaded.load_state_dict(buffer.state_dict())
    assert (loaded.size(), loaded.pos) == (3, 1)
    handles = np.unique(loaded.store.draw(50, np.random.default_rng(0)).handles)
    masks = loaded.store.action_masks(handles, np.arange(2, 5)[:, None])
    assert_same(masks, np.array([np.ones((2, 3), bool), first, second]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"next_obs": np.float32([[0], [np.nan]])}, "next_obs has a NaN or infinite value in row 1"),
        ({"obs": np.zeros((2, 2))}, "Unexpected observation shape"),
        ({"obs": np.zeros((3, 1))}, r"obs must have shape \(2, 1\)"),
        ({"action": np.zeros((2, 2))}, r"action must have shape \(2, 1\)"),
        ({"reward": np.array([np.inf, 0])}, "reward has a NaN or infinite"),
        ({"infos": [{}]}, "an info dict for each of 2"),
        ({"action_masks": np.ones((2, 2))}, r"action_masks must have shape \(2, 3\)"),
    ],
)
def test_a_bad_step_changes_nothing(change, message):
    buffer = EpisodeReplayBuffer(2, BOX, spaces.Discrete(3), "cpu", 2)
    buffer.add(**step())
    before = buffer.state_dict()
    with pytest.raises(ValueError, match=message):
        buffer.add(**step(1, **change))
    assert_same(buffer.state_dict(), before)


@pytest.mark.parametrize(
    ("size", "space", "message"), [(8, BOX, "for 6 steps from 2 env"), (6, spaces.Box(0, 1, (2,)), "obs has shape")]
)
def test_the_state_of_another_kind_of_buffer_is_refused(size, space, message):
    buffer = EpisodeReplayBuffer(6, BOX, spaces.Discrete(3), "cpu", 2)
    buffer.add(**step())
    other = EpisodeReplayBuffer(size, space, spaces.Discrete(3), "cpu", 2)
    with pytest.raises(ValueError, match=message):
        other.load_state_dict(buffer.state_dict())
    with pytest.raises(ValueError, match="empty buffer"):
        other.sample(1)


def test_optimize_memory_usage_is_refused():
    with pytest.raises(ValueError, match="drop optimize_memory_usage"):
        EpisodeReplayBuffer(6, BOX, BOX, optimize_memory_usage=True)
