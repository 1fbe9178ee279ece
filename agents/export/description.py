"""The names of a plain ONNX export's tensors, and the metadata of every export. Both are a stored format."""

import json
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
from gymnasium import spaces

METADATA_KEY = "recall"
FORMAT_VERSION = 1
INSTALL = 'pip install "recall-rl[onnx]"'

STATE_IN, STATE_OUT, EPISODE_START, MASKS = "state_in", "state_out", "episode_start", "action_masks"
MEAN, STD, LOGITS = "mean", "std", "logits"


def observation_name(key: str) -> str:
    return f"obs/{key}" if key else "obs"


def action_name(key: str) -> str:
    return f"action/{key}" if key else "action"


def require(package: str, purpose: str) -> ModuleType:
    try:
        return import_module(package)
    except ImportError as error:
        raise ImportError(f"{purpose} needs {package}: {INSTALL}") from error


def read_description(metadata: dict[str, str]) -> dict[str, Any]:
    if METADATA_KEY not in metadata:
        raise ValueError("it was not written by Recall's export, or a tool has dropped its metadata")
    fields = json.loads(metadata[METADATA_KEY])
    if fields["format_version"] > FORMAT_VERSION:
        raise ValueError(f"it has format version {fields['format_version']}, which needs a newer Recall")
    return fields


def describe_space(space: spaces.Space) -> dict[str, Any]:
    """As plain JSON. A Dict's parts are pairs, since their order matters."""
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "parts": [[key, describe_space(part)] for key, part in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "parts": [describe_space(part) for part in space.spaces]}
    array = {"shape": [int(side) for side in space.shape or ()], "dtype": np.dtype(space.dtype).name}
    if isinstance(space, spaces.Box):
        return {"type": "Box", **array, "low": _bound(space.low), "high": _bound(space.high)}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", **array, "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", **array, "nvec": space.nvec.tolist(), "start": space.start.tolist()}
    return {"type": "MultiBinary", **array}


def build_space(entry: dict[str, Any]) -> spaces.Space:
    """Undo `describe_space`."""
    match entry["type"]:
        case "Dict":
            return spaces.Dict([(key, build_space(part)) for key, part in entry["parts"]])
        case "Tuple":
            return spaces.Tuple([build_space(part) for part in entry["parts"]])
        case "Box":
            shape, dtype = tuple(entry["shape"]), np.dtype(entry["dtype"])
            low, high = (np.array(entry[side], dtype) for side in ("low", "high"))
            low, high = (side.reshape(shape) if side.ndim else np.full(shape, side) for side in (low, high))
            return spaces.Box(low, high, shape, dtype.type)
        case "Discrete":
            space = spaces.Discrete(entry["n"], start=entry["start"])
            space.dtype = np.dtype(entry["dtype"])  # older Gymnasiums take no such argument
            return space
        case "MultiDiscrete":
            return spaces.MultiDiscrete(entry["nvec"], entry["dtype"], start=entry["start"])
        case "MultiBinary":
            return spaces.MultiBinary(entry["shape"])
    raise ValueError(f"it describes a space of the unknown type {entry['type']!r:.40}")


def _bound(values: np.ndarray) -> object:
    """One number if all are equal, and otherwise a flat list. JSON has no infinity, so that is "inf" or "-inf"."""
    flat = values.reshape(-1)
    is_uniform = flat.size and (flat == flat[0]).all()
    numbers = [str(value) if abs(value) == np.inf else value for value in (flat[:1] if is_uniform else flat).tolist()]
    return numbers[0] if is_uniform else numbers
