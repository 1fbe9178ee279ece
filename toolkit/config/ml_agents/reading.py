"""What ML-Agents reads without complaint is read the same way here, with a notice."""

import math
from collections import defaultdict
from difflib import get_close_matches
from typing import Any, TypeVar, get_args

from recall_rl.config.blocks import Block
from recall_rl.config.ml_agents.schema import Lenient

Part = TypeVar("Part", bound=Block)
_FLAG_WORDS = {"true", "false", "yes", "no", "on", "off", "0", "1"}


class Reader:
    """Collects the notices of one file."""

    def __init__(self) -> None:
        self.unused: dict[str, str] = {}  # the dotted name of each setting that has no effect, and the reason
        self.remarks: list[str] = []

    def read(self, block: type[Part], data: object, where: str = "") -> Part:
        return block.read(self._taken(block, data, where), where)

    def notices(self) -> list[str]:
        by_reason = defaultdict(list)
        for name, reason in self.unused.items():
            by_reason[reason].append(name)
        return self.remarks + [
            f"{', '.join(names)} {'has' if len(names) == 1 else 'have'} no effect: {reason}."
            for reason, names in by_reason.items()
        ]

    def _taken(self, kind: Any, value: object, name: str) -> object:
        if parts := get_args(kind):  # of a union or an annotated type, the first counts
            return self._taken(parts[0], value, name)
        if isinstance(kind, type) and issubclass(kind, Block) and isinstance(value, dict):
            return self._used(kind, value, name and f"{name}.")
        taken = value
        if kind is int and isinstance(value, float) and math.isfinite(value):
            taken = int(value)
        elif kind is bool and value is not None and str(value).lower() not in _FLAG_WORDS:
            taken = bool(value)
        if taken is not value and taken != value:
            self.remarks.append(f"{name} is {value!r:.40}, which counts as {str(taken).lower()}, as in ML-Agents.")
        return taken

    def _used(self, block: type[Block], data: dict[str, object], prefix: str) -> dict[str, object]:
        used, fields = {}, block.model_fields
        for key, value in data.items():
            field = fields.get(key)
            if field is None and issubclass(block, Lenient):
                hint = "".join(f" (did you mean {one!r}?)" for one in get_close_matches(key, fields, 1, 0.8))
                self.unused[prefix + key] = f"unknown to ML-Agents too{hint}"
            elif field and field.description and value is not None:
                self.unused[prefix + key] = field.description
            else:
                used[key] = self._taken(field and field.annotation, value, prefix + key)
        return used
