"""Give a loaded stock model the hooks that Recall's algorithms have as methods."""

from functools import partial
from typing import Any

from recall_rl.agents.sb3.checkpoints.carried import ATTRIBUTE, current_statistics, fitted, forget_run, made, move
from recall_rl.agents.sb3.checkpoints.providers import (
    PROVIDER_SETTINGS,
    PROVIDERS,
    STRENGTH,
    carry_providers,
    provider_settings,
)
from recall_rl.agents.sb3.checkpoints.resume import resume
from recall_rl.agents.sb3.rewards.wrapper import with_rewards
from recall_rl.wrappers.rewards.training import check_providers
from recall_rl.wrappers.rewards.wrapper import find_wrapper
from recall_rl.wrappers.vectorize import vectorize


def with_providers(env: Any, settings: dict[str, Any]) -> Any:
    """`env` in a RewardWrapper with these settings."""
    providers = check_providers(settings.get(PROVIDERS))
    if (wrapper := find_wrapper(env)) is None and not providers and settings.get(STRENGTH, 1) == 1:
        return env
    if wrapper is None or wrapper.providers != providers:
        env = with_rewards(vectorize(env), providers)
    vars(find_wrapper(env)).update({name: settings[name] for name in PROVIDER_SETTINGS[1:] if name in settings})
    return env


def add_hooks(model: Any) -> None:
    """On the instance, so that its class stays the one that was saved."""
    vars(model).update({name: partial(hook, model) for name, hook in _HOOKS.items()})


def _setup_learn(
    model: Any, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
) -> Any:
    if model.env is None:
        raise ValueError("This model has no env to learn in. Pass env= when you load it, or call set_env().")
    noise = resume(model, reset_num_timesteps)
    result = type(model)._setup_learn(model, total_timesteps, callback, reset_num_timesteps, *args, **kwargs)
    model.action_noise = noise or model.action_noise
    return result


def _set_env(model: Any, env: Any, force_reset: bool = True) -> None:
    env = made(env, model.observation_space)
    env = env if find_wrapper(env) else with_providers(env, provider_settings(model))
    venv = fitted(type(model), env, current_statistics(model), model.observation_space, model.action_space)
    if venv.num_envs == model.n_envs:  # or SB3 refuses it
        move(model, venv)
    type(model).set_env(model, venv, force_reset)
    if find_wrapper(model.env):
        vars(model).update(provider_settings(model))
        carry_providers(model)


def _set_random_seed(model: Any, seed: int | None = None) -> None:
    if seed is not None:
        forget_run(model)
    type(model).set_random_seed(model, seed)


def _excluded_save_params(model: Any) -> list[str]:
    return [*type(model)._excluded_save_params(model), *_HOOKS, ATTRIBUTE, *PROVIDER_SETTINGS]


_HOOKS: dict[str, Any] = {
    "_setup_learn": _setup_learn,
    "set_env": _set_env,
    "set_random_seed": _set_random_seed,
    "_excluded_save_params": _excluded_save_params,
}
