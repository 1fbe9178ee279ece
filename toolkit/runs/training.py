"""Train in a run folder."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import TrainFrequencyUnit

from recall_rl.agents.learners.ppo.growth import count_rollouts, largest_growth
from recall_rl.base.processes import limit_threads
from recall_rl.config.layers import Config
from recall_rl.presets.settings import hint_in
from recall_rl.runs.console.progress import Reporter
from recall_rl.runs.demos import resumable
from recall_rl.runs.env_names import EDITOR, algo_label
from recall_rl.runs.evaluations import Evaluator
from recall_rl.runs.files.folder import RunFolder, locked
from recall_rl.runs.models import build_model
from recall_rl.runs.playing import Played
from recall_rl.runs.request import Run, RunRequest
from recall_rl.runs.resuming import check_untrained, load_model, resumed_config
from recall_rl.runs.supervisor import Supervisor
from recall_rl.runs.watchdog import Stopped, Watchdog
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
        request.others.brief(model, config, newest and resumable(folder)[0])
        steps, earlier = (
            model.num_timesteps,
            folder.read_summary() if request.resume and folder.summary.exists() else {},
        )
        is_whole = earlier.get("status") == "finished" and folder.model.exists() and folder.progress.exists()
        if is_whole and steps >= config["steps"]:
            reporter.say(f"{folder.name} has {steps:,} steps already. Raise --steps to go on.")
            request.others.dismiss(True)
            trained = Trained(earlier, model, config)
        else:
            if earlier:
                request = _taken_up(request, earlier["requested"], config, steps, folder.read_config()["steps"])
            trained = _train(Run(folder, request, reporter, watchdog, model, config), reasons, cleanup)
        if request.keeps_envs and trained.summary["status"] == "finished":
            own_envs.pop_all()
        return trained


def _taken_up(request: RunRequest, earlier: Config, config: Config, steps: int, budget: int) -> RunRequest:
    """A resumed run takes up what its user had asked for, and does not go back to a total that it has passed."""
    total = {"steps": config["steps"]} if "steps" in request.requested else {}
    if config["steps"] < steps < budget:
        warnings.warn(f"The run is past step {config['steps']:,}, so its total stays {budget:,}.", stacklevel=1)
        config["steps"] = total["steps"] = budget
    return dataclasses.replace(request, requested=(earlier or request.requested) | total)


def _train(run: Run, reasons: list[str], cleanup: contextlib.ExitStack) -> Trained:
    folder, request, reporter, watchdog, model, config = run
    supervisor = Supervisor(run, evaluator := Evaluator(run, cleanup))
    watchdog.pause()
    if watchdog.should_stop():
        raise KeyboardInterrupt
    if str(config.get("device", "")).startswith("cuda") and model.device.type != "cuda":
        warnings.warn("Torch finds no GPU, so this run uses the CPU.", stacklevel=1)
    if request.resume or not folder.files():  # a run that is to be replaced stays until the first step
        supervisor.claim_folder()
    reporter.say(*_heading(folder, config, model), *(f"  {reason}" for reason in reasons))
    is_finished = _learn_and_keep(run, supervisor, evaluator) and not watchdog.should_stop()
    request.others.dismiss(is_finished)
    supervisor.draw()
    if is_finished and not watchdog.should_stop():
        watchdog.resume()
        with contextlib.suppress(Stopped, KeyboardInterrupt):
            score = evaluator.final_score()
            watchdog.pause()
            supervisor.finish(score)
            if request.baseline is not None:  # now that its line is known
                supervisor.draw()
    watchdog.pause()
    return Trained(folder.read_summary(), model, config, evaluator.random, evaluator.final)


def _learn_and_keep(run: Run, supervisor: Supervisor, evaluator: Evaluator) -> bool:
    """One call of `learn`, which leaves a checkpoint and model.zip however it ends. False if it was stopped."""
    _, request, reporter, watchdog, model, config = run
    given = request.callback if isinstance(request.callback, list) else [request.callback]
    own = [one if isinstance(one, BaseCallback) else ConvertCallback(one) for one in given if one is not None]
    model.set_logger(Logger(None, [supervisor.log]))
    supervisor.init_callback(model)
    watchdog.protect(supervisor.keep_mid_step)
    try:
        try:
            watchdog.resume()
            if reporter.is_heard and (line := evaluator.play_at_random()):
                reporter.say(line)
            request.others.begin(config["steps"])
            reporter.begin(supervisor.start, config["steps"])
            steps, callback = max(0, config["steps"] - supervisor.start), [supervisor, *own] if own else supervisor
            model.learn(steps, callback, log_interval=None, reset_num_timesteps=False)
        finally:
            watchdog.pause()
            reporter.end()
        supervisor.keep()
        return not supervisor.is_cut_short
    except (Stopped, KeyboardInterrupt) as stop:
        is_abrupt = isinstance(stop, KeyboardInterrupt)
        if not supervisor.has_folder or (is_abrupt and supervisor.start and not supervisor.has_begun):
            raise KeyboardInterrupt from None
        supervisor.keep_mid_step() if is_abrupt else supervisor.keep()
        return False
    except (Exception, SystemExit) as error:
        error.add_note(supervisor.rescue())
        raise
    finally:
        model.set_logger(Logger(None, []))
        supervisor.log.close()


def _heading(folder: RunFolder, config: Config, model: Any) -> list[str]:
    core, workers = getattr(model.policy, "core", None), config.get("workers", 1)
    network = f"core {getattr(core, '__name__', core)}" if isinstance(core, str | type) else type(model.policy).__name__
    envs = f"{workers} workers of " * (workers > 1) + f"{model.n_envs} env(s)"
    settings = f"{algo_label(config['algo'])}, {network}, {envs}, seed {config['seed']}"
    start = f"from step {model.num_timesteps:,} to" if model.num_timesteps else "for"
    choices = [f"horizon {config['memory_horizon']:,}"] if hint_in(config) else []
    choices += (
        [f"discount {model.gamma:.6g}"]
        if getattr(model, "gamma", None) and "gamma" not in (config.get("adaptive") or ())
        else []
    )
    choices += _pace(model, config["steps"], model.n_envs * workers)
    chosen = f"Chosen: {', '.join(choices)}. " if choices else ""
    path = f"It computes in {model.compute_path()}." if hasattr(model, "compute_path") else ""
    title = f"Training on {config['env']} ({settings}) {start} {config['steps']:,} steps in {folder.name}"
    return [title, chosen + path]


def _pace(model: Any, steps: int, n_envs: int) -> list[str]:
    """The rollout, and how many of those or of gradient steps there are in `steps`, as far as that is known."""
    if isinstance(model, OnPolicyAlgorithm) and "n_steps" in (getattr(model, "adaptive", None) or ()):
        return [f"rollout {n_envs} x {model.n_steps:,} steps and growing"]
    if isinstance(model, OnPolicyAlgorithm):
        sizes = steps, model.n_steps * n_envs, getattr(model, "rollout_growth", 1)
        grown = f" to {model.n_steps * largest_growth(*sizes):,}" * (largest_growth(*sizes) > 1)
        rollout, updates = f"{model.n_steps:,}{grown} steps", count_rollouts(*sizes)
    elif isinstance(model, OffPolicyAlgorithm):
        frequency, unit = model.train_freq  # type: ignore[misc]
        rollout, size = f"{frequency:,} {TrainFrequencyUnit(unit).value}{'s' * (frequency > 1)}", frequency * n_envs
        if unit != TrainFrequencyUnit.STEP:
            return [f"rollout {n_envs} x {rollout}"]
        each = size if model.gradient_steps < 0 else model.gradient_steps
        updates = each * max(0, math.ceil(steps / size) - int(model.learning_starts) // size)
    else:
        return []
    return [f"rollout {n_envs} x {rollout}", f"{updates:,} update{'s' * (updates != 1)}"]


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
        with limit_threads(count):
            yield
    finally:
        torch.set_num_threads(before)
