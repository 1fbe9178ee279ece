"""YAML as plain data: mappings, lists, tuples, text, numbers (NumPy's too), flags and null."""

import io
import itertools
import re
import warnings
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from ruamel.yaml import YAML, MappingNode, Node, SafeRepresenter, ScalarNode, Tag, VersionedResolver, YAMLError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError

from recall_rl.config.ml_agents.layouts import is_trainer_file

MOST_BYTES = 2**20
MOST_VALUES = 100_000  # with aliases expanded
MOST_DEPTH = 32

_TAG = "tag:yaml.org,2002:"
_NUMPY = {np.dtype(code).name: np.dtype(code).type for code in "?bhiqlBHIQLefd"}
_NUMBER = re.compile(r"[-+]?((\d[\d_]*\.?[\d_]*|\.\d[\d_]*)(e[-+]?\d{1,3})?|\.inf)|\.nan", re.IGNORECASE | re.ASCII)
_FLAG = re.compile("yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF")
# Tabs where they do not indent, and the no-break spaces of text that was copied from a web page.
_BLANKS = re.compile(r"(?m)(?<=[:-])[ \t\xa0]+|(?<![ \t])[ \t]+(?=#|$)|^[ \xa0]+")
_QUOTED_PATH = re.compile(r'((?:_path|demos|init_from|_dir)"?[ \t]*:[ \t]*")([^"\n]*)"')
_MEANT_ESCAPE = re.compile(r"\\(?:[\\/]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4})")


def read_yaml(path: Path) -> Any:
    from bs4.dammit import UnicodeDammit  # it tries encodings in order, where a detector would misread short UTF-8

    if not path.is_file():
        raise FileNotFoundError(f"There is no config file at {path}")
    try:
        if path.stat().st_size > MOST_BYTES:
            raise ValueError(f"it is larger than {MOST_BYTES:,} bytes")
        text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252"]).unicode_markup or ""
        text = _BLANKS.sub(lambda blank: re.sub("[\t\xa0]", " ", blank[0]), re.sub(r"\r\n?", "\n", text))
        return parse_yaml(_QUOTED_PATH.sub(_with_literal_backslashes, text), str(path))
    except ValueError as error:
        raise ValueError(f"Cannot read {path}: {error}") from None


def parse_yaml(text: str, source: str = "YAML") -> Any:
    """A key with two values is refused, except in a trainer file: ML-Agents takes the last."""
    yaml = _yaml()
    try:
        documents = [document for document in yaml.load_all(text) if document is not None]
    except MarkedYAMLError as error:
        problem = "it has a tab where YAML needs spaces" if r"'\t'" in error.problem else error.problem
        raise ValueError(f"line {error.problem_mark.line + 1}: {problem}") from None
    except YAMLError:
        raise ValueError("it holds characters that are not text") from None
    if len(documents) > 1:
        raise ValueError("it holds several YAML documents")
    document = documents[0] if documents else None
    for line, key, first, second in yaml.constructor.repeats:
        if isinstance(document, dict) and is_trainer_file(document):
            warnings.warn(f"{source}: line {line} sets {key!r} a second time. The last one counts.", stacklevel=1)
        elif first != second:
            raise ValueError(f"line {line} sets {key!r} a second time, to another value")
    return document


def to_yaml(data: object) -> str:
    _yaml().dump(data, text := io.StringIO())
    return text.getvalue()


def is_plain(value: object) -> bool:
    """Whether YAML gives it back as it was."""
    if type(value) is dict:
        return all(type(key) is str and is_plain(part) for key, part in value.items())
    if type(value) is list or type(value) is tuple:
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int, float, str, *_NUMPY.values())


def _yaml() -> Any:
    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver, yaml.Constructor, yaml.Representer = _Resolver, _Constructor, _Representer
    yaml.max_depth, yaml.width, yaml.default_flow_style = MOST_DEPTH + 1, 1000, False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    return yaml


