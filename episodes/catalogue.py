"""Which episode has which id and split."""

import hashlib
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import TypeAlias

import numpy as np

from recall_rl.base.arguments import check_number, unknown_name

EpisodeId: TypeAlias = int | str

SPLITS = ("train", "val", "test")


def check_id(value: object) -> EpisodeId:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    raise ValueError(f"episode_id must be a string or an integer, not {value!r:.80}")


def check_split(split: str) -> str:
    if split not in SPLITS:
        raise ValueError(unknown_name("split", split, SPLITS))
    return split


def check_fractions(value: Sequence[float]) -> tuple[float, ...]:
    if not isinstance(value, list | tuple | np.ndarray) or len(value) != len(SPLITS):
        raise ValueError(f"split_fractions must be three numbers, for train, val and test, not {value!r:.80}")
    fractions = tuple(check_number("Each of split_fractions", share, 0, 1) for share in value)
    if abs(sum(fractions) - 1) > 1e-6:
        raise ValueError(f"split_fractions must add up to 1, not {sum(fractions):g}")
    return fractions


class Catalogue:
    """The ids of the episodes with handles `head` to `tail - 1`. An id that equals its handle takes no memory."""

    def __init__(self, fractions: tuple[float, ...], head: int = 0, next_id: int = 0) -> None:
        self.fractions, self.head, self.tail = fractions, head, head
        self.next_id = next_id  # no automatic id is below this
        self._ids: dict[int, EpisodeId] = {}
        self._handles: dict[EpisodeId, int] = {}
        self._splits = bytearray()  # each episode's place in SPLITS

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if "_splits" not in state:  # pickled by Recall 0.1.0
            self._splits = bytearray(SPLITS.index(self._split_of(episode_id)) for episode_id in self)

    def __len__(self) -> int:
        return self.tail - self.head

    def __iter__(self) -> Iterator[EpisodeId]:
        return (self._ids.get(handle, handle) for handle in range(self.head, self.tail))

    def find(self, episode_id: object) -> int | None:
        """The handle of an id."""
        if isinstance(episode_id, str):
            return self._handles.get(episode_id)
        if not isinstance(episode_id, Integral):
            return None
        number = int(episode_id)
        return number if self.head <= number < self.tail and number not in self._ids else self._handles.get(number)

    def new_id(self) -> int:
        number = max(self.tail, self.next_id)
        while self.find(number) is not None:
            number += 1
        self.next_id = number + 1
        return number

    def add(self, episode_id: EpisodeId, split: str | None) -> None:
        if episode_id != self.tail:
            self._ids[self.tail], self._handles[episode_id] = episode_id, self.tail
        self._splits.append(SPLITS.index(split or self._split_of(episode_id)))
        self.tail += 1

    def drop_oldest(self) -> None:
        self._handles.pop(self._ids.pop(self.head, self.head), None)
        del self._splits[0]
        self.head += 1

    def label(self, handle: int) -> tuple[EpisodeId, str]:
        return self._ids.get(handle, handle), SPLITS[self._splits[handle - self.head]]

    def handles(self, split: str | None) -> np.ndarray:
        if split is None:
            return np.arange(self.head, self.tail)
        return self.head + np.flatnonzero(np.array(self._splits, np.uint8) == SPLITS.index(check_split(split)))

    def counts(self) -> dict[str, int]:
        return {split: self._splits.count(index) for index, split in enumerate(SPLITS)}

    def _split_of(self, episode_id: EpisodeId) -> str:
        # Saved buffers rely on this hash: changing it would move episodes between training and test.
        digest = hashlib.sha256(str(episode_id).encode(errors="surrogatepass")).digest()
        point = int.from_bytes(digest[:6], "big") / 2**48 * sum(self.fractions)
        train, val, _ = self.fractions
        return "train" if point < train else "val" if point < train + val else "test"
