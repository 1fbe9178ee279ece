"""Take a pickle apart without running it: every global that it names becomes an inert stub."""

import io
import pickle
from typing import Any, ClassVar, Self


class Stub:
    """A subclass stands for a global, and an instance for the result of calling it. It notes what is done to it."""

    name: ClassVar[str] = "the result of another call"  # as "module:name"
    args: tuple[Any, ...]
    items: list[Any]
    state: Any = None

    def __new__(cls, *args: Any) -> Self:
        stub = super().__new__(cls)
        stub.args, stub.items = args, []
        if cls.name == "cloudpickle:_function_setstate" and isinstance(args[0], Stub):  # its result is thrown away
            args[0].state = args[1]
        return stub

    def __call__(self, *args: Any) -> "Stub":
        return Stub(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items.append((key, value))

    def append(self, item: Any) -> None:
        self.items.append(item)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Stub]:
        return type("Stub", (Stub,), {"name": f"{_current_name(module)}:{name}"})


def _current_name(module: str) -> str:
    """One name for a module that has had several."""
    package, _, inner = module.partition(".")
    if package in ("cloudpickle", "pathlib"):
        return package
    return f"gymnasium.{inner}" if package == "gym" else module.replace("numpy._core", "numpy.core")


def take_apart(content: bytes) -> Any:
    """Plain values and containers, with stubs in place of all else."""
    return _Unpickler(io.BytesIO(content)).load()
