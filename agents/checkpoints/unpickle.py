"""Build the values of SB3's pickles from their stubs, for the globals on the allow-list only."""

from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np

from recall_rl.agents.checkpoints.classes import OWN, find_class
from recall_rl.agents.checkpoints.closures import schedule_of
from recall_rl.agents.checkpoints.errors import Refusal
from recall_rl.agents.checkpoints.records import RECORDS
from recall_rl.agents.checkpoints.stubs import Stub, take_apart
from recall_rl.agents.checkpoints.trees import MAX_DEPTH, plain_dtype

MAX_VALUES = 250_000  # a pickle can refer to one list many times over
_RECORDS = {f"{record.cls.__module__}:{record.cls.__name__}": record for record in RECORDS.values()}
_NUMPY_TYPES = {
    f"numpy:{name}": np.dtype(name) for name in ("float16", "float32", "float64", "int32", "int64", "uint8")
}
_DATA = {
    "collections:deque", "collections:OrderedDict", "functools:partial", "numpy:dtype", "numpy:ndarray",
    "numpy.core.numeric:_frombuffer", "numpy.core.multiarray:_reconstruct", "numpy.core.multiarray:scalar",
    "pathlib:PosixPath", "pathlib:WindowsPath", "pathlib:PurePosixPath", "pathlib:PureWindowsPath", "torch:device",
}  # fmt: skip


class _Builder:
    def __init__(self, custom_objects: Mapping[str, Any]) -> None:
        self._custom_objects, self._count = custom_objects, 0

    def build(self, node: Any, key: str, depth: int = 0) -> Any:
        self._count += 1
        if self._count > MAX_VALUES or depth > MAX_DEPTH:
            raise Refusal(f"it holds more than {MAX_VALUES:,} values, or is nested more than {MAX_DEPTH} deep")
        inner = partial(self.build, key=key, depth=depth + 1)
        if isinstance(node, dict):
            return {inner(name): self.build(part, str(name), depth + 1) for name, part in node.items()}
        if isinstance(node, list | tuple | set | frozenset):
            return type(node)(map(inner, node))
        if isinstance(node, type):
            return self._class(node.name, key)  # type: ignore[attr-defined]
        if not isinstance(node, Stub):
            return node
        if key in self._custom_objects:
            return self._custom_objects[key]
        if node.name == "cloudpickle:_make_skeleton_class":  # from the training script, so look for it by its name
            return self._class(f"__main__:{node.args[1]}", key)
        if node.name.startswith("cloudpickle:") or type(node) is Stub:
            return schedule_of(node, inner)
        return self._instance(node, inner)

    def _class(self, name: str, key: str) -> Any:
        if name in _NUMPY_TYPES:
            return _NUMPY_TYPES[name]
        if key in self._custom_objects:
            return self._custom_objects[key]
        is_public = name.startswith(f"{OWN}.") and name.endswith((":MemoryPolicy", ":EpisodeReplayBuffer"))
        try:
            return find_class(f"{OWN}:{name.partition(':')[2]}" if is_public else name, key)
        except Refusal:
            raise Refusal(f"{name} is not an imported class of the kind that {key!r} takes") from None

    def _instance(self, stub: Stub, inner: Callable[[Any], Any]) -> Any:
        if record := _RECORDS.get(stub.name):
            if stub.state is None:  # a named tuple or an enum
                return record.rebuilt(dict(zip(record.fields, inner(stub.args), strict=True)))
            fields = inner({name: stub.state[name] for name in stub.state.keys() & record.fields})
            # Spaces did not always have a start, nor action noise a dtype.
            return record.rebuilt({"start": 0 if "n" in fields else None, "_dtype": np.float32} | fields)
        match stub.name.partition(":")[2] if stub.name in _DATA else None:
            case "deque":
                return deque(inner(stub.items), stub.args[1] if stub.args else None)
            case "OrderedDict":
                return inner(dict(stub.items))
            case "dtype":
                return plain_dtype(stub.args[0]).newbyteorder(stub.state[1])
            case "scalar":
                return _array(stub.args[1], inner(stub.args[0]), ())[()]
            case "_frombuffer":
                return _array(*inner(stub.args[:4]))
            case "_reconstruct":
                _, shape, dtype, is_fortran, content = inner(stub.state)
                return _array(content, dtype, shape, "F" if is_fortran else "C")
            case "PosixPath" | "PurePosixPath":
                return str(PurePosixPath(*stub.args))
            case "WindowsPath" | "PureWindowsPath":
                return PureWindowsPath(*stub.args).as_posix()
            case "device":
                return ":".join(map(str, inner(stub.args)))
            case "partial":
                function, args, keywords, _ = inner(stub.state)
                return partial(function, *args, **keywords or {})
        raise Refusal(f"it calls {stub.name}, which is not on the allow-list")


def _array(content: Any, dtype: Any, shape: Any, order: Any = "C") -> np.ndarray:
    if not isinstance(dtype, np.dtype):
        raise Refusal("it holds an array of no known type")
    return np.frombuffer(content, dtype).reshape(shape, order=order).copy()


def read_pickle(content: bytes, key: str, custom_objects: Mapping[str, Any]) -> Any:
    return _Builder(custom_objects).build(take_apart(content), key)
