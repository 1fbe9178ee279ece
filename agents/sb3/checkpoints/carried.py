"""What a model keeps of its env's state, and how another env takes that over."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, VecTransposeImage, unwrap_vec_normalize

from recall_rl.agents.checkpoints.classes import package_of
from recall_rl.agents.checkpoints.states import restore, state_of
from recall_rl.agents.sb3.checkpoints import normalizers
from recall_rl.agents.sb3.checkpoints.modules import LIBRARIES, env_modules, episodes_state, own_modules
from recall_rl.agents.sb3.checkpoints.normalizers import OBSERVED, VEC_NORMALIZE, fits, is_unused, normalizers_in
from recall_rl.agents.sb3.checkpoints.providers import is_stock
from recall_rl.base.arrays import SINGLE, named
from recall_rl.base.normalizer import Normalizer
from recall_rl.wrappers.families import make_by_id
from recall_rl.wrappers.vector.fitting import fit_spaces
from recall_rl.wrappers.vectorize import layers_of, vectorize

ATTRIBUTE, CHANNELS_LAST = "_carried", "_saved_channels_last"
_NEEDS_WRAPPER = "The model was trained under Gymnasium's NormalizeObservation. Wrap this env in it too."


@dataclass
class Carried:
    states: dict[str, Any] = field(default_factory=dict)  # of env modules that the present env lacks, by name
    run: dict[str, Any] | None = None  # for the next `learn`
    is_seed_due: bool = False  # loading seeds nothing, so the next `learn` does, unless it resumes


def carried_by(model: BaseAlgorithm) -> Carried:
    """A throwaway one for a model that carries nothing."""
    return vars(model).get(ATTRIBUTE) or Carried()


def forget_run(model: BaseAlgorithm) -> None:
    """A seed given after loading counts for more than the saved generators."""
    vars(carried_by(model)).update(run=None, is_seed_due=False)


def statistics_of(model: BaseAlgorithm) -> dict[str, Any]:
    """What it carries, and the states of its env's normalisers."""
    states = carried_by(model).states | {name: one.state_dict() for name, one in normalizers_in(model.env).items()}
    if (layer := model.get_vec_normalize_env()) is not None and "changed_by" not in vars(layer):
        states[VEC_NORMALIZE]["changed_by"] = _changed_by(model, layer)
    return states


def env_states(model: BaseAlgorithm) -> dict[str, Any]:
    """Those, and the states of its env's other modules. A wrapper's providers count as the model's own."""
    own = own_modules(model).values()
    others = {name: one for name, one in env_modules(model.env).items() if not any(one is part for part in own)}
    states, statistics = statistics_of(model), normalizers_in(model.env)
    return states | {name: state_of(one) for name, one in others.items() if name not in statistics}


def take_note(model: BaseAlgorithm) -> None:
    """Call as `learn` ends, while the envs are still open and level with the model."""
    if (layer := model.get_vec_normalize_env()) is not None:
        vars(layer)["changed_by"] = vars(layer).get("changed_by") or _changed_by(model, layer)
    vars(model)[ATTRIBUTE] = replace(carried_by(model), states=statistics_of(model))


def _changed_by(model: BaseAlgorithm, layer: VecNormalize) -> str | None:
    """A user's wrapper outside VecNormalize, if the model's last observation is not what VecNormalize gave."""
    layers = layers_of(model.env)
    outer = [type(one).__name__ for one in layers[: layers.index(layer)] if package_of(type(one)) not in LIBRARIES]
    if not outer or not layer.norm_obs or episodes_state(model) is None:
        return None
    given, seen = named(layer.normalize_obs(layer.old_obs)), named(model._last_obs)
    pairs: Any = [(given[key], seen.get(key)) for key in named(layer.obs_rms)]
    return None if all(np.shape(a) == np.shape(b) and np.allclose(a, b) for a, b in pairs) else " or ".join(outer)


