"""The manifest of a saved buffer, and the single archive of arrays that format version 1 has."""

import hashlib
import json
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from recall_rl.episodes.columns import check_finite
from recall_rl.episodes.ring import Columns

Labels: TypeAlias = Iterable[tuple[object, str | None]]  # each episode's id, and its split unless the id decides it

FORMAT = "recall-episode-buffer"
VERSION = 2
MANIFEST = "episode_buffer.json"
ARCHIVE = re.compile(r"episodes-[0-9a-f]{16}(\.npz)?")


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file; pass the folder that EpisodeBuffer.save wrote")
    if not path.is_file():
        reason = f"it has no {MANIFEST}" if folder.exists() else "there is no such folder"
        raise FileNotFoundError(f"{folder} is not a saved EpisodeBuffer: {reason}")
    try:
        manifest = json.loads(path.read_bytes(), object_pairs_hook=unique_keys)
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


def read_first_version(archive: Path, manifest: Mapping[str, Any]) -> tuple[Columns, Labels]:
    with open(archive, "rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != manifest["sha256"]:
            raise ValueError(f"{archive.name} does not match the checksum in {MANIFEST}")
        try:
            arrays = dict(np.lib.npyio.NpzFile(file))
        except (zipfile.BadZipFile, EOFError, ValueError) as error:
            raise ValueError(f"{archive.name} is not an archive of episodes ({error})") from None
    for name, array in arrays.items():
        check_finite(name, array)
    if not isinstance(manifest["ids"], list):
        raise ValueError(f"ids must be a list, not {manifest['ids']!r:.80}")
    return arrays, [(episode_id, None) for episode_id in manifest["ids"]]


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"the key {repeated[0]!r:.80} is repeated")
    return dict(pairs)
