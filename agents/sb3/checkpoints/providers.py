"""The reward providers of a stock model, which live in its env's RewardWrapper or, without one, on the model."""

from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.type_aliases import GymEnv

from recall_rl.wrappers.rewards.training import check_providers, set_up
from recall_rl.wrappers.rewards.wrapper import find_wrapper, with_rewards
from recall_rl.wrappers.vector.vectorize import vectorize

PROVIDERS, STRENGTH = PROVIDER_SETTINGS = "reward_providers", "extrinsic_strength"


def is_stock(algorithm: type) -> bool:
    """Recall's own algorithms have providers as settings, and the hooks of `stock.py` as methods."""
    return not hasattr(algorithm, "episodes_state")


def provider_settings(model: BaseAlgorithm) -> dict[str, Any]:
    if not is_stock(type(model)):
        return {}
    if (wrapper := find_wrapper(model.env)) is not None:
        return {PROVIDERS: list(wrapper.providers), STRENGTH: wrapper.extrinsic_strength}
    return {name: vars(model)[name] for name in PROVIDER_SETTINGS if name in vars(model)}


def with_providers(env: GymEnv | str, settings: dict[str, Any]) -> GymEnv | str:
    providers, strength = settings.get(PROVIDERS) or [], settings.get(STRENGTH, 1.0)
    return with_rewards(vectorize(maybe_make_env(env, 0)), providers, strength) if providers or strength != 1 else env


def set_up_providers(model: BaseAlgorithm) -> None:
    """Build their modules for a model with no env, and so with no wrapper to do it."""
    for provider in check_providers(vars(model).get(PROVIDERS) or []):
        set_up(provider, model.observation_space, model.action_space, "cpu")
