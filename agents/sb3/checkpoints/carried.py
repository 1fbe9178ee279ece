"""What a model keeps for an env that it does not have yet, and how that is handed over."""

from dataclasses import dataclass, field
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, VecTransposeImage, unwrap_vec_normalize

from recall_rl.agents.checkpoints.errors import Refusal
from recall_rl.agents.checkpoints.states import restore, state_of
from recall_rl.agents.sb3.checkpoints.modules import env_modules, own_modules
from recall_rl.agents.sb3.checkpoints.normalization import (
    fits,
    is_unused,
    normalizer_from,
    put_statistics,
    statistics_of,
)
from recall_rl.base.arrays import SINGLE
from recall_rl.base.normalizer import Normalizer
from recall_rl.wrappers.vector.vectorize import layers_of, vectorize

ATTRIBUTE = "_carried"
CHANNELS_LAST = "_saved_channels_last"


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


def current_statistics(model: BaseAlgorithm) -> dict[str, Any] | None:
    layer = model.get_vec_normalize_env()
    return carried_by(model).statistics if layer is None else statistics_of(layer)


def normalizer_of(model: BaseAlgorithm) -> Normalizer | None:
    """What turns raw observations into those that the policy is trained on."""
    return normalizer_from(current_statistics(model))


def channels_last(model: BaseAlgorithm) -> list[str]:
    """The keys of the images that the env gives with their channels last. A model with no env remembers them."""
    if model.env is None:
        return list(vars(model).get(CHANNELS_LAST, ()))
    layers = [layer for layer in layers_of(model.env) if isinstance(layer, VecTransposeImage) and not layer.skip]
    return [key for layer in layers for key in vars(layer).get("image_space_keys", [SINGLE])]


def wrapped(algorithm: type[BaseAlgorithm], env: Any, statistics: dict[str, Any] | None) -> VecEnv:
    """`env` as the algorithm takes it, under a new VecNormalize if the model needs one and the env has none."""
    env = maybe_make_env(env, 0)
    if statistics is not None and not (isinstance(env, VecEnv) and unwrap_vec_normalize(env)):
        env = vectorize(env)
        env = env if fits(env, statistics) else algorithm._wrap_env(env)  # it saw images with their channels first
        if not fits(env, statistics):
            raise ValueError(
                f"The model's VecNormalize statistics do not fit the env's observations, {env.observation_space}. "
                "If it is the right env, wrap it as in training, VecNormalize included."
            )
        env = VecNormalize(env, **statistics["settings"])
    return algorithm._wrap_env(env)


def hand_over(carried: Carried, venv: VecEnv | None) -> None:
    """Give the env what it has a place for. The rest stays carried."""
    layer = None if venv is None else unwrap_vec_normalize(venv)
    if layer is not None and carried.statistics is not None:
        put_statistics(layer, carried.statistics)
        carried.statistics = None
    for name, module in env_modules(venv).items():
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
