"""Minari datasets, read by a worker: HDF5's C library can crash or loop for ever on a damaged file."""

import contextlib
import faulthandler
import importlib.util
import itertools
import math
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import psutil
from pydantic import BaseModel, NonNegativeInt

from recall_rl.base.arrays import unnamed
from recall_rl.base.spaces.actions import MASK_KEY
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.base.workers import Parent, Worker, WorkerError
from recall_rl.episodes.demos import limits
from recall_rl.episodes.demos.reading import prefixed, read_json, validated
from recall_rl.episodes.episode import Episode, checked_episode, finished_episode

METADATA, HDF5 = "metadata.json", "main_data.hdf5"
INSTALL = 'pip install "recall-rl[minari]"'
# The worker gives up on an episode after this long, and a second more for each 10 MB of the dataset.
PATIENCE_SECONDS = 10.0


class Metadata(BaseModel):
    data_format: Literal["hdf5", "arrow", "parquet"]
    total_episodes: NonNegativeInt
    total_steps: NonNegativeInt
    # Without these two, Minari would run the env code that the file names.
    observation_space: str
    action_space: str
    jpeg_encoding: bool | None = None  # up to 0.5.2 images are raw, in 0.5.3 JPEG, and neither says so


def find_minari_data(folder: Path) -> Path | None:
    """The "data" folder, if `folder` is that or the dataset around it. Arrow's has a folder for each episode."""
    for data in (folder / "data", folder):
        if (data / HDF5).is_file() or ((data / METADATA).is_file() and (data.name == "data" or (data / "0").is_dir())):
            return data
    return None


def read_minari(data: Path) -> Iterator[Episode]:
    if importlib.util.find_spec("minari") is None:
        raise ImportError(f"{data} is a Minari dataset. To read it: {INSTALL}")
    if not (data / METADATA).is_file():
        raise ValueError(f"it has no {METADATA}, which Minari writes from version 0.5")
    with prefixed(METADATA):
        metadata = validated(Metadata, read_json(data / METADATA))
    worker = Worker(f"{__name__}:serve", "Minari's reader", 1)
    try:
        worker.send(pickle.dumps((data, metadata, PATIENCE_SECONDS)))
        while isinstance(result := pickle.loads(worker.receive()), Episode):
            yield result
    except WorkerError as error:
        raise ValueError(f"it is damaged: {error}, as it crashed or was stopped for making no progress") from None
    finally:
        worker.kill()
    if result is not None:
        raise result


def serve(parent: Parent) -> None:
    """The worker sends each episode, and last None or an exception."""
    ending: Exception | None = None
    try:
        for episode in _read(*pickle.loads(parent.receive())):
            parent.send(pickle.dumps(episode))
    except (ImportError, PermissionError, MemoryError) as error:
        ending = error
    except Exception as error:  # Minari, h5py and Arrow raise errors of every kind
        ending = error if type(error) is ValueError else ValueError(f"it is cut short or damaged ({error!r})")
    parent.send(pickle.dumps(ending))


def cap_memory(extra: int) -> None:
    """Let this process grow by no more than `extra` bytes, on Linux."""
    if sys.platform == "linux":
        with contextlib.suppress(psutil.Error, ValueError):  # a lower limit is in force already
            psutil.Process().rlimit(psutil.RLIMIT_DATA, (psutil.Process().memory_info().data + extra,) * 2)


def _read(data: Path, metadata: Metadata, patience: float) -> Iterator[Episode]:
    is_hdf5, count, steps = metadata.data_format == "hdf5", metadata.total_episodes, 0
    try:
        from minari.dataset.minari_storage import MinariStorage

        __import__("h5py" if is_hdf5 else "pyarrow.dataset")  # before the clock starts
    except ImportError as error:
        command = INSTALL if is_hdf5 else f"{INSTALL} pyarrow"
        raise ImportError(f"Reading {data} needs a package that is missing ({error}): {command}") from None
    size = sum(file.stat().st_size for file in data.rglob("*") if file.is_file())
    cap_memory(limits.GIB + min(limits.EXPANSION * size, limits.ARRAY_BYTES))
    # It runs on a C thread, so a stuck library cannot hold it up.
    start_clock = partial(
        faulthandler.dump_traceback_later, patience + size / 10e6, file=os.open(os.devnull, os.O_WRONLY), exit=True
    )
    start_clock()
    if is_hdf5 and (count or (data / HDF5).stat().st_size):
        _check_hdf5(data / HDF5, count, size, start_clock)
    elif count > size:
        raise ValueError(f"{METADATA} counts {count:,} episodes in {size:,} bytes")
    storage = MinariStorage.read(data)
    # Both flatten to named arrays, without text such as MiniGrid's mission.
    specs = {f"{field}s": ObservationSpec(getattr(storage, f"{field}_space")) for field in ("observation", "action")}
    if count and metadata.jpeg_encoding is None:
        raw = type(storage)(data, storage.observation_space, storage.action_space, jpeg_encoding=False)
        with contextlib.suppress(ValueError, TypeError, AttributeError):  # JPEG's bytes do not have an image's shape
            (first,) = raw.get_episodes([0])
            for field, spec in specs.items():
                for key, part in spec.flatten(first[field]).items():
                    spec.sensors[key].rows(part)
            storage = raw
    for index, stored in enumerate(storage.get_episodes(range(count)) if count else ()):
        faulthandler.cancel_dump_traceback_later()
        with prefixed(f"episode {index} is not valid"):
            episode = _episode(stored, specs)
        steps += episode.length
        yield episode
        start_clock()
    if not is_hdf5 and steps != metadata.total_steps:  # nothing else shows that an Arrow file has lost rows
        raise ValueError(f"{METADATA} counts {metadata.total_steps} steps, but its episodes have {steps}")


def _check_hdf5(path: Path, count: int, size: int, start_clock: Callable[[], None]) -> None:
    """Refuse arrays that claim more than the file can hold, or that lie in other files."""
    import h5py

    def claimed_bytes(group: h5py.Group) -> Iterator[int]:
        for name in group:
            node = group[name] if isinstance(group.get(name, getlink=True), h5py.HardLink) else None
            if node is None or (isinstance(node, h5py.Dataset) and (node.is_virtual or node.external)):
                raise ValueError(f"{name!r:.80} in {path.name} is a link to data elsewhere")
            if isinstance(node, h5py.Dataset):
                yield math.prod(node.shape or ()) * node.dtype.itemsize
            else:
                yield from claimed_bytes(node)

    with h5py.File(path, "r") as file:
        if len(file) != count:
            raise ValueError(f"{METADATA} counts {count} episodes, but {path.name} has {len(file)}")
        for visited, total in enumerate(itertools.accumulate(claimed_bytes(file))):
            if visited * 16 > size:  # an array's header alone takes more
                raise ValueError(f"the groups of {path.name} contain one another")
            limits.check_claim(total, size)
            start_clock()


def _episode(stored: Mapping[str, Any], specs: Mapping[str, ObservationSpec]) -> Episode:
    obs, actions = (unnamed(spec.flatten(stored[field])) for field, spec in specs.items())
    masks = (stored.get("infos") or {}).get(MASK_KEY)
    masks = masks if isinstance(masks, np.ndarray) and masks.ndim == 2 else None
    told = checked_episode(obs, actions, stored["rewards"], stored["terminations"], stored["truncations"])
    return finished_episode(obs, actions, told.rewards, told.terminated[-1], told.truncated[-1], masks)
