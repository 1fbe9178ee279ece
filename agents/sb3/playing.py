"""Play in an env that is wrapped for training, or that a model trains in, and leave both as they were."""

import contextlib
import inspect
import warnings
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from recall_rl.agents.acting.agent import Agent
from recall_rl.agents.acting.episodes import EnvActions, Player, TimeStep
from recall_rl.agents.acting.players import AgentPlayer
from recall_rl.agents.acting.snapshot import plays_sampled
from recall_rl.agents.checkpoints.generators import generators_kept
from recall_rl.agents.sb3.checkpoints.carried import statistics_lent
from recall_rl.agents.sb3.checkpoints.normalizers import OBSERVED, is_unused, normalizers_in
from recall_rl.agents.sb3.predict import State
from recall_rl.base.arguments import check_integer
from recall_rl.base.normalizer import Normalizer
from recall_rl.wrappers.rewards.wrapper import without_bonus
from recall_rl.wrappers.vector.fitting import fit_spaces


class Predictor(Protocol):
    """A model or a policy with SB3's `predict`."""

    def predict(self, *args: Any, **kwargs: Any) -> tuple[np.ndarray, State]: ...


def fitted(venv: VecEnv, model: object) -> VecEnv:
    """With its Dict parts, masks and pictures arranged as that model or `Agent` has them."""
    if isinstance(model, Agent | BaseAlgorithm):
        return fit_spaces(venv, model.observation_space, model.action_space)
    return venv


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
def seeded_if_asked(venv: VecEnv, seed: int | None) -> Iterator[None]:
    """For a user's `seed`. With None, the generators go on as they are."""
    with contextlib.nullcontext(True) if seed is None else seeded(venv, check_integer("seed", seed, 0)) as is_seeded:
        if not is_seeded:
            warnings.warn("The env cannot be seeded, so the seed decides only the sampled actions.", stacklevel=4)
        yield


@contextlib.contextmanager
def player_in(
    venv: VecEnv, model: Agent | Predictor, deterministic: bool | None = None, prefers_model: bool = False
) -> Iterator[Player]:
    """The player for a model or an `Agent`, which sees its observations normalised exactly once.

    The normalisers in `venv` do that where they can, with the player's statistics, so the wrappers outside them count.
    """
    if not isinstance(model, Agent) and not hasattr(model, "predict"):
        raise TypeError(f"Expected a model or an Agent to evaluate, not {model!r:.80}")
    with contextlib.ExitStack() as undo:
        if isinstance(model, Agent):
            if model.normalizer is not None and (wrapper := normalizers_in(venv).get(OBSERVED)):
                undo.enter_context(wrapper.frozen_at(model.normalizer))
                undo.callback(setattr, model, "normalizer", model.normalizer)
                model.normalizer = None
            undo.enter_context(frozen(venv))
            yield AgentPlayer(model, deterministic)
            return
        lent = statistics_lent(model, venv, prefers_model) if isinstance(model, BaseAlgorithm) else None
        left = undo.enter_context(lent) if lent else None
        undo.enter_context(frozen(venv, normalizes=True))
        yield ModelPlayer(model, deterministic, left)


def trains_in(model: object, venv: VecEnv) -> bool:
    """Whether playing in `venv` would step an env that the model trains in, however each of the two is wrapped."""
    return isinstance(model, BaseAlgorithm) and model.env is not None and bool(_innermost(model.env) & _innermost(venv))


@contextlib.contextmanager
def borrowed(model: object, venv: VecEnv) -> Iterator[None]:
    """If these are the model's own envs, it starts new episodes afterwards, and does not go on with the player's."""
    if not isinstance(model, BaseAlgorithm) or model.env is None or not trains_in(model, venv):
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
            vars(model).update(_last_obs=model.env.reset(), _last_episode_starts=np.ones(model.n_envs, np.bool_))
            if (layer := model.get_vec_normalize_env()) is not None:
                model._last_original_obs = layer.get_original_obs()


def _innermost(venv: VecEnv) -> set[int]:
    base = venv.unwrapped
    members = [*vars(base).get("envs", ()), vars(base).get("env", base)]
    return {id(getattr(member, "unwrapped", member)) for member in members}


class ModelPlayer:
    def __init__(self, model: Predictor, deterministic: bool | None, normalizer: Normalizer | None) -> None:
        if deterministic is None:
            deterministic = not plays_sampled(getattr(model, "policy", model))
        self._model, self._deterministic, self._normalizer = model, deterministic, normalizer
        self._takes_masks = "action_masks" in inspect.signature(model.predict).parameters
        self._state: State = None

    def __call__(self, now: TimeStep) -> EnvActions:
        obs, before = now.obs if self._normalizer is None else self._normalizer(now.obs), self._state
        masks = {"action_masks": now.masks} if self._takes_masks and now.masks is not None else {}
        actions, self._state = self._model.predict(
            obs, state=before, episode_start=now.ages == 0, deterministic=self._deterministic, **masks
        )
        if now.waiting is not None and before and self._state:
            self._state = tuple(np.where(now.waiting[:, None], *pair) for pair in zip(before, self._state, strict=True))
        return actions
