"""Give a loaded stock model the hooks that Recall's algorithms have as methods. SB3 offers no other seam."""

from functools import partial
from typing import Any

from recall_rl.agents.sb3.checkpoints import carried, providers
from recall_rl.agents.sb3.checkpoints.resume import resume
from recall_rl.agents.sb3.rewards.wrapper import with_rewards
from recall_rl.wrappers.rewards.training import check_providers
from recall_rl.wrappers.rewards.wrapper import find_wrapper
from recall_rl.wrappers.vectorize import vectorize


def with_providers(env: Any, settings: dict[str, Any]) -> Any:
    """`env` in a RewardWrapper with these settings."""
    listed = check_providers(settings.get(providers.PROVIDERS))
    if (wrapper := find_wrapper(env)) is None and not listed and settings.get(providers.STRENGTH, 1) == 1:
        return env
    if wrapper is None or wrapper.providers != listed:
        env = with_rewards(vectorize(env), listed)
    vars(find_wrapper(env)).update({name: settings[name] for name in providers.SETTINGS[1:] if name in settings})
    return env


def add_hooks(model: Any) -> None:
    """On the instance, so that its class stays the one that was saved."""
    hooks: list[Any] = [_setup_learn, set_env, set_random_seed]
    vars(model).update({hook.__name__: partial(hook, model) for hook in hooks})
    unsaved = [*(hook.__name__ for hook in hooks), "_excluded_save_params", carried.ATTRIBUTE, *providers.SETTINGS]
    model._excluded_save_params = partial(list, [*model._excluded_save_params(), *unsaved])


def _setup_learn(model: Any, *args: Any, **kwargs: Any) -> Any:
    noise = resume(model, args[2] if len(args) > 2 else kwargs.get("reset_num_timesteps", True))
    result = type(model)._setup_learn(model, *args, **kwargs)
    model.action_noise = noise or model.action_noise
    return result


def set_env(model: Any, env: Any, force_reset: bool = True) -> None:
    env = carried.made(env, model.observation_space)
    env = env if find_wrapper(env) else with_providers(env, providers.provider_settings(model))
    venv = carried.fitted(type(model), env, carried.statistics_of(model), model.observation_space, model.action_space)
    if venv.num_envs == model.n_envs:  # or SB3 refuses it
        carried.move(model, venv)
    type(model).set_env(model, venv, force_reset)
    if find_wrapper(model.env):
        vars(model).update(providers.provider_settings(model))
        providers.carry_providers(model)


def set_random_seed(model: Any, seed: int | None = None) -> None:
    if seed is not None:
        carried.forget_run(model)
    type(model).set_random_seed(model, seed)
