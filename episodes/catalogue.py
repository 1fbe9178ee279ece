"""Which episode has which id and split, and which windows each split offers."""

import hashlib
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import TypeAlias

import numpy as np

from recall_rl.base.arguments import check_number, unknown_name
from recall_rl.episodes.ring import Ring

EpisodeId: TypeAlias = int | str
Label: TypeAlias = tuple[EpisodeId, str | None]  # with the split, if it was chosen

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

    def __init__(self, fractions: tuple[float, ...], sequence_length: int) -> None:
        self.fractions = fractions
        self.sequence_length = sequence_length
        self.head = self.tail = 0
        self.next_id = 0  # no automatic id is below this
        self._ids: dict[int, EpisodeId] = {}
        self._handles: dict[EpisodeId, int] = {}
        self._chosen: dict[int, str] = {}  # by handle, the splits that no hash decides
        # Per split, a row for each episode: its "handle", and the number of "windows" in the earlier ones.
        self._rings = {split: Ring() for split in SPLITS}
        self._windows = dict.fromkeys(SPLITS, 0)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"_chosen": {}} | state)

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

    def add(self, labels: Sequence[Label], lengths: Sequence[int]) -> None:
        rows: dict[str, list[tuple[int, int]]] = {}
        for (episode_id, chosen), length in zip(labels, lengths, strict=True):
            if episode_id != self.tail:
                self._ids[self.tail], self._handles[episode_id] = episode_id, self.tail
            if chosen is not None:
                self._chosen[self.tail] = chosen
            split = chosen or self._split_of(episode_id)
            rows.setdefault(split, []).append((self.tail, self._windows[split]))
            self._windows[split] += length + self.sequence_length - 1
            self.tail += 1
        for split, pairs in rows.items():
            handles, windows = np.array(pairs, np.int64).T
            self._rings[split].push({"handle": handles, "windows": windows})

    def drop_oldest(self) -> None:
        episode_id = self._ids.pop(self.head, self.head)
        self._handles.pop(episode_id, None)
        self._rings[self._chosen.pop(self.head, "") or self._split_of(episode_id)].head += 1
        self.head += 1

    def label(self, handle: int) -> Label:
        return self._ids.get(handle, handle), self._chosen.get(handle)

    def count(self, split: str) -> int:
        return len(self._rings[check_split(split)])

    def handles(self, split: str | None) -> np.ndarray:
        if split is None:
            return np.arange(self.head, self.tail)
        return self._rings[split].read("handle") if self.count(split) else np.zeros(0, np.int64)

    def filled_splits(self, split: str | None) -> list[str]:
        """Those of `split`, or of all, that have episodes, or a ValueError if none has."""
        splits = [name for name in (SPLITS if split is None else [split]) if self.count(name)]
        if not len(self):
            raise ValueError(f"Cannot sample from {f'the {split!r} split of ' if split else ''}an empty buffer")
        if not splits:
            counts = ", ".join(f"{self.count(name)} in {name}" for name in SPLITS)
            raise ValueError(
                f"The {split!r} split is empty (episodes: {counts}). Add episodes, or pass split=None to use them all."
            )
        return splits

    def draw(self, split: str | None, count: int, length: int, rng: np.random.Generator) -> np.ndarray:
        """Handles and starts of windows, uniform over all that overlap an episode: starts run from 1 - L to T - 1."""
        splits, longer = self.filled_splits(split), length - self.sequence_length  # more windows for each episode
        firsts = [self._rings[name].item("windows", self._rings[name].head) for name in splits]
        sizes = [self._windows[name] + longer * self.count(name) for name in splits] - np.array(firsts)
        tickets, drawn = rng.integers(sizes.sum(), size=count), np.zeros((2, count), np.int64)
        for name, first, size in zip(splits, firsts, sizes, strict=True):
            ring, inside = self._rings[name], (tickets >= 0) & (tickets < size)
            windows = tickets[inside] + first
            if longer:
                rows = (ring.read("windows") + longer * np.arange(len(ring))).searchsorted(windows, "right") - 1
            else:
                rows = ring.search("windows", windows) - ring.head
            slots = ring.slots(ring.head + rows)
            starts = windows - ring.take("windows", slots) - longer * rows - (length - 1)
            drawn[:, inside] = ring.take("handle", slots), starts
            tickets -= size
        return drawn

    def _split_of(self, episode_id: EpisodeId) -> str:
        # Saved buffers rely on this hash: changing it would move episodes between training and test.
        digest = hashlib.sha256(str(episode_id).encode(errors="surrogatepass")).digest()
        point = int.from_bytes(digest[:6], "big") / 2**48 * sum(self.fractions)
        train, val, _ = self.fractions
        return "train" if point < train else "val" if point < train + val else "test"
