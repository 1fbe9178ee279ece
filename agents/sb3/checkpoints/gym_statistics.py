"""The running statistics of Gymnasium's NormalizeObservation and NormalizeReward, as modules of the env."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import NormalizeObservation
from gymnasium.wrappers.utils import RunningMeanStd
from stable_baselines3.common.env_util import unwrap_wrapper
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from recall_rl.agents.checkpoints.classes import descendants
from recall_rl.base.arrays import SINGLE
from recall_rl.base.normalizer import Normalizer
from recall_rl.wrappers.vector.gymnasium_vector import GymnasiumVecEnv
from recall_rl.wrappers.vector.pool import WorkerVecEnv

OBSERVED = "Module:NormalizeObservation"
_ATTRIBUTES = {OBSERVED: "obs_rms", "Module:NormalizeReward": "return_rms"}
_PROBES = -1e6, -3.0, -0.3, 0.7, 1e6


class _Frozen(RunningMeanStd):
    """The wrappers' own switch has one name in both of them, so from outside only one could be reached."""

    def update(self, x: Any) -> None:
        pass


@dataclass(eq=False)
class GymStatistics:
    base: VecEnv  # the innermost layer
    attribute: str

    def state_dict(self) -> dict[str, Any]:
        state = {"moments": [dict(vars(moments)) for moments in self.base.get_attr(self.attribute)]}
        return state | (self._treatment() if self.attribute == "obs_rms" else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Another number of envs all get the pooled statistics."""
        rows, count = state["moments"], self.base.num_envs
        self._put([_built(RunningMeanStd, row) for row in (rows if len(rows) == count else [_pooled(rows)] * count)])

    @contextlib.contextmanager
    def frozen_at(self, normalizer: Normalizer) -> Iterator[None]:
        own = self.base.get_attr(self.attribute)
        frame = (0,) * (normalizer.means[SINGLE].ndim - np.ndim(own[0].mean))  # of a stack, whose frames are alike
        mean, deviation = normalizer.means[SINGLE][frame], normalizer.deviations[SINGLE][frame]
        self._put([_built(_Frozen, {"mean": mean, "var": deviation**2 - self._epsilon(), "count": 1})] * len(own))
        try:
            yield
        finally:
            self._put(own)

    def _put(self, rows: list[RunningMeanStd]) -> None:
        if not isinstance(base := self.base, GymnasiumVecEnv):
            for index, row in enumerate(rows):
                base.env_method("set_wrapper_attr", self.attribute, row, indices=index)
        elif (wrapper := base.owner_of(self.attribute)) is not None:
            setattr(wrapper, self.attribute, rows[0])
        else:
            base.env.unwrapped.set_attr(self.attribute, rows)  # type: ignore[attr-defined]

    def _epsilon(self) -> float:
        own = unwrap_wrapper(self.base.envs[0], NormalizeObservation) if isinstance(self.base, DummyVecEnv) else None
        return float(self.base.get_attr("epsilon")[0] if own is None else vars(own)["epsilon"])

    def _treatment(self) -> dict[str, Any]:
        """What else happens to an observation. Wrappers in another process can be told only by their names."""
        base, kinds = self.base, descendants([gym.ObservationWrapper, gym.vector.VectorObservationWrapper])
        is_vector = isinstance(base, GymnasiumVecEnv)
        text = (str(vars(base)["env"]) if is_vector else "") + base.env_method("__str__")[0]
        changing = {kind.__name__ for kind in kinds}
        outer = [name for name in re.findall(r"<(\w+)", text.partition("<NormalizeObservation")[0]) if name in changing]
        if "<FrameStackObservation" in text.partition("<NormalizeObservation")[0]:  # it must repeat the first frame
            outer += ["FrameStackObservation"] * (base.get_attr("padding_type")[0] != "reset")
        limit = np.inf
        if outer == ["TransformObservation"] and "<TransformObservation<" in text:  # usually a clip
            shape = np.shape(base.get_attr(self.attribute)[0].mean)
            seen = [np.ravel(base.env_method("observation", np.full(shape, x, np.float32))[0]) for x in _PROBES]
            if np.allclose(np.transpose(seen), np.clip(_PROBES, -(top := float(np.max(seen))), top)):
                outer, limit = [], top
        return {"epsilon": self._epsilon(), "limit": limit, "changed_by": outer[0] if outer else None}


def gym_statistics(venv: VecEnv | None) -> dict[str, GymStatistics]:
    """By name. Empty if the envs cannot be asked."""
    base = None if venv is None else venv.unwrapped
    if not isinstance(base, DummyVecEnv | SubprocVecEnv | WorkerVecEnv | GymnasiumVecEnv):
        return {}
    with contextlib.suppress(Exception):  # a broken env must not cost the weights
        present = {name: one for name, one in _ATTRIBUTES.items() if answers(base) and base.has_attr(one)}
        found = {name: one for name, one in present.items() if isinstance(base.get_attr(one)[0], RunningMeanStd)}
        return {name: GymStatistics(base, attribute) for name, attribute in found.items()}
    return {}


def answers(venv: VecEnv) -> bool:
    """Workers that are closed, or in the middle of a step, would not."""
    return not any(vars(venv.unwrapped).get(flag) for flag in ("closed", "waiting"))


class Normalizing(Protocol):
    normalizer: Normalizer | None


@contextlib.contextmanager
def normalized_once(player: Normalizing, venv: VecEnv) -> Iterator[None]:
    """Meanwhile the env's NormalizeObservation, if it has one, does the work of the player's normaliser."""
    with contextlib.ExitStack() as undo:
        if player.normalizer is not None and (wrapper := gym_statistics(venv).get(OBSERVED)) is not None:
            undo.enter_context(wrapper.frozen_at(player.normalizer))
            undo.callback(setattr, player, "normalizer", player.normalizer)
            player.normalizer = None
        yield


def like_vec_normalize(state: Mapping[str, Any], shape: Any) -> dict[str, Any]:
    """NormalizeObservation's state as VecNormalize's statistics. `shape` may be that of a stack of its frames."""
    moments, settings = (
        _pooled(state["moments"]),
        {"norm_obs": True, "epsilon": state["epsilon"], "clip_obs": state["limit"]},
    )
    if shape and shape[1:] == np.shape(moments["mean"]):
        moments |= {name: np.broadcast_to(moments[name], shape) for name in ("mean", "var")}
    return {"settings": settings, "observations": {SINGLE: moments}, "changed_by": state["changed_by"]}


def _pooled(rows: list[dict[str, Any]]) -> dict[str, Any]:
    means, variances, counts = (np.array([row[name] for row in rows], np.float64) for name in ("mean", "var", "count"))
    mean = np.average(means, axis=0, weights=counts)
    variance = np.average(variances + (means - mean) ** 2, axis=0, weights=counts)
    return {"mean": mean, "var": variance, "count": float(counts.mean())}


def _built(kind: type[RunningMeanStd], row: Mapping[str, Any]) -> RunningMeanStd:
    moments = kind()
    moments.mean, moments.var, moments.count = row["mean"], row["var"], row["count"]
    return moments
