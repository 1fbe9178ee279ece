import functools
import io
import random
import subprocess
import sys
import threading

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnvWrapper, VecNormalize

import recall_rl
from recall_rl import Agent, CheckpointError, RecurrentPPO, load
from recall_rl.agents.checkpoints.manifest import read_manifest
from recall_rl.agents.sb3.checkpoints.carried import channels_last
from tests.agents.checkpoints.models import LSTM, MEMORY, numbers, play, ppo, rewrite, sac, task, weights
from tests.tasks import ACTION_SPACES, OBSERVATION_SPACES, Anything, Gates


class Tally(VecEnvWrapper):
    """A layer with a module of its own."""

    def __init__(self, venv):
        super().__init__(venv)
        self.module = torch.nn.Linear(1, 1)

    def get_modules(self):
        return {"Module:Tally": self.module}

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        self.module.bias.data += 1
        return self.venv.step_wait()


class Doubled(FlattenExtractor):
    def forward(self, observations):
        return 2 * super().forward(observations)


class Tagged(RecurrentPPO):
    def __init__(self, *args, tag="none", **kwargs):
        self.tag, self._saved_counts = tag, {}
        super().__init__(*args, **kwargs)


@pytest.mark.parametrize("n_envs", [None, 2, 3])
@pytest.mark.parametrize("build", [ppo, sac])
def test_everything_comes_back_with_any_number_of_envs(path, build, n_envs):
    model = build(gamma=0.9, stats_window_size=7).learn(64)
    model.save(path)
    loaded = type(model).load(path, n_envs and task(n_envs))
    assert type(loaded) is type(model)
    assert numbers(loaded) == numbers(model) != numbers(build())
    assert (loaded.num_timesteps, loaded._n_updates, loaded.gamma) == (64, model._n_updates, 0.9)
    assert loaded.ep_info_buffer == model.ep_info_buffer
    assert loaded.ep_info_buffer.maxlen == 7
    if n_envs is None:
        with pytest.raises(ValueError, match="no env"):
            loaded.learn(1)
        loaded.set_env(task(4))
        assert numbers(loaded) == numbers(model)
    assert not torch.equal(weights(loaded.learn(48, reset_num_timesteps=False)), weights(model))


@pytest.mark.parametrize(
    "pair", [*((name, None) for name in OBSERVATION_SPACES), *((None, name) for name in ACTION_SPACES)], ids=str
)
def test_every_space_comes_back(path, pair):
    env = Anything(OBSERVATION_SPACES.get(pair[0]), ACTION_SPACES.get(pair[1]))
    model = ppo(env)
    model.save(path)
    loaded, obs = load(path), env.reset(seed=0)[0]
    assert (loaded.observation_space, loaded.action_space) == (model.observation_space, model.action_space)
    assert channels_last(loaded) == channels_last(model)
    np.testing.assert_equal(Agent.load(path).act(obs), model.agent().act(obs))
    loaded.set_env(env)


def test_loading_leaves_the_global_generators_alone(path, trained):
    def draws(between):
        random.seed(5), np.random.seed(5), torch.manual_seed(5)
        between()
        return random.random(), np.random.rand(), torch.rand(1).item()

    trained.policy.save(path.with_name("policy"))
    same, other = task(), task(3)
    for action in (
        lambda: load(path, same),
        lambda: load(path, seed=3).set_env(other),
        lambda: Agent.load(path),
        lambda: recall_rl.MemoryPolicy.load(path.with_name("policy")),
        lambda: trained.save(path),
    ):
        assert draws(action) == draws(lambda: None)


def test_paths_and_streams(tmp_path, trained):
    (tmp_path / "run").mkdir()
    trained.save(str(tmp_path / "run"))
    trained.save(tmp_path / "new" / "run.v1")
    trained.save(stream := io.BytesIO())
    assert (tmp_path / "run.zip").is_file()
    for place in tmp_path / "run", tmp_path / "new" / "run.v1", stream:
        assert numbers(load(place)) == numbers(trained)
    with pytest.raises(FileNotFoundError, match=r"nope\.zip: "):
        load(tmp_path / "nope.zip")


