import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecMonitor, VecNormalize

import recall_rl
from recall_rl import Curiosity, EpisodicNovelty, RewardWrapper
from tests.tasks import Anything
from tests.wrappers.rewards.samples import Spy, differences, every_provider, logged, random_demos, tensors
from tests.wrappers.rewards.stairs import Stairs, check_rows

STOCK = {
    "PPO": lambda env: sb3.PPO("MlpPolicy", env, n_steps=64, n_epochs=1, seed=0),
    "RecurrentPPO": lambda env: sb3_contrib.RecurrentPPO(
        "MlpLstmPolicy", env, n_steps=64, n_epochs=1, policy_kwargs={"lstm_hidden_size": 4}, seed=0
    ),
    "SAC": lambda env: sb3.SAC(
        "MlpPolicy", env, train_freq=32, gradient_steps=4, buffer_size=999, policy_kwargs={"net_arch": [8]}
    ),
}


def run(venv, steps):
    venv.reset()
    return np.array([venv.step(np.zeros((venv.num_envs, 1)))[1] for _ in range(steps)])


def test_the_reward_is_the_weighted_sum_and_rows_are_true_stretches_of_episodes():
    spy = Spy(100, strength=0.5)
    venv = RewardWrapper(make_vec_env(Stairs, 4), [spy, Spy(3, name="Other")], extrinsic_strength=2)
    assert (run(venv, 70) == 2 + 50 + 3).all()
    assert [batch["mask"].shape for batch in spy.scored] == [(4, 1 + step % 5) for step in range(70)]
    assert sum(batch["mask"].sum() for batch in spy.trained) == 4 * 256  # passes × steps
    check_rows(spy.scored)
    check_rows(spy.trained)


def test_a_provider_remembers_each_episode_and_no_more():
    provider = EpisodicNovelty()
    venv = RewardWrapper(make_vec_env(Stairs, 1), [provider], extrinsic_strength=0, center_bonuses=False)
    whole = provider.evaluate(random_demos(Stairs(), 1).sample_sequences(None, 1))[0, :5]
    for _ in range(2):  # the second reset falls in mid-episode
        np.testing.assert_allclose(run(venv, 12)[:, 0], np.tile(whole, 3)[:12], rtol=1e-3)


@pytest.mark.parametrize("algorithm", STOCK)
def test_stock_algorithms_learn_from_the_bonus_and_log_it_beside_the_task(algorithm):
    providers = [Spy(100), Curiosity(0, hidden_size=8)]
    model = STOCK[algorithm](VecNormalize(RewardWrapper(make_vec_env(Stairs, 4), providers), norm_reward=False))
    log, before = logged(model), tensors(providers[1].get_modules())
    model.learn(300)
    stored = model.replay_buffer.sample(99).rewards if algorithm == "SAC" else model.rollout_buffer.rewards
    assert stored.min() > 99
    assert (log["rollout/ep_rew_mean"], log["rollout/ep_Spy_mean"]) == (5, 500)
    assert {"Curiosity/forward_loss", "Curiosity/inverse_loss", "Spy/calls"} <= log.keys()
    assert differences(before, tensors(providers[1].get_modules()))
    assert "Module:Curiosity" in recall_rl.get_modules(model)


def test_evaluation_neither_adds_bonuses_nor_trains():
    spy = Spy(100)
    venv = RewardWrapper(make_vec_env(Stairs, 4), [spy])
    model, seen = STOCK["PPO"](venv), []
    for evaluate in evaluate_policy, recall_rl.evaluate:
        evaluate(model, venv, 60, callback=lambda names, _: seen.append(names["reward"]))
    recall_rl.record(venv, model, 4)
    venv.training = False
    assert set(seen) == set(run(venv, 70).flat) == {1}
    assert not spy.scored
    assert not spy.trained


def test_eval_callback_works_under_vec_normalize():
    model = STOCK["PPO"](VecNormalize(RewardWrapper(make_vec_env(Stairs, 2), [Spy(100)])))
    callback = recall_rl.EvalCallback(VecNormalize(make_vec_env(Stairs, 1)), eval_freq=30, verbose=0)
    model.learn(128, callback)
    assert callback.last_mean_reward == 5


