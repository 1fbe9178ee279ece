"""A stock model's zip holds the providers of its RewardWrapper, whoever writes it and whoever opens it."""

import subprocess
import sys

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3.common import callbacks
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import recall_rl
from recall_rl import RND, CheckpointError, Curiosity, RewardWrapper, load, save
from recall_rl.agents.checkpoints.trees import leaves
from tests.agents.checkpoints.models import LSTM, ppo

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
STEPS = 272  # long enough for the providers to learn


def plain():
    return make_vec_env("Pendulum-v1", 2, seed=0)


def wrapped(*providers, **options):
    return RewardWrapper(plain(), providers or [Curiosity(0.1, hidden_size=4), RND(0.2, hidden_size=4)], **options)


def stock(algorithm, env):
    if algorithm is sb3.SAC:
        options = {"policy_kwargs": {"net_arch": [4]}, "buffer_size": 400, "batch_size": 8, "train_freq": 8}
        return sb3.SAC("MlpPolicy", env, seed=0, **options)
    return RecurrentPPO("MlpLstmPolicy", env, n_steps=68, batch_size=136, n_epochs=1, seed=0, policy_kwargs=dict(LSTM))


def learnt(*providers):
    """The tensors of their networks and optimisers."""
    states = [module.state_dict() for provider in providers for module in provider.get_modules().values()]
    return [leaf.tolist() for leaf in leaves(states) if torch.is_tensor(leaf)]


@pytest.fixture(scope="module", params=[RecurrentPPO, sb3.SAC])
def saved(request, tmp_path_factory):
    env, path = wrapped(extrinsic_strength=0.5), tmp_path_factory.mktemp("stock") / "model.zip"
    (model := stock(request.param, env).learn(STEPS)).save(path)
    untrained = stock(request.param, wrapped()).env.providers
    assert all(learnt(one) != learnt(other) for one, other in zip(env.providers, untrained, strict=True))
    return model, path


def test_recall_brings_them_back_at_once(saved):
    model, path = saved
    loaded = load(path, plain())
    assert type(loaded) is type(model)
    assert ([one.strength for one in loaded.env.providers], loaded.env.extrinsic_strength) == ([0.1, 0.2], 0.5)
    assert learnt(*loaded.env.providers) == learnt(*model.env.providers)


def test_sb3_brings_them_back_as_learning_starts(saved):
    model, path = saved
    type(model).load(path, env := wrapped()).learn(0, reset_num_timesteps=False)
    assert learnt(*env.providers) == learnt(*model.env.providers)


@pytest.mark.parametrize("write", [save, sb3.PPO.save], ids=["recall", "sb3"])
@pytest.mark.parametrize("by_recall", [True, False])
def test_they_survive_another_save_before_any_learning(saved, write, by_recall, path):
    model, first = saved
    write(load(first) if by_recall else type(model).load(first, wrapped()), path)
    (loaded := load(path)).set_env(plain())
    assert learnt(*loaded.env.providers) == learnt(*model.env.providers)
    type(model).load(path, env := wrapped()).learn(0, reset_num_timesteps=False)
    assert learnt(*env.providers) == learnt(*model.env.providers)


def test_sb3_opens_the_zip_without_recall(saved):
    model, path = saved
    algorithm = f"__import__('{type(model).__module__.partition('.')[0]}').{type(model).__name__}"
    program = f"import sys; sys.modules['recall_rl'] = None; assert {algorithm}.load(sys.argv[1]).num_timesteps"
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", program, path], check=True)


def test_the_zips_of_sb3s_callbacks_hold_them(tmp_path):
    env, at_save = wrapped(), []
    note = callbacks.ConvertCallback(lambda *_: at_save.append(learnt(*env.providers)) or True)
    best = callbacks.EvalCallback(plain(), note, eval_freq=132, n_eval_episodes=1, best_model_save_path=tmp_path)
    stock(sb3.SAC, env).learn(STEPS, [callbacks.CheckpointCallback(132, tmp_path), best])
    for name in "rl_model_264_steps", "best_model":
        assert [learnt(*load(tmp_path / name, plain()).env.providers)] == at_save


def test_recall_rebuilds_the_normalizer_around_them_too(path):
    stock(sb3.SAC, env := VecNormalize(wrapped())).learn(16).save(path)
    loaded = load(path, plain()).env
    assert (type(loaded), type(loaded.venv)) == (VecNormalize, RewardWrapper)
    np.testing.assert_array_equal(loaded.obs_rms.mean, env.obs_rms.mean)


