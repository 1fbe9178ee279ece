"""Files that are replaced whole or not at all."""

import contextlib
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

# Seconds to wait before each further try of a blocked rename.
_PAUSES = 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 1.0, 2.0


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Write to a temporary file beside `path`, which replaces it only once every byte is on the disk."""
    target = Path(os.path.realpath(path))  # a symbolic link stays one
    if target.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder")
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        with open(partial, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):
            shutil.copymode(target, partial)
        replace(partial, target)
    finally:
        with contextlib.suppress(OSError):  # it must not hide why the write failed
            partial.unlink()
    sync_folder(target.parent)


def replace(source: Path, target: Path) -> None:
    """Rename. Windows refuses while a virus scanner or an indexer has either open, so it is tried for five seconds."""
    for pause in _PAUSES:
        with contextlib.suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(pause)
    os.replace(source, target)


def sync_folder(folder: Path) -> None:
    """Make a rename in `folder` survive a power cut. Windows and some network file systems cannot."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
