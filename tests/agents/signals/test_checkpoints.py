"""Everything that providers and cloning have learned comes back, with no env and no demonstration file."""

import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import recall_rl
from recall_rl import GAIL, RND, Cloning, Curiosity, EpisodicNovelty, RewardWrapper
from tests.tasks import Anything, quick_model
from tests.wrappers.rewards.samples import Spy, differences, every_provider, random_demos, tensors

KINDS = "ppo", "sac", "stock ppo", "stock sac"


def new_env(n_envs=20):
    return make_vec_env("Memory1D-v0", n_envs, seed=0, env_kwargs={"discrete": False})


def demos():
    return random_demos(gym.make("Memory1D-v0", discrete=False))


def build(kind, providers, normalize=False, **options):
    outer = VecNormalize if normalize else lambda venv: venv
    if kind in ("ppo", "sac"):
        pace = {"n_steps": 5, "batch_size": 50} if kind == "ppo" else {"train_freq": 5}
        return quick_model(kind, outer(new_env()), reward_providers=providers, **pace | options)
    venv, small = outer(RewardWrapper(new_env(), providers)), {"policy_kwargs": {"net_arch": [8]}, "seed": 0}
    if kind == "stock ppo":
        return sb3.PPO("MlpPolicy", venv, n_steps=5, batch_size=50, n_epochs=1, **small)
    return sb3.SAC("MlpPolicy", venv, train_freq=5, buffer_size=4000, **small)


def findings(model, providers):
    batch = demos().sample_sequences(None, 4, rng=0)
    rewards = {provider.name: torch.from_numpy(provider.evaluate(batch)) for provider in providers}
    assert all(one.any() for one in rewards.values())
    return tensors(recall_rl.get_modules(model)) | rewards


def check_in_this_process(folder):
    for kind in KINDS:
        saved, path = torch.load(folder / f"{kind}.pt"), folder / f"{kind}.zip"
        model = recall_rl.load(path)
        assert model.num_timesteps == 2_000
        assert [provider.name for provider in model.reward_providers] == ["Curiosity", "GAIL"]
        assert not differences(saved, findings(model, model.reward_providers)), kind

        model = recall_rl.load(path, new_env())
        assert not differences(saved, findings(model, model.reward_providers)), kind
        model.learn(600, reset_num_timesteps=False)
        changed = differences(saved, findings(model, model.reward_providers))
        assert {"Policy", "Module:Curiosity", "Module:GAIL"} <= {key.split("/")[0] for key in changed}, kind


@pytest.mark.long
def test_a_new_process_finds_everything_identical_and_trains_on(tmp_path):
    demos().save(tmp_path / "expert")
    for kind in KINDS:
        providers = [Curiosity(0.1, hidden_size=8), GAIL(tmp_path / "expert", hidden_size=8)]
        model = build(kind, providers).learn(2_000)
        recall_rl.save(model, tmp_path / f"{kind}.zip")
        saved = findings(model, providers)
        assert saved["Module:GAIL/adam.exp_avg_0"].any()
        torch.save(saved, tmp_path / f"{kind}.pt")
    shutil.rmtree(tmp_path / "expert")
    subprocess.run([sys.executable, "-m", __name__, tmp_path], check=True, cwd=Path(__file__).parents[3])


@pytest.mark.parametrize("kind", KINDS)
def test_a_resumed_run_is_the_uninterrupted_one(kind, tmp_path):
    options = {"cloning": Cloning(demos(), steps=1000)} if kind in ("ppo", "sac") else {}
    options |= {"normalize_reward": True} if kind == "ppo" else {}
    model = build(kind, every_provider(demos()), normalize=True, **options).learn(300)
    recall_rl.save(model, tmp_path / "run.zip", include=["replay_buffer"] if "sac" in kind else None)
    wanted = tensors(recall_rl.get_modules(model.learn(300, reset_num_timesteps=False)))
    resumed = recall_rl.load(tmp_path / "run.zip", new_env()).learn(300, reset_num_timesteps=False)
    assert not differences(wanted, tensors(recall_rl.get_modules(resumed)))


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_a_loaded_model_takes_other_envs_and_more_providers(algo, tmp_path):
    model = quick_model(algo, RewardWrapper(new_env(4), [Curiosity(hidden_size=8), Spy(2)])).learn(64)
    model.save(tmp_path / "run.zip")
    saved = tensors(model.get_modules())
    for env in new_env(2), RewardWrapper(new_env(4), [Curiosity(hidden_size=8), Spy(2)]):
        loaded = recall_rl.load(tmp_path / "run.zip", env)
        assert not differences(saved, tensors(recall_rl.get_modules(loaded)))
        assert loaded.reward_providers[1].value == 2
        loaded.learn(32, reset_num_timesteps=False).set_env(new_env(3 if algo == "ppo" else loaded.n_envs))
        loaded.learn(32, reset_num_timesteps=False)
    more = [GAIL(demos()), Curiosity(hidden_size=8)]
    loaded = recall_rl.load(tmp_path / "run.zip", new_env(4), reward_providers=more)
    assert all(torch.equal(saved[key], value) for key, value in tensors(more[1].get_modules()).items())
    assert loaded.learn(64, reset_num_timesteps=False).get_modules()["Module:GAIL"].baseline != 0


