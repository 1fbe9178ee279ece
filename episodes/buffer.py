"""A buffer of whole episodes that serves padded sequences."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from recall_rl.base.arguments import check_integer
from recall_rl.episodes.catalogue import SPLITS, Catalogue, EpisodeId, check_fractions, check_id
from recall_rl.episodes.columns import MASKS, check_layout, names_of, to_columns
from recall_rl.episodes.episode import Episode, checked_episode
from recall_rl.episodes.folder import read_episodes, read_manifest, write_folder
from recall_rl.episodes.sequences import generator, read_sequences, to_torch
from recall_rl.episodes.store import EpisodeStore

SETTINGS = ("capacity_episodes", "sequence_length", "batch_size", "capacity_steps", "split_fractions")


class EpisodeBuffer:
    """Whole episodes, each observation stored once and in its own dtype. The oldest episodes go first.

    :param capacity_episodes: The most episodes to keep; None for no limit.
    :param sequence_length: Steps in a sampled row, L.
    :param batch_size: Rows in a sampled batch, B.
    :param capacity_steps: The most steps to keep; None for no limit.
    :param split_fractions: The shares of ids that hash to "train", "val" and "test".
    """

    def __init__(
        self,
        capacity_episodes: int | None = None,
        sequence_length: int = 32,
        batch_size: int = 16,
        *,
        capacity_steps: int | None = None,
        split_fractions: Sequence[float] = (0.8, 0.1, 0.1),
    ) -> None:
        self.capacity_episodes = _check_capacity("capacity_episodes", capacity_episodes)
        self.capacity_steps = _check_capacity("capacity_steps", capacity_steps)
        self.batch_size = check_integer("batch_size", batch_size, 1)
        self._catalogue = Catalogue(
            check_fractions(split_fractions), check_integer("sequence_length", sequence_length, 1)
        )
        self._store = EpisodeStore()

    @property
    def sequence_length(self) -> int:
        return self._catalogue.sequence_length

    @property
    def split_fractions(self) -> tuple[float, ...]:
        return self._catalogue.fractions

    @property
    def episodes(self) -> Mapping[EpisodeId, Episode]:
        """The episodes by id, oldest first. Each look-up returns a copy."""
        return _Episodes(self._catalogue, self._store)

    def add_episode(
        self,
        obs: Any,
        actions: Any,
        rewards: Any,
        terminated: Any,
        truncated: Any,
        done: Any = None,
        episode_id: EpisodeId | None = None,
        *,
        action_masks: Any = None,
    ) -> EpisodeId:
        """Copy in T+1 observations and T of the rest, and return the id: a new integer unless one is given.

        `obs` and `actions` are arrays or dicts of arrays. `action_masks` has T+1 or T rows, and True means allowed.
        Bad input raises ValueError and leaves the buffer as it was.
        """
        episode = checked_episode(obs, actions, rewards, terminated, truncated, done, action_masks)
        if episode_id is not None and self._catalogue.find(episode_id := check_id(episode_id)) is not None:
            raise ValueError(f"The buffer already holds an episode with the id {episode_id!r}")
        if self.capacity_steps is not None and episode.length > self.capacity_steps:
            raise ValueError(f"An episode of {episode.length} steps does not fit capacity_steps={self.capacity_steps}")
        states = to_columns("obs", episode.obs)
        if episode.action_masks is not None:
            states[MASKS] = episode.action_masks
        outcomes = to_columns("actions", episode.actions) | {"rewards": episode.rewards}
        if layout := self._store.steps.layout():
            check_layout(states | outcomes, layout)

        episode_id = self._catalogue.new_id() if episode_id is None else episode_id
        while not self._fits(len(self._catalogue) + 1, len(self._store) + episode.length) and len(self._catalogue):
            self._store.drop_oldest()
            self._catalogue.drop_oldest()
        rows = {name: array[:-1] for name, array in states.items()} | outcomes
        finals = {name: array[-1:] for name, array in states.items()}
        self._store.extend(rows, finals, np.array([episode.length]), episode.terminated[-1:], episode.truncated[-1:])
        self._catalogue.add([episode_id], [episode.length])
        self._store.steps.release()
        self._store.episodes.release()
        return episode_id

    def episode_ids(self, split: str | None = None) -> list[EpisodeId]:
        """The ids in "train", "val" or "test", or all of them, oldest first. The split depends on the id alone."""
        return self._catalogue.ids(split)

    def sample_sequences(
        self, split: str | None = "train", batch_size: int | None = None, rng: np.random.Generator | int | None = None
    ) -> dict[str, Any]:
        """`obs` [B, L+1, ...] and `actions`, `rewards`, `terminated`, `truncated`, `done`, `mask` [B, L, ...].

        A window of L steps is drawn uniformly from all that overlap an episode of the split (None for every episode),
        then slid inside that episode. A shorter episode comes whole, zero-padded, with `mask` False on the padding.
        If the buffer has action masks, the batch has `action_masks` [B, L+1, choices] too.
        """
        count = self.batch_size if batch_size is None else check_integer("batch_size", batch_size, 1)
        handles, starts = self._catalogue.draw(split, count, generator(rng))
        starts = np.maximum(np.minimum(starts, self._store.lengths(handles) - self.sequence_length), 0)
        return read_sequences(self._store, handles, starts, self.sequence_length)

    @staticmethod
    def batch_to_torch(batch: Mapping[str, Any], device: Any = None) -> dict[str, Any]:
        """The batch as tensors. Images get their channels first and discrete actions become int64; no value changes."""
        return to_torch(batch, device)

    def summary(self) -> dict[str, int]:
        """Counts of `episodes`, `env_steps`, each split's episodes, and the `bytes` allocated for arrays."""
        splits = {f"{split}_episodes": self._catalogue.count(split) for split in SPLITS}
        size = self._store.nbytes + self._catalogue.nbytes
        return {"episodes": len(self._catalogue), "env_steps": len(self._store), **splits, "bytes": size}

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Write the buffer into a folder. An earlier save there is replaced whole or not at all; other files stay."""
        fields = {name: getattr(self, name) for name in SETTINGS}
        fields |= {"evicted": self._catalogue.head, "next_id": self._catalogue.next_id, "ids": self.episode_ids()}
        write_folder(Path(directory), fields, self._arrays())

    @classmethod
    def load(cls, directory: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote. Runs no code from the folder; raises ValueError if it is damaged or too new."""
        folder = Path(directory)
        manifest = read_manifest(folder)
        try:
            buffer = cls(**{name: manifest[name] for name in SETTINGS})
            buffer._restore(folder, manifest)
        except (KeyError, ValueError, OverflowError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"The EpisodeBuffer in {folder} is damaged: {reason}") from None
        return buffer

    def _fits(self, episodes: int, steps: int) -> bool:
        return episodes <= (self.capacity_episodes or episodes) and steps <= (self.capacity_steps or steps)

    def _arrays(self) -> Iterator[tuple[str, np.ndarray]]:
        """One at a time, so that saving copies no more than one column at once."""
        if not len(self._store):
            return
        steps, episodes = self._store.steps, self._store.episodes
        layout = steps.layout()
        for name in layout:
            yield f"steps/{name}", steps.read(name)
        for name in names_of("obs", layout) + names_of(MASKS, layout):
            yield f"finals/{name}", episodes.read(name)
        lengths = episodes.read("length")
        last = self._store.transitions(np.arange(episodes.head, episodes.tail), lengths - 1)
        yield "episodes/length", lengths
        yield "episodes/terminated", last.terminated
        yield "episodes/truncated", last.truncated

    def _restore(self, folder: Path, manifest: Mapping[str, Any]) -> None:
        rows, finals, table = read_episodes(folder, manifest)
        lengths = table.get("length", np.zeros(0)).astype(np.int64)
        if not isinstance(manifest["ids"], list):
            raise ValueError(f"ids must be a list, not {manifest['ids']!r:.80}")
        ids = [check_id(value) for value in manifest["ids"]]
        if not len(ids) == len(set(ids)) == len(lengths):
            raise ValueError(f"it lists {len(ids)} ids, {len(set(ids))} of them distinct, for {len(lengths)} episodes")
        if not self._fits(len(lengths), int(lengths.sum())):
            raise ValueError(f"its {len(lengths)} episodes of {lengths.sum()} steps in all exceed its capacity")
        catalogue, episodes = self._catalogue, self._store.episodes
        catalogue.head = catalogue.tail = episodes.head = episodes.tail = check_integer(
            "evicted", manifest["evicted"], 0
        )
        catalogue.next_id = check_integer("next_id", manifest["next_id"], 0)
        catalogue.add(ids, lengths.tolist())
        if ids:
            self._store.extend(rows, finals, lengths, table["terminated"], table["truncated"])


class _Episodes(Mapping[EpisodeId, Episode]):
    def __init__(self, catalogue: Catalogue, store: EpisodeStore) -> None:
        self._catalogue, self._store = catalogue, store

    def __len__(self) -> int:
        return len(self._catalogue)

    def __iter__(self) -> Iterator[EpisodeId]:
        return iter(self._catalogue)

    def __contains__(self, episode_id: object) -> bool:
        return self._catalogue.find(episode_id) is not None

    def __getitem__(self, episode_id: EpisodeId) -> Episode:
        handle = self._catalogue.find(episode_id)
        if handle is None:
            raise KeyError(episode_id)
        store, handles = self._store, np.array([handle])
        steps = np.arange(store.lengths(handles)[0] + 1)
        obs, masks = store.observations(handles, steps), store.action_masks(handles, steps)
        return Episode(obs, *store.transitions(handles, steps[:-1]), action_masks=masks)

    def __repr__(self) -> str:
        return f"<{len(self)} episodes by id>"


def _check_capacity(name: str, value: int | None) -> int | None:
    return None if value is None else check_integer(name, value, 1)
