"""Envs that need the model that learns in them."""

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from recall_rl.wrappers.self_play.vec_env import SelfPlay
from recall_rl.wrappers.vectorize import layers_of


def attach(venv: VecEnv | None, model: BaseAlgorithm) -> None:
    """Self-play takes its opponents from the model. Raises ValueError if the model cannot learn in this env."""
    for layer in layers_of(venv):
        if isinstance(layer, SelfPlay):
            layer.attach(model)
