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
from recall_rl.runs.envs.names import EDITOR
from recall_rl.runs.evaluations import FEWEST_EPISODES, Examiner, Stopped
from recall_rl.runs.files.folder import RunFolder, locked, write_text
from recall_rl.runs.files.logs import RunLog
from recall_rl.runs.heading import heading
from recall_rl.runs.models import build_model
from recall_rl.runs.order import Order
from recall_rl.runs.other_workers import Crew
from recall_rl.runs.playing import Played
from recall_rl.runs.reports import Reporter
from recall_rl.runs.results.curves import draw_run
from recall_rl.runs.resuming import load_model, resumed_config
from recall_rl.runs.supervisor import Supervisor
from recall_rl.runs.watchdog import Watchdog


class Trained(NamedTuple):
    summary: dict[str, Any]  # whose status is "finished" or "stopped"
    model: Any
    config: Config
    random: Played | None = None  # the episodes of a random policy, and those of the final score
    final: Played | None = None


def train(folder: RunFolder, order: Order, reporter: Reporter, watchdog: Watchdog) -> Trained:
    """A stop that comes before there is anything to save raises KeyboardInterrupt."""
    with locked(folder.path), watchdog, _closing(watchdog) as cleanup, contextlib.ExitStack() as others:
        folder.check_for(order.resume, order.force)
        config = resumed_config(folder, order.requested) if order.resume else order.requested
        others.enter_context(threads(config.get("threads")))
        if config["env"] == EDITOR:
            reporter.say("Waiting for the game: press Play in the Godot editor.")
        own_envs = cleanup.enter_context(contextlib.ExitStack())
        reasons: list[str] = []
        if order.resume and folder.models():
            model = load_model(folder, config, order, own_envs)
        else:
            model, config, reasons = build_model(config, order, own_envs)
        order.crew.brief(model, config, next(iter(folder.models()), None) if order.resume else None)
        trained = _carry_on(folder, order, reporter, watchdog, model, config, reasons, cleanup)
        if order.keeps_envs and trained.summary["status"] == "finished":
            own_envs.pop_all()
        return trained


def _carry_on(
    folder: RunFolder,
    order: Order,
    reporter: Reporter,
    watchdog: Watchdog,
    model: Any,
    config: Config,
    reasons: list[str],
    cleanup: contextlib.ExitStack,
) -> Trained:
    requested = order.requested
    if order.resume and folder.summary.exists():
        earlier = folder.read_summary()
        requested = (earlier["requested"] or requested) | {key: requested[key] for key in requested.keys() & {"steps"}}
        is_whole = earlier["status"] == "finished" and folder.model.exists() and folder.progress.exists()
        if is_whole and model.num_timesteps >= config["steps"]:
            reporter.say(f"{folder.path} has {model.num_timesteps:,} steps already. Raise --steps to go on.")
            order.crew.dismiss(True)
            return Trained(earlier, model, config)
        if config["steps"] < model.num_timesteps < (budget := folder.read_config()["steps"]):
            warnings.warn(f"The run is past step {config['steps']:,}, so its total stays {budget:,}.", stacklevel=1)
            config, requested = config | {"steps": budget}, requested | {"steps": budget}
    examiner = Examiner(model, folder, config, order, watchdog.should_stop)
    examiner.open(cleanup)
    watchdog.pause()
    if watchdog.should_stop():
        raise KeyboardInterrupt
    if not order.resume:
        if folder.files() and (exports := sorted(path.name for path in folder.path.glob("model*.onnx"))):
            warnings.warn(f"{', '.join(exports)} in {folder.path} came from the run being replaced.", stacklevel=1)
        folder.clear()  # only now that the new run is known to start
    if str(config.get("device", "")).startswith("cuda") and model.device.type != "cuda":
        warnings.warn("Torch finds no GPU, so this run uses the CPU.", stacklevel=1)
    folder.write_config(config)
    folder.write_summary("running", model.num_timesteps, requested)
    if order.launchers:
        write_text(folder.launchers, "\n".join(order.launchers))
    for line in [*heading(folder, config, model), *(f"  {reason}" for reason in reasons)]:
        reporter.say(line)

    session = _Session(model, folder, config, requested, reporter, watchdog, examiner, order.crew)
    is_finished = session.learn(order.callback)
    order.crew.dismiss(is_finished and not watchdog.should_stop())
    session.draw()
    if is_finished and not watchdog.should_stop():
        watchdog.resume()
        with contextlib.suppress(Stopped, KeyboardInterrupt):
            score = examiner.final_score(reporter)
            watchdog.pause()
            folder.write_summary("finished", model.num_timesteps, requested, score)
    watchdog.pause()
    return Trained(folder.read_summary(), model, config, examiner.random, examiner.final)


