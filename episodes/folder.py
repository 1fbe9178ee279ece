"""A saved buffer: a JSON manifest, and an archive that has a file of raw rows for each column.

The manifest says how many rows count, and is replaced last, so an interrupted save leaves the previous one whole.
A save appends to the files where it can, and otherwise writes a new archive.
"""

import contextlib
import io
import itertools
import json
import math
import os
import secrets
import shutil
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from recall_rl.base.arguments import check_integer
from recall_rl.base.atomic import atomic_write, sync_folder
from recall_rl.episodes.catalogue import Catalogue
from recall_rl.episodes.columns import EXTRAS, MASKS, names_of
from recall_rl.episodes.manifest import FORMAT, MANIFEST, VERSION, Labels, read_first_version, read_manifest
from recall_rl.episodes.mapped import MappedFile
from recall_rl.episodes.ring import Columns, Ring
from recall_rl.episodes.store import EpisodeStore

CHUNK_BYTES = 2**22  # read or written at once
LABELS = "episodes/labels"  # as bytes, a line of JSON for each episode: its id and its split


class Saved(NamedTuple):
    """A folder as a buffer last wrote or read it."""

    manifest: dict[str, Any]
    stamps: list[tuple[int, int]]  # each file's size and time of change

    @classmethod
    def of(cls, folder: Path, manifest: dict[str, Any]) -> "Saved":
        files = [path.stat() for path in sorted((folder / manifest["archive"]).glob("*.bin"))]
        return cls(manifest, [(file.st_size, file.st_mtime_ns) for file in files])


def write_folder(
    folder: Path, settings: Mapping[str, Any], catalogue: Catalogue, store: EpisodeStore, last: Saved | None
) -> Saved:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"Cannot save the buffer to {folder}: it is a file, not a folder")
    try:
        previous = read_manifest(folder) if (folder / MANIFEST).exists() else {}
    except ValueError as error:
        raise FileExistsError(f"{error}. It was left as it is: remove it, or save to another folder.") from None
    place: dict[str, Any] = {"archive": f"episodes-{secrets.token_hex(8)}", "first": catalogue.head, "columns": {}}
    if last is not None and previous and last == Saved.of(folder, previous) and _can_append(last, store):
        place = {name: previous[name] for name in place}
    archive, columns = folder / place["archive"], dict(place["columns"])
    try:
        archive.mkdir(parents=True, exist_ok=True)
        for index, (name, chunks) in enumerate(_columns_from(_end_of(place), catalogue, store)):
            columns[name] = _append(archive / f"{index}.bin", chunks, columns.get(name, {}))
        sync_folder(archive)
        manifest = {"format": FORMAT, "version": VERSION, **settings, **place, "columns": columns}
        text = json.dumps(manifest | {"evicted": catalogue.head, "next_id": catalogue.next_id}, indent=1)
        with atomic_write(folder / MANIFEST) as file:
            file.write(text.encode() + b"\n")
    finally:
        # An interrupt can come on either side of the replacement, so only the manifest knows which archive is spare.
        with contextlib.suppress(OSError, ValueError):
            in_use = read_manifest(folder)["archive"] if (folder / MANIFEST).exists() else None
            for spare in (folder / name for name in {archive.name, previous.get("archive", archive.name)} - {in_use}):
                shutil.rmtree(spare) if spare.is_dir() else spare.unlink()
    return Saved.of(folder, json.loads(text))


def open_store(folder: Path, manifest: Mapping[str, Any], store: EpisodeStore, mapped: bool, verify: bool) -> Labels:
    """Put the saved episodes in `store`. ValueError tells of any damage."""
    evicted = check_integer("evicted", manifest["evicted"], 0)
    if not (archive := folder / manifest["archive"]).exists() and manifest.get("columns", True):
        raise ValueError(f"its archive {archive.name} is missing")
    if manifest["version"] == 1:
        (arrays, labels), first, mapped = read_first_version(archive, manifest), evicted, False
    else:
        columns, first = enumerate(manifest["columns"].items()), check_integer("first", manifest["first"], 0)
        arrays = {name: _open(archive / f"{index}.bin", column, mapped, verify) for index, (name, column) in columns}
        labels = map(json.loads, io.BytesIO(arrays.pop(LABELS, np.zeros(0)).tobytes()))
    steps, finals, table = (
        {name.partition("/")[2]: arrays[name] for name in names_of(group, arrays)}
        for group in ("steps", "finals", "episodes")
    )
    if not 0 <= evicted - first < max(count := len(table.get("length", ())), 1):
        raise ValueError(f"{evicted - first} of its {count} episodes count as evicted")
    store.episodes.head = store.episodes.tail = first
    if arrays:
        _check_arrays(steps, finals, table)
        store.adopt(steps, finals, table, first, mapped)
        store.steps.head, store.episodes.head = store.episodes.item("start", evicted), evicted
    return itertools.islice(labels, evicted - first, None)


def _end_of(manifest: Mapping[str, Any]) -> int:
    """The handle of the first episode that the archive lacks."""
    return manifest["first"] + manifest["columns"].get("episodes/length", {"shape": [0]})["shape"][0]


