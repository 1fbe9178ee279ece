import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnvWrapper, VecFrameStack, VecNormalize

from recall_rl.agents.acting.runners import network_of
from recall_rl.agents.cores.stack import CORES
from recall_rl.agents.learners.sac.sampling import draw_windows, read_batch
from recall_rl.agents.networks.timelines import Packed
from recall_rl.episodes.store import EpisodeStore
from tests.tasks import Anything, Trace, quick_model


def numbered_store(lengths, capacity=None):
    """Observations are (episode, step) and rewards the step. Odd episodes terminate, and the last is still running."""
    store = EpisodeStore(capacity)
    for episode, length in enumerate(lengths):
        for step in range(length):
            ends = step == length - 1 and episode < len(lengths) - 1
            obs, after = np.array([[episode, step]]), np.array([[episode, step + 1]])
            endings = np.array([ends and episode % 2 == 1]), np.array([ends and episode % 2 == 0])
            store.append(obs, np.float32([[step]]), np.float32([step]), after, *endings)
    return store


@given(st.lists(st.integers(1, 12), min_size=1, max_size=6), st.integers(1, 8), st.integers(0, 4), st.integers(1, 3))
def test_a_batch_is_windows_with_their_burn_in_and_targets(lengths, window, burn_in, n_steps):
    store = numbered_store(lengths)
    batch = read_batch(store, draw_windows(store, 24, window, np.random.default_rng(0)), burn_in, n_steps)
    obs, pieces, lengths = batch.observations, batch.pieces, np.array(lengths)
    assert abs(len(batch.now) - 24) <= window / 2
    assert (obs[pieces.count :] == obs[pieces.previous_rows()] + [0, 1]).all()
    for piece in range(pieces.count):
        learnt = obs[batch.used[batch.now]][pieces.owners[batch.used[batch.now]] == piece]
        episode, first = learnt[0]
        assert first % window == 0
        assert len(learnt) == min(window, lengths[episode] - first)
        assert obs[piece, 1] == max(0, first - burn_in)
    (episodes, steps), (_, later) = obs[batch.used[batch.now]].T, obs[batch.used[batch.ahead]].T
    assert (batch.actions[batch.used[batch.now], 0] == steps).all()
    assert (later == np.minimum(steps + n_steps, lengths[episodes])).all()
    assert (batch.horizons == later - steps).all()
    assert batch.rewards.sum(axis=1).tolist() == [sum(range(*pair)) for pair in zip(steps, later, strict=True)]
    truly_ended = (later == lengths[episodes]) & (episodes % 2 == 1) & (episodes < len(lengths) - 1)
    assert (batch.terminated == truly_ended).all()


def test_every_step_held_is_equally_likely():
    store, rng = numbered_store([30, 1, 2, 40, 3, 9], capacity=70), np.random.default_rng(0)
    batches = [read_batch(store, draw_windows(store, 256, 8, rng), 4, 1) for _ in range(150)]
    _, counts = np.unique(np.concatenate([b.observations[b.used[b.now]] for b in batches]), axis=0, return_counts=True)
    assert len(counts) == 70
    assert counts.max() / counts.min() < 1.3


@pytest.mark.parametrize(("ending", "value"), [("terminated", 1), ("truncated", 2)])
@pytest.mark.parametrize("space", [spaces.Box(-1, 1, (1,)), spaces.MultiDiscrete([2, 3])])
def test_truncation_bootstraps_and_termination_does_not(ending, value, space):
    """One-step episodes that pay 1, with a discount of a half."""
    env = Anything(spaces.Discrete(1), space, limit=1, end_chance=ending == "terminated")
    settings = {"gamma": 0.5, "ent_coef": 0, "tau": 0.5, "learning_rate": 0.02, "train_freq": 1, "batch_size": 32}
    model = quick_model("sac", gym.wrappers.TransformReward(env, lambda _: 1), "MlpPolicy", **settings).learn(150)
    assert -model.logger.name_to_value["train/actor_loss"] == pytest.approx(value, abs=0.1)


