"""Moved to `recall_rl.runs.console`."""

from recall_rl.runs.console.signals import StopSignals

__all__ = ["StopSignals"]
