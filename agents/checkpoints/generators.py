"""The random generators that training draws from."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces


def global_generators() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    devices = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return {
        "python": [version, np.array(words, np.uint32), gauss],
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "cuda": devices,
    }


def set_global_generators(state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"].cpu())
    for device, device_state in enumerate(state["cuda"][: torch.cuda.device_count()] if state["cuda"] else []):
        torch.cuda.set_rng_state(device_state.cpu(), device)


@contextlib.contextmanager
def generators_kept() -> Iterator[None]:
    before = global_generators()
    try:
        yield
    finally:
        set_global_generators(before)


def space_generators(space: spaces.Space) -> list[Any]:
    """Off-policy algorithms warm up with `action_space.sample()`."""
    return [part.np_random.bit_generator.state for part in _parts(space)]


def set_space_generators(space: spaces.Space, states: list[Any]) -> None:
    for part, state in zip(_parts(space), states, strict=False):
        if state["bit_generator"] == type(part.np_random.bit_generator).__name__:
            part.np_random.bit_generator.state = state


def _parts(space: Any) -> list[spaces.Space]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return [leaf for part in (space.values() if isinstance(space, spaces.Dict) else space) for leaf in _parts(part)]
    return [space]