def normalizer_of(model: BaseAlgorithm, without: tuple[str, ...] = ()) -> Normalizer | None:
    """What turns the task's observations into those that the policy is trained on. `without` names what an env does."""
    states, found = statistics_of(model), []
    for name in [name for name in (OBSERVED, VEC_NORMALIZE) if name in states and name not in without]:
        if states[name].get("changed_by") or not fits(model.observation_space, states[name]):
            wrapper, kind = states[name].get("changed_by") or "a wrapper, such as VecFrameStack,", name.split(":")[-1]
            raise ValueError(
                f"In this model's training, {wrapper} changed the observations after {kind} had normalised them, and "
                f"an Agent or an export cannot repeat that. Put that wrapper inside {kind}, or play with the model "
                "itself in an env that is wrapped as in training."
            )
        found += [normalizers.normalizer_from(states[name])] if states[name]["observations"] else []
    return reduce(Normalizer.then, found) if found else None


@contextlib.contextmanager
def statistics_lent(model: BaseAlgorithm, venv: VecEnv, prefers_model: bool) -> Iterator[Normalizer | None]:
    """Meanwhile the env's normalisers use the model's statistics, so the wrappers outside them count.

    A VecNormalize keeps any of its own, unless it `prefers_model`. This yields what is left for the player to apply.
    """
    states, present, layer = statistics_of(model), normalizers_in(venv), unwrap_vec_normalize(venv)
    with contextlib.ExitStack() as undo:
        if OBSERVED in states.keys() & present.keys():
            undo.enter_context(present[OBSERVED].frozen_at(normalizers.normalizer_from(states[OBSERVED])))
        if layer is None or not layer.norm_obs:
            present.pop(VEC_NORMALIZE, None)
        elif OBSERVED in states.keys() - present.keys():
            raise ValueError(_NEEDS_WRAPPER)
        elif states.get(VEC_NORMALIZE, {}).get("observations") and (prefers_model or is_unused(layer)):
            undo.callback(present[VEC_NORMALIZE].load_state_dict, present[VEC_NORMALIZE].state_dict())
            restore(VEC_NORMALIZE, present[VEC_NORMALIZE], states[VEC_NORMALIZE] | {"returns": None})
        yield normalizer_of(model, without=tuple(present))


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


def fitted(algorithm: type[BaseAlgorithm], env: Any, states: Mapping[str, Any], *own: spaces.Space) -> VecEnv:
    """`env` as a model with these env states and its `own` two spaces takes it."""
    env, statistics = made(env, own[0]), states.get(VEC_NORMALIZE)
    if statistics is not None and fits((env := vectorize(env)).observation_space, statistics):
        env = normalized(env, statistics)
    venv = fit_spaces(algorithm._wrap_env(env) if is_stock(algorithm) else vectorize(env), *own)
    venv = algorithm._wrap_env(venv if statistics is None else normalized(venv, statistics))  # it saw turned images
    if OBSERVED in states and OBSERVED not in normalizers_in(venv):
        raise ValueError(_NEEDS_WRAPPER)
    check_for_correct_spaces(venv, *own)
    return venv


def normalized(venv: Any, statistics: Mapping[str, Any]) -> VecEnv:
    """Under a new VecNormalize, unless it has one."""
    if unwrap_vec_normalize(venv) is not None:
        return venv
    if statistics.get("changed_by") or not fits(venv.observation_space, statistics):
        problem = f"The model's VecNormalize statistics do not fit the env's observations, {venv.observation_space}."
        raise ValueError(f"{problem} If it is the right env, wrap it as in training, VecNormalize included.")
    return VecNormalize(venv, **statistics["settings"])


def hand_over(states: Mapping[str, Any], venv: VecEnv | None) -> dict[str, Any]:
    """Give the env the states that it has a place for, and return the others."""
    modules = env_modules(venv)
    if venv is not None and OBSERVED in states.keys() - modules.keys():
        raise ValueError(_NEEDS_WRAPPER)
    for name in [name for name in modules if name in states]:
        restore(name, modules[name], states[name])
    return {name: state for name, state in states.items() if name not in modules}


def move(model: BaseAlgorithm, venv: VecEnv) -> None:
    """Pass what the model's present env has learnt, and what the model carries, to the env that will replace it."""
    present, coming, layer = env_modules(model.env), env_modules(venv), unwrap_vec_normalize(venv)
    staying = {name for name, module in coming.items() if module is present.get(name)}
    if VEC_NORMALIZE in present and layer is not None and not is_unused(layer):  # its statistics are the user's choice
        staying.add(VEC_NORMALIZE)
    states = {name: state for name, state in env_states(model).items() if name not in staying}
    vars(model)[ATTRIBUTE] = replace(carried_by(model), states=hand_over(states, venv))
