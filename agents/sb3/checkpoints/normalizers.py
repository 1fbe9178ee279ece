"""The statistics of SB3's VecNormalize and of Gymnasium's two Normalize wrappers, each as a module of the env."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import NormalizeObservation
from gymnasium.wrappers.utils import RunningMeanStd
from stable_baselines3.common.env_util import unwrap_wrapper
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecNormalize, unwrap_vec_normalize

from recall_rl.agents.checkpoints.classes import descendants
from recall_rl.base.arrays import SINGLE, named
from recall_rl.base.normalizer import Normalizer
from recall_rl.wrappers.vector.gymnasium_vector import GymnasiumVecEnv
from recall_rl.wrappers.vector.pool import WorkerVecEnv

# "observations" has the moments by key. "changed_by" names a wrapper that changes them after they are normalised.
Statistics: TypeAlias = Mapping[str, Any]
VEC_NORMALIZE, OBSERVED = "VecNormalize", "Module:NormalizeObservation"
_ATTRIBUTES = {OBSERVED: "obs_rms", "Module:NormalizeReward": "return_rms"}
_SETTINGS = "clip_obs", "epsilon", "clip_reward", "gamma", "training", "norm_reward", "norm_obs", "norm_obs_keys"
_MOMENTS = "mean", "var", "count"
_PROBES = -1e6, -3.0, -0.3, 0.7, 1e6


@dataclass(eq=False)
class VecStatistics:
    layer: VecNormalize

    def state_dict(self) -> Statistics:
        """VecNormalize replaces its arrays and never edits them, so this is a snapshot."""
        layer, settings = self.layer, {name: getattr(self.layer, name) for name in _SETTINGS}
        observed = {key: _moments(one) for key, one in named(layer.obs_rms).items()} if layer.norm_obs else {}
        others = {"returns": _moments(layer.ret_rms), "changed_by": vars(layer).get("changed_by")}
        return {"settings": settings, "observations": observed} | others

    def load_state_dict(self, state: Statistics) -> None:
        """The layer keeps its own switches, which set it up for evaluation. Without "returns", rewards stay too."""
        layer, (saved, own) = self.layer, map(_shapes, (state, self.state_dict()))
        if saved != own:
            shapes = f"it normalised {saved or 'no observations'}, and this env's normalises {own or 'no observations'}"
            raise ValueError(f"{shapes}. Wrap the env as it was wrapped in training.")
        for key, moments in state["observations"].items():
            _filled(named(layer.obs_rms)[key], moments)
        _filled(layer.ret_rms, state["returns"] or vars(layer.ret_rms))
        scales = _SETTINGS[: 4 if state["returns"] else 2]
        vars(layer).update({name: state["settings"][name] for name in scales}, changed_by=state.get("changed_by"))


class _Frozen(RunningMeanStd):
    """The wrappers' own switch has one name in both of them, so from outside only one could be reached."""

    def update(self, x: Any) -> None:
        pass


