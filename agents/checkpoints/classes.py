"""Classes by name. A name from a file finds only a class that is already imported and of the expected kind."""

import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch

from recall_rl.agents.checkpoints.errors import NeedsCode
from recall_rl.agents.cores.core import Core

OWN = "recall_rl"
# What a class must derive from, by the name of the setting that holds it. Under any other name, one of OTHER_BASES.
BASES: dict[str, type] = {"activation_fn": torch.nn.Module, "optimizer_class": torch.optim.Optimizer, "core": Core}
OTHER_BASES: list[type] = [torch.nn.Module, torch.optim.Optimizer]


def package_of(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def name_of(cls: type) -> str:
    """Recall's classes go without their module, which is free to move."""
    return f"{OWN}:{cls.__name__}" if package_of(cls) == OWN else f"{cls.__module__}:{cls.__qualname__}"


def bases_for(key: str) -> tuple[type, ...]:
    return (BASES[key],) if key in BASES else tuple(OTHER_BASES)


def find_class(name: str, key: str, trusted: bool = False, base: type | None = None) -> Any:
    module, _, qualname = name.partition(":")
    if module == OWN and qualname in sys.modules[OWN].__all__:
        getattr(sys.modules[OWN], qualname)  # public names load on first use
    elif trusted and module not in sys.modules:
        try:
            import_module(module)
        except ImportError as error:
            raise NeedsCode(f"{key!r} needs {name}, which cannot be imported ({error})") from None
    bases = bases_for(key) if base is None else (base,)
    namesakes = [cls for cls in descendants(bases) if cls.__qualname__ == qualname]
    current = getattr(sys.modules.get(module), "__dict__", {}).get(qualname)
    if any(current is cls for cls in namesakes):
        return current
    if exact := [cls for cls in namesakes if cls.__module__ == module]:
        return exact[-1]  # defined inside a function; the latest
    # It has moved within its package, or out of the script that trained it.
    moved = {cls for cls in namesakes if module == "__main__" or package_of(cls) == module.partition(".")[0]}
    if len(moved) == 1:
        return moved.pop()
    problem = "is not imported" if current is None else f"is no {' or '.join(one.__name__ for one in bases)}"
    advice = f"Import it first, or pass custom_objects={{{key!r}: ...}}."
    raise NeedsCode(f"{key!r} needs the class {name}, which {problem}. {advice}")


def descendants(bases: tuple[type, ...] | list[type]) -> Iterator[type]:
    for base in bases:
        yield base
        yield from descendants(type.__subclasses__(base))
