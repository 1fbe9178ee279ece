"""What the parts of a run in progress share, and its claim on its folder."""

import warnings
from dataclasses import dataclass
from typing import Any

from recall_rl.config.layers import Config
from recall_rl.runs.envs.given import is_ready
from recall_rl.runs.envs.traits import common_traits
from recall_rl.runs.files.folder import RunFolder, write_text
from recall_rl.runs.reports import Reporter
from recall_rl.runs.request import RunRequest
from recall_rl.runs.watchdog import Watchdog


class Stopped(Exception):
    """Leaves `learn` between two rollouts, or a play, when the run is asked to stop."""


@dataclass
class Run:
    folder: RunFolder
    request: RunRequest
    reporter: Reporter
    watchdog: Watchdog
    model: Any
    config: Config  # every setting
    requested: Config  # what the user has set, in this and in earlier sessions
    has_folder: bool = False  # until then nothing is written, and a run that is to be replaced stays whole

    def claim_folder(self) -> None:
        """Also before each write, as the folder may have been renamed or deleted since the last."""
        if self.folder.follow() and self.has_folder:
            return
        if not self.has_folder and not self.request.resume:
            if exports := self.folder.files() and self.folder.put_exports_away():
                warnings.warn(f"The exports of the run that this one replaces are now in {exports}.", stacklevel=1)
            self.folder.clear()
        self.folder.write_config(self.config)
        self.has_folder = True
        self.folder.write_summary("running", self.model.num_timesteps, self.requested)
        if game_log := getattr(self.model.env.unwrapped, "game_log", None):
            game_log.keep_in(self.folder.game_log)
        if self.request.launchers:
            write_text(self.folder.launchers, "\n".join(self.request.launchers))

    def set_status(self, status: str, score: dict[str, Any] | None = None) -> None:
        self.claim_folder()
        if "built_env" in self.config and is_ready(self.request.env):  # what its steps change tells nothing about it
            self.config["built_env"] = common_traits(self.config["built_env"], self.request.env)
            self.folder.write_config(self.config)
        self.folder.write_summary(status, self.model.num_timesteps, self.requested, score)
