"""The callback behind `recall train`: it logs, evaluates, saves, reports and stops. Only it writes the run's files."""

import contextlib
import math
import time
import traceback
import warnings
from statistics import fmean
from typing import Any

from recall_rl.agents.acting.snapshot import plays_sampled
from recall_rl.agents.sb3.checkpoint_callback import CheckpointCallback
from recall_rl.agents.sb3.checkpoints.saving import update_notes
from recall_rl.runs.console.output import number
from recall_rl.runs.demos import holds_demos, save_to_share
from recall_rl.runs.envs.given import is_ready
from recall_rl.runs.envs.traits import common_traits
from recall_rl.runs.evaluations import Evaluator
from recall_rl.runs.files.folder import CHECKPOINT_PREFIX, write_text
from recall_rl.runs.files.logs import RunLog
from recall_rl.runs.files.progress import CLONING_LOSS, HIGH_RETURN, LOW_RETURN, STEP_REWARD, UPDATES
from recall_rl.runs.measures import Measures, StockStep, recent_returns
from recall_rl.runs.request import Run
from recall_rl.runs.results.curves import draw_run
from recall_rl.runs.resuming import steps_between_checkpoints
from recall_rl.runs.watchdog import Stopped

LOG_ROWS, FEWEST_LOG_ROWS = 200, 20
SECONDS_BETWEEN_LOOKS = 0.1
# How long a run that is asked to stop goes on for the end of its rollout, from which it would resume exactly.
GRACE_SECONDS = 5.0


