"""The errors that checkpoints raise. This module does not import torch."""


class CheckpointError(ValueError):
    """A checkpoint cannot be read or written. It is raised with the cause, and gets the file's name on its way out."""


class DamagedCheckpoint(CheckpointError):
    """The file's bytes are proven bad. No machine, release or setting would open it."""


class NewerCheckpoint(CheckpointError):
    """A later release wrote the file, in a format that this one does not know."""


class NeedsCode(CheckpointError):
    """The file holds or names a function or a class, which the caller has neither supplied nor trusted."""
