"""Programs written against a release must keep working, so every public signature and flag is pinned.

After adding to the surface, rewrite the pin with `python -m tests.toolkit.test_public_surface`, and check that its diff
only adds.
"""

import inspect
from pathlib import Path

import typer

import recall_rl
from recall_rl.cli import COMMANDS, app_with

PIN = Path(__file__).with_name("public_surface.txt")


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [one.replace(annotation=one.empty) for one in parameters if one.name != "self"]
    return str(inspect.Signature(bare))


def describe(name, value):
    is_built_by_users = not (inspect.isclass(value) and issubclass(value, Exception)) and name != "Agent"
    yield name + (signature(value) if is_built_by_users else "")
    owners = [owner for owner in getattr(value, "__mro__", ()) if owner.__module__.startswith("recall_rl")]
    for member in sorted({member for owner in owners for member in vars(owner) if not member.startswith("_")}):
        found = getattr(value, member)
        yield f"{name}.{member}{signature(found) if callable(found) and inspect.isroutine(found) else ''}"


def surface():
    for name in recall_rl.__all__:
        yield from describe(name, getattr(recall_rl, name))
    for name, command in sorted(typer.main.get_command(app_with(COMMANDS)).commands.items()):
        yield from (f"recall {name} {' '.join(parameter.opts)}" for parameter in command.params)


def test_the_surface_is_as_pinned():
    assert list(surface()) == PIN.read_text(encoding="utf-8").splitlines()


if __name__ == "__main__":
    PIN.write_text("".join(f"{line}\n" for line in surface()), encoding="utf-8")