def test_overrides_apply_and_a_misspelt_one_is_an_error(path, trained):
    loaded = load(path, task(), n_steps=8, learning_rate=0.0, normalize_reward=True)
    assert loaded.learn(1, reset_num_timesteps=False).num_timesteps == 64 + 16
    assert torch.equal(weights(loaded), weights(trained))
    for open_it in load, RecurrentPPO.load:
        with pytest.raises(TypeError, match="'lerning_rate'. Did you mean 'learning_rate'"):
            open_it(path, lerning_rate=0.1)
    with pytest.raises(ValueError, match="gamma must be"):
        load(path, gamma=2)
    with pytest.warns(UserWarning, match="Did you mean 'learning_rate'"):
        load(path, custom_objects={"lerning_rate": 0.1})
    with pytest.raises(ValueError, match="Observation spaces do not match"):
        load(path, gym.make("CartPole-v1"))
    with pytest.raises(CheckpointError, match="RecurrentPPO, not a RecurrentSAC"):
        recall_rl.RecurrentSAC.load(path)


def test_a_new_entropy_coefficient_is_not_undone(path):
    sac().learn(24).save(path)
    assert load(path, ent_coef=0.25).log_ent_coef.exp().flatten()[0].item() == pytest.approx(0.25)


def test_a_setting_that_the_file_lacks_gets_its_default(path):
    ppo(gae_lambda=0.5).save(path)
    rewrite(path, {"recall.json": lambda manifest: manifest["settings"].pop("gae_lambda")})
    assert load(path).gae_lambda == 0.95


def test_schedules(path):
    def curve(progress):
        return 1e-3 * progress**2 + 0 / progress

    ppo(learning_rate=curve, clip_range=LinearSchedule(0.3, 0.1, 0.7), clip_range_vf=1 / 3).save(path)
    loaded, point = load(path), 0.12345
    assert loaded.clip_range(point) == LinearSchedule(0.3, 0.1, 0.7)(point)
    assert loaded.clip_range_vf(point) == 1 / 3
    assert curve(point) != loaded.lr_schedule(point) == pytest.approx(curve(point), rel=1e-4)
    assert load(path, custom_objects={"learning_rate": curve}).lr_schedule(point) == curve(point)
    loaded.save(path)
    assert load(path).lr_schedule(point) == loaded.lr_schedule(point)


def test_users_classes_go_by_name(path):
    class Local(torch.nn.ReLU):
        pass

    options = {"features_extractor_class": Doubled, "activation_fn": Local, "optimizer_class": torch.optim.SGD}
    model = Tagged("MemoryPolicy", task(), policy_kwargs=MEMORY | options, n_steps=8, tag=("a", {1: 2.5}))
    model._saved_counts["seen"], model.remark = np.arange(40), {"by": "me"}
    model.save(path)
    loaded = RecurrentPPO.load(path)
    assert (type(loaded), loaded.tag, loaded.n_steps, loaded.remark) == (Tagged, ("a", {1: 2.5}), 8, {"by": "me"})
    assert loaded.policy_kwargs == model.policy_kwargs
    assert loaded._saved_counts["seen"].tolist() == list(range(40))
    rewrite(path, {"recall.json": lambda manifest: manifest.update(algorithm="gone:Gone")})
    assert play(Agent.load(path)) == play(model.agent())
    assert type(load(path, custom_objects={"algorithm": Tagged})) is Tagged


def test_a_function_in_the_settings_must_be_passed_again(path):
    ppo(policy_kwargs=MEMORY | {"activation_fn": functools.partial(torch.nn.LeakyReLU, 0.3)}).save(path)
    assert load(path).policy.activation_fn().negative_slope == 0.3
    ppo(policy_kwargs=MEMORY | {"activation_fn": lambda: torch.nn.ELU()}).save(path)
    with pytest.raises(CheckpointError, match="custom_objects={'activation_fn'"):
        load(path)
    assert load(path, custom_objects={"activation_fn": torch.nn.ELU}).policy.activation_fn is torch.nn.ELU


