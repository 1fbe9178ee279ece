"""Train in a run folder."""

import contextlib
import traceback
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.logger import Logger

from recall_rl.base.processes import blas_threads
from recall_rl.config.layers import Config
from recall_rl.runs.env_names import EDITOR
from recall_rl.runs.evaluations import Evaluator
from recall_rl.runs.files.folder import RunFolder, locked, write_text
from recall_rl.runs.heading import heading
from recall_rl.runs.models import build_model
from recall_rl.runs.playing import Played
from recall_rl.runs.reports import Reporter
from recall_rl.runs.request import RunRequest
from recall_rl.runs.results.curves import draw_run
from recall_rl.runs.resuming import check_untrained, load_model, resumed_config
from recall_rl.runs.run import Run, Stopped
from recall_rl.runs.supervisor import Supervisor
from recall_rl.runs.watchdog import Watchdog
from recall_rl.wrappers.attaching import attach


class Trained(NamedTuple):
    summary: dict[str, Any]  # whose status is "finished" or "stopped"
    model: Any
    config: Config
    random: Played | None = None  # the episodes of a random policy, and those of the final score
    final: Played | None = None


def train(folder: RunFolder, request: RunRequest, reporter: Reporter, watchdog: Watchdog) -> Trained:
    """A stop that comes before there is anything to save raises KeyboardInterrupt."""
    with locked(folder.path.absolute()), watchdog, _closing(watchdog) as cleanup, contextlib.ExitStack() as stack:
        folder.pin()
        folder.check_for(request.resume, request.force, request.requested.get("init_from"))
        config = resumed_config(folder, request.requested) if request.resume else request.requested
        stack.enter_context(threads(config.get("threads")))
        if config["env"] == EDITOR:
            reporter.say("Waiting for the game: press Play in the Godot editor.")
        own_envs = cleanup.enter_context(contextlib.ExitStack())
        newest = next(iter(folder.models()), None) if request.resume else None
        if newest is not None:
            model, reasons = load_model(folder, config, request, own_envs), []  # type: Any, list[str]
        else:
            if request.resume:
                check_untrained(folder)
            model, config, reasons = build_model(config, request, reporter, own_envs)
        attach(model.env, model)  # a game that it cannot train on is refused before anything is written
        request.others.brief(model, config, newest and folder.models()[0])
        run = Run(folder, request, reporter, watchdog, model, config, request.requested)
        trained = _finished_already(run) or _Session(run, cleanup).run(reasons)
        if request.keeps_envs and trained.summary["status"] == "finished":
            own_envs.pop_all()
        return trained


def _finished_already(run: Run) -> Trained | None:
    """If it has not, a resumed run takes up what its user had asked for."""
    folder, steps, total = run.folder, run.model.num_timesteps, run.config["steps"]
    if not (run.request.resume and folder.summary.exists()):
        return None
    earlier = folder.read_summary()
    if earlier["status"] == "finished" and folder.model.exists() and folder.progress.exists() and steps >= total:
        run.reporter.say(f"{folder.name} has {steps:,} steps already. Raise --steps to go on.")
        run.request.others.dismiss(True)
        return Trained(earlier, run.model, run.config)
    run.requested = (earlier["requested"] or run.requested) | ({"steps": total} if "steps" in run.requested else {})
    if total < steps < (budget := folder.read_config()["steps"]):
        warnings.warn(f"The run is past step {total:,}, so its total stays {budget:,}.", stacklevel=1)
        run.config["steps"] = run.requested["steps"] = budget
    return None


