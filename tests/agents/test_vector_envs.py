"""Training on Gymnasium's vector envs, in each autoreset mode."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, ConvertCallback

import recall_rl
from tests.tasks import Gates, quick_model
from tests.wrappers.vector_envs import Clock, Clocks, each_mode, sync

each_algo = pytest.mark.parametrize("algo", ["ppo", "sac"])


@each_mode
def test_a_memory_task_is_learned(mode):
    def score(model):
        return recall_rl.evaluate(model, gym.make("Memory1D-v0"), 100, deterministic=False)[0]

    def build(core):
        env = sync(lambda: gym.make("Memory1D-v0"), 8, mode)
        return recall_rl.make(env, seed=11, core=core, policy_kwargs={"previous_action": False})

    model = build("gru")
    assert score(model) < 0.5
    assert score(model.learn(12_000)) > 0.8
    if mode is AutoresetMode.NEXT_STEP:
        assert score(build("none").learn(12_000)) < 0.7  # a random walk often finds the goal


@each_mode
@pytest.mark.parametrize("sequence_length", [None, 2])
def test_ppo_learns_from_real_steps_alone_and_bootstraps_timeouts(mode, sequence_length):
    """With lambda 1, a return is the episode's remaining rewards, plus its last observation's value after a timeout."""
    settings = {"gamma": 0.5, "gae_lambda": 1.0, "learning_rate": 0.0, "sequence_length": sequence_length}
    model = quick_model("ppo", Clocks(3, mode), batch_size=48, **settings).learn(1)
    rollout, policy, checked = model.rollout_buffer, model.policy, 0
    assert model.num_timesteps == rollout.active.sum() == sum(len(one.returns) for one in rollout.minibatches(8, None))
    assert rollout.active.all() == (mode is not AutoresetMode.NEXT_STEP)
    for env, length in enumerate([2, 3, 4]):
        obs, values, returns = (
            array[rollout.active[:, env], env] for array in (rollout.observations, rollout.values, rollout.returns)
        )
        assert obs.tolist() == [list(divmod(step, length)) for step in range(len(obs))]
        for episode in range(len(obs) // length):
            alone = torch.tensor([[episode, step] for step in range(length + 1)], dtype=torch.float32)
            empty = tuple(torch.zeros_like(part[:, :1]) for part in model._last_lstm_states.vf)
            expected = policy.predict_values(alone, empty, torch.zeros(length + 1)).detach().numpy()[:, 0]
            rows = slice(episode * length, (episode + 1) * length)
            np.testing.assert_allclose(values[rows], expected[:-1], atol=1e-5)  # so no reset was remembered
            last = 0.5**length * expected[-1] * (episode % 2 == 0)
            assert returns[rows][0] == pytest.approx(sum(0.5**i * (i + 1) for i in range(length)) + last, abs=1e-5)
            checked += 1
    assert checked > 10


@each_mode
def test_sac_stores_real_steps_alone_with_their_endings(mode):
    model = quick_model("sac", sync(Clock, 3, mode)).learn(40)
    assert model.num_timesteps == sum(model.env.get_attr("real_steps"))
    batch = model.replay_buffer.sample(200)
    (episodes, steps), after = batch.observations.T, batch.next_observations
    assert torch.equal(after, batch.observations + torch.tensor([0, 1]))
    assert torch.equal(batch.rewards[:, 0], steps + 1)
    assert torch.equal(batch.dones[:, 0] > 0, (steps == 2) & (episodes % 2 == 1))  # a timeout is bootstrapped


@each_mode
@each_algo
@pytest.mark.parametrize("source", ["method", "info", "observation"])
def test_masks_are_obeyed(mode, algo, source):
    model = quick_model(algo, sync(lambda: Gates(source), 3, mode)).learn(60)  # a forbidden action would raise
    assert model.policy.requires_masks


@each_mode
@each_algo
def test_callbacks_and_the_log_see_episodes_and_infos(mode, algo, tmp_path):
    seen = []

    class Watch(BaseCallback):
        def _on_step(self):
            step = self.locals["transition"]
            assert [info.get("step", 0) for info in self.locals["infos"]] == self.locals["rewards"].tolist()
            seen.append(step.size)
            return True

    model = quick_model(algo, Clocks(2, mode)).learn(32, [Watch(), CheckpointCallback(10, str(tmp_path))])
    assert sum(seen) == model.num_timesteps
    assert {(info["l"], info["r"]) for info in model.ep_info_buffer} == {(2, 3), (3, 6)}
    assert set(model.ep_success_buffer) == {False, True}
    assert recall_rl.load(next(tmp_path.glob("*.zip"))).num_timesteps >= 10


class Witness(recall_rl.RewardProvider):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def evaluate(self, batch):
        real = batch["mask"] > 0
        self.seen |= {tuple(row) for row in np.diff(batch["obs"], axis=1)[real].tolist()}
        return np.ones(real.shape, np.float32)


@each_mode
@each_algo
def test_providers_see_real_steps_alone(mode, algo):
    quick_model(algo, Clocks(3, mode), reward_providers=[witness := Witness(), recall_rl.EpisodicNovelty()]).learn(60)
    assert witness.seen == {(0, 1)}


@each_mode
@each_algo
def test_resume_is_exact(mode, algo, tmp_path):
    def env():
        return sync(lambda: gym.make("Simple1D-v0", max_episode_steps=5), 4, mode)

    model = quick_model(algo, env(), n_steps=3).learn(24)
    recall_rl.save(model, tmp_path / "model", include=["replay_buffer"] * (algo == "sac"))
    expected = model.learn(40, reset_num_timesteps=False).policy.parameters_to_vector()
    resumed = recall_rl.load(tmp_path / "model", env()).learn(40, reset_num_timesteps=False)
    np.testing.assert_array_equal(resumed.policy.parameters_to_vector(), expected)


def test_a_rollout_with_no_real_step_is_passed_over():
    model = quick_model("ppo", sync(lambda: Clock(1), 2, AutoresetMode.NEXT_STEP), n_steps=1)
    assert np.isfinite(model.learn(8, ConvertCallback(lambda *_: True)).policy.parameters_to_vector()).all()
    assert model.num_timesteps == 8


def test_sac_updates_as_often_for_each_step_with_many_envs():
    models = [recall_rl.make(Clocks(count, AutoresetMode.SAME_STEP), "sac", memory_horizon=4) for count in (1, 32)]
    one, many = (model.gradient_steps / (model.train_freq.frequency * model.n_envs) for model in models)
    assert one == many


def test_a_vector_env_s_statistics_are_saved(tmp_path):
    old, new = (gym.wrappers.vector.NormalizeObservation(gym.make_vec("CartPole-v1", 2, "sync")) for _ in range(2))
    quick_model("ppo", old).learn(32).save(tmp_path / "model.zip")
    recall_rl.load(tmp_path / "model.zip", new)
    assert old.obs_rms.count > 32
    np.testing.assert_array_equal(new.obs_rms.var, old.obs_rms.var)
