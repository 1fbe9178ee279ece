"""Show episodes in a window, or keep them for a GIF."""

import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from matplotlib import pyplot
from matplotlib.backends import BackendFilter, backend_registry
from matplotlib.image import AxesImage
from PIL import Image
from stable_baselines3.common.vec_env import VecEnv

from recall_rl.base.atomic import atomic_write
from recall_rl.config.layers import Config
from recall_rl.config.trees import merged
from recall_rl.runs.env_names import EDITOR, is_engine, kind_of
from recall_rl.wrappers.vector.serial import as_env

MOST_FRAMES = 2000
LONGEST_SIDE, SHORTEST_LONG_SIDE = 640, 240  # in pixels


class Viewer:
    """Its `config` is the env's, with rendering on. Set `venv` to the envs that are built from that."""

    venv: VecEnv

    def __init__(self, config: Config, window: bool, gif: Path | None) -> None:
        self._name, is_game = config["env"], is_engine(config["env"])
        if gif is not None and gif.suffix.lower() != ".gif":
            raise ValueError(f"--gif takes a file name that ends in .gif, not {gif}")
        if gif is not None and is_game:
            raise ValueError("A Godot or Unity game sends no pictures for a GIF. Use --window.")
        self._has_window, self._gif = window and not is_game, gif and gif.absolute()  # a game has its own window
        if self._has_window:
            _check_display()
        if self._has_window or gif is not None:
            config = merged(config, {"env_kwargs": {"render_mode": "rgb_array"}})
        elif window and self._name != EDITOR and kind_of(self._name) == "godot":
            config = merged(config, {"env_kwargs": {"show_window": True}})
        self.config = config
        self._frames: list[Image.Image] = []
        self._seconds = self._due = 0.0  # for each frame, and when the next one is
        self._picture: AxesImage | None = None

    def wrap(self, env: Any) -> Any:
        """A VecEnv resets within an episode's last step, so only a wrapper can see how the episode ended."""
        if isinstance(env, gym.vector.VectorEnv | VecEnv) or not (self._has_window or self._gif):
            return env
        if not isinstance(env, gym.Env) and hasattr(env, "possible_agents"):
            return _WatchedGame(env, self._watch_ending)
        return _WatchedEnv(as_env(env), self._watch_ending)

    def watch(self) -> None:
        is_kept = self._gif is not None and len(self._frames) < MOST_FRAMES
        if not is_kept and not self._has_window:
            return
        try:
            frame = self.venv.env_method("render", indices=0)[0]
        except NotImplementedError:
            frame = None
        if not (isinstance(frame, np.ndarray) and frame.ndim == 3):
            raise ValueError(f"{self._name} draws no pictures: it needs the render mode rgb_array")
        self._seconds = self._seconds or 1 / (self.venv.get_attr("metadata", 0)[0].get("render_fps") or 10)
        if is_kept:
            self._frames.append(_fitted(frame))
            if len(self._frames) == MOST_FRAMES:
                warnings.warn(f"The GIF ends after {MOST_FRAMES:,} frames.", stacklevel=1)
        if self._has_window:
            self._show(frame)

    def save(self) -> int:
        """Returns the number of frames."""
        if self._gif is not None:
            first, *rest = self._frames
            with atomic_write(self._gif) as file:
                # Browsers slow down anything faster than 20 ms.
                duration = max(20, round(1000 * self._seconds))
                first.save(file, "GIF", save_all=True, append_images=rest, duration=duration, loop=0)
        return len(self._frames)

    def close(self) -> None:
        if self._picture is not None:
            pyplot.close(self._name)

    def _watch_ending(self) -> None:
        if self._seconds:  # play has begun
            self.watch()

    def _show(self, frame: np.ndarray) -> None:
        if self._picture is None:
            height, width = frame.shape[:2]
            figure = pyplot.figure(self._name, figsize=(7, max(1.0, min(8.0, 7 * height / width))))
            axes = figure.add_axes((0, 0, 1, 1))
            axes.set_axis_off()
            self._picture = axes.imshow(frame, interpolation="nearest")
            pyplot.show(block=False)
        if not pyplot.fignum_exists(self._name):  # the user has closed it, and the scoring goes on
            self._has_window = False
            return
        self._picture.set_data(frame)
        self._picture.figure.canvas.draw_idle()
        self._picture.figure.canvas.start_event_loop(max(0.001, self._due - time.monotonic()))
        self._due = time.monotonic() + self._seconds


class _WatchedEnv(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gym.Env[Any, Any], before_reset: Callable[[], None]) -> None:
        super().__init__(env)
        self._before_reset = before_reset

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self._before_reset()
        return self.env.reset(**options)


class _WatchedGame:
    """For either of PettingZoo's interfaces."""

    def __init__(self, game: Any, before_reset: Callable[[], None]) -> None:
        self._game, self._before_reset = game, before_reset

    def __getattr__(self, name: str) -> Any:
        return getattr(self._game, name)

    def reset(self, **options: Any) -> Any:
        self._before_reset()
        return self._game.reset(**options)


def _check_display() -> None:
    if pyplot.get_backend().lower() in backend_registry.list_builtin(BackendFilter.NON_INTERACTIVE):
        raise RuntimeError("No window can open: that needs a display, and Tk or Qt for Python. Use --gif FILE instead.")


def _fitted(frame: np.ndarray) -> Image.Image:
    """With a palette, which takes a third of the memory."""
    image = Image.fromarray(frame.astype(np.uint8).squeeze(axis=2) if frame.shape[2] == 1 else frame.astype(np.uint8))
    if (zoom := -(-SHORTEST_LONG_SIDE // max(image.size))) > 1:
        image = image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)
    image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    return image.convert("RGB").quantize(method=Image.Quantize.FASTOCTREE)
