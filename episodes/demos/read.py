"""Which reader a path needs, and one buffer from all that it holds."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from recall_rl.base.arguments import unknown_name
from recall_rl.base.arrays import named
from recall_rl.episodes.buffer import EpisodeBuffer
from recall_rl.episodes.demos import limits
from recall_rl.episodes.demos.godot import read_godot
from recall_rl.episodes.demos.minari_dataset import HDF5, METADATA, find_minari_data, read_minari
from recall_rl.episodes.demos.ml_agents import HEADER_START, read_ml_agents
from recall_rl.episodes.demos.reading import prefixed
from recall_rl.episodes.demos.table_columns import USUAL, Names
from recall_rl.episodes.episode import Episode
from recall_rl.episodes.manifest import ARCHIVE, MANIFEST

if TYPE_CHECKING:
    from pandas import DataFrame

Demos: TypeAlias = str | os.PathLike[str] | EpisodeBuffer

TABLES = ".csv", ".tsv", ".parquet", ".pq", ".npz"
FORMATS = "tables (CSV, Parquet, NPZ), ML-Agents .demo files, Godot .json files, Minari datasets and EpisodeBuffers"


class Log(EpisodeBuffer):
    """Episodes from a table, whose columns say nothing of an observation's shape."""


def read_demos(path: "str | os.PathLike[str] | DataFrame", **columns: Names | None) -> EpisodeBuffer:
    """Read demonstrations from a table, a recording or a folder.

    :param path: A CSV, Parquet or NPZ file or a DataFrame, with a row for each step; an ML-Agents `.demo` file or a
        Godot RL Agents `.json` file; a folder of such files; a Minari dataset; or a saved `EpisodeBuffer`.
    :param columns: The names of a table's columns, where they are not the usual ones: `observations`, `actions`,
        `reward`, `episode`, `terminated`, `truncated`, `done`, `first`, `next_observations` and `action_masks`.
    :raises ValueError: If a file is empty, cut short, damaged or too large. A whole recording that has no steps only
        gives a warning.
    """
    given = {role: names for role, names in columns.items() if names is not None}
    for role in given.keys() - USUAL.keys():
        raise TypeError(unknown_name("argument", role, USUAL))
    if is_data_frame(path):
        return _gathered([("the DataFrame", _read_table(path, given))])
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
    return _gathered(_sources(location, given))


def is_data_frame(value: object) -> bool:
    return any(kind.__name__ == "DataFrame" and kind.__module__.startswith("pandas") for kind in type(value).__mro__)


def _gathered(sources: Sequence[tuple[object, Iterator[Episode]]]) -> EpisodeBuffer:
    is_table = not isinstance(first := sources[0][0], Path) or first.suffix.lower() in TABLES
    buffer, total = Log() if is_table else EpisodeBuffer(), 0
    for source, episodes in sources:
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
    if not (isinstance(demos, str | os.PathLike | EpisodeBuffer) or is_data_frame(demos)):
        raise ValueError(f"Demonstrations must be a path or an EpisodeBuffer, or a DataFrame, not {demos!r:.80}")
    return demos if isinstance(demos, EpisodeBuffer) else read_demos(demos)


def _warn_of_no_steps(source: object) -> None:
    warnings.warn(f"The recording {source} is empty: it holds no steps", stacklevel=3)


def _is_part_of_a_folder(file: Path) -> bool:
    if file.name == MANIFEST or ARCHIVE.fullmatch(file.name):
        return (file.parent / MANIFEST).is_file()
    return file.is_file() and file.name in (METADATA, HDF5) and find_minari_data(file.parent) == file.parent


def _sources(location: Path, columns: Mapping[str, Names]) -> list[tuple[Path, Iterator[Episode]]]:
    """Each file or dataset with its episodes, which are read on demand."""
    if not location.is_dir():
        return [(location, _read_file(location, columns))]
    if data := find_minari_data(location):
        return [(location, read_minari(data))]
    # macOS leaves a hidden "._name.demo" beside each file on other systems' disks.
    visible = sorted(file for file in location.iterdir() if not file.name.startswith(".") and not file.is_dir())
    for suffix in (".demo", ".json", *TABLES):
        if files := [file for file in visible if file.suffix.lower() == suffix]:
            return [(file, _read_file(file, columns)) for file in files]
    raise ValueError(f"There are no demonstrations directly in the folder {location}. Recall reads {FORMATS}.")


def _read_table(source: Any, columns: Mapping[str, Names]) -> Iterator[Episode]:
    from recall_rl.episodes.demos.table import read_log  # pandas is slow to import

    return read_log(source, columns)


def _read_file(path: Path, columns: Mapping[str, Names]) -> Iterator[Episode]:
    if not path.is_file():  # opening a pipe would wait for ever
        raise ValueError("it is not a regular file")
    with open(path, "rb") as file:
        start = file.read(64)
    if not start:
        raise ValueError("the file is empty")
    if start.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer; fetch the recording with `git lfs pull`")
    suffix = path.suffix.lower()
    if suffix in TABLES or (columns and suffix == ".txt"):
        yield from _read_table(path, columns)
    elif columns:
        raise ValueError(f"only a table has columns to name, and its name must end in one of {', '.join(TABLES)}")
    elif suffix == ".demo" or start.startswith(HEADER_START, 1):
        yield from read_ml_agents(path)
    elif suffix == ".json" or start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"[", b"{")):
        yield from read_godot(path)
    else:
        raise ValueError(f"its format is unknown. Recall reads {FORMATS}.")
