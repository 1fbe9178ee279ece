"""What the readers of all formats share."""

import contextlib
import gc
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from recall_rl.episodes.demos import limits
from recall_rl.episodes.manifest import unique_keys

Model = TypeVar("Model", bound=BaseModel)


@contextlib.contextmanager
def prefixed(place: str) -> Iterator[None]:
    """Begin the message of any ValueError with where it arose."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def read_json(path: Path) -> object:
    text = limits.read_file(path, limits.TEXT_FILE_BYTES)
    # The cycle collector would scan the rows again and again while they pile up, and JSON holds no cycles.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with prefixed(f"{path.name} is cut short or is not valid JSON"):
            return json.loads(text, object_pairs_hook=unique_keys)
    except RecursionError:
        raise ValueError(f"the lists in {path.name} are nested too deeply") from None
    finally:
        if was_collecting:
            gc.enable()


def validated(model: type[Model], document: object) -> Model:
    try:
        return model.model_validate(document)
    except ValidationError as errors:
        error = errors.errors()[0]
        name, demand = ".".join(map(str, error["loc"])) or "content", error["msg"].removeprefix("Input ")
        fault = f"its {name} {demand}, not {error['input']!r:.80}"
        raise ValueError(f"it has no {name}" if error["type"] == "missing" else fault) from None
