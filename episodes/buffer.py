"""A buffer of whole episodes that serves padded sequences."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from recall_rl.base.arguments import check_flag, check_integer
from recall_rl.episodes.catalogue import Catalogue, EpisodeId, check_fractions, check_id, check_split
from recall_rl.episodes.columns import EXTRAS, MASKS, check_layout, label, to_columns
from recall_rl.episodes.episode import Episode, Field, checked_episode
from recall_rl.episodes.folder import Saved, open_store, write_folder
from recall_rl.episodes.manifest import Labels, read_manifest
from recall_rl.episodes.sequences import Sequences, generator, read_sequences, tile, to_torch
from recall_rl.episodes.store import EpisodeStore

if TYPE_CHECKING:
    import torch
    from torch.utils.data import Dataset

SETTINGS = ("capacity_episodes", "sequence_length", "batch_size", "capacity_steps", "split_fractions")


class EpisodeBuffer:
    """Whole episodes, each observation stored once and in its own dtype. The oldest episodes go first.

    :param capacity_episodes: The most episodes to keep; None for no limit.
    :param sequence_length: Steps in a sampled row, L.
    :param batch_size: Rows in a sampled batch, B.
    :param capacity_steps: The most steps to keep; None for no limit.
    :param split_fractions: The shares of ids that hash to "train", "val" and "test".
    """

    _saves: Mapping[Path, Saved] = {}  # the folders that it can append to
    _mapped_from: Path | None = None
    _indexes: Mapping[str | None, tuple[np.ndarray, np.ndarray]] = {}  # by split, until an episode is added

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
        self.sequence_length = check_integer("sequence_length", sequence_length, 1)
        self._catalogue, self._store = Catalogue(check_fractions(split_fractions)), EpisodeStore()

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if "sequence_length" not in state:  # pickled by Recall 0.1.0
            self.sequence_length = vars(self._catalogue).pop("sequence_length")

    def __len__(self) -> int:
        """The number of episodes."""
        return len(self._catalogue)

    def __repr__(self) -> str:
        splits = ", ".join(f"{count:,} {split}" for split, count in self._catalogue.counts().items())
        fields = [f"{label(name)} {one.dtype}{[*one.shape[1:]]}" for name, one in self._store.steps.layout().items()]
        parts = f"{len(self):,} episodes ({splits})", f"{len(self._store):,} steps", *fields
        return f"<{type(self).__name__}: {', '.join(parts)}>"

    @property
    def store(self) -> EpisodeStore:
        return self._store

    @property
    def split_fractions(self) -> tuple[float, ...]:
        return self._catalogue.fractions

    @property
    def episodes(self) -> Mapping[EpisodeId, Episode]:
        """The episodes by id, oldest first. Each look-up returns a copy."""
        return _Episodes(self._catalogue, self._store)

    def add_episode(
        self,
        obs: Field,
        actions: Field,
        rewards: ArrayLike,
        terminated: ArrayLike,
        truncated: ArrayLike,
        done: ArrayLike | None = None,
        episode_id: EpisodeId | None = None,
        *,
        action_masks: ArrayLike | None = None,
        extras: Field | None = None,
        split: str | None = None,
    ) -> EpisodeId:
        """Copy in T+1 observations and T of the rest, and return the id: a new integer unless one is given.

        `obs` and `actions` are arrays or dicts of arrays. `action_masks` has T+1 or T rows, and True means allowed.
        `extras` is a dict of your own arrays, with T rows each. `split` overrules the one that the id hashes to.
        Bad input raises ValueError and leaves the buffer as it was.
        """
        episode = checked_episode(obs, actions, rewards, terminated, truncated, done, action_masks, extras)
        split = None if split is None else check_split(split)
        if episode_id is not None and self._catalogue.find(episode_id := check_id(episode_id)) is not None:
            raise ValueError(f"The buffer already holds an episode with the id {episode_id!r}")
        if self.capacity_steps is not None and episode.length > self.capacity_steps:
            raise ValueError(f"An episode of {episode.length} steps does not fit capacity_steps={self.capacity_steps}")
        states = to_columns("obs", episode.obs)
        if episode.action_masks is not None:
            states[MASKS] = episode.action_masks
        outcomes = to_columns("actions", episode.actions) | {"rewards": episode.rewards}
        outcomes |= to_columns(EXTRAS, episode.extras or {})
        if layout := self._store.steps.layout():
            check_layout(states | outcomes, layout)

        episode_id = self._catalogue.new_id() if episode_id is None else episode_id
        while not self._fits(len(self) + 1, len(self._store) + episode.length) and len(self):
            self._store.drop_oldest()
            self._catalogue.drop_oldest()
        self._store.add(states, outcomes, episode.terminated[-1:], episode.truncated[-1:])
        self._catalogue.add(episode_id, split)
        self._indexes = {}
        return episode_id

    def episode_ids(self, split: str | None = None) -> list[EpisodeId]:
        """The ids in "train", "val" or "test", or all of them, oldest first."""
        return [self._catalogue.label(handle)[0] for handle in self._catalogue.handles(split).tolist()]

    def sample_sequences(
        self,
        split: str | None = "train",
        batch_size: int | None = None,
        rng: np.random.Generator | int | None = None,
        *,
        sequence_length: int | None = None,
    ) -> Sequences:
        """`obs` [B, L+1, ...] and `actions`, `rewards`, `terminated`, `truncated`, `done`, `mask` [B, L, ...].

        A window of L steps is drawn uniformly from all that overlap an episode of the split (None for every episode),
        then slid inside that episode. A shorter episode comes whole, zero-padded, with `mask` False on the padding.
        If the buffer has them, the batch has `action_masks` [B, L+1, choices], and `extras` [B, L, ...] by name.
        """
        count, length = self._setting("batch_size", batch_size), self._setting("sequence_length", sequence_length)
        handles, edges = self._index(split)
        # A window starts at each step, and L - 1 more start before each episode.
        windows = generator(rng).integers(edges[-1] + len(handles) * (length - 1), size=count)
        is_early = windows >= edges[-1]
        rows = np.where(is_early, windows % len(handles), edges.searchsorted(windows, "right") - 1)
        starts = np.minimum(np.where(is_early, 0, windows - edges[rows]), edges[rows + 1] - edges[rows] - length)
        return read_sequences(self._store, handles[rows], np.maximum(starts, 0), length)

    def iterate_sequences(
        self, split: str | None = "train", batch_size: int | None = None, *, sequence_length: int | None = None
    ) -> Iterator[Sequences]:
        """Batches like those of `sample_sequences`, which hold each step of the split once, in order.

        Each episode is cut into rows of L steps, of which the last is padded. The last batch may have fewer rows.
        """
        count, length = self._setting("batch_size", batch_size), self._setting("sequence_length", sequence_length)
        windows = self._tile(split, length)
        return (self._read(length, windows[first : first + count]) for first in range(0, len(windows), count))

    def dataset(self, split: str | None = "train", *, sequence_length: int | None = None) -> "Dataset[Sequences]":
        """The rows of `iterate_sequences` as a torch Dataset, in the form of `batch_to_torch`.

        It has the episodes that the split has now.
        """
        from recall_rl.episodes.dataset import SequenceDataset

        length = self._setting("sequence_length", sequence_length)
        return SequenceDataset(partial(self._read, length), self._tile(split, length))

    @staticmethod
    def batch_to_torch(batch: Mapping[str, Any], device: "torch.device | str | None" = None) -> Sequences:
        """The batch as tensors. Images get their channels first and discrete actions become int64; no value changes."""
        return to_torch(batch, device)

    def summary(self) -> dict[str, int]:
        """Counts of `episodes`, `env_steps`, each split's episodes, and the `bytes` of its arrays, mapped or not."""
        splits = {f"{split}_episodes": count for split, count in self._catalogue.counts().items()}
        return {"episodes": len(self), "env_steps": len(self._store), **splits, "bytes": self._store.nbytes}

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Write the buffer into a folder. An earlier save there is replaced whole or not at all; other files stay.

        If this buffer wrote that save, or was loaded from it, only the new episodes are written.
        """
        folder, settings = Path(directory).resolve(), {name: getattr(self, name) for name in SETTINGS}
        saved = write_folder(folder, settings, self._catalogue, self._store, self._saves.get(folder))
        self._saves = {**self._saves, folder: saved}
        if folder == self._mapped_from:  # the new episodes leave memory too
            open_store(folder, saved.manifest, self._store, mapped=True, verify=False)

    @classmethod
    def load(cls, directory: str | os.PathLike[str], *, memory_map: bool = True, verify: bool = True) -> Self:
        """Open what `save` wrote. Runs no code from the folder; raises ValueError if it is damaged or too new.

        :param memory_map: Leave the steps on the disk until they are sampled. With False, read all into memory.
        :param verify: Read the files through once, to compare their checksums.
        """
        folder, mapped = Path(directory).resolve(), check_flag("memory_map", memory_map)
        manifest, verify = read_manifest(Path(directory)), check_flag("verify", verify)
        try:
            buffer = cls(**{name: manifest[name] for name in SETTINGS})
            buffer._restore(manifest, open_store(folder, manifest, buffer._store, mapped, verify))
        except (KeyError, TypeError, AttributeError, ValueError, OverflowError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"The EpisodeBuffer in {directory} is damaged: {reason}") from None
        buffer._saves, buffer._mapped_from = {folder: Saved.of(folder, manifest)}, folder if mapped else None
        return buffer

    def _setting(self, name: str, given: int | None) -> int:
        return getattr(self, name) if given is None else check_integer(name, given, 1)

    def _fits(self, episodes: int, steps: int) -> bool:
        return episodes <= (self.capacity_episodes or episodes) and steps <= (self.capacity_steps or steps)

    def _index(self, split: str | None) -> tuple[np.ndarray, np.ndarray]:
        """The handles of the split's episodes, and the number of steps before each and after the last."""
        if split not in self._indexes:
            if not len(handles := self._catalogue.handles(split)):
                advice = f"The {split!r} split is empty in {self}. Add episodes, or pass split=None to use them all."
                raise ValueError(advice if len(self) else "Cannot sample from an empty buffer")
            self._indexes = {**self._indexes, split: (handles, np.append(0, self._store.lengths(handles).cumsum()))}
        return self._indexes[split]

    def _tile(self, split: str | None, length: int) -> np.ndarray:
        """[windows, 2]: the handle of each one's episode, and its first step."""
        handles, edges = self._index(split)
        episodes, starts = tile(np.diff(edges), length)
        return np.stack([handles[episodes], starts], axis=1)

    def _read(self, length: int, windows: np.ndarray) -> Sequences:
        if windows[:, 0].min() < self._catalogue.head:
            raise RuntimeError("The buffer has dropped episodes since this pass or dataset was made. Make a new one.")
        return read_sequences(self._store, windows[:, 0], windows[:, 1], length)

    def _restore(self, manifest: Mapping[str, Any], labels: Labels) -> None:
        next_id = check_integer("next_id", manifest["next_id"], 0)
        self._catalogue = catalogue = Catalogue(self.split_fractions, manifest["evicted"], next_id)
        for episode_id, split in labels:
            catalogue.add(check_id(episode_id), split and check_split(split))
        if not len(catalogue) == len({*catalogue}) == len(self._store.episodes):
            raise ValueError(f"it lists {len({*catalogue})} distinct ids for {len(self._store.episodes)} episodes")
        if not self._fits(len(self), len(self._store)):
            raise ValueError(f"its {len(self)} episodes of {len(self._store)} steps in all exceed its capacity")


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
        return Episode(obs, *store.transitions(handles, steps[:-1]), masks, store.extras(handles, steps[:-1]))

    def __repr__(self) -> str:
        return f"<{len(self)} episodes by id>"


def _check_capacity(name: str, value: int | None) -> int | None:
    return None if value is None else check_integer(name, value, 1)