@pytest.mark.parametrize("kind", ["stock ppo", "ppo"])
@pytest.mark.parametrize("outer", [VecNormalize, lambda venv: venv], ids=["normalised", "raw"])
def test_images_mean_the_same_to_a_provider_however_it_is_loaded(kind, outer, tmp_path):
    def pictures():
        return Anything(spaces.Box(0, 255, (5, 6, 3), np.uint8))

    shown, spy = random_demos(pictures()), Spy()
    providers = [RND(hidden_size=8), GAIL(shown, hidden_size=8)]
    venv = outer(RewardWrapper(make_vec_env(pictures, 8), [*providers, spy]))
    model = quick_model(kind, venv) if kind == "ppo" else sb3.PPO("MlpPolicy", venv, n_steps=32, n_epochs=1)
    recall_rl.save(model.learn(1), tmp_path / "run.zip")
    assert (
        {batch["obs"].shape[2:] for batch in spy.scored + spy.trained} == {spy.observation_space.shape} == {(3, 5, 6)}
    )
    batch = shown.sample_sequences(None, 2, rng=0)
    alone = recall_rl.load(tmp_path / "run.zip")
    for loaded in alone, recall_rl.load(tmp_path / "run.zip", make_vec_env(pictures, 8)):
        for saved, back in zip(providers, loaded.reward_providers, strict=False):
            np.testing.assert_array_equal(back.evaluate(batch), saved.evaluate(batch))
    alone.set_env(make_vec_env(pictures, 8))
    spy = alone.learn(1, reset_num_timesteps=False).reward_providers[2]
    assert {batch["obs"].shape[2:] for batch in spy.scored} == {spy.observation_space.shape}


def test_a_stock_run_resumes_with_other_providers(tmp_path):
    model = build("stock ppo", [Curiosity(hidden_size=8), EpisodicNovelty(hidden_size=4)]).learn(100)
    recall_rl.save(model, tmp_path / "run.zip")
    changed = [EpisodicNovelty(hidden_size=4), GAIL(demos(), memory_size=3), Spy()]
    loaded = recall_rl.load(tmp_path / "run.zip", new_env(), reward_providers=changed)
    loaded.learn(0, reset_num_timesteps=False)
    saved, resumed = (one.env.state_dict()["providers"]["EpisodicNovelty"]["state"] for one in (model, loaded))
    assert saved.any()
    np.testing.assert_array_equal(resumed, saved)
    assert recall_rl.get_modules(loaded.learn(200, reset_num_timesteps=False))["Module:GAIL"].baseline != 0


def test_a_loaded_stock_model_drops_no_provider_of_its_env_and_keeps_its_episodes(tmp_path):
    model = build("stock ppo", [Spy()]).learn(100)
    recall_rl.save(model, tmp_path / "run.zip")
    with pytest.warns(UserWarning, match="RND"):
        loaded = recall_rl.load(tmp_path / "run.zip", RewardWrapper(new_env(), [Spy(), RND()]))
    assert [provider.name for provider in loaded.reward_providers] == ["Spy", "RND"]
    recall_rl.load(tmp_path / "run.zip", model.env)
    assert model.learn(100, reset_num_timesteps=False).num_timesteps == 200


if __name__ == "__main__":
    check_in_this_process(Path(sys.argv[1]))
