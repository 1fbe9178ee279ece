"""The `recall` command. Each subcommand imports what it needs only when it runs, so that help comes at once."""

import functools
import os
import sys
import warnings
from collections.abc import Sequence

import typer

from recall_rl.cli.app import app
from recall_rl.runs.console.output import complain, describe_error, notice

FAILED, MISUSED, INTERRUPTED = 1, 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    with warnings.catch_warnings():
        say_once = functools.cache(notice)  # a run builds its env several times
        warnings.showwarning = lambda message, *_, **__: say_once(str(message))
        try:
            # Not `app()`, which would take an env's EOFError or broken pipe for the terminal's, and say nothing.
            command = typer.main.get_command(app)
            with command.make_context("recall", list(sys.argv[1:] if arguments is None else arguments)) as context:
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