class _Resolver(VersionedResolver):
    """YAML 1.2, with the yes and no of ML-Agents' files. Numbers are decimal, and a date is text."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is ScalarNode and implicit[0] and (_NUMBER.fullmatch(value) or _FLAG.fullmatch(value)):
            return Tag(suffix=_TAG + ("bool" if value.isalpha() else "float" if "." in value else "int"))
        tag = super().resolve(kind, value, implicit)
        is_kept = str(tag).removeprefix(_TAG) in ("bool", "null", "merge", "seq", "map")
        return tag if is_kept else Tag(suffix=f"{_TAG}str")


class _Constructor(SafeConstructor):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.repeats: list[tuple[int, str, object, object]] = []  # the line, the key and both values

    def construct_document(self, node: Node) -> Any:
        if next(itertools.islice(_walk(node), MOST_VALUES, None), None):
            raise ValueError(f"it expands to more than {MOST_VALUES:,} values")
        return super().construct_document(node)

    def check_mapping_key(self, node: Node, key_node: Node, mapping: Any, key: Any, value: Any) -> bool:
        if key in mapping:
            self.repeats.append((key_node.start_mark.line + 1, key, mapping[key], value))
        return True

    def tagged(self, node: Node) -> Any:
        kind, text = str(node.tag).removeprefix(_TAG), node.value if isinstance(node, ScalarNode) else ""
        if kind == "python/tuple":
            return tuple(self.construct_sequence(node, deep=True))
        is_flag = kind in ("bool", "!numpy.bool") and text.lower() in self.bool_values
        convert = _NUMPY.get(kind.removeprefix("!numpy.")) if kind.startswith("!") else None
        if not (is_flag or (_NUMBER.fullmatch(text) and (convert or kind in ("int", "float")))):
            raise ValueError(f"line {node.start_mark.line + 1} has the tag {kind!r:.80}; only plain values are read")
        value = self.bool_values[text.lower()] if is_flag else _number(text)
        return value if convert is None else np.array(value).astype(convert)[()]

    yaml_constructors: ClassVar[Any] = {None: tagged} | {  # type: ignore[misc]
        _TAG + kind: SafeConstructor.yaml_constructors[_TAG + kind] for kind in ("map", "seq", "str", "null")
    }


class _Representer(SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_data(self, data: Any) -> Node:
        if isinstance(data, np.generic):
            return self.represent_scalar(f"!numpy.{data.dtype.name}", self.represent_data(data.item()).value)
        if isinstance(data, list | tuple):
            return self.represent_sequence(_TAG + ("seq" if isinstance(data, list) else "python/tuple"), data, True)
        if isinstance(data, float) and np.isfinite(data):  # 1e+16 would come back as an integer
            return self.represent_scalar(f"{_TAG}float", np.format_float_positional(data, trim="0"))
        return super().represent_data(data)


def _walk(node: Node, depth: int = 0) -> Iterator[Node]:
    """Every value, with aliases expanded. On the way it marks each key as text."""
    if depth > MOST_DEPTH:
        raise ValueError(f"it expands to more than {MOST_DEPTH} levels")
    yield node
    for child in () if isinstance(node, ScalarNode) else node.value:
        if isinstance(node, MappingNode):
            key, child = child
            if not isinstance(key, ScalarNode):
                raise ValueError(f"line {key.start_mark.line + 1} has a key that is not a name")
            key.tag = key.tag if key.value == "<<" else f"{_TAG}str"
        yield from _walk(child, depth + 1)


def _number(text: str) -> int | float:
    """Whole numbers are integers, 5.0e5 included, unless they are written as 5.0 is."""
    text = text.replace("_", "").lower()
    number = Decimal(text.replace(".inf", "inf").replace(".nan", "nan"))
    is_integer = ("e" in text and abs(number) < 2**63) or text.lstrip("+-").isdigit()
    return int(number) if is_integer and number == number.to_integral_value() else float(number)


def _with_literal_backslashes(match: re.Match[str]) -> str:
    r"""In "demos\new.demo", nobody means a line break."""
    if "\\" not in _MEANT_ESCAPE.sub("", match[2]):
        return match[0]
    return match[1] + match[2].replace("\\", "\\\\") + '"'
