"""Workers as threads of this process, joined by Gloo as processes would be."""

import copy
import threading
import time
from concurrent.futures import Future

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecNormalize

import recall_rl
from recall_rl.agents.checkpoints.trees import leaves
from recall_rl.runs.request import RunRequest
from recall_rl.workers.follower import _as_asked
from recall_rl.workers.group import Group
from recall_rl.workers.replica import Replica, SharedNormalizer, loaded, saved

POLICY = {"core": "gru", "memory_size": 8, "net_arch": [8], "normalize_observations": True}


def together(count, work):
    """What `work(group)` returns on each worker."""
    store, results = torch.distributed.HashStore(), [Future() for _ in range(count)]

    def run(rank):
        group = Group(store, rank, count, "127.0.0.1")
        try:
            group.connect()
            results[rank].set_result(work(group))
            group.sum(np.zeros(1))
        except BaseException as error:
            if not results[rank].done():
                results[rank].set_exception(error)
        group.close()

    for rank in range(count):
        threading.Thread(target=run, args=(rank,), daemon=True).start()
    return [result.result(600) for result in results]


def cartpoles(n_envs, first_seed, wrapper=None):
    return make_vec_env("CartPole-v1", n_envs, first_seed, wrapper_class=wrapper, env_kwargs={"max_episode_steps": 9})


def model_on(env, seed=0, **settings):
    settings = {"n_steps": 16, "n_epochs": 3, "sequence_length": 8, "normalize_reward": True} | settings
    model = recall_rl.RecurrentPPO("MemoryPolicy", env, policy_kwargs=dict(POLICY), seed=seed, **settings)
    model.set_logger(Logger(None, []))
    return model


def numbers_of(model):
    states = leaves([module.state_dict() for module in model.get_modules().values()])
    return np.concatenate([np.ravel(leaf).astype(float) for leaf in states if isinstance(leaf, torch.Tensor | int)])


def collect(model, actions):
    """A rollout in which the envs get these actions [steps, envs], whatever the policy has drawn."""
    _, callback = model._setup_learn(1)
    explorer, script = model.learner.explorer(), iter(actions)

    class Scripted:
        values = explorer.values

        def explore(self, *inputs):
            chosen = next(script)[:, None].astype(np.float32)
            return explorer.explore(*inputs)._replace(actions=chosen, log_probs=-0.6 - 0.2 * chosen[:, 0])

    model.learner.explorer = Scripted
    model.collect_rollouts(model.env, callback, model.rollout_buffer, model.n_steps)
    del model.learner.explorer


@pytest.mark.parametrize(
    ("count", "use_kernels", "settings"),
    [(2, True, {}), (2, False, {}), (3, True, {"target_kl": 0.005}), (2, True, {"normalize_advantage": False})],
)
def test_the_workers_update_is_that_of_one_process_on_the_joined_batch(count, use_kernels, settings):
    settings = settings | {"use_kernels": use_kernels, "batch_size": None, "learning_rate": 0.02, "n_epochs": 6}
    rng = np.random.default_rng(0)
    actions, active = rng.integers(2, size=(16, 2 * count)), np.ones((16, 2 * count), np.bool_)
    active[5:, :2], active[:, 4:] = False, False  # so worker 0 has fewer rows, and a third has none
    whole = model_on(cartpoles(2 * count, 0), **settings)
    parts = [model_on(cartpoles(2, 0), seed=2 * rank, **settings) for rank in range(count)]
    before = numbers_of(whole)
    for part in parts:
        part.policy.load_state_dict(whole.policy.state_dict())

    def update(model, columns):
        collect(model, actions[:, columns])
        model.rollout_buffer.active = active[:, columns]
        model.train()
        assert model.compute_path().name == ("kernels" if use_kernels else "torch")
        return numbers_of(model)

    def work(group):
        parts[group.rank].peers = group
        return update(parts[group.rank], slice(2 * group.rank, 2 * group.rank + 2))

    expected, results = update(whole, slice(None)), together(count, work)
    for part, result in zip(parts, results, strict=True):
        np.testing.assert_array_equal(result, results[0])
        assert (part.num_timesteps, part._n_updates) == (32 * count, whole._n_updates)
    np.testing.assert_allclose(results[0], expected, rtol=1e-3, atol=2e-5)
    assert np.abs(expected[:100] - before[:100]).max() > 0.01
    assert (1 < whole._n_updates < 6) == ("target_kl" in settings)


