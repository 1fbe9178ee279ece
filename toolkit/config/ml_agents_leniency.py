"""What ML-Agents reads without complaint is read the same way here, with a notice."""

import difflib
import math
from typing import Any, get_args

from recall_rl.config import ml_agents_schema as schema
from recall_rl.config.blocks import Block

_FLAG_WORDS = {"true", "false", "yes", "no", "on", "off", "0", "1"}


def as_ml_agents_reads(block: type[Block], data: Any, notices: list[str], where: str = "") -> Any:
    """`data`, ready for `block` to check. `where` is its dotted name and a dot."""
    if not isinstance(data, dict):
        return data
    read = {}
    for key, value in data.items():
        if key in block.model_fields:
            read[key] = _value(_kind(block.model_fields[key].annotation), value, notices, where + key)
        elif issubclass(block, schema.Lenient):
            notices.append(f"{where}{key} has no effect: ML-Agents does not know it either.{_hint(block, key)}")
        else:
            read[key] = value
    return read


def _value(kind: Any, value: Any, notices: list[str], name: str) -> Any:
    taken = value
    if isinstance(kind, type) and issubclass(kind, Block):
        return as_ml_agents_reads(kind, value, notices, f"{name}.")
    if kind is int and isinstance(value, float) and math.isfinite(value):
        taken = int(value)
    elif kind is bool and value is not None and str(value).lower() not in _FLAG_WORDS:
        taken = bool(value)
    if taken != value:
        notices.append(f"{name} is {value!r:.40}, which counts as {str(taken).lower()}, as in ML-Agents.")
    return taken


def _kind(annotation: Any) -> Any:
    """The first type inside a union or an annotated type."""
    return _kind(parts[0]) if (parts := get_args(annotation)) else annotation


def _hint(block: type[Block], key: str) -> str:
    if key == "use_recurrent":
        return " A `memory` block is what gives a network memory."
    return "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(key, block.model_fields, 1, 0.8))