def test_an_unstorable_attribute_can_be_excluded(path, trained):
    trained.lock = threading.Lock()
    trained.save(path, exclude=["lock"])
    assert not hasattr(load(path), "lock")
    with pytest.raises(ValueError, match="Did you mean 'rollout_buffer'"):
        trained.save(path, include=["rolout_buffer"])


def test_normalisation_follows_the_model(path):
    model = ppo(VecNormalize(task(discrete=False), clip_obs=3.0)).learn(64)
    model.save(path)
    load(path).save(path)  # with no env in between
    expected = play(model.agent())
    assert expected != play(recall_rl.agents.sb3.predict.snapshot(model.policy, None))
    assert play(Agent.load(path)) == play(load(path).agent()) == expected
    late = load(path)
    late.set_env(task(discrete=False))
    frozen = VecNormalize(task(1, discrete=False), training=False)
    for loaded in load(path, gym.make("Memory1D-v0", discrete=False)), load(path, frozen), late:
        assert play(loaded.agent()) == expected
        layer = loaded.get_vec_normalize_env()
        assert (layer.ret_rms.var, layer.clip_obs, layer.training) == (model.env.ret_rms.var, 3.0, layer is not frozen)
    with pytest.raises(ValueError, match="normalises no observations"):
        load(path, VecNormalize(task(discrete=False), norm_obs=False))


def test_a_layers_modules_survive_a_time_without_it(path):
    model = ppo(Tally(task())).learn(32)
    bias = model.env.module.bias.item()
    model.save(path)
    load(path, task()).learn(32).save(path)
    assert load(path, Tally(task(3))).env.module.bias.item() == bias
    late = load(path)
    for env in Tally(task(1)), task(), Tally(task()):
        late.set_env(env)
    assert recall_rl.get_modules(late)["Module:Tally"].bias.item() == bias


def test_the_need_for_masks_is_kept(path):
    ppo(Gates()).learn(16).save(path)
    with pytest.raises(ValueError, match="needs action_masks"):
        Agent.load(path).act(np.zeros(1, np.float32))


@pytest.mark.parametrize(
    "build",
    [
        lambda: ppo(policy="MlpLstmPolicy", policy_kwargs=LSTM | {"lstm_hidden_size": 5, "n_lstm_layers": 2}),
        lambda: ppo(policy_kwargs={"core": "gru", "memory_size": 12, "previous_action": True}),
        lambda: ppo(task(discrete=False), use_sde=True),
        lambda: sac(policy_kwargs={"core": "gru", "memory_size": 12, "net_arch": [7]}),
    ],
)
def test_a_policy_alone(path, build):
    policy = build().learn(32).policy
    policy.save(path)
    loaded, obs = type(policy).load(path), np.linspace(-1, 1, 5, dtype=np.float32)[:, None]
    np.testing.assert_equal(loaded.predict(obs, deterministic=True), policy.predict(obs, deterministic=True))
    with pytest.raises(CheckpointError, match="a policy alone"):
        load(path)


def test_init_path_starts_a_new_run_from_the_weights(path):
    source = ppo(VecNormalize(task())).learn(64)
    source.save(path)
    model = ppo(task(3), init_path=path, seed=1, learning_rate=0.1)
    assert torch.equal(weights(model), weights(source))
    assert (model.num_timesteps, len(model.policy.optimizer.state), model.learning_rate) == (0, 0, 0.1)
    assert model.get_vec_normalize_env().obs_rms.mean == source.env.obs_rms.mean
    assert model.learn(1).num_timesteps == 48
    with pytest.raises(CheckpointError, match=r"model\.zip.*Nothing of the older agent's action fits"):
        ppo(Anything(spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (2,))), init_path=path)


