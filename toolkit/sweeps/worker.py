"""One run, as every kind of worker does it."""

import os
import warnings
from collections.abc import Callable
from typing import NamedTuple

from recall_rl.config.layers import Config
from recall_rl.runs.console.output import describe_error
from recall_rl.runs.console.progress import Reporter
from recall_rl.runs.files.folder import RunFolder
from recall_rl.runs.request import RunRequest
from recall_rl.workers.training import train


class JobResult(NamedTuple):
    """The rest is in the run's folder."""

    error: str | None
    notices: list[str]


def run_job(
    folder: RunFolder, config: Config, should_stop: Callable[[], bool], moved: dict[str, str] | None = None
) -> JobResult:
    """Carries on from whatever is in the folder. `moved` says where the files that the config names are now."""
    with warnings.catch_warnings(record=True) as caught:
        error = None
        try:
            request = RunRequest(config, resume=folder.config.is_file(), moved=moved or {})
            train(folder, request, Reporter(), should_stop, lambda: os._exit(1))
        except KeyboardInterrupt:
            if not should_stop():
                raise
            error = "It was stopped before it began"
        except (Exception, SystemExit) as failure:
            error = describe_error(failure)
    return JobResult(error, list(dict.fromkeys(str(warning.message) for warning in caught)))
