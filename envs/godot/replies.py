"""A game's replies to `reset` and `action`, checked and turned into arrays."""

import contextlib
import math
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from recall_rl.envs.godot.channel import Message
from recall_rl.envs.godot.layout import Layout, is_image
from recall_rl.envs.link import GameFault

Observations = dict[str, np.ndarray]


class Step(NamedTuple):
    obs: Observations  # each [agents, ...]
    rewards: np.ndarray  # float32 [agents]
    dones: np.ndarray  # bool [agents]
    infos: list[Message]


def read_reset(layout: Layout, message: Message) -> tuple[Observations, list[Message]]:
    obs = _observations(layout, _per_agent(layout, message, "obs"), "observation")
    infos = _per_agent(layout, message, "info") if "info" in message else [{} for _ in message["obs"]]  # older plugins
    if not all(isinstance(info, dict) for info in infos):
        raise GameFault(f"sent an info that is not a dictionary: {infos!r:.80}")
    return obs, infos


def read_step(layout: Layout, message: Message) -> Step:
    obs, infos = read_reset(layout, message)
    rewards = _numbers(_per_agent(layout, message, "reward"), (), "reward")
    flags = _per_agent(layout, message, "done")
    if not all(flag in (False, True) for flag in flags):
        raise GameFault(f"sent a done flag that is neither true nor false: {flags!r:.80}")
    for agent, (done, info) in enumerate(zip(flags, infos, strict=True)):
        info["TimeLimit.truncated"] = bool(done and info.get("TimeLimit.truncated"))
        final = info.pop("terminal_observation", None)
        if done:
            # The stock plugin sends one observation, from either episode. SB3's wrappers expect the key all the same.
            parts, row = (_observations(layout, [final], "terminal_observation"), 0) if final else (obs, agent)
            info["terminal_observation"] = {key: part[row].copy() for key, part in parts.items()}
    return Step(obs, rewards, np.array(flags, np.bool_), infos)


def _per_agent(layout: Layout, message: Message, field: str) -> list:
    values = message.get(field)
    if not isinstance(values, list) or len(values) != layout.n_agents:
        found = f"{len(values)} entries" if isinstance(values, list) else f"{values!r:.40}"
        raise GameFault(f"sent {found} as {field!r}, not a list with an entry for each of its {layout.n_agents} agents")
    return values


def _observations(layout: Layout, rows: list, what: str) -> Observations:
    """Keys that the game did not declare are left out: by default the plugin declares only "obs"."""
    arrays = {}
    for key, space in layout.observations.items():
        name = f"{what} {key!r}"
        if not all(isinstance(row, dict) and key in row for row in rows):
            raise GameFault(f"sent no {name}, which its get_obs_space() declares")
        values = [row[key] for row in rows]
        if isinstance(space, spaces.Discrete):
            choices = _numbers(values, (), name, np.float64)
            if ((choices < 0) | (choices >= space.n) | (choices % 1 != 0)).any():
                raise GameFault(f"sent {values!r:.80} as the {name}, which counts from 0 to {space.n - 1}")
            arrays[key] = choices.astype(np.int64)
        elif is_image(key):
            arrays[key] = np.array([_image(value, space.shape or (), name) for value in values])
        else:
            arrays[key] = _numbers(values, space.shape or (), name)
    return arrays


def _numbers(values: list, shape: tuple[int, ...], name: str, dtype: type = np.float32) -> np.ndarray:
    """Finite [len(values), *shape]. An agent may send its numbers flat or nested."""
    with contextlib.suppress(ValueError):
        return _finite(values, (len(values), *shape), dtype)
    rows = []
    for agent, value in enumerate(values):  # one by one, to name the one at fault
        try:
            rows.append(_finite(value, shape, dtype))
        except ValueError as error:
            whose = f" of agent {agent}" * (len(values) > 1)
            raise GameFault(f"sent {value!r:.80} as the {name}{whose}: {error}") from None
    return np.array(rows)


def _finite(value: object, shape: tuple[int, ...], dtype: type) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "biuf" or array.size != math.prod(shape):
        found = f"{array.size} numbers" if array.dtype.kind in "biuf" else "something else"
        raise ValueError(f"it needs {math.prod(shape)} plain number(s), not {found}")
    with np.errstate(over="ignore"):
        array = array.astype(dtype).reshape(shape)
    if not np.isfinite(array).all():
        raise ValueError("it holds NaN or infinity")
    return array


def _image(text: str, shape: tuple[int, ...], name: str) -> np.ndarray:
    try:
        pixels = np.frombuffer(bytes.fromhex(text), np.uint8).reshape(shape)
    except (TypeError, ValueError):
        raise GameFault(
            f"sent {text!r:.40} as the {name}. A key with '2d' in it must hold an image in hexadecimal, and its size "
            f"{list(shape)} needs {math.prod(shape)} bytes. A camera renders only with show_window=True"
        ) from None
    if len(shape) == 3 and shape[0] <= 4 < shape[2]:
        # The camera sensors declare [channels, height, width], but a Godot Image keeps each pixel's channels together.
        return pixels.reshape(shape[1], shape[2], shape[0]).transpose(2, 0, 1)
    return pixels