STOCK = [sb3.A2C, sb3.PPO, sb3.DQN, sb3.SAC, sb3.TD3, sb3.DDPG] + [getattr(sb3_contrib, n) for n in sb3_contrib.__all__]


def stock_model(algorithm):
    is_discrete = algorithm.__name__ in ("DQN", "QRDQN", "MaskablePPO")
    env = Gates() if algorithm is sb3_contrib.MaskablePPO else task(1, discrete=is_discrete)
    accepted = recall_rl.agents.sb3.checkpoints.modules.setting_names(algorithm)
    settings = {"buffer_size": 64, "learning_starts": 12, "batch_size": 8, "n_epochs": 1, "n_delta": 2}
    settings |= {} if "buffer_size" in accepted else {"n_steps": 8}
    settings = {name: value for name, value in settings.items() if name in accepted}
    policy, options = ("MlpLstmPolicy", LSTM) if "Recurrent" in algorithm.__name__ else ("MlpPolicy", {"net_arch": [8]})
    return algorithm(policy, env, policy_kwargs=dict(options), seed=0, **settings).learn(16)


@pytest.mark.parametrize("algorithm", STOCK)
def test_every_stock_algorithm_in_both_directions(path, algorithm):
    model = stock_model(algorithm)
    recall_rl.save(model, path)
    loaded = load(path, model.env)
    assert type(loaded) is algorithm
    assert numbers(loaded) == numbers(algorithm.load(path)) == numbers(model)
    obs = np.array([0.3], np.float32)
    np.testing.assert_allclose(Agent.load(path).act(obs), model.predict(obs, deterministic=True)[0], atol=1e-6)
    loaded.save(path)  # SB3's own
    assert read_manifest(path) is None
    assert isinstance(plain := load(path, model.env), algorithm)
    assert torch.equal(weights(plain), weights(model))
    assert algorithm is not sb3_contrib.ARS or torch.equal(plain.weights, weights(model))
    assert plain.learn(8, reset_num_timesteps=False).num_timesteps > model.num_timesteps


def test_a_stock_models_providers(path):
    def rewarded(env):
        return VecNormalize(recall_rl.RewardWrapper(env, [recall_rl.RND(strength=0.3)], extrinsic_strength=0.5))

    model = sb3.PPO("MlpPolicy", rewarded(task()), n_steps=160, batch_size=160, n_epochs=1).learn(1)
    assert any("RND" in name for name in numbers(model))
    recall_rl.save(model, path)
    recall_rl.save(alone := load(path), path)
    assert (type(alone.reward_providers[0]), alone.reward_providers[0].strength) == (recall_rl.RND, 0.3)
    assert numbers(alone) == numbers(model)
    alone.set_env(task())
    for loaded in alone, load(path, task(3)), load(path, VecNormalize(task())), load(path, rewarded(task())):
        assert (type(loaded.env), type(loaded.env.venv)) == (VecNormalize, recall_rl.RewardWrapper)
        assert (loaded.env.venv.providers, loaded.env.venv.extrinsic_strength) == (loaded.reward_providers, 0.5)
        assert numbers(loaded) == numbers(model)


def test_eval_callback_saves_a_stock_models_best_as_a_checkpoint(tmp_path):
    callback = recall_rl.EvalCallback(task(1), eval_freq=8, n_eval_episodes=1, best_model_save_path=tmp_path, verbose=0)
    sb3.A2C("MlpPolicy", VecNormalize(make_vec_env("Memory1D-v0")), seed=0).learn(8, callback)
    assert read_manifest(tmp_path / "best_model.zip")["vec_normalize"]


def test_the_manifest_is_read_without_torch(path, trained):
    script = (
        "import sys, recall_rl; from recall_rl.agents.checkpoints.manifest import read_manifest;"
        "recall_rl.CheckpointError, recall_rl.Agent; manifest = read_manifest(sys.argv[1]);"
        "print(manifest['algorithm'], manifest['num_timesteps'], 'torch' in sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, check=True).stdout
    assert output.split() == ["recall_rl:RecurrentPPO", "64", "False"]
