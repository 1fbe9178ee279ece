"""Layers that no constructor will build again, such as loss terms and those that a user has added to a network.

A layer is stored as its class's name and its attributes, so loading needs neither a pickle nor its arguments.
"""

from typing import Any, NamedTuple

from torch import nn

from recall_rl.agents.checkpoints.errors import CheckpointError
from recall_rl.agents.checkpoints.records import RECORDS, Record
from recall_rl.agents.checkpoints.trees import Code, is_storable, leaves

_BLANK = vars(nn.Module())


class Layer(NamedTuple):
    kind: type[nn.Module]
    attributes: dict[str, Any]


def described(layer: nn.Module) -> Layer | Code:
    """For a tree that allows gaps, which reads it back as a module. One that holds a function needs code."""
    own = {name: one for name, one in layer.__getstate__().items() if name not in _BLANK or one != _BLANK[name]}
    own["_modules"] = {name: None if one is None else described(one) for name, one in layer._modules.items()}
    return Layer(type(layer), own) if _is_data(type(layer), own) and is_storable(own) else Code(layer)


def _is_data(kind: type[nn.Module], attributes: dict[str, Any]) -> bool:
    """Whether setting them runs only torch's own code, and leaves nothing to be called as a hook or a method."""
    values = [[value, getattr(kind, name, None)] for name, value in attributes.items() if name != "_modules"]
    return kind.__setstate__.__module__.startswith("torch.nn.modules.") and not any(map(callable, leaves(values)))


def _rebuilt(kind: type[nn.Module], attributes: dict[str, Any]) -> nn.Module:
    if not issubclass(kind, nn.Module) or not _is_data(kind, attributes):
        raise CheckpointError(f"its layer {kind.__name__} holds more than data")
    nn.Module.__init__(layer := object.__new__(kind))
    layer.__setstate__(vars(layer) | attributes)
    return layer


RECORDS["Layer"] = Record(Layer, Layer._fields, _rebuilt)
