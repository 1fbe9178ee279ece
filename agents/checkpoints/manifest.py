"""Open a checkpoint's zip and read its manifest. This module does not import torch, so it is cheap to use."""

import contextlib
import io
import json
import os
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, TypeAlias

from recall_rl.agents.checkpoints.errors import CheckpointError, DamagedCheckpoint, NewerCheckpoint
from recall_rl.base.arguments import check_integer

Location: TypeAlias = str | os.PathLike[str] | IO[bytes] | io.BufferedIOBase

MANIFEST = "recall.json"
MODEL_FORMAT, POLICY_FORMAT = "recall-checkpoint", "recall-policy"
VERSION = 1
# Unless told otherwise, a file may unpack to the larger of these. Recall and SB3 do not compress, so theirs all fit.
DEFAULT_MAX_BYTES, DEFAULT_MAX_RATIO = 2**30, 4


def read_manifest(path: Location) -> dict[str, Any] | None:
    """What the checkpoint says of itself, as plain JSON, or None for a zip that SB3 wrote."""
    with open_zip(path) as source:
        return source.manifest


@contextlib.contextmanager
def open_zip(path: Location, max_bytes: int | None = None) -> Iterator["Source"]:
    is_path = isinstance(path, str | os.PathLike)
    if not is_path and not hasattr(path, "read"):
        raise TypeError(f"Expected a path or a binary file to load, not {path!r:.80}")
    with open(_existing(Path(path)), "rb") if is_path else contextlib.nullcontext(path) as file:  # type: ignore[arg-type]
        yield Source(file, max_bytes)


class Source:
    """An open zip, and how much more may be unpacked from it."""

    def __init__(self, file: Any, max_bytes: int | None) -> None:
        self.name = str(getattr(file, "name", "the stream"))
        size = file.seek(0, os.SEEK_END)
        default = max(DEFAULT_MAX_BYTES, DEFAULT_MAX_RATIO * size)
        self._spent, self._limit = 0, default if max_bytes is None else check_integer("max_bytes", max_bytes, 1)
        with self.blamed():
            self.zip = _open(file, size)
            self.entries = set(self.zip.namelist())
            self.spend(sum(entry.file_size for entry in self.zip.infolist()))
            self.manifest = _checked(self.json(MANIFEST)) if MANIFEST in self.entries else None
            if self.manifest is None and "data" not in self.entries:
                raise CheckpointError(f"it is a zip, but not a checkpoint: it has no {MANIFEST} or 'data'")

    @contextlib.contextmanager
    def blamed(self, verdict: str = "it is damaged, or not what this Recall expects") -> Iterator[None]:
        """Name the file in whatever goes wrong inside. That proves no damage: the cause may be the machine's."""
        try:
            yield
        except (CheckpointError, Warning) as error:
            if isinstance(error, CheckpointError) and not str(error).startswith("Cannot load "):
                error.args = (f"Cannot load {self.name}: {error}",)
            raise
        except MemoryError as error:
            raise CheckpointError(f"Cannot load {self.name}: there is not enough memory") from error
        except Exception as error:
            # Torch reports a failed allocation as a bare RuntimeError.
            if isinstance(error, OSError | ImportError | SystemError) or type(error) is RuntimeError:
                verdict = "it could not be opened here"
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error) or type(error).__name__
            raise CheckpointError(f"Cannot load {self.name}: {verdict} ({cause:.600})") from error

    def spend(self, size: int) -> None:
        """Call before unpacking `size` bytes."""
        self._spent += max(size, 0)
        if self._spent > self._limit:
            problem = f"it would unpack to at least {self._spent:,} bytes, and the limit is {self._limit:,}"
            raise CheckpointError(f"{problem}. If you expect that, raise max_bytes.")

    def read(self, entry: str) -> bytes:
        if entry not in self.entries:
            raise DamagedCheckpoint(f"it is damaged: the entry {entry!r} is missing")
        info = self.zip.getinfo(entry)
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others unpack without a bound
            raise CheckpointError(f"the entry {entry!r} is damaged, or compressed by another method than deflate")
        with self.blamed(f"the entry {entry!r} cannot be unpacked"):
            try:
                with self.zip.open(info) as member:
                    return member.read(info.file_size + 1)  # no further than it claims; far enough to check its CRC
            except (zipfile.BadZipFile, zlib.error, EOFError, UnicodeDecodeError) as error:
                raise DamagedCheckpoint(f"the entry {entry!r} is damaged ({error})") from error

    def json(self, entry: str) -> Any:
        content = self.read(entry)
        with self.blamed(f"the entry {entry!r} is not valid JSON"):
            try:
                return json.loads(content)
            except ValueError as error:
                raise DamagedCheckpoint(f"the entry {entry!r} is not valid JSON ({error})") from error


def _existing(given: Path) -> Path:
    """`save("run")` writes run.zip, so that comes before anything else called run."""
    zipped = Path(f"{given}.zip")
    for candidate in (given, zipped) if given.suffix else (zipped, given):
        if candidate.is_file():
            return candidate
    if given.is_dir():
        raise IsADirectoryError(f"Cannot load {given}: it is a folder. Pass the zip file.")
    raise FileNotFoundError(f"Cannot load {given}: there is no such file")


def _open(file: IO[bytes], size: int) -> zipfile.ZipFile:
    if not size:
        raise DamagedCheckpoint("it is empty")
    file.seek(0)
    start = file.read(40)
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError("it is a Git LFS pointer, not the checkpoint. Run `git lfs pull`.")
    if not start.startswith(b"PK"):
        raise DamagedCheckpoint("it is not a zip file, so it is not a checkpoint, or its start is damaged")
    try:
        archive = zipfile.ZipFile(file)
    except (zipfile.BadZipFile, UnicodeDecodeError) as error:
        if isinstance(error.__context__, OSError):  # zipfile takes a failed read for a bad file
            raise error.__context__ from None
    else:
        # A cut file can end in one of the zips that torch nests inside, which is then opened in its place.
        if min((entry.header_offset for entry in archive.infolist()), default=0) == 0:
            return archive
    raise DamagedCheckpoint("it is truncated or damaged: the zip's table of contents is missing")


def _checked(manifest: Any) -> dict[str, Any]:
    if not isinstance(manifest, dict) or manifest.get("format") not in (MODEL_FORMAT, POLICY_FORMAT):
        raise CheckpointError(f"its {MANIFEST} is not a checkpoint's manifest")
    version = manifest.get("version")
    if type(version) is not int or version < 1:
        raise CheckpointError(f"it is damaged: its format version is {version!r:.80}")
    if version > VERSION:
        raise NewerCheckpoint(f"it has the newer format version {version}, which needs a later Recall. Upgrade it.")
    return manifest