class Supervisor(CheckpointCallback):
    _needs_locals = False
    model: Any

    def __init__(self, run: Run, evaluator: Evaluator) -> None:
        self._folder, self._request, self._reporter, self._watchdog, self.model, config = run
        keep, has_replay = config.get("keep_checkpoints", 5) or None, config.get("save_replay_buffer", False)
        super().__init__(1, run.folder.checkpoints, CHECKPOINT_PREFIX, has_replay, keep_checkpoints=keep)
        self._config, self._evaluator, self._others, self._measures = config, evaluator, run.request.others, Measures()
        self.start = self._logged_at = self._evaluated_at = run.model.num_timesteps
        self.log, steps = RunLog(run.folder, self.start, self._speed), config["steps"]
        self._log_every = max(1, min(config.get("log_every", steps // LOG_ROWS), steps // FEWEST_LOG_ROWS))
        if config.get("log_every", 0) > self._log_every:
            run.reporter.say(f"log_every is lowered to {self._log_every:,}, a twentieth of the run.")
        self._next_look, self._deadline = 0.0, math.inf
        self._warm_at: tuple[float, int] | None = None  # the time and step at which the first update had ended
        self._shown: dict[str, float] = {}  # the latest of each measure, as the logger forgets them
        self._latest = -1, ""  # the step and name of the last checkpoint
        self.has_folder = False  # until then nothing is written, and a run that is to be replaced stays whole
        self.has_begun = self.is_cut_short = self._is_kept = False

    def claim_folder(self) -> None:
        """Also before each write, as the folder may have been renamed or deleted since the last."""
        folder, request = self._folder, self._request
        if not (folder.follow() and self.has_folder):
            if not self.has_folder and not request.resume:
                if exports := folder.files() and folder.put_exports_away():
                    warnings.warn(f"The exports of the run that this one replaces are now in {exports}.", stacklevel=1)
                folder.clear()
            folder.write_config(self._config)
            self.has_folder = True
            folder.write_summary("running", self.model.num_timesteps, request.requested)
            if game_log := getattr(self.model.env.unwrapped, "game_log", None):
                game_log.keep_in(folder.game_log)
            if request.launchers:
                write_text(folder.launchers, "\n".join(request.launchers))
        self.save_path = str(folder.checkpoints)
        folder.checkpoints.mkdir(exist_ok=True)

    def set_status(self, status: str, score: dict[str, Any] | None = None) -> None:
        self.claim_folder()
        if "built_env" in self._config and is_ready(self._request.env):  # what its steps change tells nothing about it
            self._config["built_env"] = common_traits(self._config["built_env"], self._request.env)
            self._folder.write_config(self._config)
        self._folder.write_summary(status, self.model.num_timesteps, self._request.requested, score)

    def finish(self, score: dict[str, Any] | None) -> None:
        """model.zip was written before the trial, and gets its result now."""
        self.claim_folder()
        if plays_sampled(self.model.policy) and self._folder.model.is_file():
            update_notes(self.model, self._folder.model)
        self.set_status("finished", score)

    def keep(self, status: str = "stopped") -> None:
        """Write model.zip. A run is "stopped" until it has its score, so that a resume completes it."""
        self._open_log()
        # A checkpoint of this step that is there already was saved between rollouts, and is the better one.
        if self._latest[0] != self.model.num_timesteps or not (self._folder.checkpoints / self._latest[1]).is_file():
            self._log()
            self._save()
        if holds_demos(self.model):
            save_to_share(self.model, self._folder.model, {})
        else:
            self._folder.publish(self._folder.checkpoints / self._latest[1])
        self.set_status(status)
        self._is_kept = True

    def keep_mid_step(self, status: str = "stopped") -> None:
        """The envs may be anywhere in a step, so a resume starts new episodes."""
        model = self.model
        model.collector.abandon() if hasattr(model, "collector") else setattr(model, "_last_obs", None)
        if self.has_folder and not self._is_kept and (self.has_begun or not self.start):
            self.keep(status)

    def rescue(self) -> str:
        """Keep what can be kept after a crash, and say what that was."""
        report, outcome = traceback.format_exc(), "--resume continues the run"
        if not self.has_folder:
            return f"The run in {self._folder.name} is as it was."
        try:
            if self.has_begun:
                self.keep_mid_step("crashed")
            elif not self._folder.saved_checkpoints():  # or "crashed" would say that model.zip is newer than they are
                self.set_status("crashed")
        except Exception as error:
            outcome = f"No last checkpoint could be saved ({error}); --resume continues from the one before"
        self._is_kept = True
        with contextlib.suppress(OSError, ValueError):
            write_text(self._folder.crash, report)
            outcome += f", and {self._folder.shown(self._folder.crash)} has the traceback"
            self.draw()
        return f"{outcome}."

    def draw(self) -> None:
        try:
            draw_run(self._folder, self._config, self._evaluator.baseline())
        except PermissionError:
            warnings.warn(f"{self._folder.curve} is open in another program, so it is not redrawn.", stacklevel=1)

    def _speed(self) -> float | None:
        """Steps per second since the first update, which waits for the compiler."""
        if self._warm_at is None or self.model.num_timesteps == self._warm_at[1]:
            return None
        return (self.model.num_timesteps - self._warm_at[1]) / max(time.monotonic() - self._warm_at[0], 1e-6)

    def _open_log(self) -> None:
        self.claim_folder()
        self.log.open()

    def _on_training_start(self) -> None:
        self.has_begun = True
        if self.has_folder:
            self._open_log()

    def _on_rollout_start(self) -> None:
        self._others.meet()
        steps, every = self.model.num_timesteps, self._config.get("eval_every")
        if self._warm_at is None and UPDATES in self.logger.name_to_value:
            self._warm_at = time.monotonic(), steps
        if every and steps // every > self._evaluated_at // every:
            self._evaluate()
        elif steps // self._log_every > self._logged_at // self._log_every:
            self._log()
        super()._on_rollout_start()
        self._look()
        if self._deadline < math.inf:
            raise Stopped
        self._others.go_on()
        self._watchdog.resume()

    def _on_step(self) -> bool:
        if not self.has_folder:
            self._open_log()
        collector = getattr(self.model, "collector", None)
        self._measures.add(StockStep.of(self.locals) if collector is None else collector.transition)
        self.is_cut_short = self._look() > self._deadline
        return not self.is_cut_short

    def _on_rollout_end(self) -> None:
        self._watchdog.pause()

    def _on_training_end(self) -> None:
        self._others.meet()
        if "eval_every" in self._config and not self.is_cut_short and self.model.num_timesteps > self._evaluated_at:
            self._evaluate()
        self._log()

    def _evaluate(self) -> None:
        self._evaluated_at = self.model.num_timesteps
        self.claim_folder()
        self._watchdog.resume()
        row, line = self._evaluator.evaluate()
        self._watchdog.pause()
        self._log(row)
        self._reporter.say(line)

    def _look(self) -> float:
        now = time.monotonic()
        if now >= self._next_look:
            self._next_look = now + SECONDS_BETWEEN_LOOKS
            self._others.check()
            self._show()
            if self._deadline == math.inf and self._watchdog.should_stop():
                self._deadline = now + GRACE_SECONDS
                self._reporter.say("Stopping at the end of this rollout. Press Ctrl-C again to stop at once.")
        return now

    def _show(self) -> None:
        self._shown |= self.logger.name_to_value
        if returns := recent_returns(self.model):
            low, mean, high = (number(measure(returns)) for measure in (min, fmean, max))
            text = f"return of the last {len(returns)} episodes: min {low}, mean {mean}, max {high}"
        else:
            text = "no episode has ended yet"
            text += f"; reward per step {number(self._shown[STEP_REWARD])}" if STEP_REWARD in self._shown else ""
        text += f" | cloning loss {number(self._shown[CLONING_LOSS])}" if CLONING_LOSS in self._shown else ""
        self._reporter.show(self.model.num_timesteps, self._speed(), text)

    def _log(self, evaluation: dict[str, float] | None = None) -> None:
        if self.model.num_timesteps == self._logged_at:
            return
        self._logged_at, row = self.model.num_timesteps, (evaluation or {}) | self._measures.take()
        if returns := recent_returns(self.model):
            row |= {LOW_RETURN: min(returns), HIGH_RETURN: max(returns)}
        for name, value in (row | self._others.pooled(dict(self.logger.name_to_value) | row)).items():
            self.logger.record(name, value)
        self._show()
        self._open_log()
        self.model.dump_logs()

    def _periods(self) -> int:
        return self.model.num_timesteps // steps_between_checkpoints(self._config)

    def _save(self, **trees: Any) -> None:
        self.claim_folder()
        path = self._free_path()
        super()._save(**trees, **self._others.states())
        self._latest = self.model.num_timesteps, path.name
        self._reporter.say(f"Checkpoint: {self._folder.shown(path)}")
