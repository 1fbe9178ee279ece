"""The error that checkpoints raise. This module does not import torch."""


class CheckpointError(ValueError):
    """A checkpoint cannot be read or written. The message names the file and the cause."""


class Refusal(Exception):
    """A cause, raised where the file's name is unknown. It reaches users as a `CheckpointError`."""
