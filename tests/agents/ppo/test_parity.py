"""The same script gives the same run here and in sb3-contrib."""

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

import recall_rl
from tests.tasks import Anything

IMAGE = spaces.Box(0, 255, (36, 36, 3), np.uint8)
VECTOR = spaces.Box(-1, 1, (3,))
SMALL = {"lstm_hidden_size": 20, "net_arch": [9]}
CASES = {
    "discrete": ({}, {}),
    "box": ({"action_space": spaces.Box(-0.5, 0.5, (2,))}, {"ent_coef": 0.1, "clip_range_vf": 0.01}),
    "two layers, relu": ({}, {"policy_kwargs": SMALL | {"n_lstm_layers": 2, "activation_fn": nn.ReLU}}),
    "elu": ({}, {"policy_kwargs": SMALL | {"activation_fn": nn.ELU}, "ent_coef": 0.1}),
    "shared": ({}, {"policy_kwargs": SMALL | {"shared_lstm": True, "enable_critic_lstm": False}}),
    "plain critic": ({}, {"policy_kwargs": SMALL | {"enable_critic_lstm": False}, "normalize_advantage": False}),
    "categories": ({"observation_space": spaces.Discrete(5)}, {"batch_size": None, "ent_coef": 0.1}),
    "gsde": ({"action_space": spaces.Box(-1, 1, (2,))}, {"use_sde": True, "sde_sample_freq": 4}),
    "early stop": ({}, {"target_kl": 1e-5}),
    "sgd": ({}, {"policy_kwargs": SMALL | {"optimizer_class": torch.optim.SGD}, "max_grad_norm": 0.01}),
    "image": ({"observation_space": IMAGE}, {"policy": "CnnLstmPolicy", "learning_rate": 1e-5}),
    "dict, two extractors": (
        {"observation_space": spaces.Dict(image=IMAGE, vector=VECTOR)},
        {
            "policy": "MultiInputLstmPolicy",
            "policy_kwargs": SMALL | {"share_features_extractor": False},
            "learning_rate": 1e-5,
        },
    ),
}


def build(algorithm, env_kwargs, settings, **extra):
    env = make_vec_env(lambda: Anything(**env_kwargs), 3)
    defaults = {"policy": "MlpLstmPolicy", "n_steps": 16, "batch_size": 20, "n_epochs": 2, "learning_rate": 3e-3}
    return algorithm(env=env, seed=3, device="cpu", **defaults | {"policy_kwargs": SMALL} | settings | extra)


