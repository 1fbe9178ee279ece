"""Without memory it is SB3's SAC, and the kernels give what plain torch gives."""

import numpy as np
import pytest
import stable_baselines3
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecNormalize

from recall_rl import EpisodeReplayBuffer, RecurrentSAC
from tests.tasks import ACTION_SPACES, Anything

BOX = spaces.Box(np.float32([-2, 3]), np.float32([0, 7]))
SETTINGS = {"learning_starts": 0, "batch_size": 32, "learning_rate": 1e-3, "tau": 0.1, "seed": 1, "device": "cpu"}


def assert_same_training(first, second):
    models = []
    for build in first, second:  # one after the other, as they share the global generators
        models.append(build())
        before = models[-1].policy.parameters_to_vector()
        models[-1].learn(24, log_interval=None)
    expected, found = (model.policy.parameters_to_vector() for model in models)
    assert np.linalg.norm(found - expected) < 5e-3 * np.linalg.norm(expected - before)
    assert models[1].logger.name_to_value == pytest.approx(models[0].logger.name_to_value, rel=2e-3, abs=1e-5)


@pytest.mark.parametrize("use_kernels", [True, False])
@pytest.mark.parametrize("normalized", [True, False])
@pytest.mark.parametrize(
    ("policy", "settings"),
    [
        ("MlpPolicy", {}),
        (
            "MlpPolicy",
            {"ent_coef": 0.3, "gradient_steps": -1, "action_noise": NormalActionNoise(np.zeros(2), np.ones(2))},
        ),
        ("MemoryPolicy", {"ent_coef": "auto_0.5", "target_entropy": 1.0, "train_freq": 3}),
    ],
)
def test_ordinary_sac_trains_as_in_sb3(policy, settings, normalized, use_kernels):
    def env():
        venv = make_vec_env(lambda: Anything(action_space=BOX), 2)
        return VecNormalize(venv) if normalized else venv

    options = {"net_arch": [12, 10], "n_critics": 3}
    ours = options | ({"core": "none"} if policy == "MemoryPolicy" else {})
    assert_same_training(
        lambda: stable_baselines3.SAC(
            "MlpPolicy", env(), replay_buffer_class=EpisodeReplayBuffer, policy_kwargs=options, **SETTINGS | settings
        ),
        lambda: RecurrentSAC(policy, env(), policy_kwargs=ours, use_kernels=use_kernels, **SETTINGS | settings),
    )


@pytest.mark.parametrize("core", ["lstm", "gru", "rnn"])
@pytest.mark.parametrize("name", ["box", "discrete", "hybrid nested"])
def test_kernels_train_as_plain_torch_does(core, name):
    def build(use_kernels):
        env = make_vec_env(lambda: Anything(action_space=ACTION_SPACES[name]), 2)
        options = {"core": core, "memory_size": 7, "net_arch": [9], "previous_action": True, "n_lstm_layers": 2}
        windows = {"sequence_length": 3, "burn_in": 2, "n_steps": 2}
        return RecurrentSAC("MemoryPolicy", env, policy_kwargs=options, use_kernels=use_kernels, **SETTINGS | windows)

    assert_same_training(lambda: build(False), lambda: build(True))
