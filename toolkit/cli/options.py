"""The options that several subcommands share."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, Option


def option(text: str, metavar: str, *names: str, least: int | None = None) -> Any:
    return Option(*names, help=text, metavar=metavar, min=least)


def flag(name: str, text: str) -> Any:
    return Option(name, help=text, show_default=False)


def argument(text: str, metavar: str) -> Any:
    return Argument(help=text, metavar=metavar, show_default=False)


Texts = list[str] | None
EnvArgs = Annotated[Texts, option("An argument of the env. Repeatable.", "KEY=VALUE", "--env-arg")]
Wrappers = Annotated[
    Texts, option("Wrap each env, as module:Class or 'module:Class(key=value)'. Repeatable.", "WRAPPER", "--wrapper")
]
Behavior = Annotated[str | None, option("Which behaviour of an ML-Agents file or a Unity game to use.", "NAME")]
Json = Annotated[bool, flag("--json", "Print JSON.")]
Force = Annotated[bool, flag("--force", "Replace what is at --out.")]


def with_shared_options(command: Callable[..., int | None]) -> Callable[..., int | None]:
    """The command's first parameter is a dataclass, and Typer sees each of its fields as an option."""
    first, *own = inspect.signature(command).parameters.values()
    shared = inspect.signature(first.annotation).parameters

    def run(**given: object) -> int | None:
        return command(first.annotation(**{name: given.pop(name) for name in shared}), **given)

    parameters = [one.replace(kind=one.KEYWORD_ONLY) for one in (*shared.values(), *own)]
    vars(run)["__signature__"] = inspect.Signature(parameters)
    return run
