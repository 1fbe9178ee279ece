"""The process that opens a Minari dataset and sends its episodes to `read_minari`."""

import contextlib
import faulthandler
import itertools
import math
import os
import pickle
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from recall_rl.base.arrays import SINGLE, unnamed
from recall_rl.base.spaces.actions import MASK_KEY
from recall_rl.base.spaces.observations import SEPARATOR
from recall_rl.episodes.demos import limits
from recall_rl.episodes.demos.endings import finished_episode
from recall_rl.episodes.demos.godot import read_json
from recall_rl.episodes.demos.minari_dataset import INSTALL, METADATA, READY
from recall_rl.episodes.episode import Episode, checked_episode

FORMATS = ("hdf5", "arrow", "parquet")


def read_episodes(data: Path, patience: float) -> Iterator[Episode]:
    metadata = _metadata(data)
    is_hdf5 = metadata["data_format"] == "hdf5"
    try:
        from minari.dataset.minari_storage import MinariStorage

        __import__("h5py" if is_hdf5 else "pyarrow.dataset")  # before the clock starts
    except ImportError as error:
        command = INSTALL if is_hdf5 else f"{INSTALL} pyarrow"
        raise ImportError(f"Reading {data} needs a package that is missing ({error}): {command}") from None
    size = sum(file.stat().st_size for file in data.rglob("*") if file.is_file())
    seconds = patience + size / 10e6
    cap_memory(limits.GIB + min(limits.EXPANSION * size, limits.ARRAY_BYTES))

    faulthandler.dump_traceback_later(seconds, exit=True)  # a C thread, so a stuck library cannot hold it up
    count, steps = metadata["total_episodes"], 0
    if is_hdf5 and (count or (data / "main_data.hdf5").stat().st_size):
        _check_hdf5(data / "main_data.hdf5", count, size, seconds)
    elif count > size:
        raise ValueError(f"{METADATA} counts {count:,} episodes in {size:,} bytes")
    storage = MinariStorage.read(data)
    if count and "jpeg_encoding" not in metadata:  # up to 0.5.2 images are raw, in 0.5.3 JPEG, and neither says so
        raw = type(storage)(data, storage.observation_space, storage.action_space, jpeg_encoding=False)
        storage = raw if _has_its_shapes(raw) else storage
    for index, stored in enumerate(storage.get_episodes(range(count)) if count else ()):
        faulthandler.cancel_dump_traceback_later()
        try:
            episode = _episode(stored, storage.observation_space, storage.action_space)
        except ValueError as error:
            raise ValueError(f"episode {index} is not valid: {error}") from None
        steps += episode.length
        yield episode
        faulthandler.dump_traceback_later(seconds, exit=True)
    if not is_hdf5 and steps != metadata["total_steps"]:  # nothing else shows that an Arrow file has lost rows
        raise ValueError(f"{METADATA} counts {metadata['total_steps']} steps, but its episodes have {steps}")


def _metadata(data: Path) -> dict[str, Any]:
    if not (data / METADATA).is_file():
        raise ValueError(f"it has no {METADATA}, which Minari writes from version 0.5")
    metadata = read_json(data / METADATA)
    if not isinstance(metadata, dict) or metadata.get("data_format") not in FORMATS:
        raise ValueError(f"{METADATA} must give a data_format out of {', '.join(FORMATS)}")
    for key in ("total_episodes", "total_steps"):
        if type(metadata.get(key)) is not int or metadata[key] < 0:
            raise ValueError(f"{key} in {METADATA} must be a count, not {metadata.get(key)!r:.80}")
    for key in ("observation_space", "action_space"):
        if not isinstance(metadata.get(key), str):
            raise ValueError(
                f"{METADATA} has no {key}, and Minari would run the env code that the file names to get it"
            )
    return metadata


def _check_hdf5(path: Path, count: int, size: int, seconds: float) -> None:
    """Refuse arrays that claim more than the file can hold, or that lie in other files."""
    import h5py

    def claimed_bytes(group: Any) -> Iterator[int]:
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
            faulthandler.dump_traceback_later(seconds, exit=True)


def _has_its_shapes(storage: Any) -> bool:
    """Whether the first episode, as `storage` reads it, has images of the right shapes."""
    try:
        (stored,) = storage.get_episodes([0])
    except (ValueError, TypeError, AttributeError):
        return False
    fields = (stored["observations"], storage.observation_space), (stored["actions"], storage.action_space)
    parts = [part for field in fields for part in _parts(*field)]
    return all(np.shape(part)[1:] == space.shape for _, part, space in parts if len(space.shape or ()) > 1)


def _episode(stored: Mapping[str, Any], observation_space: spaces.Space, action_space: spaces.Space) -> Episode:
    obs = unnamed({path: part for path, part, _ in _parts(stored["observations"], observation_space)})
    actions = unnamed({path: part for path, part, _ in _parts(stored["actions"], action_space)})
    masks = (stored.get("infos") or {}).get(MASK_KEY)
    masks = masks if isinstance(masks, np.ndarray) and masks.ndim == 2 else None
    episode = checked_episode(obs, actions, stored["rewards"], stored["terminations"], stored["truncations"])
    terminated, truncated = episode.terminated[-1], episode.truncated[-1]
    return finished_episode(
        obs, actions, episode.rewards, terminated=terminated, truncated=truncated, action_masks=masks
    )


def _parts(value: Any, space: spaces.Space, path: str = SINGLE) -> Iterator[tuple[str, Any, spaces.Space]]:
    """Each array with its path and its space, without text such as MiniGrid's mission."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            yield from _parts(value[key], part, f"{path}{SEPARATOR}{key}" if path else str(key))
    elif not isinstance(space, spaces.Text):
        yield path, value, space


def cap_memory(extra: int) -> None:
    """Let this process grow by no more than `extra` bytes, on Linux."""
    if sys.platform == "linux":
        import resource

        with contextlib.suppress(OSError, ValueError):  # a lower limit is in force already
            data_pages = int(Path("/proc/self/statm").read_text().split()[5])
            limit = data_pages * resource.getpagesize() + extra
            resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def main() -> None:
    with os.fdopen(os.dup(1), "wb") as pipe:
        os.dup2(2, 1)  # whatever a library prints stays out of the pipe
        pipe.write(READY)
        pipe.flush()
        ending: Exception | None = None
        try:
            for episode in read_episodes(Path(sys.argv[1]), float(sys.argv[2])):
                pickle.dump(episode, pipe, pickle.HIGHEST_PROTOCOL)
        except (ImportError, PermissionError) as error:
            ending = error
        except MemoryError:
            ending = ValueError("there is not enough memory for the arrays that it describes")
        except Exception as error:  # Minari, h5py and Arrow raise errors of every kind
            is_plain = type(error) is ValueError
            ending = ValueError(
                str(error) if is_plain else f"it is cut short or damaged ({type(error).__name__}: {error})"
            )
        pickle.dump(ending, pipe)


if __name__ == "__main__":
    main()