def test_a_users_wrapper_keeps_its_objects_list_strengths_and_rates(saved):
    model, path = saved
    mine = Curiosity(0.5, hidden_size=4, learning_rate=0.125)
    env = load(path, wrapped(mine, extrinsic_strength=0.3)).env
    assert (env.providers, mine.strength, env.extrinsic_strength) == ([mine], 0.5, 0.3)
    assert learnt(mine) == learnt(model.env.providers[0])
    assert mine.learning_rate == 0.125


def test_recalls_own_model_follows_the_users_wrapper_too(path):
    model = ppo(wrapped(extrinsic_strength=0.5), reward_providers=[RND(hidden_size=4, name="own")]).learn(32)
    model.save(path)
    loaded = load(path, wrapped(mine := Curiosity(0.5, hidden_size=4)))
    assert [one.name for one in loaded.reward_providers] == ["own", "Curiosity"]
    assert (loaded.reward_providers[1], loaded.extrinsic_strength) == (mine, 1)
    assert learnt(mine) == learnt(model.env.providers[0])


def test_a_provider_that_the_file_lacks_is_named(saved):
    model, path = saved
    with pytest.warns(UserWarning, match=r"nothing learnt for the reward providers \['new'\]"):
        load(path, wrapped(RND(hidden_size=4, name="new")))
    with pytest.warns(UserWarning, match=r"nothing learnt for the reward providers \['new'\]"):
        type(model).load(path, wrapped(RND(hidden_size=4, name="new"))).learn(0)


def test_a_provider_of_another_size_is_refused(saved):
    model, path = saved
    with pytest.raises(CheckpointError, match="does not fit"):
        load(path, wrapped(RND(hidden_size=5)))
    with pytest.raises(ValueError, match="does not fit"):
        type(model).load(path, wrapped(RND(hidden_size=5))).learn(0)


def test_a_frozen_env_pays_the_tasks_reward_and_trains_nothing(saved):
    model, path = saved
    frozen, control = VecNormalize(plain(), training=False, norm_reward=False), plain()
    load(path, frozen)
    for env in frozen, control:
        env.seed(1), env.reset()
    for actions in np.zeros((STEPS // 2, 2, 1), np.float32):
        np.testing.assert_array_equal(frozen.step(actions)[1], control.step(actions)[1])
    assert learnt(*frozen.providers) == learnt(*model.env.providers)


class RewardModel(recall_rl.RewardProvider):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def evaluate(self, batch):
        return self.net(torch.as_tensor(batch["obs"][:, 1:]))[..., 0].detach().numpy()

    def get_modules(self):
        return {self.name: self.net}


class Learning(RewardModel):
    def __init__(self, rate):
        super().__init__(torch.nn.Linear(3, 1))
        self.optimizer = torch.optim.Adam(self.net.parameters(), rate)

    def get_modules(self):
        return {"net": self.net, "optimizer": self.optimizer}

    def get_config(self):
        return {"rate": self.optimizer.defaults["lr"]}


def test_a_users_optimizer_takes_its_moments_and_keeps_its_rate(path):
    (old := Learning(0.1)).net(torch.ones(3)).backward()
    old.optimizer.step()
    stock(sb3.SAC, wrapped(old)).learn(2).save(path)
    load(path, wrapped(by_recall := Learning(0.5)))
    sb3.SAC.load(path, wrapped(by_sb3 := Learning(0.5))).learn(0)
    for new in by_recall, by_sb3:
        assert (learnt(new), new.optimizer.param_groups[0]["lr"]) == (learnt(old), 0.5)


@pytest.mark.parametrize("write", [save, sb3.PPO.save, None], ids=["recall", "sb3", "own"])
def test_trusted_does_what_the_message_says(write, path):
    env = wrapped(RewardModel(net := torch.nn.Linear(3, 1)))
    write(stock(sb3.SAC, env).learn(2), path) if write else ppo(env).save(path)
    with pytest.raises(CheckpointError, match="custom_objects={'net'.*trusted=True"):
        load(path, plain())
    for options in {"trusted": True}, {"custom_objects": {"net": torch.nn.Linear(3, 1)}}:
        assert torch.equal(recall_rl.get_modules(load(path, plain(), **options))["RewardModel"].weight, net.weight)
