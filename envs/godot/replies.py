"""A game's replies to `reset` and `action`, checked and turned into arrays."""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from recall_rl.envs.godot.channel import GameFault
from recall_rl.envs.godot.layout import Layout, is_image

Observations = dict[str, np.ndarray]
Infos = list[dict[str, Any]]


class Step(NamedTuple):
    obs: Observations  # each [agents, ...]
    rewards: np.ndarray  # float32 [agents]
    dones: np.ndarray  # bool [agents]
    infos: Infos


def read_reset(layout: Layout, message: dict[str, Any]) -> tuple[Observations, Infos]:
    obs = _observations(layout, _per_agent(layout, message, "obs"), "observation")
    return obs, _infos(layout, message)


def read_step(layout: Layout, message: dict[str, Any]) -> Step:
    obs, infos = read_reset(layout, message)
    rewards = _numbers(_per_agent(layout, message, "reward"), (), "reward")
    flags = _per_agent(layout, message, "done")
    if not all(flag in (False, True) for flag in flags):
        raise GameFault(f"sent a done flag that is neither true nor false: {flags!r:.80}")
    for agent, (done, info) in enumerate(zip(flags, infos, strict=True)):
        info["TimeLimit.truncated"] = bool(done and info.get("TimeLimit.truncated"))
        final = info.pop("terminal_observation", None)
        if done and final:
            parts = _observations(layout, [final], "terminal_observation")
            info["terminal_observation"] = {key: part[0] for key, part in parts.items()}
        elif done:
            # The stock plugin sends one observation, from either episode. SB3's wrappers expect the key all the same.
            info["terminal_observation"] = {key: part[agent].copy() for key, part in obs.items()}
    return Step(obs, rewards, np.array(flags, np.bool_), infos)


def _per_agent(layout: Layout, message: dict[str, Any], field: str) -> list[Any]:
    values = message.get(field)
    if not isinstance(values, list) or len(values) != layout.n_agents:
        found = f"{len(values)} entries" if isinstance(values, list) else f"{values!r:.40}"
        raise GameFault(f"sent {found} as {field!r}, not a list with an entry for each of its {layout.n_agents} agents")
    return values


def _infos(layout: Layout, message: dict[str, Any]) -> Infos:
    if "info" not in message:  # older plugins
        return [{} for _ in range(layout.n_agents)]
    infos = _per_agent(layout, message, "info")
    if not all(isinstance(info, dict) for info in infos):
        raise GameFault(f"sent an info that is not a dictionary: {infos!r:.80}")
    return infos


def _observations(layout: Layout, rows: list[Any], what: str) -> Observations:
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


def _numbers(values: list[Any], shape: tuple[int, ...], name: str, dtype: type = np.float32) -> np.ndarray:
    """Finite [len(values), *shape]. An agent may send its numbers flat or nested."""
    array = _numeric(values)
    size = math.prod(shape)
    if array is None or array.size != len(values) * size:
        # Agent by agent, to name the one at fault.
        rows = []
        for agent, value in enumerate(values):
            row = _numeric(value)
            if row is None or row.size != size:
                found = f"{value!r:.80}" if row is None else f"{row.size} numbers"
                raise GameFault(f"sent {found} as the {name}{_of(agent, values)}, not {size} plain number(s)")
            rows.append(row.reshape(shape))
        array = np.array(rows)
    with np.errstate(over="ignore"):
        array = array.astype(dtype).reshape(len(values), *shape)
    finite = np.isfinite(array)
    if not finite.all():
        agent = np.argwhere(~finite)[0, 0]
        raise GameFault(f"sent NaN or infinity in the {name}{_of(agent, values)}: {values[agent]!r:.80}")
    return array


def _numeric(value: Any) -> np.ndarray | None:
    try:
        array = np.asarray(value)
    except ValueError:  # rows of different lengths
        return None
    return array if array.dtype.kind in "biuf" else None


def _of(agent: int, values: list[Any]) -> str:
    return f" of agent {agent}" if len(values) > 1 else ""


def _image(text: Any, shape: tuple[int, ...], name: str) -> np.ndarray:
    try:
        pixels = np.frombuffer(bytes.fromhex(text), np.uint8)
    except (TypeError, ValueError):
        raise GameFault(
            f"sent {text!r:.40} as the {name}. A key with '2d' in it must hold an image's bytes in hexadecimal. "
            "A camera renders only with show_window=True"
        ) from None
    if pixels.size != math.prod(shape):
        raise GameFault(
            f"sent {pixels.size} bytes as the {name}, but its size {list(shape)} needs {math.prod(shape)}. "
            "A camera renders only with show_window=True"
        )
    if len(shape) == 3 and shape[0] <= 4 < shape[2]:
        # The camera sensors declare [channels, height, width], but a Godot Image keeps each pixel's channels together.
        return pixels.reshape(shape[1], shape[2], shape[0]).transpose(2, 0, 1)
    return pixels.reshape(shape)
