"""Batches of padded sequences: reading them from a store, and handing them to torch."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from recall_rl.base.arrays import Rows, map_arrays, named
from recall_rl.base.spaces.layout import guess_channels_first
from recall_rl.episodes.columns import EXTRAS, MASKS
from recall_rl.episodes.store import EpisodeStore

if TYPE_CHECKING:
    import torch

Sequences: TypeAlias = dict[str, Rows]  # a batch, by field


def generator(rng: np.random.Generator | int | None) -> np.random.Generator:
    """With None, a generator seeded from NumPy's global one, which SB3's `seed` sets."""
    return np.random.default_rng(np.random.randint(2**63, dtype=np.int64) if rng is None else rng)


def read_sequences(store: EpisodeStore, handles: np.ndarray, starts: np.ndarray, sizes: int | np.ndarray) -> Sequences:
    """Up to `sizes` steps of each of [B] episodes from its start, which must be a step that the store holds.

    `obs` and any `action_masks` are [B, L + 1, ...] and the rest [B, L, ...], where L is the largest size.
    Padding is zero, except that it allows every action, so that a masked distribution stays finite there.
    """
    length = sizes if isinstance(sizes, int) else int(sizes.max())
    handles, ends = handles[:, None], np.minimum(store.lengths(handles), starts + sizes)[:, None]
    steps = starts[:, None] + np.arange(length + 1)
    past_end, held = steps > ends, np.minimum(steps, ends)
    padding = past_end[:, 1:]
    batch: Sequences = {"obs": store.observations(handles, held)}
    batch |= store.transitions(handles, taken := np.minimum(steps[:, :-1], ends - 1))._asdict()
    if extras := store.extras(handles, taken):
        batch[EXTRAS] = extras
    for field, arrays in batch.items():
        for array in named(arrays).values():
            array[past_end if field == "obs" else padding] = 0
    batch |= {"done": batch["terminated"] | batch["truncated"], "mask": ~padding}
    if (masks := store.action_masks(handles, held)) is not None:
        masks[past_end] = True
        batch[MASKS] = masks
    return batch


def tile(lengths: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Windows that hold each step of episodes with these lengths once: the index of its episode, and its start."""
    counts = -(-lengths // length)
    episodes = np.repeat(np.arange(len(counts)), counts)
    return episodes, (np.arange(len(episodes)) - (counts.cumsum() - counts)[episodes]) * length


def to_torch(batch: Mapping[str, Rows], device: "torch.device | str | None") -> Sequences:
    import torch

    def convert(field: str, array: np.ndarray) -> torch.Tensor:
        if field == "obs" and array.ndim == 5 and not guess_channels_first(array.shape[2:], None):
            array = np.moveaxis(array, -1, 2)
        elif field == "actions" and array.dtype.kind != "f":
            array = array.astype(np.int64, copy=False)
        return torch.as_tensor(np.ascontiguousarray(array), device=device)

    return {field: map_arrays(partial(convert, field), arrays) for field, arrays in batch.items()}
