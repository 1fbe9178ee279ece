"""Any storable value as JSON and a list of tensors. What JSON lacks is an object whose "$" says what it is."""

import contextlib
import json
import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import nn

from recall_rl.agents.checkpoints.classes import OWN, bases_for, find_class, name_of, package_of
from recall_rl.agents.checkpoints.errors import CheckpointError, NeedsCode
from recall_rl.agents.checkpoints.records import RECORDS, TableSchedule, pack_episodes, record_name, unpack_episodes
from recall_rl.episodes.buffer import EpisodeBuffer
from recall_rl.wrappers.rewards.demonstrations import WithheldDemos
from recall_rl.wrappers.rewards.provider import Configurable

TAG = "$"
MAX_DEPTH = 64
MAX_INLINE = 32  # values of an array that are written in the JSON itself
_DTYPE_KINDS = "biufcSU"
_SCHEDULES = "learning_rate", "clip_range", "clip_range_vf", "ent_coef", "delta_std", "strength", "schedule"  # endings
_NAMED = "class", "partial", "configured", "layer", "function"  # what stands for code
_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_BASES: dict[str, type] = {"configured": Configurable, "layer": nn.Module}  # for the others, the key tells
_BLANK = vars(nn.Module())


@dataclass
class Layer:
    """Marks a module that no constructor will build again, such as a loss term. It is read back as the module."""

    module: nn.Module


@dataclass
class TreeWriter:
    allows_gaps: bool = False  # whether what needs code leaves a gap, for `custom_objects` to fill
    tensors: list[torch.Tensor] = field(default_factory=list)

    def write(self, value: Any, where: str, key: str = "", depth: int = 0) -> Any:
        """`where` is for messages. `key` is the nearest name above the value, and says what it is meant to be."""
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is float:
            return value if math.isfinite(value) else {TAG: "float", "value": str(value)}
        if depth > MAX_DEPTH:
            raise CheckpointError(f"{where:.100} holds itself, or is nested more than {MAX_DEPTH} deep.")

        def inner(part: Any, name: Any = None) -> Any:
            place = where if name is None else f"{where}[{name!r}]"
            return self.write(part, place, name if isinstance(name, str) else key, depth + 1)

        if name := record_name(value):
            return {TAG: name} | {part: inner(one, part) for part, one in RECORDS[name].fields_of(value).items()}
        if isinstance(value, Mapping):
            if all(type(name) is str and name != TAG for name in value):
                return {name: inner(part, name) for name, part in value.items()}
            return {TAG: "dict", "items": [[inner(name), inner(part, name)] for name, part in value.items()]}
        if isinstance(value, list):
            return [inner(part) for part in value]
        if isinstance(value, deque):
            return {TAG: "deque", "items": inner(list(value)), "maxlen": value.maxlen}
        for name, kind in _COLLECTIONS.items():
            if isinstance(value, kind):
                return {TAG: name, "items": inner([*value])}  # type: ignore[misc]
        if isinstance(value, torch.Tensor) and type(value.detach()) is torch.Tensor and not value.is_meta:
            learns = {"requires_grad": value.requires_grad} if isinstance(value, nn.Parameter) else {}
            self.tensors.append(value.detach())
            return {TAG: "tensor", "index": len(self.tensors) - 1} | learns
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in _DTYPE_KINDS:
            tag, flat = "array" if isinstance(value, np.ndarray) else "scalar", np.ravel(value)
            node = {TAG: tag, "dtype": value.dtype.str, "shape": list(value.shape)}
            if flat.dtype.kind in "biuf" and flat.itemsize <= 8 and flat.size <= MAX_INLINE:
                return node | {"values": inner(flat.tolist())}
            return inner(torch.from_numpy(np.require(flat.view(np.uint8), requirements="W"))) | node
        return self._object(value, where, key, inner)

    def _pickle(self, value: object) -> dict[str, object]:
        """A spare copy, which only a trusting reader runs."""
        with contextlib.suppress(Exception):  # it holds a lock, a file or the like
            return {"pickle": self.write(np.frombuffer(cloudpickle.dumps(value), np.uint8), "")}
        return {}

    def _object(self, value: Any, where: str, key: str, inner: Callable[[object], object]) -> object:
        scalar_type, spare = value.type if isinstance(value, np.dtype) else value, dict[str, object]()
        if isinstance(scalar_type, type) and issubclass(scalar_type, np.number | np.bool_):
            return {TAG: "dtype", "name": np.dtype(value).name}
        if isinstance(value, bytes):
            return {TAG: "bytes", "hex": value.hex()}
        if isinstance(value, os.PathLike | torch.device):
            return str(value)
        if isinstance(value, type) and issubclass(value, bases_for(key)):
            return {TAG: "class", "name": name_of(value)}
        if isinstance(value, partial) and isinstance(value.func, type) and issubclass(value.func, bases_for(key)):
            return {TAG: "partial", "name": name_of(value.func), "args": inner([value.args, value.keywords])}
        if isinstance(value, Configurable):
            cls, config = type(value), value.get_config()
            spare = self._pickle((cls, config)) if self.allows_gaps and package_of(cls) != OWN else {}
            return {TAG: "configured", "name": name_of(cls), "config": inner(config)} | spare
        if isinstance(value, EpisodeBuffer):
            content = None if isinstance(value, WithheldDemos) else pack_episodes(value)
            return {TAG: "episodes", "content": inner(content)}
        if callable(value) and key.endswith(_SCHEDULES) and (table := TableSchedule.of(value)):
            return inner(table)
        if isinstance(value, Layer):  # by its class and attributes, so loading needs no pickle and no arguments
            value, state = value.module, value.module.__getstate__()
            own = {name: one for name, one in state.items() if name not in _BLANK or one != _BLANK[name]}
            own["_modules"] = {name: None if one is None else Layer(one) for name, one in value._modules.items()}
            if _is_data(type(value), own) and is_storable(own):
                return {TAG: "layer", "name": name_of(type(value)), "attributes": inner(own)}
            spare = self._pickle(value)
        if not self.allows_gaps:
            raise CheckpointError(f"{where} is a {type(value).__name__}, which cannot be stored without pickling code.")
        return {TAG: "function", "name": getattr(value, "__qualname__", type(value).__qualname__)} | spare