@pytest.mark.parametrize("core", [*CORES, Trace])
def test_training_sees_what_acting_saw(core):
    options = {"core": core, "previous_action": True}
    model = quick_model("sac", Anything(action_space=spaces.Box(-1, 1, (2,))), policy_kwargs=options, batch_size=64)
    model.learn(32)
    model.actor.log_std.weight.data.zero_(), model.actor.log_std.bias.data.fill_(-20)
    model.replay_buffer.reset()
    model.learning_starts = model.gradient_steps = 0
    model.learn(40)
    batch, network = model.learner.sample(64), network_of(model.policy)
    rows, encoded = torch.as_tensor(batch.used[batch.now]), torch.as_tensor(batch.actions)
    features, state = (
        network.trunk.encode(torch.as_tensor(batch.observations)),
        torch.zeros(batch.pieces.count, network.layout.size),
    )
    seen, _ = network.trunk.recall(features, state, Packed(batch.pieces, True), encoded)
    torch.testing.assert_close(network.distribution(seen[rows]).get_actions(deterministic=True), encoded[rows])


def test_each_branch_tunes_its_own_coefficient():
    env = Anything(action_space=spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.MultiDiscrete([2, 3])]))
    model = quick_model("sac", env)
    model.actor.mu.bias.data[1] = 20  # the first branch is too sure of itself, and the others too unsure
    assert model.learn(32).log_ent_coef.sign().tolist() == [-1, 1, -1]


def test_cores_have_their_own_learning_rate():
    model = quick_model("sac", Anything(), core_learning_rate=0.0, tau=0.0)
    before = {name: tensor.clone() for name, tensor in model.policy.named_parameters()}
    for name, tensor in model.learn(32).policy.named_parameters():
        assert torch.equal(tensor, before[name]) == ("memories" in name or "target" in name), name


def test_the_target_interval_counts_over_the_run():
    model = quick_model("sac", Anything(), target_update_interval=3, tau=1.0, train_freq=1).learn(13)
    matches = []
    for _ in range(6):
        model.learn(1, reset_num_timesteps=False)
        matches.append(torch.equal(model.critic.qf0[0].weight, model.critic_target.qf0[0].weight))
    assert matches == [False, False, True] * 2


def test_a_reset_never_joins_two_episodes():
    """Every observation is the same, so the buffer cannot notice the reset by itself."""
    model = quick_model("sac", Anything(spaces.Discrete(1), limit=99, end_chance=0)).learn(8).learn(8)
    assert set(model.replay_buffer.store.draw(100, np.random.default_rng(0)).lengths) == {8}


def test_under_vec_normalize_final_observations_are_stored_unclipped():
    space = spaces.Dict(eye=spaces.Box(0, 255, (9, 9, 3), np.uint8), x=spaces.Box(-1, 1, (1,)))
    finals = []

    class Finals(gym.Wrapper):
        def step(self, action):
            results = self.env.step(action)
            finals.append(results[0])
            return results

    env = make_vec_env(lambda: Finals(Anything(space, limit=1)))
    store = quick_model("sac", VecNormalize(env, clip_obs=0.01, norm_obs_keys=["x"])).learn(16).replay_buffer.store
    stored = store.observations(np.arange(16), np.ones(16, int))
    np.testing.assert_array_equal(stored["x"], [final["x"] for final in finals])
    np.testing.assert_array_equal(stored["eye"], [final["eye"].transpose(2, 0, 1) for final in finals])


def test_wrappers_whose_work_would_be_lost_are_refused():
    class Bonus(VecEnvWrapper):
        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            obs, rewards, dones, infos = self.venv.step_wait()
            return obs, rewards + 1, dones, infos

    for wrap in Bonus, lambda env: VecFrameStack(env, 2):
        with pytest.raises(ValueError, match="inside VecNormalize"):
            quick_model("sac", wrap(VecNormalize(make_vec_env(Anything)))).learn(4)


def test_gsde_trains():
    model = quick_model("sac", Anything(action_space=spaces.Box(-1, 1, (2,))), use_sde=True, sde_sample_freq=2)
    before = model.actor.log_std.clone()
    assert (model.learn(48).actor.log_std != before).any()
