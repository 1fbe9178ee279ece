"""Present an env as a model reads it: Dict parts in the model's order, and pictures with their channels first."""

from collections.abc import Collection
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecTransposeImage, is_vecenv_wrapped

from recall_rl.base.arrays import Arrays, unnamed
from recall_rl.base.spaces.actions import MASK_KEYS, ActionSpec
from recall_rl.base.spaces.layout import with_layout
from recall_rl.base.spaces.matching import arranged_like, mask_columns
from recall_rl.base.spaces.observations import ObservationSpec, Sensor
from recall_rl.wrappers.vector.masks import MaskReader
from recall_rl.wrappers.vectorize import FlatObservations


def with_channels_first(venv: VecEnv) -> VecEnv:
    """For a new model. As SB3 does, but each picture by itself, and none that has its channels first already."""
    sensors = _sensors(venv.observation_space)
    return _turned(venv, [key for key, one in sensors.items() if _is_picture_to_turn(one)])


def fit_spaces(venv: VecEnv, observation_space: spaces.Space, action_space: spaces.Space) -> VecEnv:
    """For a model that has these spaces. What differs in more than order and layout is left for the caller to refuse.

    `venv` is what `vectorize` gives. Its `observation_space` is replaced by an equal one.
    """
    own, wanted = _sensors(venv.observation_space), _sensors(observation_space)
    if texts := [key for key in byte_texts(venv.observation_space) if key not in wanted]:
        venv = FlatObservations(venv, ObservationSpec(venv.observation_space, texts))
    pictures = {key: one.shape for key, one in own.items() if one.is_pixels and key in wanted}
    venv = _turned(venv, [key for key, shape in pictures.items() if shape != wanted[key].shape == _front(shape)])
    venv.observation_space = arranged_like(venv.observation_space, observation_space)
    actions = arranged_like(venv.action_space, action_space)
    is_in_order = list(ActionSpec(actions).parts) == list(ActionSpec(venv.action_space).parts)
    return venv if is_in_order else ReorderedActions(venv, actions)


def byte_texts(space: spaces.Space) -> list[str]:
    """The parts that are text in a Box of bytes, as EnvPool gives MiniGrid's mission."""
    mission = (sensors := _sensors(space)).get("mission")
    is_text = mission is not None and len(mission.shape) == 1 and mission.dtype == np.uint8 and len(sensors) > 1
    return ["mission"] * is_text


class ReorderedActions(VecEnvWrapper):
    """Actions are dicts, and pass as they are. Flat masks have no names, so their columns are moved."""

    def __init__(self, venv: VecEnv, action_space: spaces.Space) -> None:
        super().__init__(venv, action_space=action_space)
        self._columns = mask_columns(ActionSpec(venv.action_space), ActionSpec(action_space))
        self._reader: MaskReader | None = None
        self._latest: tuple[Any, ...] = ()  # what the reader needs of the last reset or step

    def reset(self) -> Any:
        self._latest = (obs := self.venv.reset(),)
        return self._reordered(obs)

    def step_wait(self) -> Any:
        obs, rewards, dones, infos = self.venv.step_wait()
        self._latest = obs, dones, infos
        for info in infos:
            if info.get("terminal_observation") is not None:
                info["terminal_observation"] = self._reordered(info["terminal_observation"])
        return self._reordered(obs), rewards, dones, infos

    def action_masks(self) -> np.ndarray | None:
        self._reader = self._reader or MaskReader(self.venv)
        masks = self._reader.read(*self._latest)
        return None if masks is None else masks[:, self._columns]

    def _reordered(self, obs: Any) -> Arrays:
        if not isinstance(obs, dict) or not len(self._columns):
            return obs
        return obs | {key: np.asarray(obs[key])[..., self._columns] for key in MASK_KEYS if key in obs}


def _sensors(space: spaces.Space) -> dict[str, Sensor]:
    return ObservationSpec(space).sensors


def _front(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[-1], *shape[:-1]


def _is_picture_to_turn(sensor: Sensor) -> bool:
    """SB3 leaves one whose first axis is the shortest, and users' extractors are written for that."""
    return sensor.is_pixels and not sensor.channels_first and sensor.shape[0] > min(sensor.shape)


def _turned(venv: VecEnv, keys: Collection[str]) -> VecEnv:
    """Under SB3's own wrapper, which its callbacks look for. Left to itself, that turns every picture or none."""
    if not keys or is_vecenv_wrapped(venv, VecTransposeImage):
        return venv
    parts = {
        key: with_layout(spaces.Box(0, 255, _front(one.shape), np.uint8), True) if key in keys else one.space
        for key, one in _sensors(venv.observation_space).items()
    }
    layer, space = VecTransposeImage(venv, skip=True), unnamed(parts)
    layer.skip, layer.image_space_keys = False, list(keys)
    layer.observation_space = spaces.Dict(list(space.items())) if isinstance(space, dict) else space
    return layer
