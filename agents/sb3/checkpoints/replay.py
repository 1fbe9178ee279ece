"""SB3's own replay buffers, which have no `state_dict()`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from recall_rl.base.arrays import map_arrays, named
from recall_rl.base.protocols import Stateful

REPLAY = "replay_buffer"


@dataclass(eq=False)
class _StockBuffer:
    buffer: Any

    def state_dict(self) -> dict[str, Any]:
        """Of the arrays with a row for each step, only the filled part."""
        buffer, columns, others = self.buffer, {}, {}
        for name, value in self._arrays().items():
            if all(array.shape[:2] == (buffer.buffer_size, buffer.n_envs) for array in named(value).values()):
                filled = map_arrays(lambda array: array[: buffer.size() + 1], value)
                columns[name] = filled.tolist() if name == "infos" else filled  # HER's array of dicts
            else:
                others[name] = value
        sizes = {"pos": buffer.pos, "full": buffer.full, "size": buffer.buffer_size}
        return sizes | {"columns": columns, "others": others}

    def load_state_dict(self, state: Any) -> None:
        if state["size"] != self.buffer.buffer_size:
            raise ValueError(f"it has {state['size']} rows, and this model's has {self.buffer.buffer_size}")
        arrays = self._arrays()
        for name, value in (state["columns"] | state["others"]).items():
            for key, saved in named(value).items() if name in arrays else ():
                named(arrays[name])[key][slice(len(saved)) if name in state["columns"] else ...] = saved
        self.buffer.pos, self.buffer.full = int(state["pos"]), bool(state["full"])

    def _arrays(self) -> dict[str, Any]:
        own = vars(self.buffer)
        return {name: own[name] for name in own if set(map(type, named(own[name]).values())) == {np.ndarray}}


def stateful(buffer: Any) -> Stateful:
    return buffer if hasattr(buffer, "state_dict") else _StockBuffer(buffer)


def has_steps(model: object) -> bool:
    return (buffer := getattr(model, REPLAY, None)) is not None and buffer.size() > 0


def cut_episodes(buffer: Any) -> None:
    """Mark the running episodes in one of SB3's buffers as timed out, so that none is joined to the next."""
    if not isinstance(buffer, ReplayBuffer) or hasattr(buffer, "state_dict") or not buffer.size():
        return
    if hasattr(buffer, "truncate_last_trajectory"):
        buffer.truncate_last_trajectory()
    elif buffer.handle_timeout_termination:
        running = buffer.dones[buffer.pos - 1] == 0
        buffer.dones[buffer.pos - 1, running] = buffer.timeouts[buffer.pos - 1, running] = 1
