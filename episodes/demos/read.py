"""Which reader a path needs, and one buffer from all that it holds."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from recall_rl.base.arrays import named
from recall_rl.episodes.buffer import EpisodeBuffer
from recall_rl.episodes.demos import limits
from recall_rl.episodes.demos.godot import read_godot
from recall_rl.episodes.demos.minari_dataset import HDF5, METADATA, find_minari_data, read_minari
from recall_rl.episodes.demos.ml_agents import HEADER_START, read_ml_agents
from recall_rl.episodes.demos.reading import prefixed
from recall_rl.episodes.episode import Episode
from recall_rl.episodes.manifest import ARCHIVE, MANIFEST

Demos: TypeAlias = str | os.PathLike[str] | EpisodeBuffer

FORMATS = "ML-Agents .demo files, Godot RL Agents .json files, Minari datasets and saved EpisodeBuffers"


def read_demos(path: str | os.PathLike[str]) -> EpisodeBuffer:
    """Read demonstrations from a file or a folder.

    :param path: An ML-Agents `.demo` file, a Godot RL Agents `.json` file, a folder of either, a Minari dataset, or a
        folder that `EpisodeBuffer.save` wrote.
    :raises ValueError: If a file is empty, cut short, damaged or too large. A whole recording that has no steps only
        gives a warning.
    """
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ValueError(f"Demonstrations need the path of a file or a folder, not {path!r:.80}")
    location = Path(os.path.expanduser(path))
    if not location.exists():
        raise FileNotFoundError(f"Cannot read demonstrations from {location}: there is no such file or folder")
    if _is_part_of_a_folder(location):
        location = location.parent
    if (location / MANIFEST).is_file():
        saved = EpisodeBuffer.load(location)
        if not len(saved):
            _warn_of_no_steps(location)
        return saved

    buffer, total = EpisodeBuffer(), 0
    for source, episodes in _sources(location):
        before = len(buffer)
        with prefixed(f"Cannot read demonstrations from {source}"):
            try:
                for episode in episodes:
                    total += sum(part.nbytes for one in (episode.obs, episode.actions) for part in named(one).values())
                    limits.check_total(total)
                    with prefixed(f"an episode does not match the {len(buffer)} read before it"):
                        buffer.add_episode(**vars(episode))
            except MemoryError:
                raise ValueError("it needs more memory than is left") from None
        if len(buffer) == before:
            _warn_of_no_steps(source)
    return buffer


def as_buffer(demos: Demos) -> EpisodeBuffer:
    if not isinstance(demos, str | os.PathLike | EpisodeBuffer):
        raise ValueError(f"Demonstrations must be a path or an EpisodeBuffer, not {demos!r:.80}")
    return demos if isinstance(demos, EpisodeBuffer) else read_demos(demos)


def _warn_of_no_steps(source: Path) -> None:
    warnings.warn(f"The recording {source} is empty: it holds no steps", stacklevel=3)


def _is_part_of_a_folder(file: Path) -> bool:
    if file.name == MANIFEST or ARCHIVE.fullmatch(file.name):
        return (file.parent / MANIFEST).is_file()
    return file.is_file() and file.name in (METADATA, HDF5) and find_minari_data(file.parent) == file.parent


def _sources(location: Path) -> list[tuple[Path, Iterator[Episode]]]:
    """Each file or dataset with its episodes, which are read on demand."""
    if not location.is_dir():
        return [(location, _read_file(location))]
    if data := find_minari_data(location):
        return [(location, read_minari(data))]
    # macOS leaves a hidden "._name.demo" beside each file on other systems' disks.
    visible = sorted(file for file in location.iterdir() if not file.name.startswith(".") and not file.is_dir())
    for suffix in (".demo", ".json"):
        if files := [file for file in visible if file.suffix.lower() == suffix]:
            return [(file, _read_file(file)) for file in files]
    raise ValueError(f"There are no demonstrations directly in the folder {location}. Recall reads {FORMATS}.")


def _read_file(path: Path) -> Iterator[Episode]:
    if not path.is_file():  # opening a pipe would wait for ever
        raise ValueError("it is not a regular file")
    with open(path, "rb") as file:
        start = file.read(64)
    if not start:
        raise ValueError("the file is empty")
    if start.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer; fetch the recording with `git lfs pull`")
    suffix = path.suffix.lower()
    if suffix == ".demo" or start.startswith(HEADER_START, 1):
        yield from read_ml_agents(path)
    elif suffix == ".json" or start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"[", b"{")):
        yield from read_godot(path)
    else:
        raise ValueError(f"its format is unknown. Recall reads {FORMATS}.")