def test_a_seeded_run_repeats():
    def weights():
        venv = RewardWrapper(make_vec_env(Stairs, 4), [Curiosity(hidden_size=8)])
        return tensors(recall_rl.get_modules(STOCK["PPO"](venv).learn(512)))

    assert not differences(weights(), weights())


def test_images_reach_the_same_networks_in_either_channel_order():
    env = Anything(spaces.Box(0, 255, (18, 20, 3), np.uint8))
    demos = random_demos(env)
    batch, providers = demos.sample_sequences(None, 2), every_provider(demos)
    RewardWrapper(make_vec_env(lambda: env), providers)
    for provider in providers:
        provider.update(batch)
        np.testing.assert_allclose(provider.evaluate(batch), provider.evaluate(demos.batch_to_torch(batch)), atol=1e-5)


def test_orders_that_would_lose_or_misreport_the_bonus_are_refused():
    with pytest.raises(ValueError, match="inside VecNormalize"):
        RewardWrapper(VecNormalize(make_vec_env(Stairs)), [Spy()])
    with pytest.raises(ValueError, match="RewardWrapper already"):
        RewardWrapper(RewardWrapper(make_vec_env(Stairs), [Spy()]), [Curiosity()])
    with pytest.warns(UserWarning, match="Monitor"), pytest.raises(ValueError, match="VecMonitor must go inside"):
        STOCK["PPO"](VecMonitor(RewardWrapper(make_vec_env(Stairs), [Spy()]))).learn(10)


@pytest.mark.parametrize(
    ("providers", "error", "message"),
    [
        (lambda: [Spy(), Spy()], ValueError, "Two reward providers have the name 'Spy'"),
        (lambda: [Curiosity], TypeError, "instance of RewardProvider"),
        (Curiosity, TypeError, "come in a list"),
        (lambda: [Spy(np.nan)], ValueError, "Spy gave a NaN"),
        (lambda: [Spy(lambda batch: np.ones(7))], ValueError, r"shape \(1, 1\).*shape \(7,\)"),
    ],
)
def test_bad_providers_are_refused(providers, error, message):
    with pytest.raises(error, match=message):
        run(RewardWrapper(make_vec_env(Stairs), providers()), 1)


def test_a_provider_that_has_learned_one_space_refuses_another():
    provider = Curiosity()
    RewardWrapper(make_vec_env(Stairs), [provider])
    with pytest.raises(ValueError, match="Curiosity was set up for"):
        RewardWrapper(make_vec_env(Anything), [provider])


def test_a_function_of_the_user_s_named_evaluate_policy_still_trains():
    def evaluate_policy():
        return STOCK["PPO"](RewardWrapper(make_vec_env(Stairs), [Spy(100)])).learn(64)

    assert evaluate_policy().rollout_buffer.rewards.min() > 99


def test_a_provider_s_edits_to_its_batch_reach_no_other():
    def halve(batch):
        batch["rewards"] *= 0.5
        return batch["rewards"]

    venv = RewardWrapper(make_vec_env(Stairs), [Spy(halve), Spy(halve, name="Other")], extrinsic_strength=0)
    assert (run(venv, 3) == 1).all()


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("update", 0.5, "Spy.update must return a dict"),
        ("update", {"loss": np.ones(3)}, "one number for 'loss'"),
        ("get_modules", [], "must return a dict by name"),
        ("get_modules", {"Module:Spy": np.ones(3)}, "'Module:Spy' needs state_dict"),
    ],
)
def test_a_method_that_returns_the_wrong_thing_is_named(method, result, message):
    spy = Spy()
    setattr(spy, method, lambda *_: result)
    with pytest.raises(TypeError, match=message):
        run(RewardWrapper(make_vec_env(Stairs, 8), [spy]), 32)


def test_a_provider_that_learns_and_names_no_modules_is_warned():
    spy = Spy()
    spy.optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
    with pytest.warns(UserWarning, match="no checkpoint will hold"):
        RewardWrapper(make_vec_env(Stairs), [spy])


def test_frames_stacked_outside_are_warned_of():
    with pytest.warns(UserWarning, match="VecFrameStack changes the spaces"):
        STOCK["PPO"](VecFrameStack(RewardWrapper(make_vec_env(Stairs), [Spy()]), 2)).learn(64)
