"""The callback behind `recall train`: it logs, saves, reports and stops."""

import time
from collections.abc import Callable
from pathlib import Path

from recall_rl.agents.checkpoints.callback import CheckpointCallback
from recall_rl.config.layers import Config
from recall_rl.runs.folder import CHECKPOINT_PREFIX, RunFolder
from recall_rl.runs.progress import HIGH_RETURN, LOW_RETURN
from recall_rl.runs.reports import Reporter, recent_returns

LOG_ROWS, FEWEST_LOG_ROWS = 200, 20
SECONDS_BETWEEN_LOOKS = 0.1
# How long a run that is asked to stop goes on for the end of its rollout, from which it would resume exactly.
GRACE_SECONDS = 5.0


class Stopped(Exception):
    """Leaves `learn` between two rollouts, where a callback has no other way out."""


class Supervisor(CheckpointCallback):
    _needs_locals = False

    def __init__(self, folder: RunFolder, config: Config, reporter: Reporter, should_stop: Callable[[], bool]) -> None:
        keep, has_replay = config.get("keep_checkpoints", 5) or None, config.get("save_replay_buffer", False)
        super().__init__(1, folder.checkpoints, CHECKPOINT_PREFIX, has_replay, keep_checkpoints=keep)
        self._config, self._reporter, self._should_stop = config, reporter, should_stop
        steps = config["steps"]
        self._save_every = config.get("checkpoint_every", max(1000, steps // 10))
        self._log_every = max(1, min(config.get("log_every", steps // LOG_ROWS), steps // FEWEST_LOG_ROWS))
        self._next_look, self._deadline = 0.0, float("inf")
        self._logged_at = 0
        self._latest: tuple[int, Path] | None = None
        self.has_begun = self.is_cut_short = False

    def save_now(self) -> Path:
        """A checkpoint of this step. One that is there already was saved between rollouts, and is the better one."""
        if self._latest is None or self._latest[0] != self.model.num_timesteps:
            self._log()
            self._save()
        assert self._latest is not None
        return self._latest[1]

    def _on_training_start(self) -> None:
        self.has_begun, self._logged_at = True, self.model.num_timesteps

    def _on_rollout_start(self) -> None:
        if self.model.num_timesteps // self._log_every > self._logged_at // self._log_every:
            self._log()
        super()._on_rollout_start()
        self._look()
        if self._deadline < float("inf"):
            raise Stopped

    def _on_step(self) -> bool:
        self.is_cut_short = self._look() > self._deadline
        return not self.is_cut_short

    def _on_rollout_end(self) -> None:
        if isinstance(ramp := self._config.get("ent_coef"), dict):
            share = min(1.0, self.model.num_timesteps / self._config["steps"])
            vars(self.model)["ent_coef"] = value = ramp["start"] + share * (ramp["end"] - ramp["start"])
            self.logger.record("train/ent_coef", value)

    def _on_training_end(self) -> None:
        self._log()

    def _look(self) -> float:
        now = time.monotonic()
        if now >= self._next_look:
            self._next_look = now + SECONDS_BETWEEN_LOOKS
            self._reporter.show(self.model.num_timesteps, recent_returns(self.model))
            if self._deadline == float("inf") and self._should_stop():
                self._deadline = now + GRACE_SECONDS
                self._reporter.say("Stopping at the end of this rollout. Press Ctrl-C again to stop at once.")
        return now

    def _log(self) -> None:
        if self.model.num_timesteps == self._logged_at:
            return
        self._logged_at = self.model.num_timesteps
        if returns := recent_returns(self.model):
            self.logger.record(LOW_RETURN, returns.low)
            self.logger.record(HIGH_RETURN, returns.high)
        self.model.dump_logs()
        self._reporter.show(self.model.num_timesteps, returns)

    def _periods(self) -> int:
        return self.model.num_timesteps // self._save_every

    def _save(self) -> None:
        path = self._free_path()
        super()._save()
        self._latest = self.model.num_timesteps, path
        self._reporter.say(f"Checkpoint: {path}")
