"""The entries of a checkpoint: JSON, weights-only tensors, and trees, which are one of each."""

import contextlib
import io
import json
import os
import pickle
import sys
import zipfile
from collections.abc import Iterator
from functools import cache
from importlib import metadata
from typing import Any

import torch
from torch.utils.serialization import config

from recall_rl.agents.checkpoints.errors import CheckpointError, DamagedCheckpoint, Refusal
from recall_rl.agents.checkpoints.manifest import MANIFEST, VERSION, Location, Source
from recall_rl.agents.checkpoints.sb3_releases import NUMPY_STAND_INS, current_weights
from recall_rl.agents.checkpoints.trees import Decoder, Encoder, leaves
from recall_rl.base.atomic import atomic_write

_NO_CHECKSUM = {"save.compute_crc32": False}
_BEFORE_TORCH_1_6 = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)


class Draft:
    """A zip in the making. All that can be refused is refused here, before the disk is touched."""

    def __init__(self) -> None:
        self.entries: dict[str, Any] = {}  # text, or what torch.save takes

    def add_manifest(self, kind: str, fields: dict[str, Any], encoder: Encoder) -> None:
        manifest = {"format": kind, "version": VERSION, "recall_version": _release(), **fields}
        self.entries = {MANIFEST: json.dumps(manifest, allow_nan=False), **self.entries}
        self._add_tensors("recall", encoder)

    def add_tree(self, stem: str, tree: Any, label: str) -> str:
        """Returns the name of its entry."""
        encoder = Encoder()
        self.entries[f"{stem}.json"] = json.dumps(encoder.encode(tree, label), allow_nan=False)
        self._add_tensors(stem, encoder)
        return f"{stem}.json"

    def write(self, path: Location) -> None:
        handled = sys.exception()
        target: Any = atomic_write(path) if isinstance(path, str | os.PathLike) else contextlib.nullcontext(path)
        try:
            with target as file, zipfile.ZipFile(file, "w") as archive:
                for name, content in self.entries.items():
                    if isinstance(content, str):
                        archive.writestr(name, content)
                    else:
                        # The zip's own checksum covers the entry, so torch's would only take time.
                        with archive.open(name, "w", force_zip64=True) as member, config.patch(_NO_CHECKSUM):  # type: ignore[attr-defined]
                            torch.save(content, member)
        except Exception as error:
            # While they close, torch and zipfile bury a Ctrl-C or a full disk under errors of their own.
            cause = error.__context__
            while cause is not None and cause is not handled:
                if isinstance(cause, KeyboardInterrupt | SystemExit | OSError):
                    raise cause from None
                cause = cause.__context__
            raise

    def _add_tensors(self, stem: str, encoder: Encoder) -> None:
        if encoder.tensors:
            self.entries[f"{stem}.pt"] = encoder.tensors


@contextlib.contextmanager
def drafting(path: Location) -> Iterator[Draft]:
    if not isinstance(path, str | os.PathLike) and not hasattr(path, "write"):
        raise TypeError(f"Expected a path or a binary file to save to, not {path!r:.80}")
    draft = Draft()
    try:
        yield draft
    except Refusal as refusal:
        raise CheckpointError(f"Cannot save {path}: {refusal} Nothing was written.") from None
    draft.write(path)


def read_tensors(source: Source, entry: str) -> Any:
    if entry == "pytorch_variables.pth" and "tensors.pth" in source.entries:  # its name before SB3 0.10
        entry = "tensors.pth"
    content = source.read(entry)
    with source.blamed(f"the entry {entry!r} cannot be read"):
        if content.startswith(b"PK\x03\x04"):
            with zipfile.ZipFile(io.BytesIO(content)) as nested:
                source.spend(sum(info.file_size for info in nested.infolist()) - len(content))
        elif not content.startswith(_BEFORE_TORCH_1_6):
            raise Refusal(f"the entry {entry!r} is damaged: it is not a file of tensors", DamagedCheckpoint)
        try:
            with torch.serialization.safe_globals(NUMPY_STAND_INS):
                tree = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise Refusal(f"the entry {entry!r} holds more than tensors, and loading it could run code") from None
        for leaf in leaves(tree):
            if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:  # a view can repeat one value
                source.spend(leaf.nbytes - leaf.untyped_storage().nbytes())
        return tree


def decoder_of(source: Source, stem: str, **options: Any) -> Decoder:
    return Decoder(cache(lambda: read_tensors(source, f"{stem}.pt")), source.spend, **options)


def read_tree(source: Source, entry: str, **options: Any) -> Any:
    """A tree, or one of SB3's state dicts."""
    if entry.endswith(".pth"):
        state = read_tensors(source, entry)
        return current_weights(state) if source.manifest is None and entry == "policy.pth" else state
    with source.blamed(f"the entry {entry!r} cannot be read"):
        return decoder_of(source, entry.removesuffix(".json"), **options).decode(source.json(entry))


@cache
def _release() -> str | None:
    try:
        return metadata.version("recall-rl")
    except metadata.PackageNotFoundError:
        return None
