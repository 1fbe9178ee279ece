"""A config's `wrappers`: a list, innermost first, of "module:Class" or {"module:Class": arguments}."""

import ast
import re
import shlex
import warnings
from pathlib import Path
from typing import Any

Wrapper = str | dict[str, dict[str, Any]]
# Those that a file may name. Some of Gymnasium's that record would write where the file says.
KNOWN_WRAPPERS = re.compile(
    r"(gymnasium\.wrappers|minigrid\.wrappers|popgym\.wrappers|stable_baselines3\.common\.atari_wrappers)"
    r":(?!RecordVideo)[A-Z]\w*|recall_rl:PreviousReward"
)
_TEXT = re.compile(r"(\w[\w.]*)[:.](\w+)(?:\s*\((.*)\)|[\s,:]+(.*))?", re.DOTALL)
_WORDS = {"true": True, "false": False, "null": None, "none": None}


def read_wrappers(value: Any) -> list[Wrapper]:
    return [_read(one) for one in (value if isinstance(value, list) else [value])]


def split_wrapper(wrapper: Wrapper) -> tuple[str, dict[str, Any]]:
    return (wrapper, {}) if isinstance(wrapper, str) else next(iter(wrapper.items()))


def names_of(wrappers: list[Wrapper]) -> list[str]:
    return [split_wrapper(wrapper)[0] for wrapper in wrappers]


def chosen_wrappers(stored: list[Wrapper], typed: list[Wrapper] | None, file: Path) -> list[Wrapper]:
    """A file's, once the user has named those that would run code. Other names, or arguments, replace the file's."""
    names = names_of(stored)
    if typed is not None and not (typed and all(wrapper in names for wrapper in typed)):
        if dropped := [name for name in names if name not in names_of(typed)] if typed else []:
            warnings.warn(f"Your wrappers replace those of {file}, which had {', '.join(dropped):.500}.", stacklevel=1)
        return typed
    needed = [name for name in names if not KNOWN_WRAPPERS.fullmatch(name)]
    if missing := [name for name in needed if name not in (typed or ())]:
        flags = " ".join(f"--wrapper {shlex.quote(name)}" for name in needed)
        raise ValueError(
            f"{file} names the wrapper {missing[0]!r:.200}, which would import a module, and a config never runs code. "
            f"If you trust it, name it yourself: {flags:.500}"
        )
    return stored


def _read(value: Any) -> Wrapper:
    text, given = next(iter(value.items())) if isinstance(value, dict) and len(value) == 1 else (value, None)
    match = _TEXT.fullmatch(text.strip()) if isinstance(text, str) else None
    if match is None or not isinstance(given, dict | None):
        raise ValueError(f"should be module:Class, with any arguments as module:Class(key=value), not {value!r:.80}")
    name, arguments = f"{match[1]}:{match[2]}", _arguments(match[3] or match[4] or "") | (given or {})
    return {name: arguments} if arguments else name


def _arguments(text: str) -> dict[str, Any]:
    """As in a Python call with only keywords and literals. A word needs no quotes."""
    try:
        call = ast.parse(f"f({text})", mode="eval").body
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and not call.args:
            arguments = {one.arg: _literal(one.value) for one in call.keywords if one.arg}
            if len(arguments) == len(call.keywords):
                return arguments
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        pass
    raise ValueError(f"should have plain values by name, as in (size=4, mode='near'), not ({text:.80})")


def _literal(node: ast.expr) -> Any:
    if isinstance(node, ast.Name):
        return _WORDS.get(node.id.lower(), node.id)
    if isinstance(node, ast.Tuple | ast.List):
        return [_literal(item) for item in node.elts]
    if isinstance(value := ast.literal_eval(node), str | int | float | None):
        return value
    raise ValueError(value)
