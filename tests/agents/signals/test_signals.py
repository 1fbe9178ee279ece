import io

import numpy as np
import pytest
import sb3_contrib
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import recall_rl
from recall_rl import Cloning, Curiosity, EpisodicNovelty, RewardWrapper
from tests.tasks import ACTION_SPACES, OBSERVATION_SPACES, Anything, quick_model
from tests.wrappers.rewards.samples import Spy, differences, every_provider, logged, random_demos, tensors
from tests.wrappers.rewards.stairs import Stairs, check_rows

both = pytest.mark.parametrize("algo", ["ppo", "sac"])


class OwnForward(sb3_contrib.ppo_recurrent.MlpLstmPolicy):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)


@both
@pytest.mark.parametrize(
    ("observations", "actions"),
    [("nested", "hybrid nested"), ("small image", "multibinary"), ("discrete from 5", "multidiscrete"),
     ("scalar box", "scalar box"), ("tiny image", "discrete from 5")],
)  # fmt: skip
def test_any_mix_trains_every_module_and_is_logged(algo, observations, actions):
    env = Anything(OBSERVATION_SPACES[observations], ACTION_SPACES[actions])
    demos = random_demos(env)
    model = quick_model(algo, env, reward_providers=every_provider(demos), cloning=Cloning(demos))
    log, before = logged(model), {name: tensors({name: one}) for name, one in model.get_modules().items()}
    model.learn(48).dump_logs()
    assert {"Module:Curiosity", "Module:RND", "Module:EpisodicNovelty", "Module:GAIL", "Module:Watcher"} < set(before)
    for name, module in model.get_modules().items():
        after = tensors({name: module})
        assert after.keys() != before[name].keys() or differences(before[name], after), name
    losses = "discriminator_loss", "gradient_penalty", "expert_estimate", "policy_estimate"
    assert {"rollout/ep_GAIL_mean", "Curiosity/forward_loss", "cloning/loss", *(f"GAIL/{k}" for k in losses)} < set(log)


@both
def test_providers_see_raw_steps_and_true_endings_under_vec_normalize(algo):
    spy = Spy(100, strength=0.5)
    model = quick_model(algo, VecNormalize(make_vec_env(Stairs, 2), clip_obs=1), reward_providers=[spy])
    log = logged(model)
    model.learn(96, recall_rl.EvalCallback(Stairs(), eval_freq=20, verbose=0)).dump_logs()
    check_rows(spy.scored)
    check_rows(spy.trained)
    assert (log["rollout/ep_rew_mean"], log["eval/mean_reward"], log["rollout/ep_Spy_mean"]) == (5, 5, 250)
    if algo == "sac":  # in the env's units, not the buffer's
        assert max(batch["actions"].max() for batch in spy.trained) > 1


def test_frames_stacked_outside_vec_normalize_are_taken_as_the_policy_sees_them():
    spy = Spy()
    quick_model("ppo", VecFrameStack(VecNormalize(make_vec_env(Stairs)), 3), reward_providers=[spy]).learn(16)
    assert spy.scored[0]["obs"].shape[2:] == (3,)


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_ppo_gives_each_signal_its_own_discount_and_value(ending):
    providers = [Spy(1, strength=2, gamma=0.5), Spy(3, strength=-1, gamma=0.9, name="Other")]
    options = {"gae_lambda": 1, "n_steps": 10, "learning_rate": 0, "extrinsic_strength": 0}
    model = quick_model("ppo", Stairs(ending), reward_providers=providers, **options)
    model.get_modules()["Value:Spy"].bias.data[:] = 7
    rollout, left = model.learn(10).rollout_buffer, np.tile(np.arange(5, 0, -1), 2)
    first = (1 - 0.5**left) / 0.5 + (ending == "truncated") * 0.5**left * 7
    second = 3 * (1 - 0.9**left) / 0.1
    np.testing.assert_allclose(rollout.signals[:, 1], [first, second], rtol=1e-5)
    np.testing.assert_allclose(rollout.advantages[:, 0], 2 * (first - 7) - second, rtol=1e-5)


def test_sac_gives_each_signal_its_own_discount_and_value():
    class Flat(Stairs):
        def step(self, action):
            return np.ones(1, np.float32), *super().step(action)[1:]

    providers = [Spy(1, strength=0.5, gamma=0.5), Spy(-1, gamma=0, name="Other")]
    options = {"learning_rate": 0.02, "tau": 0.2, "gradient_steps": 30, "n_steps": 2, "gamma": 0, "ent_coef": 0.01}
    model = quick_model("sac", Flat("truncated"), "MlpPolicy", reward_providers=providers, **options).learn(40)
    hidden = model.critic.q_networks[0][:-1](torch.tensor([[1.0, 0.0]]))
    values = [model.get_modules()[f"Value:{name}"].layers[0](hidden).item() for name in ("Spy", "Other")]
    assert values == pytest.approx([0.5 / (1 - 0.5), -1], abs=0.1)
    assert model.critic.q_networks[0][-1](hidden).item() == pytest.approx(1, abs=0.1)


def test_sac_scores_old_steps_with_the_provider_as_it_is_now():
    spy = Spy(1)
    model = quick_model("sac", Stairs(), reward_providers=[spy]).learn(20)
    spy.value = lambda batch: batch["obs"][:, :-1, 0]
    batch = model.learner.sample(16)
    np.testing.assert_array_equal(batch.returns[1], batch.observations[batch.used[batch.now], 0])
    assert (batch.rewards == 1).all()


