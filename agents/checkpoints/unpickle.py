"""Read the pickles in SB3's zips without running them.

Every global that a pickle names is replaced by an inert stub, which notes what is done to it. The values are then
built from those notes, by the code below, for the globals on the allow-list only.
"""

import io
import pickle
from collections import deque
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from recall_rl.agents.checkpoints.classes import OWN, find_class
from recall_rl.agents.checkpoints.errors import Refusal
from recall_rl.agents.checkpoints.records import RECORDS
from recall_rl.agents.checkpoints.trees import MAX_DEPTH, plain_dtype

MAX_VALUES = 250_000  # a pickle can refer to one list many times over
_RECORDS = {f"{record.cls.__module__}:{record.cls.__name__}": record for record in RECORDS.values()}
_NUMPY_TYPES = {f"numpy:{name}": np.dtype(name) for name in ("float16", "float32", "float64")}
_DATA = {
    "collections:deque", "collections:OrderedDict", "functools:partial", "numpy:dtype", "numpy:ndarray",
    "numpy.core.numeric:_frombuffer", "numpy.core.multiarray:_reconstruct", "numpy.core.multiarray:scalar",
    "pathlib:PosixPath", "pathlib:WindowsPath",
    # A space's generator, which is never built.
    "numpy.random._pickle:__generator_ctor", "numpy.random._pickle:__bit_generator_ctor", "numpy.random._pcg64:PCG64",
    "numpy.random.bit_generator:SeedSequence", "numpy.random.bit_generator:__pyx_unpickle_SeedSequence",
}  # fmt: skip


class _Stub:
    name: str
    args: tuple[Any, ...]
    items: list[Any]
    state: Any = None

    def __new__(cls, *args: Any) -> "_Stub":
        stub = super().__new__(cls)
        stub.args, stub.items = args, []
        return stub

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items.append((key, value))

    def append(self, item: Any) -> None:
        self.items.append(item)


class _Reader(pickle.Unpickler):
    def __init__(self, content: bytes, custom_objects: Mapping[str, Any]) -> None:
        super().__init__(io.BytesIO(content))
        self._custom_objects, self._count = custom_objects, 0

    def find_class(self, module: str, name: str) -> type:
        if module.startswith("cloudpickle"):
            raise Refusal("it holds a function or a class as code")
        return type("Stub", (_Stub,), {"name": f"{module.replace('numpy._core', 'numpy.core')}:{name}"})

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
        return self._instance(node, inner) if isinstance(node, _Stub) else node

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

    def _instance(self, stub: _Stub, inner: Any) -> Any:
        if record := _RECORDS.get(stub.name):
            if stub.state is None:  # a named tuple or an enum
                return record.rebuilt(dict(zip(record.fields, inner(stub.args), strict=True)))
            fields = inner({name: part for name, part in stub.state.items() if not _is_generator(part)})
            return record.rebuilt({"start": None, **fields})  # Gymnasium's older MultiDiscrete has no start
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
            case "PosixPath" | "WindowsPath":
                return "/".join(stub.args).replace("//", "/", 1)
            case "partial":
                function, args, keywords, _ = inner(stub.state)
                return partial(function, *args, **keywords or {})
        raise Refusal(f"it calls {stub.name}, which is not on the allow-list")


def _is_generator(node: Any) -> bool:
    return isinstance(node, _Stub) and node.name == "numpy.random._pickle:__generator_ctor"


def _array(content: Any, dtype: Any, shape: Any, order: Any = "C") -> np.ndarray:
    if not isinstance(dtype, np.dtype):
        raise Refusal("it holds an array of no known type")
    return np.frombuffer(content, dtype).reshape(shape, order=order).copy()


def read_pickle(content: bytes, key: str, custom_objects: Mapping[str, Any]) -> Any:
    reader = _Reader(content, custom_objects)
    return reader.build(reader.load(), key)
