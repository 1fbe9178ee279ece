"""The errors that checkpoints raise. This module does not import torch."""


class CheckpointError(ValueError):
    """A checkpoint cannot be read or written. The message names the file and the cause."""


class DamagedCheckpoint(CheckpointError):
    """The file's bytes are proven bad. No machine, release or setting would open it."""


class NewerCheckpoint(CheckpointError):
    """A later release wrote the file, in a format that this one does not know."""


class Refusal(Exception):
    """A cause, raised where the file's name is unknown. It reaches users as a `CheckpointError`."""

    def __init__(self, cause: str, error: type[CheckpointError] = CheckpointError) -> None:
        super().__init__(cause)
        self.error = error
