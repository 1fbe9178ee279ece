"""SB3's EvalCallback wants an evaluation env with as many wrappers as the training env has."""

from collections.abc import Iterator

from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from recall_rl.agents.sb3.rewards.callers import is_from_recall
from recall_rl.wrappers.rewards.wrapper import BonusWrapper
from recall_rl.wrappers.vectorize import layers_of


def match_eval_envs(callback: object, venv: VecEnv) -> None:
    """Give each EvalCallback's env the layers that it lacks beside `venv`. Those that stand in only pass steps on."""
    for one in _eval_callbacks(callback):
        if isinstance(venv, BonusWrapper) and not isinstance(venv, type(one.eval_env)):
            one.eval_env = BonusWrapper(one.eval_env)
        if isinstance(venv, VecNormalize) and unwrap_vec_normalize(one.eval_env) is None:
            keys = venv.norm_obs_keys
            one.eval_env = VecNormalize(
                one.eval_env, False, venv.norm_obs, False, venv.clip_obs, epsilon=venv.epsilon, norm_obs_keys=keys
            )
        normalizer = unwrap_vec_normalize(one.eval_env)
        while normalizer is not None and len(layers_of(one.eval_env)) < len(layers_of(venv)):
            normalizer.venv = BonusWrapper(normalizer.venv)


def _eval_callbacks(callback: object) -> Iterator[EvalCallback]:
    if isinstance(callback, EvalCallback) and not is_from_recall(callback):
        yield callback
    if isinstance(callback, BaseCallback):
        callback = [getattr(callback, "callbacks", None), getattr(callback, "callback", None)]
    for inner in callback if isinstance(callback, list) else ():
        yield from _eval_callbacks(inner)
