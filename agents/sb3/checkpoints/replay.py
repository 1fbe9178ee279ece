"""A replay buffer's state, for buffers with a `state_dict()` and for SB3's own."""

from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from recall_rl.base.arrays import map_arrays, named

REPLAY = "replay_buffer"


def buffer_state(buffer: Any) -> Any:
    if hasattr(buffer, "state_dict"):
        return buffer.state_dict()
    rows = buffer.size()
    columns = {name: map_arrays(lambda array: array[: rows + 1], column) for name, column in _columns(buffer).items()}
    if "infos" in columns:  # HER's, as an array of dicts
        columns["infos"] = columns["infos"].tolist()
    others = {name: value for name, value in _arrays(buffer).items() if name not in columns}
    return {"pos": buffer.pos, "full": buffer.full, "size": buffer.buffer_size, "columns": columns, "others": others}


def set_buffer_state(buffer: Any, state: Any) -> None:
    if hasattr(buffer, "load_state_dict"):
        buffer.load_state_dict(state)
        return
    if state["size"] != buffer.buffer_size:
        raise ValueError(f"it has {state['size']} rows, and this model's has {buffer.buffer_size}")
    for name, column in _columns(buffer).items():
        for key, array in named(column).items():
            saved = named(state["columns"][name])[key]
            array[: len(saved)] = saved
    for name, array in _arrays(buffer).items():
        if name in state["others"]:
            array[...] = state["others"][name]
    buffer.pos, buffer.full = int(state["pos"]), bool(state["full"])


def cut_episodes(buffer: Any) -> None:
    """Mark the running episodes in one of SB3's buffers as timed out, so that none is joined to the next."""
    if not isinstance(buffer, ReplayBuffer) or hasattr(buffer, "state_dict") or not buffer.size():
        return
    if hasattr(buffer, "truncate_last_trajectory"):
        buffer.truncate_last_trajectory()
    elif buffer.handle_timeout_termination:
        running = buffer.dones[buffer.pos - 1] == 0
        buffer.dones[buffer.pos - 1, running] = buffer.timeouts[buffer.pos - 1, running] = 1


def _arrays(buffer: Any) -> dict[str, Any]:
    kinds = {name: {isinstance(part, np.ndarray) for part in named(one).values()} for name, one in vars(buffer).items()}
    return {name: value for name, value in vars(buffer).items() if kinds[name] == {True}}


def _columns(buffer: Any) -> dict[str, Any]:
    """Those with a row per step, of which only the filled part is stored."""
    shape = buffer.buffer_size, buffer.n_envs
    return {name: v for name, v in _arrays(buffer).items() if all(a.shape[:2] == shape for a in named(v).values())}
