"""A saved buffer: a JSON manifest, and the archive of arrays that it names.

Each save writes an archive under a new name and then replaces the manifest, so one of the two saves is always whole.
"""

import contextlib
import hashlib
import json
import re
import secrets
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from recall_rl.base.atomic import atomic_write
from recall_rl.episodes.columns import MASKS, check_finite, names_of
from recall_rl.episodes.ring import Columns

FORMAT = "recall-episode-buffer"
VERSION = 1
MANIFEST = "episode_buffer.json"
ARCHIVE = re.compile(r"episodes-[0-9a-f]{16}\.npz")


def write_folder(folder: Path, fields: Mapping[str, Any], arrays: Iterable[tuple[str, np.ndarray]]) -> None:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"Cannot save the buffer to {folder}: it is a file, not a folder")
    try:
        previous = _archive_in_use(folder)
    except ValueError as error:
        raise FileExistsError(f"{error}. It was left as it is: remove it, or save to another folder.") from None
    archive = folder / f"episodes-{secrets.token_hex(8)}.npz"
    try:
        with atomic_write(archive) as file, zipfile.ZipFile(file, "w") as members:
            for name, array in arrays:
                with members.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
        manifest = {"format": FORMAT, "version": VERSION, "archive": archive.name, "sha256": _digest(archive), **fields}
        with atomic_write(folder / MANIFEST) as file:
            file.write(json.dumps(manifest, indent=1).encode() + b"\n")
    finally:
        # An interrupt can come on either side of the replacement, so only the manifest knows which archive is spare.
        with contextlib.suppress(OSError, ValueError):
            spare = previous if _archive_in_use(folder) == archive.name else archive.name
            if spare is not None:
                (folder / spare).unlink(missing_ok=True)


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file; pass the folder that EpisodeBuffer.save wrote")
    if not path.is_file():
        reason = f"it has no {MANIFEST}" if folder.exists() else "there is no such folder"
        raise FileNotFoundError(f"{folder} is not a saved EpisodeBuffer: {reason}")
    try:
        manifest = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: it is not valid JSON ({error})") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f"{path} was not written by EpisodeBuffer.save: its format is not {FORMAT!r}")
    version = manifest.get("version")
    if type(version) is not int or version < 1:
        raise ValueError(f"{path} is damaged: its version is {version!r:.80}")
    if version > VERSION:
        raise ValueError(f"{path} has format version {version}, but this Recall reads up to {VERSION}; upgrade Recall")
    if not ARCHIVE.fullmatch(str(manifest.get("archive"))):
        raise ValueError(f"{path} is damaged: {manifest.get('archive')!r:.80} is not the name of an archive")
    return manifest


def read_episodes(folder: Path, manifest: Mapping[str, Any]) -> tuple[Columns, Columns, Columns]:
    """The archive's "steps", "finals" and "episodes" columns, or a ValueError that says how it is damaged."""
    path = folder / manifest["archive"]
    if not path.is_file():
        raise ValueError(f"its archive {path.name} is missing")
    if _digest(path) != manifest["sha256"]:
        raise ValueError(f"{path.name} does not match the checksum in {MANIFEST}")
    groups: dict[str, Columns] = {"steps": {}, "finals": {}, "episodes": {}}
    try:
        with zipfile.ZipFile(path) as members:
            for name in members.namelist():
                group, _, column = name.removesuffix(".npy").partition("/")
                with members.open(name) as member:
                    groups[group][column] = np.lib.format.read_array(member, allow_pickle=False)
    except (zipfile.BadZipFile, KeyError, EOFError, ValueError) as error:
        raise ValueError(f"{path.name} is not an archive of episodes ({error})") from None
    if any(groups.values()):
        _check_arrays(**groups)
    return groups["steps"], groups["finals"], groups["episodes"]


def _check_arrays(steps: Columns, finals: Columns, episodes: Columns) -> None:
    lengths = episodes["length"]
    if lengths.dtype.kind != "i" or lengths.ndim != 1 or (lengths < 1).any():
        raise ValueError("the episode lengths are not positive integers")
    count, total = len(lengths), sum(lengths.tolist())
    obs, actions = names_of("obs", steps), names_of("actions", steps)
    states = obs + names_of(MASKS, steps)
    if not obs or not actions or set(steps) != {*states, *actions, "rewards"} or set(finals) != set(states):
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
        check_finite(name, array)


def _archive_in_use(folder: Path) -> str | None:
    return read_manifest(folder)["archive"] if (folder / MANIFEST).exists() else None


def _digest(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return fields
