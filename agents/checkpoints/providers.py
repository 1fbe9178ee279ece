"""The reward providers of a stock model, which live in its env's RewardWrapper or, without one, on the model."""

from typing import Any

from stable_baselines3.common.base_class import maybe_make_env

from recall_rl.wrappers.rewards.panel import check_providers, modules_of, set_up
from recall_rl.wrappers.rewards.wrapper import find_wrapper, with_rewards
from recall_rl.wrappers.vectorize import vectorize

PROVIDERS, STRENGTH = PROVIDER_SETTINGS = "reward_providers", "extrinsic_strength"


def is_stock(algorithm: type) -> bool:
    """Recall's own algorithms have providers as settings, and the hooks of `stock.py` as methods."""
    return not hasattr(algorithm, "_start_episodes")


def provider_settings(model: Any) -> dict[str, Any]:
    if not is_stock(type(model)):
        return {}
    if (wrapper := find_wrapper(model.env)) is not None:
        return {PROVIDERS: list(wrapper.providers), STRENGTH: wrapper.extrinsic_strength}
    return {name: vars(model)[name] for name in PROVIDER_SETTINGS if name in vars(model)}


def provider_modules(model: Any) -> dict[str, Any]:
    return modules_of(provider_settings(model).get(PROVIDERS) or ())


def with_providers(env: Any, settings: dict[str, Any]) -> Any:
    providers, strength = settings.get(PROVIDERS) or [], settings.get(STRENGTH, 1.0)
    if not providers and strength == 1:
        return env
    return with_rewards(vectorize(maybe_make_env(env, 0)), providers, strength)


def set_up_providers(model: Any) -> None:
    """Build their modules, unless a wrapper has."""
    for provider in check_providers(vars(model).get(PROVIDERS) or []):
        if model.env is None:
            set_up(provider, model.observation_space, model.action_space, "cpu")
