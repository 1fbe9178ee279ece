"""Tiny models, and ways to compare and to edit their checkpoints."""

import json
import zipfile

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.env_util import make_vec_env

import recall_rl
from recall_rl.agents.checkpoints.trees import leaves

LSTM = {"lstm_hidden_size": 8, "net_arch": [8]}
MEMORY = {"memory_size": 8, "net_arch": [8]}
ROLLOUT = {"n_steps": 16, "batch_size": 16, "n_epochs": 1, "seed": 0}
REPLAY = {"buffer_size": 200, "batch_size": 8, "learning_starts": 12, "seed": 0}


def task(n_envs=2, **options):
    """Its time limit often ends an episode, so that the limit's counter matters."""
    return make_vec_env(lambda: gym.make("Memory1D-v0", max_episode_steps=11, **options), n_envs)


def ppo(env=None, policy="MemoryPolicy", **settings):
    options = {"policy_kwargs": dict(MEMORY if policy == "MemoryPolicy" else LSTM), **ROLLOUT}
    return recall_rl.RecurrentPPO(policy, task() if env is None else env, **options | settings)


def sac(env=None, **settings):
    options = {"policy_kwargs": dict(MEMORY), "train_freq": 4, **REPLAY}
    return recall_rl.RecurrentSAC("MemoryPolicy", task() if env is None else env, **options | settings)


def numbers(model):
    """Every number in every module, optimisers included."""
    states = {name: module.state_dict() for name, module in recall_rl.get_modules(model).items()}
    return {
        name: [(leaf if torch.is_tensor(leaf) else np.asarray(leaf)).tolist() for leaf in leaves(state)]
        for name, state in states.items()
    }


def weights(model):
    return torch.cat([tensor.detach().flatten() for tensor in model.policy.parameters()])


def play(agent, steps=12):
    """Its actions over fixed observations of the task."""
    agent.reset()
    return [np.asarray(agent.act(obs)).tolist() for obs in np.linspace(-1, 1, steps, dtype=np.float32)[:, None]]


def rewrite(path, changes, compression=zipfile.ZIP_STORED):
    """Replace entries. A function edits the entry's JSON in place, and None removes the entry."""
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    for name, change in changes.items():
        if callable(change):
            change(content := json.loads(entries[name]))
            change = json.dumps(content)
        entries[name] = change
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in entries.items():
            if content is not None:
                archive.writestr(name, content)
