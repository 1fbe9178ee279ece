"""The reward providers of a stock model, which live in its env's RewardWrapper or, without one, in `SavedProviders`."""

import warnings
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm

from recall_rl.agents.checkpoints.archive import tree_from_bytes, tree_to_bytes
from recall_rl.agents.checkpoints.states import restore, state_of
from recall_rl.agents.sb3.checkpoints.normalizers import VecStatistics
from recall_rl.wrappers.rewards.provider import RewardProvider
from recall_rl.wrappers.rewards.training import modules_of
from recall_rl.wrappers.rewards.wrapper import find_wrapper

PROVIDERS, STRENGTH = "reward_providers", "extrinsic_strength"
WRAPPER_OPTIONS = "rescore", "center_bonuses"  # which Recall's own algorithms do not have
SETTINGS = PROVIDERS, STRENGTH, *WRAPPER_OPTIONS
ENTRY = "recall_providers"  # on a stock model, and so in the `data` of its zips


def is_stock(algorithm: type) -> bool:
    """Recall's own algorithms have providers as settings, and the hooks of `stock.py` as methods."""
    return not hasattr(algorithm, "episodes_state")


def wrapper_settings(env: Any) -> dict[str, Any]:
    """Empty if it has no RewardWrapper."""
    if (wrapper := find_wrapper(env)) is None:
        return {}
    return {PROVIDERS: list(wrapper.providers)} | {name: getattr(wrapper, name) for name in SETTINGS[1:]}


def provider_settings(model: BaseAlgorithm) -> dict[str, Any]:
    last = held.settings if isinstance(held := vars(model).get(ENTRY), SavedProviders) else {}
    return wrapper_settings(model.env) or last if is_stock(type(model)) else {}


def states_of(providers: list[RewardProvider]) -> dict[str, Any]:
    return {name: state_of(module) for name, module in modules_of(providers).items()}


@dataclass(eq=False)
class SavedProviders:
    """SB3's `save` pickles this among a model's attributes, as a dict of bytes, which opens without Recall."""

    model: BaseAlgorithm
    settings: dict[str, Any]  # of the wrapper that the model last had

    def __reduce__(self) -> tuple[Any, ...]:
        settings, parts = provider_settings(self.model), {}
        try:
            if (layer := self.model.get_vec_normalize_env()) is not None:  # so that `load` can rebuild the whole stack
                parts["vec_normalize"] = tree_to_bytes(VecStatistics(layer).state_dict())
            parts["modules"] = tree_to_bytes(states_of(settings[PROVIDERS]))
            parts["settings"] = tree_to_bytes(settings, allows_gaps=True)
        except Exception as error:  # SB3 has already emptied the file, and the weights are yet to be written
            warnings.warn(f"The reward providers are not saved whole: {error}", stacklevel=2)
        return OrderedDict, (), None, None, iter(parts.items())


def held_part(held: Mapping[str, bytes] | None, name: str, **options: Any) -> dict[str, Any]:
    """Of what `SavedProviders` has left in a zip. Empty if it is not there."""
    return tree_from_bytes(held[name], **options) if held and name in held else {}


def carry_providers(model: BaseAlgorithm) -> None:
    """Give a stock model's providers what its zip or its last env held, and have its own `save` store them."""
    settings, held = provider_settings(model), vars(model).get(ENTRY)
    if isinstance(held, SavedProviders):
        if new := [one for one in settings[PROVIDERS] if one not in held.settings[PROVIDERS]]:
            fill(model, new, states_of(held.settings[PROVIDERS]))
    elif held is not None or model._n_updates:  # it has been loaded, or has learned elsewhere
        fill(model, settings[PROVIDERS], held_part(held, "modules"))
    vars(model)[ENTRY] = SavedProviders(model, settings)


def match_order(env: Any, observation_space: spaces.Space, action_space: spaces.Space) -> None:
    """Providers that are about to be filled must read Dict parts in the order that the saved ones did."""
    if hasattr(wrapper := find_wrapper(env), "match_order"):
        wrapper.match_order(observation_space, action_space)  # type: ignore[union-attr]


def fill(model: BaseAlgorithm, providers: list[RewardProvider], states: Mapping[str, Any]) -> None:
    """By the names of their modules. These are the user's own objects, so they keep their learning rates."""
    match_order(model.env, model.observation_space, model.action_space)
    modules = modules_of(providers)
    for name in modules.keys() & states.keys():
        restore(name, modules[name], states[name], keeps_options=True)
    if missing := [one.name for one in providers if one.get_modules().keys() - states.keys()]:
        problem = f"The model holds nothing learnt for the reward providers {missing}, so they start as they are."
        warnings.warn(f"{problem} If Recall 0.1.0 saved them, open the file with recall_rl.load.", stacklevel=3)
