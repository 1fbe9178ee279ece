"""Small models for the TensorFlow tests. TensorFlow itself loads only when one of them runs."""

from importlib.util import find_spec

import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv

from recall_rl import RecurrentPPO
from tests.tasks import Anything

needs_tensorflow = pytest.mark.skipif(find_spec("tensorflow") is None, reason="TensorFlow is not installed")


def build(env=Anything, policy="MemoryPolicy", framework="tensorflow", policy_kwargs=None, **settings):
    size = "memory_size" if policy == "MemoryPolicy" else "lstm_hidden_size"
    options = {size: 6, "net_arch": [5]} | (policy_kwargs or {})
    settings = {"n_steps": 16, "batch_size": 16, "n_epochs": 2, "seed": 0, "device": "cpu"} | settings
    venv = env if isinstance(env, VecEnv) else make_vec_env(env, 2, seed=0)
    return RecurrentPPO(policy, venv, policy_kwargs=options, framework=framework, use_kernels=False, **settings)


def shake(model, spread=0.3):
    """Fresh policies have zeros for recurrent weights and nearly even odds, which would hide faults."""
    for tensor in model.policy.parameters():
        tensor.data += spread * torch.randn_like(tensor)
    return model


def learnt(model):
    """Weights, statistics and Adam's state."""
    return model.policy.state_dict(), model.policy.optimizer.state_dict()["state"]
