"""Which episode has which id and split, and which windows each split offers."""

import hashlib
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import TypeAlias

import numpy as np

from recall_rl.base.arguments import check_number, unknown_name
from recall_rl.episodes.ring import Ring

EpisodeId: TypeAlias = int | str

SPLITS = ("train", "val", "test")


def check_id(value: object) -> EpisodeId:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    raise ValueError(f"episode_id must be a string or an integer, not {value!r:.80}")


def check_fractions(value: Sequence[float]) -> tuple[float, ...]:
    if not isinstance(value, list | tuple | np.ndarray) or len(value) != len(SPLITS):
        raise ValueError(f"split_fractions must be three numbers, for train, val and test, not {value!r:.80}")
    fractions = tuple(check_number("Each of split_fractions", share, 0, 1) for share in value)
    if abs(sum(fractions) - 1) > 1e-6:
        raise ValueError(f"split_fractions must add up to 1, not {sum(fractions):g}")
    return fractions


class Catalogue:
    """The ids of the episodes with handles `head` to `tail - 1`. An id that equals its handle takes no memory."""

    def __init__(self, fractions: tuple[float, ...], sequence_length: int) -> None:
        self.fractions = fractions
        self.sequence_length = sequence_length
        self.head = self.tail = 0
        self.next_id = 0  # no automatic id is below this
        self._ids: dict[int, EpisodeId] = {}
        self._handles: dict[EpisodeId, int] = {}
        # Per split, a row for each episode: its "handle", and the number of "windows" in the earlier ones.
        self._rings = {split: Ring() for split in SPLITS}
        self._windows = dict.fromkeys(SPLITS, 0)

    def __len__(self) -> int:
        return self.tail - self.head

    def __iter__(self) -> Iterator[EpisodeId]:
        return (self._ids.get(handle, handle) for handle in range(self.head, self.tail))

    @property
    def nbytes(self) -> int:
        return sum(ring.nbytes for ring in self._rings.values())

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

    def add(self, ids: Sequence[EpisodeId], lengths: Sequence[int]) -> None:
        rows: dict[str, list[tuple[int, int]]] = {}
        for episode_id, length in zip(ids, lengths, strict=True):
            if episode_id != self.tail:
                self._ids[self.tail], self._handles[episode_id] = episode_id, self.tail
            split = self._split_of(episode_id)
            rows.setdefault(split, []).append((self.tail, self._windows[split]))
            self._windows[split] += length + self.sequence_length - 1
            self.tail += 1
        for split, pairs in rows.items():
            handles, windows = np.array(pairs, np.int64).T
            self._rings[split].push({"handle": handles, "windows": windows})

    def drop_oldest(self) -> None:
        episode_id = self._ids.pop(self.head, self.head)
        self._handles.pop(episode_id, None)
        self._rings[self._split_of(episode_id)].head += 1
        self.head += 1

    def count(self, split: str) -> int:
        return len(self._ring(split))

    def ids(self, split: str | None) -> list[EpisodeId]:
        if split is None:
            return list(self)
        handles = self._ring(split).read("handle").tolist() if self.count(split) else []
        return [self._ids.get(handle, handle) for handle in handles]

    def draw(self, split: str | None, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Handles and starts of windows, uniform over all that overlap an episode: starts run from 1 - L to T - 1."""
        splits = [name for name in (SPLITS if split is None else [split]) if self.count(name)]
        if not len(self):
            raise ValueError(f"Cannot sample from {f'the {split!r} split of ' if split else ''}an empty buffer")
        if not splits:
            counts = ", ".join(f"{self.count(name)} in {name}" for name in SPLITS)
            raise ValueError(
                f"The {split!r} split is empty (episodes: {counts}). Add episodes, or pass split=None to use them all."
            )
        sizes = [self._windows[name] - self._first_window(name) for name in splits]
        tickets = rng.integers(sum(sizes), size=count)
        handles, starts = np.zeros((2, count), np.int64)
        for name, size in zip(splits, sizes, strict=True):
            ring, inside = self._rings[name], (tickets >= 0) & (tickets < size)
            windows = tickets[inside] + self._first_window(name)
            slots = ring.slots(ring.search("windows", windows))
            handles[inside], starts[inside] = ring.take("handle", slots), windows - ring.take("windows", slots)
            tickets -= size
        return handles, starts - (self.sequence_length - 1)

    def _first_window(self, split: str) -> int:
        return self._rings[split].item("windows", self._rings[split].head)

    def _ring(self, split: str) -> Ring:
        if split not in SPLITS:
            raise ValueError(unknown_name("split", split, SPLITS))
        return self._rings[split]

    def _split_of(self, episode_id: EpisodeId) -> str:
        # Saved buffers rely on this hash: changing it would move episodes between training and test.
        digest = hashlib.sha256(str(episode_id).encode(errors="surrogatepass")).digest()
        point = int.from_bytes(digest[:6], "big") / 2**48 * sum(self.fractions)
        train, val, _ = self.fractions
        return "train" if point < train else "val" if point < train + val else "test"
