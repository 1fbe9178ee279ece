"""Well-known env packages: how their ids are registered, and their usual preprocessing.

A run's config names its preprocessing, so what a name does must never change. A new recipe gets a new name.
"""

import importlib
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from PIL import Image

from recall_rl.base.arguments import check_integer

FRAME_SKIP = 4
ATARI_FPS, DOOM_FPS = 60, 35
ATARI_SIDES, DOOM_SIDES = (84, 84), (60, 80)
Builder = Callable[..., gym.Env[Any, Any]]  # takes the env's arguments


class Family(NamedTuple):
    ids: str  # a pattern for how they begin
    module: str  # it registers them
    packages: str


FAMILIES = {
    "popgym": Family(r"popgym-", "popgym", "popgym"),
    "minigrid": Family(r"(minigrid:)?(MiniGrid|BabyAI)-", "minigrid", "minigrid"),
    "atari": Family(r"ale_py:|ALE/|\w+NoFrameskip-v[04]$", "ale_py", "ale-py opencv-python-headless"),
    "minatar": Family(r"(minatar[\w.]*:)?MinAtar/", "minatar.gym", "minatar"),
    "vizdoom": Family(r"(vizdoom[\w.]*:)?Vizdoom", "vizdoom.gymnasium_wrapper", "vizdoom"),
}
RESIZED = {"atari": ATARI_SIDES, "vizdoom": DOOM_SIDES}


def family_of(env_id: str) -> str | None:
    name = next((name for name, family in FAMILIES.items() if re.match(family.ids, env_id)), None)
    return name or ("atari" if _is_plain_atari(env_id) else None)


def _is_plain_atari(env_id: str) -> bool:
    """An id such as Pong-v4 looks like any other, so only the registry can tell."""
    if env_id not in gym.registry and re.fullmatch(r"\w+-v[04]", env_id):
        with suppress(ImportError):
            importlib.import_module("ale_py")
    return env_id in gym.registry and str(gym.registry[env_id].entry_point).startswith("ale_py.")


def register(env_id: str) -> None:
    """Import the package that has this id, if it is a known one."""
    if (name := family_of(env_id)) is not None and env_id not in gym.registry:
        module = _require(FAMILIES[name].module, name, env_id)
        if name == "minatar" and not any(known.startswith("MinAtar/") for known in gym.registry):
            module.register_envs()


def make_registered(env_id: str, /, **arguments: Any) -> gym.Env[Any, Any]:
    """`gym.make`, also in a worker process that has not imported the id's package."""
    register(env_id)
    return gym.make(env_id, **arguments)


def make_by_id(env_id: str, /, **arguments: Any) -> gym.Env[Any, Any]:
    """With its family's usual preprocessing."""
    build = partial(make_registered, env_id)
    name = usual_preprocessing(env_id, arguments, [])
    return build(**arguments) if name is None else PREPROCESSING[name](build, **arguments)


def usual_preprocessing(env_id: str, env_kwargs: dict[str, Any], wrapper_names: list[str]) -> str | None:
    """None also where the user has set Atari's `obs_type`, or named an Atari wrapper of their own choice."""
    name = family_of(env_id)
    if name == "atari" and ("obs_type" in env_kwargs or any("Atari" in wrapper for wrapper in wrapper_names)):
        return None
    return name if name in PREPROCESSING else None


def check_preprocessing(name: str, env_id: str, is_given: bool) -> None:
    """`is_given` says that the env came from Python, as an object or a function."""
    if name != "none" and is_given:
        raise ValueError(f"The preprocessing {name} needs the env's id. In a function, call recall_rl.make_env(id).")
    if name == "atari" and family_of(env_id) != name and ":" not in env_id:
        raise ValueError(f"The preprocessing atari needs an Atari game, such as ALE/Pong-v5, and not {env_id}")


def _require(module: str, family: str, user: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{user} needs a package: pip install {FAMILIES[family].packages}") from error


def _minigrid(build: Builder, **arguments: Any) -> gym.Env[Any, Any]:
    """The same observations, in a space that gives the codes' true bounds: 11 objects, 6 colours and 3 states."""
    env = build(**arguments)
    parts = _parts_of(env, "image", "minigrid")
    high = np.broadcast_to(np.array([10, 5, 2], np.uint8), parts["image"].shape)
    env.observation_space = spaces.Dict(parts | {"image": spaces.Box(0, high, dtype=np.uint8)})
    return env


def _atari(build: Builder, frameskip: int = FRAME_SKIP, **arguments: Any) -> gym.Env[Any, Any]:
    """One grey 84 × 84 frame for every four, with no stacking. Scores and lives stay the game's own."""
    _require("cv2", "atari", "Atari's preprocessing")
    check_integer("frameskip", frameskip, 1)
    env = build(**{"frameskip": 1, "obs_type": "grayscale"} | arguments)
    # An episode starts with up to 30 steps of action 0, in a game where that does nothing.
    has_noop = (
        isinstance(env.action_space, spaces.Discrete) and env.get_wrapper_attr("get_action_meanings")()[0] == "NOOP"
    )
    env = gym.wrappers.AtariPreprocessing(env, 30 * has_noop, frameskip, ATARI_SIDES, grayscale_newaxis=True)
    env.metadata = env.metadata | {"render_fps": ATARI_FPS / frameskip}
    return env


def _minatar(build: Builder, **arguments: Any) -> gym.Env[Any, Any]:
    return _BytePictures(build(**arguments))


def _vizdoom(build: Builder, **arguments: Any) -> gym.Env[Any, Any]:
    """Every fourth frame, with each picture at 80 × 60."""
    env = build(**{"frame_skip": FRAME_SKIP, "screen_resolution": "RES_160X120"} | arguments)
    parts = _parts_of(env, "screen", "vizdoom")
    small = {
        key: spaces.Box(0, 255, (*DOOM_SIDES, part.shape[2]), np.uint8)
        for key, part in parts.items()
        if len(part.shape or ()) == 3
    }
    env = gym.wrappers.TransformObservation(env, partial(_shrunk, list(small)), spaces.Dict(parts | small))
    env.metadata = env.metadata | {"render_fps": DOOM_FPS / arguments.get("frame_skip", FRAME_SKIP)}
    return env


PREPROCESSING: dict[str, Builder] = {"minigrid": _minigrid, "atari": _atari, "minatar": _minatar, "vizdoom": _vizdoom}


def _parts_of(env: gym.Env[Any, Any], key: str, name: str) -> dict[str, Any]:
    if key not in (parts := dict(getattr(env.observation_space, "spaces", {}))):
        raise ValueError(f"The preprocessing {name} needs an observation with the key {key!r}. Set it to none.")
    return parts


def _shrunk(keys: list[str], obs: dict[str, Any]) -> dict[str, Any]:
    pictures = {key: Image.fromarray(obs[key].squeeze()).resize(DOOM_SIDES[::-1], Image.Resampling.BOX) for key in keys}
    return obs | {key: np.atleast_3d(np.array(picture)) for key, picture in pictures.items()}


class _BytePictures(gym.Wrapper[Any, Any, Any, Any]):
    """MinAtar draws colours from 0 to 1, where Gymnasium expects bytes."""

    def render(self) -> Any:
        picture: Any = self.env.render()
        return (255 * picture).astype(np.uint8) if self.render_mode == "rgb_array" else picture