@dataclass(eq=False)
class GymStatistics:
    base: Any  # the innermost VecEnv
    attribute: str

    def state_dict(self) -> Statistics:
        """Each env has its own moments. "observations" has them pooled."""
        rows = list(map(_moments, self.base.get_attr(self.attribute)))
        if self.attribute != "obs_rms":
            return {"rows": rows}
        pooled, shape = _pooled(rows), self.base.observation_space.shape
        limit, changed_by = self._afterwards(np.shape(pooled["mean"]))
        if shape and shape[1:] == np.shape(pooled["mean"]):  # a stack of frames
            pooled |= {name: np.broadcast_to(pooled[name], shape) for name in ("mean", "var")}
        settings = {"epsilon": self._epsilon(), "clip_obs": limit}
        return {"rows": rows, "settings": settings, "observations": {SINGLE: pooled}, "changed_by": changed_by}

    def load_state_dict(self, state: Statistics) -> None:
        """Another number of envs all get the pooled statistics."""
        rows, count = state["rows"], self.base.num_envs
        self._put([_filled(RunningMeanStd(), row) for row in (rows if len(rows) == count else [_pooled(rows)] * count)])

    @contextlib.contextmanager
    def frozen_at(self, normalizer: Normalizer) -> Iterator[None]:
        own = self.base.get_attr(self.attribute)
        frame = (0,) * (normalizer.means[SINGLE].ndim - np.ndim(own[0].mean))  # of a stack, whose frames are alike
        mean, deviation = normalizer.means[SINGLE][frame], normalizer.deviations[SINGLE][frame]
        self._put([_filled(_Frozen(), {"mean": mean, "var": deviation**2 - self._epsilon(), "count": 1})] * len(own))
        try:
            yield
        finally:
            self._put(own)

    def _put(self, rows: list[RunningMeanStd]) -> None:
        if not isinstance(self.base, GymnasiumVecEnv):
            for index, row in enumerate(rows):
                self.base.env_method("set_wrapper_attr", self.attribute, row, indices=index)
        elif (wrapper := self.base.owner_of(self.attribute)) is not None:
            setattr(wrapper, self.attribute, rows[0])
        else:
            self.base.env.unwrapped.set_attr(self.attribute, rows)  # type: ignore[attr-defined]

    def _epsilon(self) -> float:
        own = isinstance(self.base, DummyVecEnv) and unwrap_wrapper(self.base.envs[0], NormalizeObservation)
        return float(vars(own)["epsilon"] if own else self.base.get_attr("epsilon")[0])

    def _afterwards(self, shape: tuple[int, ...]) -> tuple[float, str | None]:
        """The clip on a normalised observation, and any other change. Wrappers in workers are known only by name."""
        base, kinds = self.base, descendants([gym.ObservationWrapper, gym.vector.VectorObservationWrapper])
        text = (str(base.env) if isinstance(base, GymnasiumVecEnv) else "") + base.env_method("__str__")[0]
        outside, changing = text.partition("<NormalizeObservation")[0], {kind.__name__ for kind in kinds}
        if "<FrameStackObservation" in outside and base.get_attr("padding_type")[0] != "reset":
            return np.inf, "FrameStackObservation"
        names = [name for name in re.findall(r"<(\w+)", outside) if name in changing]
        if names == ["TransformObservation"] and "<TransformObservation<" in text:  # usually a clip
            seen = [np.ravel(base.env_method("observation", np.full(shape, x, np.float32))[0]) for x in _PROBES]
            if np.allclose(np.transpose(seen), np.clip(_PROBES, -(top := float(np.max(seen))), top)):
                return top, None
        return np.inf, names[0] if names else None


def normalizers_in(venv: VecEnv | None) -> dict[str, Any]:
    """As modules, by name. Gymnasium's are left out if the envs cannot be asked."""
    base, layer = (venv.unwrapped, unwrap_vec_normalize(venv)) if venv else (None, None)
    found: dict[str, Any] = {} if layer is None else {VEC_NORMALIZE: VecStatistics(layer)}
    if isinstance(base, DummyVecEnv | SubprocVecEnv | WorkerVecEnv | GymnasiumVecEnv) and answers(base):
        for name, attribute in _ATTRIBUTES.items():
            with contextlib.suppress(Exception):  # a broken env must not cost the weights
                if base.has_attr(attribute) and isinstance(base.get_attr(attribute)[0], RunningMeanStd):
                    found[name] = GymStatistics(base, attribute)
    return found


def answers(venv: VecEnv) -> bool:
    """Workers that have ended, or are in the middle of a step, would not."""
    state = vars(venv.unwrapped)
    return not (state.get("closed") or state.get("waiting") or state.get("workers") == [])


def is_unused(layer: VecNormalize) -> bool:
    return all(one.count < 1 for one in (layer.ret_rms, *(named(layer.obs_rms).values() if layer.norm_obs else ())))


def fits(space: gym.Space[Any], statistics: Statistics) -> bool:
    parts = named(space.spaces if isinstance(space, gym.spaces.Dict) else space)
    return all(key in parts and parts[key].shape == shape for key, shape in _shapes(statistics).items())


def normalizer_from(statistics: Statistics) -> Normalizer:
    observed, settings = statistics["observations"], statistics["settings"]
    deviations = {key: np.sqrt(one["var"] + settings["epsilon"]) for key, one in observed.items()}
    return Normalizer({key: np.copy(one["mean"]) for key, one in observed.items()}, deviations, settings["clip_obs"])


def _shapes(statistics: Statistics) -> dict[str, tuple[int, ...]]:
    return {key: np.shape(moments["mean"]) for key, moments in statistics["observations"].items()}


def _moments(running: object) -> dict[str, Any]:
    return {name: getattr(running, name) for name in _MOMENTS}


def _filled(running: Any, moments: Mapping[str, Any]) -> Any:
    running.mean, running.var, running.count = map(moments.__getitem__, _MOMENTS)
    return running


def _pooled(rows: list[dict[str, Any]]) -> dict[str, Any]:
    means, variances, counts = (np.array([row[name] for row in rows], np.float64) for name in _MOMENTS)
    mean = np.average(means, axis=0, weights=counts)
    variance = np.average(variances + (means - mean) ** 2, axis=0, weights=counts)
    return {"mean": mean, "var": variance, "count": float(counts.mean())}
