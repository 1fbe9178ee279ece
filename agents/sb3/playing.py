"""Play in an env that is wrapped for training, or that a model trains in, and leave both as they were."""

import contextlib
from collections.abc import Iterator
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from recall_rl.agents.acting.agent import Agent
from recall_rl.agents.acting.episodes import Player
from recall_rl.agents.acting.players import AgentPlayer, ModelPlayer
from recall_rl.agents.checkpoints.generators import generators_kept
from recall_rl.agents.sb3.checkpoints.carried import current_statistics, normalizer_of
from recall_rl.agents.sb3.checkpoints.normalization import is_unused, put_statistics, statistics_of
from recall_rl.wrappers.rewards.wrapper import without_bonus
from recall_rl.wrappers.vector.fitting import fit_spaces


def fitted(venv: VecEnv, model: Any) -> VecEnv:
    """With its Dict parts, masks and pictures arranged as that model or `Agent` has them."""
    has_spaces = isinstance(model, Agent | BaseAlgorithm)
    return fit_spaces(venv, model.observation_space, model.action_space) if has_spaces else venv


@contextlib.contextmanager
def frozen(venv: VecEnv, normalizes: bool = False) -> Iterator[None]:
    """Meanwhile it pays the task's reward and learns nothing. Its observations are raw, unless it `normalizes`."""
    layer = unwrap_vec_normalize(venv)
    with without_bonus(venv), contextlib.ExitStack() as undo:
        if layer is not None:
            undo.callback(
                vars(layer).update, {key: vars(layer)[key] for key in ("training", "norm_obs", "norm_reward")}
            )
            # One that has no statistics yet can only gather them as it goes, as it does in SB3's evaluation.
            layer.training = layer.training and normalizes and is_unused(layer)
            layer.norm_obs, layer.norm_reward = layer.norm_obs and normalizes, False
        yield


@contextlib.contextmanager
def seeded(venv: VecEnv, seed: int | None) -> Iterator[bool]:
    """Gives whether the envs have taken the seed. The global generators are put back, so training does not notice."""
    with generators_kept():
        is_seeded = False
        if seed is not None:
            set_random_seed(seed)
            with contextlib.suppress(NotImplementedError, AttributeError):
                seeds = venv.seed(seed)
                is_seeded = seeds is None or any(one is not None for one in seeds)
        yield is_seeded


@contextlib.contextmanager
def player_in(venv: VecEnv, model: Any, deterministic: bool, prefers_model: bool = False) -> Iterator[Player]:
    """The player for a model or an `Agent`, which sees its observations normalised exactly once.

    A VecNormalize in `venv` does that for a model, so that the wrappers outside it count. It borrows the model's
    statistics if it has none of its own, or with `prefers_model`.
    """
    if isinstance(model, Agent):
        with frozen(venv):
            yield AgentPlayer(model, deterministic)
        return
    if not hasattr(model, "predict"):
        raise TypeError(f"Expected a model or an Agent to evaluate, not {model!r:.80}")
    layer, normalizer = unwrap_vec_normalize(venv), normalizer_of(model) if isinstance(model, BaseAlgorithm) else None
    with contextlib.ExitStack() as undo:
        if layer is not None and layer.norm_obs:
            if normalizer and (prefers_model or is_unused(layer)) and (statistics := current_statistics(model)):
                undo.callback(put_statistics, layer, statistics_of(layer), False)
                put_statistics(layer, statistics, False)
            normalizer = None
        undo.enter_context(frozen(venv, normalizes=True))
        yield ModelPlayer(model, deterministic, normalizer)


def trains_in(model: Any, venv: VecEnv) -> bool:
    """Whether playing in `venv` would step an env that the model trains in, however each of the two is wrapped."""
    return isinstance(model, BaseAlgorithm) and model.env is not None and bool(_innermost(model.env) & _innermost(venv))


@contextlib.contextmanager
def borrowed(model: Any, venv: VecEnv) -> Iterator[None]:
    """If these are the model's own envs, it starts new episodes afterwards, and does not go on with the player's."""
    if not trains_in(model, venv):
        yield
        return
    collector = getattr(model, "collector", None)
    if collector is not None and collector.transition is not None:
        raise ValueError(
            "The model is in the middle of a step in this env, so an evaluation here would splice its episodes. "
            "Evaluate in a second env, or use recall_rl.EvalCallback."
        )
    try:
        yield
    finally:
        if collector is not None:
            collector.abandon()
        elif model._last_obs is not None:  # a stock model has no other seam
            model._last_obs, model._last_episode_starts[:] = model.env.reset(), True
            if (layer := model.get_vec_normalize_env()) is not None:
                model._last_original_obs = layer.get_original_obs()


def _innermost(venv: VecEnv) -> set[int]:
    base = venv.unwrapped
    members = [*vars(base).get("envs", ()), vars(base).get("env", base)]
    return {id(getattr(member, "unwrapped", member)) for member in members}