def _can_append(last: Saved, store: EpisodeStore) -> bool:
    """Not after an interrupted save, or once there are new columns, or if most of the archive has been evicted."""
    columns = last.manifest.get("columns", {})
    return (
        sorted(size for size, _ in last.stamps) == sorted(map(_size_of, columns.values()))
        and names_of("steps", columns) == [f"steps/{name}" for name in store.steps.layout()] != []
        and _end_of(last.manifest) >= store.episodes.head
        and columns["steps/rewards"]["shape"][0] < 2 * len(store)
    )


def _columns_from(first: int, catalogue: Catalogue, store: EpisodeStore) -> Iterator[tuple[str, Iterator[np.ndarray]]]:
    """The rows of the episodes from that handle on, a few at a time."""

    def chunks(ring: Ring, name: str, start: int) -> Iterator[np.ndarray]:
        count = 1 + CHUNK_BYTES // max(ring.read(name, start, start + 1).nbytes, 8)
        return (ring.read(name, at, min(at + count, ring.tail)) for at in range(start, ring.tail, count))

    if first == catalogue.tail:
        return
    layout, handles = store.steps.layout(), np.arange(first, catalogue.tail)
    for name in layout:
        yield f"steps/{name}", chunks(store.steps, name, store.episodes.item("start", first))
    for name in names_of("obs", layout) + names_of(MASKS, layout):
        yield f"finals/{name}", chunks(store.episodes, name, first)
    last = store.transitions(handles, (lengths := store.lengths(handles)) - 1)
    yield "episodes/length", iter([lengths])
    yield "episodes/terminated", iter([last.terminated])
    yield "episodes/truncated", iter([last.truncated])
    lines = "".join(json.dumps(catalogue.label(handle)) + "\n" for handle in handles.tolist())
    yield LABELS, iter([np.frombuffer(lines.encode(), np.uint8)])


def _append(path: Path, chunks: Iterator[np.ndarray], column: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what the manifest says of the file afterwards."""
    rows, checksum = column.get("shape", [0])[0], column.get("crc32", 0)
    with open(path, "ab") as file:
        for chunk in chunks:
            file.write(data := chunk.tobytes())
            rows, checksum = rows + len(chunk), zlib.crc32(data, checksum)
        file.flush()
        os.fsync(file.fileno())
    return {"dtype": chunk.dtype.str, "shape": [rows, *chunk.shape[1:]], "crc32": checksum}


def _open(path: Path, column: Mapping[str, Any], mapped: bool, verify: bool) -> np.ndarray:
    dtype, shape, size = np.dtype(column["dtype"]), tuple(column["shape"]), _size_of(column)
    if dtype.kind not in "fiub" or not path.is_file() or not 0 <= size <= path.stat().st_size:
        raise ValueError(f"{path.name} is missing, or does not hold the {dtype} {shape} that {MANIFEST} lists")
    with open(path, "rb") as file:
        checksum = 0
        for start in range(0, size if verify else 0, CHUNK_BYTES):
            checksum = zlib.crc32(file.read(min(CHUNK_BYTES, size - start)), checksum)
    if verify and checksum != column["crc32"]:
        raise ValueError(f"{path.name} does not match the checksum in {MANIFEST}")
    if mapped and size:
        return MappedFile(path, dtype, "r", 0, shape)
    array = np.fromfile(path, dtype, math.prod(shape))
    array.resize(shape, refcheck=False)  # a reshaped view could not grow in place
    return array


def _size_of(column: Mapping[str, Any]) -> int:
    return math.prod(column["shape"]) * np.dtype(column["dtype"]).itemsize


def _check_arrays(steps: Columns, finals: Columns, episodes: Columns) -> None:
    lengths = episodes["length"]
    if lengths.dtype.kind != "i" or lengths.ndim != 1 or (lengths < 1).any():
        raise ValueError("the episode lengths are not positive integers")
    count, total = len(lengths), sum(lengths.tolist())
    obs, actions = names_of("obs", steps), names_of("actions", steps)
    states = obs + names_of(MASKS, steps)
    known = {*states, *actions, *names_of(EXTRAS, steps), "rewards"}
    if not obs or not actions or set(steps) != known or set(finals) != set(states):
        raise ValueError(f"the arrays {sorted(steps)} and {sorted(finals)} are not those of episodes")
    expected = [(name, array, (total, *array.shape[1:]), array.dtype) for name, array in steps.items()]
    expected += [(name, array, (count, *steps[name].shape[1:]), steps[name].dtype) for name, array in finals.items()]
    expected += [(name, episodes[name], (count,), np.dtype(bool)) for name in ("terminated", "truncated")]
    expected += [("rewards", steps["rewards"], (total,), np.dtype("<f4"))]
    for name, array, shape, dtype in expected:
        if array.shape != shape or array.dtype != dtype or dtype.kind not in "fiub":
            raise ValueError(
                f"{name} is {array.dtype} {array.shape}, which does not fit {count} episodes of {total} steps"
            )
