"""What a run is asked to do, and what its parts share once it is under way."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from recall_rl.config.layers import Config, layered, paths_of
from recall_rl.config.trees import merged, nested
from recall_rl.runs.console.progress import Reporter
from recall_rl.runs.files.folder import RunFolder, find_model
from recall_rl.runs.watchdog import Watchdog


class OtherWorkers:
    """A run's other workers, as the one that keeps its folder sees them. This base class stands for none."""

    def brief(self, model: Any, config: Config, checkpoint: Path | None) -> None:
        """Have them build the same model, which came from `checkpoint` if the run is resumed."""

    def begin(self, total: int) -> None:
        """The folder is this run's, and learning starts."""

    def meet(self) -> None:
        """Between rollouts, and after the last: wait for all, and take in their episodes."""

    def pooled(self, row: dict[str, Any]) -> dict[str, Any]:
        """In a meeting, the columns of the log that change when theirs are counted too."""
        return {}

    def states(self) -> dict[str, Any]:
        """In a meeting, what a checkpoint must hold for them to resume exactly."""
        return {}

    def go_on(self) -> None:
        """End the meeting."""

    def check(self) -> None:
        """Raises if one of them is lost."""

    def dismiss(self, is_finished: bool) -> None:
        """Learning is over."""


@dataclass
class RunRequest:
    requested: Config  # what the user set, before the preset fills in the rest
    resume: bool = False
    force: bool = False
    moved: dict[str, str] = field(default_factory=dict)  # where the files that it names are on this machine
    # Only Python can give the rest.
    env: Any = None  # a class, a function or a ready env, in place of the one that the config names
    algo: type | None = None  # in place of the class that the config names
    eval_env: Any = None
    objects: dict[str, Any] = field(default_factory=dict)  # arguments of `make` that a config cannot hold
    callback: Any = None
    baseline: Callable[..., object] | None = None  # a rule to beat
    keeps_envs: bool = False  # whether the model's envs stay open once it has finished
    # `recall_rl.workers` adds these.
    others: OtherWorkers = field(default_factory=OtherWorkers)
    launchers: list[str] = field(default_factory=list)  # the torchruns whose restarts are to resume it


class Run(NamedTuple):
    folder: RunFolder
    request: RunRequest
    reporter: Reporter
    watchdog: Watchdog
    model: Any  # one of Recall's or of SB3's
    config: Config  # every setting


def requested_config(*layers: Config) -> Config:
    """With absolute paths, so that the run can be resumed from any folder."""
    config = layered(*layers)
    for key, text in paths_of(config).items():
        path = Path(text).expanduser()
        if key == "init_from" and not path.is_file() and (path.is_dir() or Path(f"{path}.zip").is_file()):
            path = find_model(path)
        config = merged(config, nested(key, path.resolve().as_posix()))
    return config