class _Session:
    """One call of `learn`, which leaves a checkpoint and model.zip however it ends."""

    def __init__(
        self,
        model: Any,
        folder: RunFolder,
        config: Config,
        requested: Config,
        reporter: Reporter,
        watchdog: Watchdog,
        examiner: Examiner,
        crew: Crew,
    ) -> None:
        self._model, self._folder, self._config, self._requested = model, folder, config, requested
        self._reporter, self._watchdog, self._examiner = reporter, watchdog, examiner
        self._start, self._is_kept, self._crew = model.num_timesteps, False, crew
        self._supervisor = Supervisor(folder, config, reporter, watchdog, examiner, crew, self._start)

    def learn(self, callback: Any) -> bool:
        """False if it was stopped."""
        model, supervisor = self._model, self._supervisor
        given = callback if isinstance(callback, list) else [] if callback is None else [callback]
        callbacks = [one if isinstance(one, BaseCallback) else ConvertCallback(one) for one in given]
        with contextlib.closing(RunLog(self._folder, self._start, supervisor.speed)) as log:
            model.set_logger(Logger(None, [log]))
            supervisor.init_callback(model)
            self._watchdog.protect(self._keep_mid_step)
            try:
                self._learn([supervisor, *callbacks] if callbacks else supervisor)
                is_finished = not supervisor.is_cut_short
                self._keep()
            except Stopped:
                is_finished = False
                self._keep()
            except KeyboardInterrupt:
                if self._start and not supervisor.has_begun:
                    raise
                is_finished = False
                self._keep_mid_step()
            except (Exception, SystemExit) as error:
                error.add_note(self._rescue())
                raise
            finally:
                model.set_logger(Logger(None, []))
        return is_finished

    def draw(self) -> None:
        try:
            random = self._examiner.random
            is_sound = random and not random.cut_short and len(random.endings) >= FEWEST_EPISODES
            is_alike = random and (is_sound if self._model.ep_info_buffer else random.is_endless)
            draw_run(self._folder, self._config, random.level if random and is_alike else None)
        except PermissionError:
            warnings.warn(f"{self._folder.curve} is open in another program, so it is not redrawn.", stacklevel=1)

    def _learn(self, callback: Any) -> None:
        total = self._config["steps"]
        try:
            self._watchdog.resume()
            if self._reporter.is_heard and (line := self._examiner.play_at_random()):
                self._reporter.say(line)
            self._crew.begin(total)
            self._reporter.begin(self._start, total)
            self._model.learn(max(0, total - self._start), callback, log_interval=None, reset_num_timesteps=False)
        finally:
            self._watchdog.pause()
            self._reporter.end()

    def _keep(self) -> None:
        self._folder.publish(self._supervisor.save_now())
        # Until it has its score, a run counts as stopped, so that a resume completes it.
        self._folder.write_summary("stopped", self._model.num_timesteps, self._requested)
        self._is_kept = True

    def _keep_mid_step(self) -> None:
        """The envs may be anywhere in a step, so a resume starts new episodes."""
        self._model.collector.abandon()
        if not self._is_kept and (self._supervisor.has_begun or not self._start):
            self._keep()

    def _rescue(self) -> str:
        """Keep what can be kept after a crash, and say what that was."""
        folder, supervisor, report = self._folder, self._supervisor, traceback.format_exc()
        self._model.collector.abandon()
        try:
            if supervisor.has_begun:
                folder.publish(supervisor.save_now())
            outcome, is_saved = "--resume continues the run", True
        except Exception as error:
            outcome = f"No last checkpoint could be saved ({error}); --resume continues from the one before"
            is_saved = False
        self._is_kept = True
        with contextlib.suppress(OSError, ValueError):
            write_text(folder.crash, report)
            outcome += f", and {folder.crash} has the traceback"
            # "crashed" says that model.zip is the newest, which needs this attempt to have written it.
            if is_saved and (supervisor.has_begun or not folder.saved_checkpoints()):
                folder.write_summary("crashed", self._model.num_timesteps, self._requested)
            self.draw()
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
