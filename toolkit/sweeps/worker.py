"""One run, as every kind of worker does it."""

import contextlib
import warnings
from collections.abc import Callable
from typing import NamedTuple

from recall_rl.config.layers import Config
from recall_rl.runs.errors import describe_error
from recall_rl.runs.folder import RunFolder
from recall_rl.runs.reports import Reporter


class Outcome(NamedTuple):
    """The rest is in the run's folder."""

    error: str | None
    notices: list[str]


def run_job(
    folder: RunFolder, config: Config, should_stop: Callable[[], bool], moved: dict[str, str] | None = None
) -> Outcome:
    """Carries on from whatever is in the folder. `moved` says where the files that the config names are now."""
    with warnings.catch_warnings(record=True) as caught:
        error = None
        try:
            from recall_rl.runs.training import train

            resume = folder.config.is_file()
            train(folder, config, Reporter(), lambda: contextlib.nullcontext(should_stop), resume=resume, moved=moved)
        except (Exception, SystemExit) as failure:
            error = describe_error(failure)
    return Outcome(error, list(dict.fromkeys(str(warning.message) for warning in caught)))
