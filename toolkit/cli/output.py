"""Moved to `recall_rl.runs.console`."""

from recall_rl.runs.console.output import notice, one_line, say, write

__all__ = ["notice", "one_line", "say", "write"]
