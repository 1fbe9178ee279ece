"""Envs that need the model that learns in them."""

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from recall_rl.wrappers.curriculum.wrapper import Curriculum
from recall_rl.wrappers.games.members import MemberVecEnv
from recall_rl.wrappers.games.self_play.vec_env import SelfPlay
from recall_rl.wrappers.vectorize import layers_of


def attach(venv: VecEnv | None, model: BaseAlgorithm) -> None:
    """For its snapshots, its discount, its progress or its log. Raises ValueError if it cannot learn in this env."""
    for layer in layers_of(venv):
        if isinstance(layer, SelfPlay | MemberVecEnv | Curriculum):
            layer.attach(model)