@dataclass
class TreeReader:
    tensors: Callable[[], list[torch.Tensor]]  # called only if one is needed
    device: torch.device | str = "cpu"
    custom_objects: Mapping[str, Any] = field(default_factory=dict)
    trusted: bool = False

    def read(self, node: Any, key: str = "") -> Any:
        if isinstance(node, list):
            return [self.read(part, key) for part in node]
        if not isinstance(node, dict):
            return node
        if TAG not in node:
            return {name: self.read(part, name) for name, part in node.items()}
        tag = node[TAG]
        if tag in _NAMED:
            return self.custom_objects[key] if key in self.custom_objects else self._code(node, key)
        if tag in RECORDS:
            return RECORDS[tag].rebuilt({name: self.read(part, name) for name, part in node.items()})
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](self.read(node["items"], key))
        match tag:
            case "float":
                return float(node["value"])
            case "dict":
                return {self.read(name): self.read(part, str(name)) for name, part in node["items"]}
            case "deque":
                return deque(self.read(node["items"], key), node["maxlen"])
            case "tensor":
                tensor = self.tensors()[node["index"]].to(self.device)
                return nn.Parameter(tensor, node["requires_grad"]) if "requires_grad" in node else tensor
            case "array" | "scalar":
                return self._array(node) if tag == "array" else self._array(node)[()]
            case "dtype":
                return plain_dtype(node["name"])
            case "bytes":
                return bytes.fromhex(node["hex"])
            case "episodes":
                return WithheldDemos() if node["content"] is None else unpack_episodes(self.read(node["content"]))
        raise ValueError(f"{key!r} is of the unknown kind {tag!r:.80}")

    def _array(self, node: dict[str, Any]) -> np.ndarray:
        dtype = plain_dtype(node["dtype"])
        if "values" in node and dtype.itemsize <= 8:  # a wide dtype of text could fill the memory
            return np.array(self.read(node["values"]), dtype).reshape(node["shape"])
        return np.ascontiguousarray(self.tensors()[node["index"]].numpy()).view(dtype).reshape(node["shape"])

    def _code(self, node: dict[str, Any], key: str) -> Any:
        try:
            if node[TAG] == "function":
                raise NeedsCode(f"{key!r} was {node['name']}, which needs code. Pass custom_objects={{{key!r}: ...}}.")
            cls = find_class(node["name"], key, self.trusted, _BASES.get(node[TAG]))
            if node[TAG] == "partial":
                args, keywords = self.read(node["args"])
                return partial(cls, *args, **keywords)
            if node[TAG] == "layer":
                return _layer(cls, self.read(node["attributes"]))
            return cls(**self.read(node["config"])) if node[TAG] == "configured" else cls
        except NeedsCode as error:
            if "pickle" not in node:
                raise
            if not self.trusted:
                raise NeedsCode(f"{error} Or use trusted=True.") from None
        value = cloudpickle.loads(self._array(node["pickle"]).tobytes())
        return value[0](**value[1]) if node[TAG] == "configured" else value


def _is_data(kind: type[nn.Module], attributes: dict[str, Any]) -> bool:
    """Whether setting them runs only torch's own code, and leaves nothing to be called as a hook or a method."""
    values = [[value, getattr(kind, name, None)] for name, value in attributes.items() if name != "_modules"]
    return kind.__setstate__.__module__.startswith("torch.nn.modules.") and not any(map(callable, leaves(values)))


def _layer(kind: type[nn.Module], attributes: dict[str, Any]) -> nn.Module:
    if not _is_data(kind, attributes):
        raise CheckpointError(f"its layer {kind.__name__} holds more than data")
    nn.Module.__init__(layer := object.__new__(kind))
    layer.__setstate__(vars(layer) | attributes)
    return layer


def plain_dtype(name: str) -> np.dtype:
    """Never one that holds pointers."""
    if not isinstance(name, str) or np.dtype(name).kind not in _DTYPE_KINDS:
        raise ValueError(f"arrays of {name!r:.80} are not allowed")
    return np.dtype(name)


def is_storable(value: object, key: str = "") -> bool:
    try:
        json.dumps(TreeWriter().write(value, "", key))
    except Exception:  # a user's object may raise anything
        return False
    return True


def leaves(tree: object) -> Iterator[Any]:
    """Each container is entered once, however often it is referred to."""
    stack, seen = [tree], {}
    while stack:
        if not isinstance(node := stack.pop(), Mapping | list | tuple):
            yield node
        elif id(node) not in seen:
            seen[id(node)] = node
            stack += reversed(list(node.values() if isinstance(node, Mapping) else node))