class _Session:
    """One call of `learn`, which leaves a checkpoint and model.zip however it ends."""

    def __init__(self, run: Run, cleanup: contextlib.ExitStack) -> None:
        self._run, self._start, self._is_kept = run, run.model.num_timesteps, False
        self._evaluator = Evaluator(run, cleanup)
        self._supervisor = Supervisor(run, self._evaluator)

    def run(self, reasons: list[str]) -> Trained:
        run, watchdog = self._run, self._run.watchdog
        watchdog.pause()
        if watchdog.should_stop():
            raise KeyboardInterrupt
        if str(run.config.get("device", "")).startswith("cuda") and run.model.device.type != "cuda":
            warnings.warn("Torch finds no GPU, so this run uses the CPU.", stacklevel=1)
        if run.request.resume or not run.folder.files():  # a run that is to be replaced stays until the first step
            run.claim_folder()
        for line in [*heading(run.folder, run.config, run.model), *(f"  {reason}" for reason in reasons)]:
            run.reporter.say(line)
        is_finished = self._learn_and_keep() and not watchdog.should_stop()
        run.request.others.dismiss(is_finished)
        self._draw()
        if is_finished and not watchdog.should_stop():
            watchdog.resume()
            with contextlib.suppress(Stopped, KeyboardInterrupt):
                score = self._evaluator.final_score()
                watchdog.pause()
                run.set_status("finished", score)
        watchdog.pause()
        return Trained(run.folder.read_summary(), run.model, run.config, self._evaluator.random, self._evaluator.final)

    def _learn_and_keep(self) -> bool:
        """False if it was stopped."""
        run, supervisor = self._run, self._supervisor
        run.model.set_logger(Logger(None, [supervisor.log]))
        supervisor.init_callback(run.model)
        run.watchdog.protect(self._keep_mid_step)
        try:
            self._learn()
            self._keep()
            return not supervisor.is_cut_short
        except (Stopped, KeyboardInterrupt) as stop:
            if not run.has_folder or (isinstance(stop, KeyboardInterrupt) and self._start and not supervisor.has_begun):
                raise KeyboardInterrupt from None
            self._keep() if isinstance(stop, Stopped) else self._keep_mid_step()
            return False
        except (Exception, SystemExit) as error:
            error.add_note(self._rescue() if run.has_folder else f"The run in {run.folder.name} is as it was.")
            raise
        finally:
            run.model.set_logger(Logger(None, []))
            supervisor.log.close()

    def _learn(self) -> None:
        run, total, given = self._run, self._run.config["steps"], self._run.request.callback
        given = given if isinstance(given, list) else [] if given is None else [given]
        own = [one if isinstance(one, BaseCallback) else ConvertCallback(one) for one in given]
        try:
            run.watchdog.resume()
            if run.reporter.is_heard and (line := self._evaluator.play_at_random()):
                run.reporter.say(line)
            run.request.others.begin(total)
            run.reporter.begin(self._start, total)
            callback = [self._supervisor, *own] if own else self._supervisor
            run.model.learn(max(0, total - self._start), callback, log_interval=None, reset_num_timesteps=False)
        finally:
            run.watchdog.pause()
            run.reporter.end()

    def _draw(self) -> None:
        try:
            draw_run(self._run.folder, self._run.config, self._evaluator.baseline())
        except PermissionError:
            warnings.warn(f"{self._run.folder.curve} is open in another program, so it is not redrawn.", stacklevel=1)

    def _keep(self) -> None:
        checkpoint = self._supervisor.save_now()
        self._run.folder.publish(checkpoint)
        self._run.set_status("stopped")  # until it has its score, so that a resume completes it
        self._is_kept = True

    def _keep_mid_step(self) -> None:
        self._abandon_episodes()
        if self._run.has_folder and not self._is_kept and (self._supervisor.has_begun or not self._start):
            self._keep()

    def _abandon_episodes(self) -> None:
        """The envs may be anywhere in a step, so a resume starts new episodes."""
        model = self._run.model
        model.collector.abandon() if hasattr(model, "collector") else setattr(model, "_last_obs", None)

    def _rescue(self) -> str:
        """Keep what can be kept after a crash, and say what that was."""
        folder, supervisor, report = self._run.folder, self._supervisor, traceback.format_exc()
        self._abandon_episodes()
        try:
            if supervisor.has_begun:
                checkpoint = supervisor.save_now()
                folder.publish(checkpoint)
            outcome, is_saved = "--resume continues the run", True
        except Exception as error:
            outcome = f"No last checkpoint could be saved ({error}); --resume continues from the one before"
            is_saved = False
        self._is_kept = True
        with contextlib.suppress(OSError, ValueError):
            write_text(folder.crash, report)
            outcome += f", and {folder.shown(folder.crash)} has the traceback"
            # "crashed" says that model.zip is the newest, which needs this attempt to have written it.
            if is_saved and (supervisor.has_begun or not folder.saved_checkpoints()):
                self._run.set_status("crashed")
            self._draw()
        return f"{outcome}."


@contextlib.contextmanager
def _closing(watchdog: Watchdog) -> Iterator[contextlib.ExitStack]:
    """For the envs. One that has hung may also hang or fail as it closes, which no longer matters."""
    cleanup = contextlib.ExitStack()
    try:
        yield cleanup
    finally:
        try:
            watchdog.resume()
            cleanup.close()
        except (KeyboardInterrupt, Exception):
            if not watchdog.has_fired:
                raise


@contextlib.contextmanager
def threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        with blas_threads(count):
            yield
    finally:
        torch.set_num_threads(before)
