"""What a model keeps for an env that it does not have yet, and how that is handed over."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, VecTransposeImage, unwrap_vec_normalize

from recall_rl.agents.checkpoints.classes import OWN, package_of
from recall_rl.agents.checkpoints.errors import Refusal
from recall_rl.agents.checkpoints.states import restore, state_of
from recall_rl.agents.sb3.checkpoints.attributes import STOCK
from recall_rl.agents.sb3.checkpoints.gym_statistics import OBSERVED, gym_statistics, like_vec_normalize
from recall_rl.agents.sb3.checkpoints.modules import env_modules, episodes_state, own_modules
from recall_rl.agents.sb3.checkpoints.normalization import (
    CHANGED_BY,
    fits,
    is_unused,
    normalizer_from,
    put_statistics,
    statistics_of,
)
from recall_rl.agents.sb3.checkpoints.providers import is_stock
from recall_rl.base.arrays import SINGLE, named
from recall_rl.base.normalizer import Normalizer
from recall_rl.wrappers.families import make_by_id
from recall_rl.wrappers.vector.fitting import fit_spaces
from recall_rl.wrappers.vectorize import layers_of, vectorize

ATTRIBUTE = "_carried"
CHANNELS_LAST = "_saved_channels_last"
_NEEDS_WRAPPER = "the model was trained under Gymnasium's NormalizeObservation. Wrap this env in it too."


@dataclass
class Carried:
    statistics: dict[str, Any] | None = None  # VecNormalize's
    modules: dict[str, Any] = field(default_factory=dict)  # the states of env layers' modules, by name
    run: dict[str, Any] | None = None  # for the next `learn`
    is_seed_due: bool = False  # loading seeds nothing, so the next `learn` does, unless it resumes


def carried_by(model: BaseAlgorithm) -> Carried:
    """A throwaway one for a model that carries nothing."""
    return vars(model).get(ATTRIBUTE) or Carried()


def forget_run(model: BaseAlgorithm) -> None:
    """A seed given after loading counts for more than the saved generators."""
    carried = carried_by(model)
    carried.run, carried.is_seed_due = None, False


def take_note(model: BaseAlgorithm) -> None:
    """Call as `learn` ends, while the envs are still open and level with the model."""
    carried = vars(model)[ATTRIBUTE] = carried_by(model)
    carried.modules |= {name: module.state_dict() for name, module in gym_statistics(model.env).items()}
    if (layer := model.get_vec_normalize_env()) is not None:
        vars(layer)[CHANGED_BY] = vars(layer).get(CHANGED_BY) or _changed_by(model, layer)


def current_statistics(model: BaseAlgorithm) -> dict[str, Any] | None:
    """VecNormalize's."""
    if (layer := model.get_vec_normalize_env()) is None:
        return carried_by(model).statistics
    return statistics_of(layer) | ({} if CHANGED_BY in vars(layer) else {CHANGED_BY: _changed_by(model, layer)})


def normalizer_of(model: BaseAlgorithm) -> Normalizer | None:
    """What turns the task's observations into those that the policy is trained on."""
    return _normalizer(model, _gym_statistics(model), current_statistics(model))


@contextlib.contextmanager
def statistics_lent(model: BaseAlgorithm, venv: VecEnv, prefers_model: bool) -> Iterator[Normalizer | None]:
    """Meanwhile the env's normalisers use the model's statistics, so the wrappers outside them count.

    A VecNormalize keeps any of its own, unless it `prefers_model`. This yields what is left for the player to apply.
    """
    layer, wrapper = unwrap_vec_normalize(venv), gym_statistics(venv).get(OBSERVED)
    inner, outer = _gym_statistics(model), current_statistics(model)
    with contextlib.ExitStack() as undo:
        if wrapper is not None and (normalizer := normalizer_from(inner)):
            undo.enter_context(wrapper.frozen_at(normalizer))
            inner = None
        if layer is not None and layer.norm_obs:
            if inner:
                raise ValueError(f"Cannot play in this env: {_NEEDS_WRAPPER}")
            if outer and outer["observations"] and (prefers_model or is_unused(layer)):
                undo.callback(put_statistics, layer, statistics_of(layer), with_returns=False)
                put_statistics(layer, outer, with_returns=False)
            outer = None
        yield _normalizer(model, inner, outer)


def _normalizer(model: BaseAlgorithm, *both: dict[str, Any] | None) -> Normalizer | None:
    for kind, statistics in zip(("NormalizeObservation", "VecNormalize"), both, strict=True):
        if statistics and (statistics.get(CHANGED_BY) or not fits(model.observation_space, statistics)):
            wrapper = statistics.get(CHANGED_BY) or "a wrapper, such as VecFrameStack,"
            raise ValueError(
                f"In this model's training, {wrapper} changed the observations after {kind} had normalised them, and "
                f"an Agent or an export cannot repeat that. Put that wrapper inside {kind}, or play with the model "
                "itself in an env that is wrapped as in training."
            )
    inner, outer = map(normalizer_from, both)
    return inner.then(outer) if inner and outer else inner or outer


