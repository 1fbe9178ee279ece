"""The manifest of a saved buffer, and the single archive of arrays that format version 1 has."""

import hashlib
import json
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from recall_rl.episodes.columns import check_finite
from recall_rl.episodes.ring import Columns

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


def read_first_version(archive: Path, manifest: Mapping[str, Any]) -> tuple[Columns, list[Any]]:
    """Its arrays, and each episode's id and chosen split."""
    with open(archive, "rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != manifest["sha256"]:
            raise ValueError(f"{archive.name} does not match the checksum in {MANIFEST}")
    try:
        with open(archive, "rb") as file, np.lib.npyio.NpzFile(file) as members:
            arrays = dict(members)
    except (zipfile.BadZipFile, EOFError, ValueError) as error:
        raise ValueError(f"{archive.name} is not an archive of episodes ({error})") from None
    for name, array in arrays.items():
        check_finite(name, array)
    if not isinstance(manifest["ids"], list):
        raise ValueError(f"ids must be a list, not {manifest['ids']!r:.80}")
    return arrays, [(episode_id, None) for episode_id in manifest["ids"]]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return fields
