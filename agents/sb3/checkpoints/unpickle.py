"""Read one of SB3's pickles without running it: take it apart into inert stubs, and build what is on an allow-list."""

import contextlib
import io
import pickle
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Real
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any, ClassVar, Self

import numpy as np
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule

from recall_rl.agents.checkpoints.classes import OWN, find_class
from recall_rl.agents.checkpoints.errors import CheckpointError, NeedsCode
from recall_rl.agents.checkpoints.records import RECORDS
from recall_rl.agents.checkpoints.trees import MAX_DEPTH, plain_dtype

MAX_VALUES = 250_000  # a pickle can refer to one list many times over
_RECORDS = {f"{record.cls.__module__}:{record.cls.__name__}": record for record in RECORDS.values()}
_DTYPES = {f"numpy:{name}": np.dtype(name) for name in ("float16", "float32", "float64", "int32", "int64", "uint8")}
# Up to 2.6, SB3 made closures even of plain numbers. Its three are told apart by the variables that they close over.
_SB3_CLOSURES: dict[tuple[str, ...], Callable[..., Schedule]] = {
    ("val",): ConstantSchedule,
    ("value_schedule",): FloatSchedule,
    ("end", "end_fraction", "start"): LinearSchedule,
}
# The bytecode of `return progress * initial`, either way round: the `linear_schedule` of SB3's docs and of its zoo.
_PRODUCTS = {
    *("7c00880014005300", "88007c0014005300"),  # Python 3.6 to 3.10
    *("950197007c0089017a0500005300", "9501970089017c007a0500005300"),  # 3.11 and 3.12
    *("3e019500550054012d0500002400", "3e019500540155002d0500002400"),  # 3.13
    *("3c018000560053012c05000000000000000000002300", "3c018000530156002c05000000000000000000002300"),  # 3.14
    *("3a0180000000550052012a05000000000000000000002100", "3a0180000000520155002a05000000000000000000002100"),  # 3.15
}


class _Stub:
    """A subclass stands for a global, and an instance for the result of calling it. It notes what is done to it."""

    name: ClassVar[str] = "the result of another call"  # as "module:name"
    args: tuple[Any, ...]
    items: list[Any]
    state: Any = None

    def __new__(cls, *args: Any) -> Self:
        stub = super().__new__(cls)
        stub.args, stub.items = args, []
        if cls.name == "cloudpickle:_function_setstate" and isinstance(args[0], _Stub):  # its result is thrown away
            args[0].state = args[1]
        return stub

    def __call__(self, *args: object) -> "_Stub":
        return _Stub(*args)

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        self.items.append((key, value))

    def append(self, item: object) -> None:
        self.items.append(item)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_Stub]:
        """A module that has had several names gets one."""
        package, _, inner = module.partition(".")
        module = {"cloudpickle": package, "pathlib": package, "gym": f"gymnasium.{inner}"}.get(package, module)
        return type("Stub", (_Stub,), {"name": f"{module.replace('numpy._core', 'numpy.core')}:{name}"})


def read_pickle(content: bytes, key: str, custom_objects: Mapping[str, object]) -> Any:
    return _Builder(custom_objects).build(_Unpickler(io.BytesIO(content)).load(), key)


@dataclass
class _Builder:
    custom_objects: Mapping[str, object]
    count: int = 0

    def build(self, node: Any, key: str, depth: int = 0) -> Any:
        self.count += 1
        if self.count > MAX_VALUES or depth > MAX_DEPTH:
            raise CheckpointError(f"it holds more than {MAX_VALUES:,} values, or is nested more than {MAX_DEPTH} deep")
        inner = partial(self.build, key=key, depth=depth + 1)
        if isinstance(node, dict):
            return {inner(name): self.build(part, str(name), depth + 1) for name, part in node.items()}
        if isinstance(node, list | tuple | set | frozenset):
            return type(node)(map(inner, node))
        if not isinstance(node, type | _Stub):
            return node
        if key in self.custom_objects:
            return self.custom_objects[key]
        if isinstance(node, type):
            return _DTYPES[name] if (name := vars(node)["name"]) in _DTYPES else _class(name, key)
        if node.name == "cloudpickle:_make_skeleton_class":  # from the training script, so look for it by its name
            return _class(f"__main__:{node.args[1]}", key)
        is_code = node.name.startswith("cloudpickle:") or type(node) is _Stub
        return _schedule(node, inner) if is_code else _instance(node, inner)


def _class(name: str, key: str) -> type:
    try:
        return find_class(f"{OWN}:{name.partition(':')[2]}" if name.startswith(f"{OWN}.") else name, key)
    except NeedsCode:
        raise CheckpointError(f"{name} is not an imported class of the kind that {key!r} takes") from None


def _instance(stub: _Stub, build: Callable[[Any], Any]) -> object:
    if record := _RECORDS.get(stub.name):
        if stub.state is None:  # a named tuple or an enum
            return record.rebuilt(dict(zip(record.fields, build(stub.args), strict=True)))
        fields = build({name: stub.state[name] for name in stub.state.keys() & {*record.fields, *record.optional}})
        # Spaces did not always have a start, nor action noise a dtype.
        return record.rebuilt({"start": 0 if "n" in fields else None, "_dtype": np.float32} | fields)
    match stub.name:
        case "collections:deque":
            return deque(build(stub.items), stub.args[1] if stub.args else None)
        case "collections:OrderedDict":
            return build(dict(stub.items))
        case "numpy:dtype":
            return plain_dtype(stub.args[0]).newbyteorder(stub.state[1])
        case "numpy.core.multiarray:scalar":
            return _array(stub.args[1], build(stub.args[0]), ())[()]
        case "numpy.core.numeric:_frombuffer":
            return _array(*build(stub.args[:4]))
        case "numpy.core.multiarray:_reconstruct":
            _, shape, dtype, is_fortran, content = build(stub.state)
            return _array(content, dtype, shape, "F" if is_fortran else "C")
        case "pathlib:PosixPath" | "pathlib:PurePosixPath":
            return str(PurePosixPath(*stub.args))
        case "pathlib:WindowsPath" | "pathlib:PureWindowsPath":
            return PureWindowsPath(*stub.args).as_posix()
        case "torch:device":
            return ":".join(map(str, build(stub.args)))
        case "functools:partial":
            function, args, keywords, _ = build(stub.state)
            return partial(function, *args, **keywords or {})
    raise CheckpointError(f"it calls {stub.name}, which is not on the allow-list")


def _array(content: bytes, dtype: object, shape: tuple[int, ...], order: Any = "C") -> np.ndarray:
    if not isinstance(dtype, np.dtype):
        raise CheckpointError("it holds an array of no known type")
    return np.frombuffer(content, dtype).reshape(shape, order=order).copy()


def _schedule(function: _Stub, build: Callable[[Any], Any]) -> Schedule:
    """The same schedule as one of SB3's classes, if the function is one that is known."""
    with contextlib.suppress(AttributeError, LookupError, TypeError, StopIteration):
        code, slots = function.args[0], function.state[1]
        module, values = slots["__module__"], [cell.args[0] for cell in slots["__closure__"]]
        bytecode, names = next(part for part in code.args if isinstance(part, bytes)), tuple(code.args[-2])
        if module == "stable_baselines3.common.utils" and names in _SB3_CLOSURES:
            return _SB3_CLOSURES[names](**dict(zip(names, build(values), strict=True)))
        if bytecode.hex() in _PRODUCTS and len(values) == 1 and isinstance(initial := build(values[0]), Real):
            return LinearSchedule(float(initial), 0.0, 1.0)
    raise NeedsCode("it holds a function or a class as code")
