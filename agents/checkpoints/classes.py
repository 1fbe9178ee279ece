"""Classes by name. A name from a file finds only a class that is already imported and of the expected kind."""

import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import sb3_contrib  # noqa: F401  # its algorithms and policies are always at hand, as are SB3's
import stable_baselines3.common.sb2_compat.rmsprop_tf_like  # noqa: F401
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from recall_rl.agents.checkpoints.errors import Refusal
from recall_rl.agents.cores.core import Core

OWN, STOCK = "recall_rl", ("stable_baselines3", "sb3_contrib")
# What a class must derive from, by the name of the setting that holds it.
_BASES: dict[str, tuple[type, ...]] = {
    "algorithm": (BaseAlgorithm,),
    "policy": (BasePolicy,),
    "policy_class": (BasePolicy,),
    "features_extractor_class": (BaseFeaturesExtractor,),
    "activation_fn": (torch.nn.Module,),
    "optimizer_class": (torch.optim.Optimizer,),
    "core": (Core,),
    "replay_buffer_class": (BaseBuffer,),
    "rollout_buffer_class": (BaseBuffer,),
}
_OTHER_BASES = torch.nn.Module, torch.optim.Optimizer, BaseBuffer
_CONFIGURED = {"recall_rl.wrappers.rewards.provider": "RewardProvider", "recall_rl.agents.imitation.cloning": "Cloning"}


def package_of(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def name_of(cls: type) -> str:
    """Recall's classes and the stock algorithms go without their module, which is free to move."""
    if package_of(cls) == OWN or (package_of(cls) in STOCK and issubclass(cls, BaseAlgorithm)):
        return f"{package_of(cls)}:{cls.__name__}"
    return f"{cls.__module__}:{cls.__qualname__}"


def bases_for(key: str) -> tuple[type, ...]:
    return _BASES.get(key, _OTHER_BASES)


def configured_bases() -> tuple[type, ...]:
    """The kinds of object that are rebuilt from `get_config()`. One that is not imported has no subclasses yet."""
    return tuple(getattr(sys.modules[module], name) for module, name in _CONFIGURED.items() if module in sys.modules)


def find_class(name: str, key: str, trusted: bool = False, is_configured: bool = False) -> Any:
    module, _, qualname = name.partition(":")
    if module == OWN and qualname in sys.modules[OWN].__all__:
        getattr(sys.modules[OWN], qualname)  # public names load on first use
    elif trusted and module not in sys.modules:
        try:
            import_module(module)
        except ImportError as error:
            raise Refusal(f"{key!r} needs {name}, which cannot be imported ({error})") from None
    bases = configured_bases() if is_configured else bases_for(key)
    namesakes = [cls for cls in _descendants(bases) if cls.__qualname__ == qualname]
    current = vars(sys.modules[module]).get(qualname) if module in sys.modules else None
    if any(current is cls for cls in namesakes):
        return current
    if exact := [cls for cls in namesakes if cls.__module__ == module]:
        return exact[-1]  # defined inside a function; the latest
    # It has moved within its package, or out of the script that trained it.
    moved = {cls for cls in namesakes if module == "__main__" or package_of(cls) == module.partition(".")[0]}
    if len(moved) == 1:
        return moved.pop()
    kinds = " or ".join(_CONFIGURED.values() if is_configured else [base.__name__ for base in bases])
    problem = "is not imported" if current is None else f"is not a subclass of {kinds}"
    raise Refusal(
        f"{key!r} needs the class {name}, which {problem}. Import it first, or pass custom_objects={{{key!r}: ...}}."
    )


def _descendants(bases: tuple[type, ...] | list[type]) -> Iterator[type]:
    for base in bases:
        yield base
        yield from _descendants(type.__subclasses__(base))
