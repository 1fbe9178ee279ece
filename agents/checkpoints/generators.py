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
    return {
        "python": [version, np.array(words, np.uint32), gauss],
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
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


def space_generators(space: Any) -> list[np.random.BitGenerator]:
    """Off-policy algorithms warm up with `action_space.sample()`, which draws from these."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return [space.np_random.bit_generator]
    parts = space.values() if isinstance(space, spaces.Dict) else space
    return [generator for part in parts for generator in space_generators(part)]
