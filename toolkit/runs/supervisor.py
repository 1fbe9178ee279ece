"""The callback behind `recall train`: it logs, evaluates, saves, reports and stops."""

import time
from pathlib import Path
from typing import Any

from recall_rl.agents.sb3.checkpoint_callback import CheckpointCallback
from recall_rl.runs.evaluations import Evaluator
from recall_rl.runs.files.folder import CHECKPOINT_PREFIX
from recall_rl.runs.files.logs import RunLog
from recall_rl.runs.files.progress import CLONING_LOSS, HIGH_RETURN, LOW_RETURN, STEP_REWARD, UPDATES
from recall_rl.runs.measures import Measures, StockStep
from recall_rl.runs.reports import Status, recent_returns
from recall_rl.runs.resuming import steps_between_checkpoints
from recall_rl.runs.run import Run, Stopped

LOG_ROWS, FEWEST_LOG_ROWS = 200, 20
SECONDS_BETWEEN_LOOKS = 0.1
# How long a run that is asked to stop goes on for the end of its rollout, from which it would resume exactly.
GRACE_SECONDS = 5.0


class Supervisor(CheckpointCallback):
    _needs_locals = False
    model: Any

    def __init__(self, run: Run, evaluator: Evaluator) -> None:
        config, start, reporter = run.config, run.model.num_timesteps, run.reporter
        keep, has_replay = config.get("keep_checkpoints", 5) or None, config.get("save_replay_buffer", False)
        super().__init__(1, run.folder.checkpoints, CHECKPOINT_PREFIX, has_replay, keep_checkpoints=keep)
        self._run, self._reporter, self._watchdog, self._evaluator = run, reporter, run.watchdog, evaluator
        self.log = RunLog(run.folder, start, self.speed)
        steps = config["steps"]
        self._save_every = steps_between_checkpoints(config)
        self._log_every = max(1, min(config.get("log_every", steps // LOG_ROWS), steps // FEWEST_LOG_ROWS))
        if config.get("log_every", 0) > self._log_every:
            reporter.say(f"log_every is lowered to {self._log_every:,}, a twentieth of the run.")
        self._next_look, self._deadline = 0.0, float("inf")
        self._logged_at = self._evaluated_at = start
        self._warm_at: tuple[float, int] | None = None  # the time and step at which the first update had ended
        self._others, self._measures, self._status = run.request.others, Measures(), Status(start)
        self._latest = -1, ""  # the step and name of the last checkpoint
        self.has_begun = self.is_cut_short = False

    def save_now(self) -> Path:
        """A checkpoint of this step. One that is there already was saved between rollouts, and is the better one."""
        self._claim_folder()
        folder = self._run.folder.checkpoints
        if self._latest[0] != self.model.num_timesteps or not (folder / self._latest[1]).is_file():
            self._log()
            self._save()
        return folder / self._latest[1]

    def speed(self) -> float | None:
        """Steps per second since the first update, which waits for the compiler."""
        if self._warm_at is None or self.model.num_timesteps == self._warm_at[1]:
            return None
        return (self.model.num_timesteps - self._warm_at[1]) / max(time.monotonic() - self._warm_at[0], 1e-6)

    def _claim_folder(self) -> None:
        self._run.claim_folder()
        self.save_path = str(self._run.folder.checkpoints)
        self._run.folder.checkpoints.mkdir(exist_ok=True)
        self.log.open()

    def _on_training_start(self) -> None:
        self.has_begun = True
        if self._run.has_folder:
            self._claim_folder()

    def _on_rollout_start(self) -> None:
        self._others.meet()
        recorded, steps = self.logger.name_to_value, self.model.num_timesteps
        if self._warm_at is None and UPDATES in recorded:
            self._warm_at = time.monotonic(), steps
        every = self._run.config.get("eval_every")
        if every and steps // every > self._evaluated_at // every:
            self._evaluate()
        elif steps // self._log_every > self._logged_at // self._log_every:
            self._log()
        super()._on_rollout_start()
        self._look()
        if self._deadline < float("inf"):
            raise Stopped
        self._others.go_on()
        self._watchdog.resume()

    def _on_step(self) -> bool:
        if not self._run.has_folder:
            self._claim_folder()
        collector = getattr(self.model, "collector", None)
        self._measures.add(StockStep.of(self.locals) if collector is None else collector.transition)
        self.is_cut_short = self._look() > self._deadline
        return not self.is_cut_short

    def _on_rollout_end(self) -> None:
        self._watchdog.pause()

    def _on_training_end(self) -> None:
        self._others.meet()
        if "eval_every" in self._run.config and not self.is_cut_short and self.model.num_timesteps > self._evaluated_at:
            self._evaluate()
        self._log()

    def _evaluate(self) -> None:
        self._evaluated_at = self.model.num_timesteps
        self._claim_folder()
        self._watchdog.resume()
        row, line = self._evaluator.evaluate()
        self._watchdog.pause()
        for name, value in row.items():
            self.logger.record(name, value)
        self._log()
        self._reporter.say(line)

    def _look(self) -> float:
        now = time.monotonic()
        if now >= self._next_look:
            self._next_look = now + SECONDS_BETWEEN_LOOKS
            self._others.check()
            self._show()
            if self._deadline == float("inf") and self._watchdog.should_stop():
                self._deadline = now + GRACE_SECONDS
                self._reporter.say("Stopping at the end of this rollout. Press Ctrl-C again to stop at once.")
        return now

    def _show(self) -> None:
        recorded, before = self.logger.name_to_value, self._status
        latest = recorded.get(STEP_REWARD, before.step_reward), recorded.get(CLONING_LOSS, before.cloning_loss)
        self._status = Status(self.model.num_timesteps, self.speed(), recent_returns(self.model), *latest)
        self._reporter.show(self._status)

    def _log(self) -> None:
        if self.model.num_timesteps == self._logged_at:
            return
        self._logged_at, row = self.model.num_timesteps, self._measures.take()
        if returns := recent_returns(self.model):
            row |= {LOW_RETURN: returns.low, HIGH_RETURN: returns.high}
        for name, value in row.items():
            self.logger.record(name, value)
        for name, value in self._others.pooled(dict(self.logger.name_to_value)).items():
            self.logger.record(name, value)
        self._show()
        self._claim_folder()
        self.model.dump_logs()

    def _periods(self) -> int:
        return self.model.num_timesteps // self._save_every

    def _save(self, **trees: Any) -> None:
        self._claim_folder()
        path = self._free_path()
        super()._save(**trees, **self._others.states())
        self._latest = self.model.num_timesteps, path.name
        self._reporter.say(f"Checkpoint: {self._run.folder.shown(path)}")