@pytest.mark.parametrize("use_kernels", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_training_gives_the_same_weights_and_logs(case, use_kernels):
    stock = build(sb3_contrib.RecurrentPPO, *CASES[case])
    before = stock.policy.parameters_to_vector()
    stock.learn(96)
    ours = build(recall_rl.RecurrentPPO, *CASES[case], use_kernels=use_kernels).learn(96)

    assert list(ours.policy.state_dict()) == list(stock.policy.state_dict())
    moved = np.linalg.norm(stock.policy.parameters_to_vector() - before)
    assert np.linalg.norm(ours.policy.parameters_to_vector() - stock.policy.parameters_to_vector()) < 2e-3 * moved
    assert ours.logger.name_to_value == pytest.approx(stock.logger.name_to_value, rel=2e-3, abs=1e-5)


@pytest.mark.parametrize("use_kernels", [True, False])
@pytest.mark.parametrize("action_space", [spaces.Discrete(3), spaces.MultiDiscrete([2, 4]), spaces.Box(-1, 1, (2,))])
def test_losses_and_gradients_match_on_the_same_minibatch(action_space, use_kernels):
    settings = {"learning_rate": 0.0, "n_epochs": 1, "batch_size": None, "ent_coef": 0.05, "max_grad_norm": 1e9}
    settings |= {"clip_range": 0.1, "clip_range_vf": 0.1}
    stock = build(sb3_contrib.RecurrentPPO, {"action_space": action_space}, settings).learn(48)
    ours = build(recall_rl.RecurrentPPO, {"action_space": action_space}, settings, use_kernels=use_kernels).learn(48)
    assert ours.compute_path().name == ("kernels" if use_kernels else "torch")
    # Other weights than those that acted, so that both clips bite.
    weights = stock.policy.parameters_to_vector()
    weights += np.random.default_rng(0).normal(0, 0.15, weights.shape).astype(np.float32)
    for name in "observations", "actions", "values", "log_probs", "advantages", "returns", "episode_starts":
        array = getattr(ours.rollout_buffer, name)
        setattr(stock.rollout_buffer, name, stock.rollout_buffer.swap_and_flatten(array))
    states = ours.rollout_buffer.states[1:].reshape(16, 3, 4, 20).swapaxes(0, 1).reshape(48, 4, 1, 20)
    for index, name in enumerate(["hidden_states_pi", "cell_states_pi", "hidden_states_vf", "cell_states_vf"]):
        setattr(stock.rollout_buffer, name, states[:, index])
    for model in stock, ours:
        model.policy.load_from_vector(weights.copy())
        np.random.seed(0)
        model.train()

    assert 0 < stock.logger.name_to_value["train/clip_fraction"] < 1
    assert ours.logger.name_to_value == pytest.approx(stock.logger.name_to_value, rel=1e-5, abs=1e-6)
    for theirs, mine in zip(stock.policy.parameters(), ours.policy.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, theirs.grad, rtol=1e-4, atol=1e-6)


class Spy(BaseCallback):
    NAMES = (
        "obs_tensor",
        "actions",
        "clipped_actions",
        "values",
        "log_probs",
        "episode_starts",
        "new_obs",
        "rewards",
        "dones",
    )

    def _on_training_start(self):
        self.seen, self.names = [], set()

    def _on_step(self):
        found = self.locals
        self.names |= found.keys()
        states = [
            part for states in (found["lstm_states"], self.model._last_lstm_states) for pair in states for part in pair
        ]
        for value in [*(found[name] for name in self.NAMES), *states, np.array(found["n_steps"])]:
            self.seen.append(value.clone() if isinstance(value, torch.Tensor) else value.copy())
        found["rewards"] += 1  # an edit that must reach the rollout
        return True

    def _on_rollout_end(self):
        rollout = self.locals["rollout_buffer"]
        self.seen += [rollout.rewards.copy(), rollout.advantages.copy(), rollout.observations.copy()]


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_callbacks_see_the_same_under_vec_normalize(env_id):
    spies = []
    for algorithm in sb3_contrib.RecurrentPPO, recall_rl.RecurrentPPO:
        env = VecNormalize(make_vec_env(lambda: gym.make(env_id, max_episode_steps=11), 2))
        spies.append(Spy())
        algorithm("MlpLstmPolicy", env, n_steps=16, n_epochs=1, policy_kwargs=SMALL, seed=0, device="cpu").learn(
            64, spies[-1]
        )
    stock, ours = spies
    assert stock.names - ours.names <= {"idx", "done_", "terminal_obs", "terminal_lstm_state", "terminal_value"}
    for theirs, mine in zip(stock.seen, ours.seen, strict=True):
        assert type(mine) is type(theirs)
        torch.testing.assert_close(mine, theirs, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("action_space", [spaces.Discrete(3), spaces.Box(-0.01, 0.01, (2, 2))])
@pytest.mark.parametrize("batch", [(), (4,)])
def test_predict_matches(action_space, batch):
    settings = {"policy_kwargs": SMALL | {"n_lstm_layers": 2}}
    models = [
        build(kind, {"action_space": action_space}, settings)
        for kind in (sb3_contrib.RecurrentPPO, recall_rl.RecurrentPPO)
    ]
    rng, states = np.random.default_rng(0), [None, None]
    for _ in range(8):
        obs, starts = rng.normal(size=(*batch, 3)).astype(np.float32), rng.random(batch or 1) < 0.3
        theirs, mine = (model.predict(obs, state, starts, True) for model, state in zip(models, states, strict=True))
        torch.testing.assert_close(mine, theirs)
        states = [theirs[1], mine[1]]