@both
def test_a_provider_remembers_the_episode_across_rollouts_and_windows(algo):
    provider = EpisodicNovelty(learning_rate=0)
    provider.update, provider._traits = lambda batch: {}, provider._traits._replace(is_centred=False)
    options = {"n_steps": 3, "gae_lambda": 0} if algo == "ppo" else {"sequence_length": 2}
    provider.gamma = 0
    model = quick_model(algo, Stairs(), reward_providers=[provider], **options).learn(24)
    whole = provider.evaluate(random_demos(Stairs(), 1).sample_sequences(None, 1))[0]
    if algo == "ppo":
        heights, rewards = model.rollout_buffer.observations, model.rollout_buffer.signals[0, 1]
    else:
        batch = model.learner.sample(32)
        heights, rewards = batch.observations[batch.used[batch.now]], batch.returns[1]
    np.testing.assert_allclose(rewards, whole[heights.flatten().astype(int)], rtol=1e-3)


def test_a_rollout_that_a_callback_stops_still_counts_towards_the_episode():
    class Stop(BaseCallback):
        def _on_step(self):
            return self.n_calls < 2

    model = quick_model("ppo", Stairs(), reward_providers=[Spy()], n_steps=3)
    log = logged(model)
    model.learn(9, Stop()).learn(3, reset_num_timesteps=False)
    assert log["rollout/ep_Spy_mean"] == 5


@both
def test_with_no_extrinsic_strength_the_task_s_reward_changes_nothing(algo):
    def weights(reward, strength):
        options = {"reward_providers": [Curiosity(hidden_size=8)], "extrinsic_strength": strength}
        return tensors(quick_model(algo, Stairs(reward=reward), **options).learn(32).get_modules())

    assert not differences(weights(1, 0), weights(-9, 0))
    assert differences(weights(1, 0.5), weights(-9, 0.5))


@pytest.mark.parametrize(
    ("algo", "policy", "options", "settings"),
    [
        ("ppo", "MemoryPolicy", {}, {"clip_range_vf": 0.001}),
        ("ppo", "MemoryPolicy", {"shared_lstm": True, "previous_action": True, "net_arch": []}, {}),
        ("ppo", "MlpLstmPolicy", {"enable_critic_lstm": False, "lstm_hidden_size": 4}, {"normalize_reward": True}),
        ("ppo", OwnForward, {"lstm_hidden_size": 4}, {}),
        ("sac", "MemoryPolicy", {}, {}),
    ],
)
def test_kernels_agree_with_torch(algo, policy, options, settings):
    def weights(policy, use_kernels):
        providers = [Spy(lambda batch: batch["obs"][:, 1:, 0], gamma=0.8), Spy(2, name="Other")]
        model = quick_model(
            algo, Anything(action_space=ACTION_SPACES["box"]), policy, options, reward_providers=providers,
            use_kernels=use_kernels, learning_rate=3e-3, **settings,
        )  # fmt: skip
        return tensors(model.learn(48).get_modules())

    fast = weights("MlpLstmPolicy" if policy is OwnForward else policy, True)
    torch.testing.assert_close(fast, weights(policy, False), atol=2e-4, rtol=2e-3)


@both
def test_a_reward_wrapper_s_providers_are_adopted_and_counted_once(algo):
    def weights(wrapped):
        provider, venv = Spy(lambda batch: batch["obs"][:, :-1, 0]), make_vec_env(Stairs)
        if wrapped:
            model = quick_model(algo, RewardWrapper(venv, [provider], extrinsic_strength=0.5))
        else:
            model = quick_model(algo, venv, reward_providers=[provider], extrinsic_strength=0.5)
        assert model.reward_providers == [provider]
        return tensors(model.learn(32).get_modules())

    assert not differences(weights(True), weights(False))


@both
def test_what_would_be_silently_ignored_is_refused(algo):
    with pytest.raises(ValueError, match="Two reward providers have the name 'Spy'"):
        quick_model(algo, RewardWrapper(make_vec_env(Stairs), [Spy()]), reward_providers=[Spy()])
    with pytest.raises(ValueError, match="Set it in one place"):
        quick_model(algo, RewardWrapper(make_vec_env(Stairs), [], extrinsic_strength=0), extrinsic_strength=2)
    with pytest.raises(ValueError, match="extrinsic_strength"):
        quick_model(algo, Stairs(), extrinsic_strength=-1)
    with pytest.raises(TypeError, match="must be a Cloning"):
        quick_model(algo, Stairs(), cloning="expert.demo")
    model = quick_model(algo, Stairs())
    model.set_env(RewardWrapper(make_vec_env(Stairs), [Spy()]))
    with pytest.raises(ValueError, match=r"not built with: \['Spy'\]"):
        model.learn(1)
    model.reward_providers.append(Spy())
    with pytest.raises(ValueError, match="cannot change"):
        model.learn(1)


def test_stock_recurrent_ppo_still_opens_the_file():
    model = quick_model("ppo", Stairs(), "MlpLstmPolicy", {"lstm_hidden_size": 4}, reward_providers=[Curiosity()])
    model.learn(16).save(file := io.BytesIO())
    file.seek(0)
    stock = sb3_contrib.RecurrentPPO.load(file)
    assert not differences(tensors({"": stock.policy}), tensors({"": model.policy}))
