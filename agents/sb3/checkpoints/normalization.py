"""VecNormalize's settings and statistics."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from recall_rl.base.arrays import named
from recall_rl.base.normalizer import Normalizer

CHANGED_BY = "changed_by"  # the name of a wrapper outside the normaliser that changes its observations
# A VecNormalize that the user supplies keeps its own switches, which is how it is set up for evaluation.
_SWITCHES = "training", "norm_reward"
_SCALES = "clip_obs", "clip_reward", "gamma", "epsilon"
_MOMENTS = "mean", "var", "count"


def statistics_of(layer: VecNormalize) -> dict[str, Any]:
    """VecNormalize replaces its arrays and never edits them, so this is a snapshot."""
    observed = named(layer.obs_rms) if layer.norm_obs else {}
    return {
        "settings": {name: getattr(layer, name) for name in (*_SWITCHES, *_SCALES, "norm_obs", "norm_obs_keys")},
        "observations": {key: _moments(moments) for key, moments in observed.items()},
        "returns": _moments(layer.ret_rms),
        CHANGED_BY: vars(layer).get(CHANGED_BY),
    }


def _moments(moments: Any) -> dict[str, Any]:
    return {name: getattr(moments, name) for name in _MOMENTS}


def is_unused(layer: VecNormalize) -> bool:
    statistics = statistics_of(layer)
    return all(moments["count"] < 1 for moments in (statistics["returns"], *statistics["observations"].values()))


def put_statistics(layer: VecNormalize, statistics: dict[str, Any], with_returns: bool = True) -> None:
    wanted, present = _shapes(statistics), _shapes(statistics_of(layer))
    if wanted != present:
        raise ValueError(
            f"The model was trained under a VecNormalize that normalised {_described(wanted)}, but this env's "
            f"normalises {_described(present)}. Wrap the env as it was wrapped in training."
        )
    for key, moments in statistics["observations"].items():
        named(layer.obs_rms)[key].__dict__.update({name: moments[name] for name in _MOMENTS})
    vars(layer).update({name: statistics["settings"][name] for name in ("clip_obs", "epsilon")})
    vars(layer)[CHANGED_BY] = statistics.get(CHANGED_BY)
    if with_returns:
        vars(layer.ret_rms).update({name: statistics["returns"][name] for name in _MOMENTS})
        vars(layer).update({name: statistics["settings"][name] for name in _SCALES})


def fits(space: spaces.Space, statistics: dict[str, Any]) -> bool:
    parts = named(space.spaces if isinstance(space, spaces.Dict) else space)
    return all(key in parts and parts[key].shape == shape for key, shape in _shapes(statistics).items())


def normalizer_from(statistics: dict[str, Any] | None) -> Normalizer | None:
    if statistics is None:
        return None
    observed = {key: SimpleNamespace(**moments) for key, moments in statistics["observations"].items()}
    return Normalizer.of(SimpleNamespace(obs_rms=observed, **statistics["settings"]))


def _shapes(statistics: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    return {key: np.shape(moments["mean"]) for key, moments in statistics["observations"].items()}


def _described(shapes: dict[str, tuple[int, ...]]) -> str:
    return ", ".join(f"{key or 'observations'} of shape {shape}" for key, shape in shapes.items()) or "no observations"
