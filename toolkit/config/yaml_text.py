"""YAML as people write it, read as plain data: mappings, lists, text, numbers, flags and null."""

import codecs
import re
import warnings
from decimal import Decimal
from pathlib import Path
from typing import Any

import yaml

from recall_rl.config.ml_agents import is_trainer_file

MOST_BYTES = 2**20
MOST_VALUES = 100_000  # with aliases expanded
MOST_DEPTH = 32

_TAG = "tag:yaml.org,2002:"
_NUMBER = re.compile(r"[-+]?(?:[0-9][0-9_]*\.?[0-9_]*|\.[0-9][0-9_]*)(?:[eE][-+]?[0-9]{1,3})?$")
_NOT_FINITE = re.compile(r"(?:[-+]?\.inf|\.nan)$", re.IGNORECASE)
_QUOTED_PATH = re.compile(r'((?:_path|demos|init_from|_dir)"?[ \t]*:[ \t]*")([^"\n]*)"')
_MEANT_ESCAPE = re.compile(r"\\(?:[\\/]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4})")


class _Loader(yaml.SafeLoader):
    """Numbers are decimal, as in YAML 1.2: PyYAML alone reads 5e5 as text, 010 as eight and 1:30 as ninety."""

    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > MOST_DEPTH:
            raise ValueError(f"it is nested more than {MOST_DEPTH} deep")
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def scan_to_next_token(self) -> None:
        """A tab is blank space wherever it does not indent."""
        super().scan_to_next_token()
        while self.peek() == "\t":
            before = self.buffer[self.buffer.rfind("\n", 0, self.pointer) + 1 : self.pointer]
            while self.peek() in " \t":
                self.forward()
            if not before.strip() and not self.flow_level and self.peek() not in "#\n\0":
                raise ValueError(f"line {self.line + 1} is indented with a tab, and YAML needs spaces")
            super().scan_to_next_token()


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        return self.represent_sequence(f"{_TAG}seq", data, flow_style=True)


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.removeprefix(_TAG) in ("bool", "null", "merge")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _pattern in _NUMBER, _NOT_FINITE:
    _Loader.add_implicit_resolver(f"{_TAG}float", _pattern, list("+-.0123456789"))
    # So that text which we would read as a number is written in quotes.
    _Dumper.add_implicit_resolver(f"{_TAG}float", _pattern, list("+-.0123456789"))
_Dumper.add_representer(list, _Dumper.represent_list)


def read_yaml(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"There is no config file at {path}")
    with open(path, "rb") as file:
        data = file.read(MOST_BYTES + 1)
    try:
        if len(data) > MOST_BYTES:
            raise ValueError(f"it is larger than {MOST_BYTES:,} bytes")
        return parse_yaml(_QUOTED_PATH.sub(_with_literal_backslashes, _decoded(data)), str(path))
    except ValueError as error:
        raise ValueError(f"Cannot read {path}: {error}") from None


def parse_yaml(text: str, source: str = "YAML") -> Any:
    """A key with two values is refused, except in a trainer file: ML-Agents takes the last."""
    try:
        nodes = list(yaml.compose_all(text, _Loader))
    except yaml.MarkedYAMLError as error:
        where = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise ValueError(f"{where}{error.problem}{f' ({error.context})' if error.context else ''}") from None
    except yaml.YAMLError:
        raise ValueError("it holds characters that are not text") from None
    reader = _Reader()
    documents = [document for node in nodes if (document := reader.value(node)) is not None]
    if len(documents) > 1:
        raise ValueError("it holds several YAML documents")
    document = documents[0] if documents else None
    for (line, key), differs in reader.repeats.items():
        if isinstance(document, dict) and is_trainer_file(document):
            warnings.warn(f"{source}: line {line} sets {key!r} a second time. The last one counts.", stacklevel=1)
        elif differs:
            raise ValueError(f"line {line} sets {key!r} a second time, to another value")
    return document


def to_yaml(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)


class _Reader:
    """Builds values from nodes by itself, so that no tag can construct an object."""

    def __init__(self) -> None:
        self.count = 0
        self.repeats: dict[tuple[int, str], bool] = {}  # by line and key, whether the value is another

    def value(self, node: yaml.Node, depth: int = 0) -> Any:
        self.count += 1
        if self.count > MOST_VALUES or depth > MOST_DEPTH:
            raise ValueError(f"it expands to more than {MOST_VALUES:,} values or {MOST_DEPTH} levels")
        kind, line = node.tag.removeprefix(_TAG), node.start_mark.line + 1
        if kind == "map" and isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth)
        if kind == "seq" and isinstance(node, yaml.SequenceNode):
            return [self.value(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.ScalarNode):
            if kind in ("str", "null"):
                return node.value if kind == "str" else None
            if kind == "bool" and node.value.lower() in _Loader.bool_values:
                return _Loader.bool_values[node.value.lower()]
            if kind in ("int", "float") and (_NUMBER.match(node.value) or _NOT_FINITE.match(node.value)):
                return _number(node.value)
        raise ValueError(f"line {line} has the tag {node.tag!r:.80}, and a config holds only plain values")

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, item in node.value:
            value, line = self.value(item, depth + 1), key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise ValueError(f"line {line} has a key that is not a name")
            if key.tag == f"{_TAG}merge":
                for source in value if isinstance(value, list) else [value]:
                    if not isinstance(source, dict):
                        raise ValueError(f"line {line} merges something that is not a mapping")
                    inherited = source | inherited
            else:
                if key.value in own:
                    self.repeats[line, key.value] = own[key.value] != value
                own[key.value] = value
        return inherited | own


def _number(text: str) -> int | float:
    """Whole numbers are integers, 5.0e5 included, unless they are written as 5.0 is."""
    text = text.replace("_", "").lower()
    if _NOT_FINITE.match(text):
        return float(text.replace(".", ""))
    number = Decimal(text)
    is_integer = ("e" in text or "." not in text) and number == number.to_integral_value() and abs(number) < 2**63
    return int(number) if is_integer else float(number)


def _decoded(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252", errors="replace")
    text = re.sub(r"\r\n?", "\n", text)
    # Text copied from a web page has no-break spaces.
    return re.sub(r"(?m)(?:^|(?<=:))[ \xa0]+", lambda blank: " " * len(blank[0]), text)


def _with_literal_backslashes(match: re.Match[str]) -> str:
    r"""In "demos\new.demo", nobody means a line break."""
    if "\\" not in _MEANT_ESCAPE.sub("", match[2]):
        return match[0]
    return match[1] + match[2].replace("\\", "\\\\") + '"'
