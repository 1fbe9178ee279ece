"""Every kind of env with every learner, through train, resume, evaluate, export, diagnose and load."""

import shlex

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import recall_rl
from recall_rl.agents.learners.registry import LEARNERS
from recall_rl.diagnosis import examination
from recall_rl.runs.algorithms import algorithm_of, arguments_of
from recall_rl.runs.envs.given import named_env
from recall_rl.runs.files.progress import STEPS, UPDATES
from recall_rl.runs.playing import envs_for
from tests.envs.godot import stand_in as godot
from tests.envs.unity import stand_in as unity
from tests.tasks import Anything, Gates
from tests.toolkit.runs.tiny import FOLDER, Pay
from tests.wrappers.self_play.games import InTurn, Together

# Each learner takes those that it has, and so updates within a few steps.
SMALL = {"n_steps": 16, "n_epochs": 1, "batch_size": 16, "learning_starts": 16, "train_freq": 8, "buffer_size": 500}
MEMORY = {"core": "gru", "memory_size": 8, "memory_horizon": 8}
PAY = [{}, {"a": 1, "b": 1}, {"a": 1}]
NESTED = spaces.Dict(place=spaces.Discrete(3), arm=spaces.Tuple([spaces.Box(-1, 1, (2,))]))
HYBRID = spaces.Dict(speed=spaces.Box(-1, 1, (1,)), gear=spaces.Discrete(2))
LESSONS = {"pay": {"lessons": [{"value": 3.0, "progress": 0.5}, {"value": 1.0}]}}


class Watched(Anything):
    def state(self):
        return np.float32([self.steps])


def envpool():
    return pytest.importorskip("envpool").make_gymnasium("CartPole-v1", num_envs=2, num_threads=1, max_episode_steps=9)


# Each gives the env afresh, and settings for it.
ENVS = {
    "id": lambda: ("Pendulum-v1", {"env_kwargs": {"max_episode_steps": 9}}),
    "class": lambda: (Anything, {}),
    "instance": lambda: (Anything(), {}),
    "nested": lambda: (lambda: Anything(NESTED, HYBRID), {}),
    "frames": lambda: (lambda: Anything(spaces.Box(0, 255, (20, 20, 3), np.uint8)), {}),
    "masks": lambda: (Gates, {}),
    "state": lambda: (Watched, {}),
    "curriculum": lambda: (Pay, {"env_parameters": LESSONS, "env_kwargs": {"length": 3}}),
    "vector": lambda: (gym.vector.SyncVectorEnv([Anything] * 2), {}),
    "vec_normalize": lambda: (VecNormalize(make_vec_env(Anything, 2)), {}),
    "envpool": lambda: (envpool(), {}),
    "team": lambda: (recall_rl.Team(lambda: Together(PAY, exits={"b": 2}), n_envs=1), {}),
    "self_play": lambda: (lambda: recall_rl.SelfPlay(lambda: InTurn(PAY, masks="info"), n_envs=2), {}),
    "godot": lambda: (shlex.join(godot.command(length=3)), {}),
    "unity": lambda: ("unity:" + shlex.join(unity.command("dungeon")), {}),
    "workers": lambda: (Anything, {"env_workers": 1}),
}
KINDS = [pytest.param(kind, marks=[pytest.mark.long] * (kind in ("godot", "unity", "workers"))) for kind in ENVS]


def train(kind, algo, **settings):
    env, own = ENVS[kind]()
    model = recall_rl.train(env, algo, out="a", eval_episodes=2, verbose=0, **own | settings)
    model.env.close()
    return model


@pytest.mark.parametrize("algo", LEARNERS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_run_s_whole_life(kind, algo, monkeypatch):
    monkeypatch.setattr(examination, "EPISODES", 8)
    arguments, is_built = arguments_of(algorithm_of(algo)), callable(ENVS[kind]()[0]) or kind == "id"
    small = {name: SMALL[name] for name in SMALL if name in arguments} | (MEMORY if "policy" in arguments else {})
    first = train(kind, algo, steps=64, seed=0, **small, **{"n_envs": 2} if is_built else {})
    model = train(kind, None, steps=first.num_timesteps + 64, resume=True)
    last, summary = FOLDER.read_rows()[-1], FOLDER.read_summary()
    assert last[STEPS] == summary["steps"] == model.num_timesteps >= first.num_timesteps + 64
    assert (summary["status"], summary["score"]["episodes"]) == ("finished", 2)
    assert max(row.get(UPDATES, 0) for row in FOLDER.read_rows()) > first._n_updates > 0

    loaded = recall_rl.load(FOLDER.model)
    assert type(loaded) is type(model)
    assert all(map(torch.equal, loaded.policy.parameters(), model.policy.parameters()))
    loaded.export("a/model.onnx")
    scores = []
    for agent in model.agent(), recall_rl.Agent.load("a/model.onnx"):
        env, own = ENVS[kind]()
        given, config = named_env(env, own.get("env_kwargs", {}))
        with envs_for(None, config | {"seed": 1}, 1, None, given=given) as venv:
            scores.append(recall_rl.evaluate(agent, venv, 3, warn=False, seed=None if kind == "envpool" else 1)[0])
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)

    diagnosis = recall_rl.diagnose("a", ENVS[kind]()[0])
    assert diagnosis.is_conclusive
    assert diagnosis.scores.keys() == {"random", "deterministic", "sampled"}