class Visits(recall_rl.RewardProvider):
    """A user's provider, with state that no average would keep right."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def evaluate(self, batch):
        return batch["mask"] / (1 + len(self.seen))

    def update(self, batch):
        self.seen += batch["obs"][:, 1:][batch["mask"]][:, 0].tolist()


class Slow(gym.Wrapper):
    def step(self, action):
        time.sleep(0.02)
        return super().step(action)


def test_all_that_learns_stays_the_same_though_rollouts_are_cut_to_different_lengths():
    providers = [recall_rl.Curiosity(hidden_size=8), recall_rl.RND(hidden_size=8), Visits()]
    demos = recall_rl.record("CartPole-v1", lambda obs: 0, 2)
    settings = {"n_envs": 2, "n_steps": 400, "batch_size": 200, "n_epochs": 1, "cloning": recall_rl.Cloning(demos)}
    settings["reward_providers"] = [*providers, recall_rl.GAIL(demos, hidden_size=8)]
    first = recall_rl.make(VecNormalize(cartpoles(2, 0)), seed=0, memory_horizon=8, **settings)  # the default's parts
    before = numbers_of(first)
    models = [first, loaded(saved(first), cartpoles(2, 9, Slow), {}, seed=9)]

    def work(group):
        model = models[group.rank]
        group.cuts_stragglers, replica = True, Replica(model, group)
        model.learn(1)
        numbers = numbers_of(model)  # before `align` could mend them
        replica.align()
        return numbers

    results = together(2, work)
    np.testing.assert_array_equal(*results)
    assert not np.array_equal(results[0][:100], before[:100])
    fast, slow = (int(model.rollout_buffer.active.sum()) for model in models)
    assert 200 <= slow < fast == 800
    assert first.num_timesteps == models[1].num_timesteps == fast + slow
    seen = [sorted(model.reward_providers[2].seen) for model in models]
    assert seen[0] == seen[1]
    assert len(seen[0]) == 4 * (fast + slow)
    scales = [model.get_vec_normalize_env().obs_rms for model in models]
    np.testing.assert_equal(*map(vars, scales))
    assert round(scales[0].count) == fast + slow + 4


def test_a_cut_rollout_has_the_returns_of_a_shorter_one():
    actions = np.random.default_rng(1).integers(2, size=(16, 2))
    for length in 7, 9:  # within an episode, and at a time limit
        short, cut = model_on(cartpoles(2, 0), n_steps=length), model_on(cartpoles(2, 0))
        cut.peers = copy.copy(cut.peers)
        cut.peers.is_lagging = lambda done, length=length: done >= length / 16
        collect(short, actions)
        collect(cut, actions)
        np.testing.assert_allclose(cut.rollout_buffer.returns[:length], short.rollout_buffer.returns, rtol=1e-5)
        assert cut.num_timesteps == cut.rollout_buffer.active.sum() == 2 * length


def test_vec_normalize_gets_the_statistics_of_all_workers_values():
    rows = np.random.default_rng(0).normal(1000, [1, 2, 3, 4], (3, 2, 50, 4))
    models = [model_on(VecNormalize(cartpoles(1, 0))) for _ in range(4)]
    for moments in (model.get_vec_normalize_env().obs_rms for model in models[3:]):
        moments.update(rows.reshape(-1, 4))

    def work(group):
        own, shared = models[group.rank].get_vec_normalize_env().obs_rms, SharedNormalizer(models[group.rank], group)
        for part in rows[group.rank]:
            own.update(part)
            shared.pool()
        return own.mean, own.var

    for result in together(3, work):
        np.testing.assert_allclose(result, (moments.mean, moments.var), rtol=1e-7)


def test_a_curriculum_is_at_worker_0_s_lesson_on_all():
    lessons = {"length": {"lessons": [{"value": 3, "progress": 0.5}, {"value": 7}]}}
    models = [model_on(recall_rl.Curriculum(gym.make("MemoryCue-v0"), lessons)) for _ in range(2)]
    models[0].learn(16)
    assert loaded(saved(models[0]), models[1].env, {}).env.lessons == {"length": 1}
    models[1] = model_on(recall_rl.Curriculum(gym.make("MemoryCue-v0"), lessons))
    together(2, lambda group: Replica(models[group.rank], group).align())
    models[1].env.reset()
    assert models[1].env.get_attr("unwrapped")[0].length == 7


class Meddler(BaseCallback):
    def _on_step(self):
        return True

    def _on_rollout_end(self):
        model, (first, second, *_) = self.model, self.model.policy.parameters()
        model.n_epochs, model.ent_coef, model.lr_schedule = 2, 0.5, lambda left: 0.01 + left
        model.reward_providers[0].strength = 3.0
        first.requires_grad_(False)
        second.data += 1


def test_what_a_callback_changes_on_worker_0_is_in_every_worker_s_update():
    first = model_on(cartpoles(2, 0), reward_providers=[recall_rl.RND(hidden_size=8)])
    models = [first, loaded(saved(first), cartpoles(2, 9), {}, seed=9)]
    frozen = next(first.policy.parameters()).clone()

    def work(group):
        Replica(model := models[group.rank], group)
        return numbers_of(model.learn(100, None if group.rank else Meddler()))

    np.testing.assert_array_equal(*together(2, work))
    assert (models[1]._n_updates, models[1].ent_coef, models[1].reward_providers[0].strength) == (4, 0.5, 3.0)
    assert models[1].lr_schedule(1) == 0.01
    assert next(models[1].policy.parameters()).equal(frozen)


def test_a_message_is_data_and_a_peer_s_config_names_no_code():
    message = {"rows": np.arange(100.0), "shape": (2, np.int8(3))}
    np.testing.assert_equal(together(2, lambda group: group.gather(message))[1], [message] * 2)
    with pytest.raises(Exception, match="without pickling code"):
        together(1, lambda group: group.share(print))
    for config in {"env": "my_tasks:Maze-v0"}, {"env": "CartPole-v1", "wrappers": ["my_tasks:Noise"]}:
        with pytest.raises(ValueError, match="worker 0 names the .* name it yourself"):
            _as_asked(config, RunRequest({}))
        assert _as_asked(config, RunRequest(config)).items() >= config.items()


def test_looking_for_stragglers_leaves_the_store_as_it_is(tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), -1)
    store.set("opened", "")
    group, before = Group(store, 0, 2, "127.0.0.1"), (tmp_path / "store").stat().st_size
    group.cuts_stragglers = True
    assert not group.is_lagging(0.5)
    assert (tmp_path / "store").stat().st_size == before