def _gym_statistics(model: BaseAlgorithm) -> dict[str, Any] | None:
    module = gym_statistics(model.env).get(OBSERVED)
    state = carried_by(model).modules.get(OBSERVED) if module is None else module.state_dict()
    return state and like_vec_normalize(state, model.observation_space.shape)


def _changed_by(model: BaseAlgorithm, layer: VecNormalize) -> str | None:
    """A user's wrapper outside VecNormalize, if the model's last observation is not what VecNormalize gave."""
    layers = layers_of(model.env)
    outer = [one for one in layers[: layers.index(layer)] if package_of(type(one)) not in (OWN, *STOCK)]
    if not outer or not layer.norm_obs or episodes_state(model) is None:
        return None
    given, seen = named(layer.normalize_obs(layer.old_obs)), named(model._last_obs)  # type: ignore[arg-type]
    pairs: Any = [(given[key], seen.get(key)) for key in named(layer.obs_rms)]
    is_same = all(np.shape(one) == np.shape(other) and np.allclose(one, other) for one, other in pairs)
    return None if is_same else " or ".join(type(one).__name__ for one in outer)


def channels_last(model: BaseAlgorithm) -> list[str]:
    """The keys of the images that the env gives with their channels last. A model with no env remembers them."""
    if model.env is None:
        return list(vars(model).get(CHANNELS_LAST, ()))
    layers = [layer for layer in layers_of(model.env) if isinstance(layer, VecTransposeImage) and not layer.skip]
    return [key for layer in layers for key in vars(layer).get("image_space_keys", [SINGLE])]


def made(env: Any, observation_space: spaces.Space) -> Any:
    """An id gets its family's usual preprocessing, if a model with this space was trained with it."""
    if not isinstance(env, str):
        return env
    with contextlib.suppress(ImportError):  # the preprocessing may need a package that the env does not
        usual = make_by_id(env)
        if fit_spaces(vectorize(usual), observation_space, usual.action_space).observation_space == observation_space:
            return usual
        usual.close()
    return maybe_make_env(env, 0)


def fitted(algorithm: type[BaseAlgorithm], env: Any, statistics: dict[str, Any] | None, *own: spaces.Space) -> VecEnv:
    """`env` as a model with these statistics and its `own` two spaces takes it."""
    env = made(env, own[0])
    if statistics is not None and fits((env := vectorize(env)).observation_space, statistics):
        env = normalized(env, statistics)
    venv = fit_spaces(algorithm._wrap_env(env) if is_stock(algorithm) else vectorize(env), *own)
    venv = algorithm._wrap_env(venv if statistics is None else normalized(venv, statistics))  # it saw turned images
    check_for_correct_spaces(venv, *own)
    return venv


def normalized(venv: Any, statistics: dict[str, Any]) -> VecEnv:
    """Under a new VecNormalize, unless it has one."""
    if unwrap_vec_normalize(venv) is not None:
        return venv
    if statistics.get(CHANGED_BY) or not fits(venv.observation_space, statistics):
        raise ValueError(
            f"The model's VecNormalize statistics do not fit the env's observations, {venv.observation_space}. "
            "If it is the right env, wrap it as in training, VecNormalize included."
        )
    return VecNormalize(venv, **statistics["settings"])


def wrapped(algorithm: type[BaseAlgorithm], env: Any, statistics: dict[str, Any] | None) -> VecEnv:
    """As `fitted`, for a model that is yet to be built."""
    if statistics is not None and fits(env.observation_space, statistics):
        env = normalized(env, statistics)
    env = algorithm._wrap_env(env)
    return env if statistics is None else algorithm._wrap_env(normalized(env, statistics))


def hand_over(carried: Carried, venv: VecEnv | None) -> None:
    """Give the env what it has a place for. The rest stays carried."""
    if venv is None:
        return
    layer, modules = unwrap_vec_normalize(venv), env_modules(venv)
    if OBSERVED in carried.modules and OBSERVED not in modules:
        raise Refusal(_NEEDS_WRAPPER)
    if layer is not None and carried.statistics is not None:
        put_statistics(layer, carried.statistics)
        carried.statistics = None
    for name, module in modules.items():
        if name in carried.modules:
            restore(name, module, carried.modules[name])
            del carried.modules[name]


def move(model: BaseAlgorithm, venv: VecEnv) -> None:
    """Pass what the model's present env has learnt, and what the model carries, to the env that will replace it."""
    before, present, coming = carried_by(model), env_modules(model.env), env_modules(venv)
    staying = [*own_modules(model).values(), *coming.values()]
    learnt = {name: state_of(one) for name, one in present.items() if not any(one is other for other in staying)}
    layer = unwrap_vec_normalize(venv)
    # Between two live envs, statistics that the new one has gathered or been given are the user's choice.
    keeps_own = model.get_vec_normalize_env() is not None and layer is not None and not is_unused(layer)
    statistics = None if keeps_own else current_statistics(model)
    carried = Carried(statistics, before.modules | learnt, before.run, before.is_seed_due)
    try:
        hand_over(carried, venv)
    except Refusal as refusal:
        raise ValueError(f"This env cannot take over from the model's last: {refusal}") from None
    vars(model)[ATTRIBUTE] = carried
