"""The entries of a checkpoint: JSON, weights-only tensors, and trees, which are one of each."""

import contextlib
import io
import json
import os
import pickle
import sys
import zipfile
from collections.abc import Callable, Iterator
from functools import cache
from importlib import metadata
from typing import Any

import torch
from torch.utils.serialization import config

from recall_rl.agents.checkpoints.errors import CheckpointError, DamagedCheckpoint
from recall_rl.agents.checkpoints.manifest import VERSION, Location, Source
from recall_rl.agents.checkpoints.trees import TreeReader, TreeWriter, leaves
from recall_rl.base.atomic import atomic_write

_RELEASE = next((one.version for one in metadata.distributions(name="recall-rl")), None)
_BEFORE_TORCH_1_6 = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)


class Draft(dict[str, object]):
    """A zip's entries, as text or what torch.save takes. All that can be refused is, before the disk is touched."""

    def add_tree(self, stem: str, tree: object, label: str, allows_gaps: bool = False) -> str:
        """Returns the name of its entry."""
        writer = TreeWriter(allows_gaps)
        self[f"{stem}.json"] = json.dumps(writer.write(tree, label), allow_nan=False)
        if writer.tensors:
            self[f"{stem}.pt"] = writer.tensors
        return f"{stem}.json"

    def add_manifest(self, kind: str, fields: dict[str, object]) -> None:
        header = {"format": kind, "version": VERSION, "recall_version": _RELEASE}
        self.add_tree("recall", header | fields, "manifest", allows_gaps=True)


@contextlib.contextmanager
def drafting(path: Location) -> Iterator[Draft]:
    """Writes the draft when the block ends."""
    if not isinstance(path, str | os.PathLike) and not hasattr(path, "write"):
        raise TypeError(f"Expected a path or a binary file to save to, not {path!r:.80}")
    try:
        yield (draft := Draft())
    except CheckpointError as error:
        raise CheckpointError(f"Cannot save {path}: {error} Nothing was written.") from None
    handled = sys.exception()
    target: Any = atomic_write(path) if isinstance(path, str | os.PathLike) else contextlib.nullcontext(path)
    try:
        # The zip's own checksum covers each entry, so torch's would only take time.
        with target as file, zipfile.ZipFile(file, "w") as archive, config.patch({"save.compute_crc32": False}):  # type: ignore[attr-defined]
            for name, content in draft.items():
                if isinstance(content, str):
                    archive.writestr(name, content)
                else:
                    with archive.open(name, "w", force_zip64=True) as member:
                        torch.save(content, member)
    except Exception as error:
        # While they close, torch and zipfile bury a Ctrl-C or a full disk under errors of their own.
        cause: BaseException | None = error
        while cause and (cause := cause.__context__) is not handled:
            if isinstance(cause, KeyboardInterrupt | SystemExit | OSError):
                raise cause from None
        raise


def tree_to_bytes(tree: object, allows_gaps: bool = False) -> bytes:
    writer, stream = TreeWriter(allows_gaps), io.BytesIO()
    torch.save([json.dumps(writer.write(tree, "The state")), writer.tensors], stream)
    return stream.getvalue()


def tree_from_bytes(content: bytes, spend: Callable[[int], None] = lambda _: None, **options: Any) -> Any:
    """Runs no code, unless the options, which are `TreeReader`'s, trust it."""
    text, tensors = _tensors_in(content, "the state", spend)
    return TreeReader(lambda: tensors, **options).read(json.loads(text))


def _tensors_in(content: bytes, label: str, spend: Callable[[int], None]) -> Any:
    if content.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(io.BytesIO(content)) as nested:
            spend(sum(info.file_size for info in nested.infolist()) - len(content))
    elif not content.startswith(_BEFORE_TORCH_1_6):
        raise DamagedCheckpoint(f"{label} is damaged: it is not a file of tensors")
    try:
        tree = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise CheckpointError(f"{label} holds more than tensors, and loading it could run code") from None
    for leaf in leaves(tree):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:  # a view can repeat one value
            spend(leaf.nbytes - leaf.untyped_storage().nbytes())
    return tree


def reader_of(source: Source, stem: str, **options: Any) -> TreeReader:
    return TreeReader(cache(lambda: read_tree(source, f"{stem}.pt")), **options)


def read_tree(source: Source, entry: str, *only: str, **options: Any) -> Any:
    """A tree, or what torch wrote. With `only`, a list of the tree's values under those keys."""
    with source.blamed(f"the entry {entry!r} cannot be read"):
        if not entry.endswith(".json"):
            return _tensors_in(source.read(entry), f"the entry {entry!r}", source.spend)
        tree, reader = source.json(entry), reader_of(source, entry.removesuffix(".json"), **options)
        return reader.read([tree[key] for key in only] if only else tree)
