"""The `recall` command. Only the subcommand that is asked for is imported, so that help comes at once."""

import functools
import os
import pkgutil
import sys
import warnings
from collections.abc import Collection, Sequence
from importlib import metadata
from typing import Annotated

import typer

from recall_rl.cli.options import flag
from recall_rl.runs.console.output import complain, describe_error, notice, say

FAILED, MISUSED, INTERRUPTED = 1, 2, 130
COMMANDS = {
    "train": ("training:train", "Train an agent, with checkpoints, logs and a learning curve."),
    "pretrain": ("training:pretrain", "Clone the logs that --demos names into a new agent."),
    "eval": ("playing:evaluate", "Score an agent on fresh episodes, or watch it."),
    "diagnose": ("playing:diagnose", "Say why an agent is not learning, and whether it uses its memory."),
    "record": ("playing:record", "Record an agent's episodes as demonstrations."),
    "export": ("files:export", "Write an agent as ONNX, as one source file, or for Unity, Godot or TensorFlow."),
    "inspect": ("files:inspect", "Say what a checkpoint or demonstration file holds."),
    "plot": ("files:plot", "Draw learning curves, with intervals across seeds."),
    "config": ("files:show_config", "Check a config, or translate one from ML-Agents, and print it."),
    "sweep": ("sweeping:sweep", "Train each setting with each seed, locally or on Ray."),
}


def recall(context: typer.Context, version: Annotated[bool, flag("--version", "Print the version.")] = False) -> None:
    """Train agents that have to remember. Start with: recall train Memory1D-v0"""
    if version:
        say(f"recall {metadata.version('recall-rl')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


def app_with(names: Collection[str]) -> typer.Typer:
    """The other subcommands are only listed. The help is plain, since loading Rich's would nearly double its time."""
    settings = {"help_option_names": ["--help", "-h"], "max_content_width": 120}
    app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings=settings)
    app.callback(invoke_without_command=True)(recall)
    for name, (place, text) in COMMANDS.items():
        app.command(name, help=text)(pkgutil.resolve_name(f"{__name__}.{place}") if name in names else lambda: None)
    return app


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    if "--html" in words and not words[words.index("--html") :][:2][-1].lower().endswith((".html", ".htm")):
        words[words.index("--html")] = "--html="  # it may come without a file, which Typer has no way to say
    with warnings.catch_warnings():
        say_once = functools.cache(notice)  # a run builds its env several times
        warnings.showwarning = lambda message, *_, **__: say_once(str(message))
        try:
            # Not the app itself, which would take an env's EOFError or broken pipe for the terminal's, and say nothing.
            command = typer.main.get_command(app_with(words))
            with command.make_context("recall", words) as context:
                return command.invoke(context) or 0
        except typer.Exit as done:
            return done.exit_code
        except typer.TyperException as error:
            complain(getattr(error, "format_message", error.__str__)())
            return MISUSED
        except KeyboardInterrupt as stop:
            return next((status for status in stop.args if isinstance(status, int)), INTERRUPTED)
        except (Exception, SystemExit) as error:
            if os.environ.get("RECALL_DEBUG"):
                raise
            complain(describe_error(error))
            return FAILED
