"""`recall train`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recall_rl.cli.output import say, score_line
from recall_rl.cli.progress import reporter
from recall_rl.cli.request import read_layers, requested_config, require_env
from recall_rl.cli.signals import StopSignals
from recall_rl.runs.envs.names import check_named_by_file, is_unnamed, short_name
from recall_rl.runs.files.folder import RunFolder
from recall_rl.runs.order import Order
from recall_rl.runs.reports import Reporter
from recall_rl.workers import torchrun
from recall_rl.workers.training import train

if TYPE_CHECKING:
    from recall_rl.runs.training import Trained


def run_training(given: dict[str, Any], out: Path | None, resume: bool, force: bool) -> int:
    if given["env"] and given["env_option"]:
        raise ValueError("Name the env once: with --env or without")
    given["env"] = given["env"] or given["env_option"]
    folder = None if out is None else RunFolder(out.expanduser())
    if folder is None and given["env"]:
        folder = _default_folder(given["env"])
    stored = folder.read_config() if folder and resume and folder.config.is_file() else {}
    requested = requested_config(*read_layers(given, "train", stored.get("algo")))
    folder = folder or _default_folder(require_env(requested, "train"))
    if not torchrun.is_launched(requested):  # where it may be a restart, or another worker's folder
        folder.check_for(resume, force)
    if force and "init_from" in requested and Path(requested["init_from"]) in map(Path.resolve, folder.files()):
        raise ValueError("--force would delete the checkpoint that --init-from names. Choose another --out.")
    if not resume:
        require_env(requested, "train")
    elif "env" not in requested and not torchrun.is_follower(requested):
        name = require_env(stored, "train")
        check_named_by_file(stored, folder.config, "--env" if is_unnamed(name) else "recall train")

    signals = StopSignals()
    try:
        trained = train_aloud(folder, Order(requested, resume, force), reporter(), signals, signals.exit)
    except KeyboardInterrupt:
        return signals.exit_status
    if trained.summary["status"] == "finished":
        return 0
    if torchrun.is_follower(requested):
        return signals.exit_status
    flag = "--resume in place of --force" if force else "--resume"
    say(f"Stopped at step {trained.summary['steps']:,}. To continue, run the same command with {flag}.")
    return signals.exit_status


def train_aloud(
    folder: RunFolder, order: Order, voice: Reporter, signals: StopSignals, give_up: Callable[[], None]
) -> "Trained":
    """Train until a signal comes, and end with the score and the findings that need no further play."""
    with signals.caught() as should_stop:
        trained = train(folder, order, voice, should_stop, give_up)
    if torchrun.is_follower(order.requested):
        return trained
    from recall_rl.diagnosis.checks import closing_words  # only now, as torch takes seconds
    from recall_rl.runs.evaluations import tolerated

    voice.say(f"Model: {folder.model}")
    if folder.best_model.is_file():
        voice.say(f"Best model in evaluation: {folder.best_model}")
    voice.say(f"Learning curve: {folder.curve}")
    if trained.summary["status"] == "finished" and voice.is_heard:
        with tolerated("The run could not be checked for faults"):
            for line in closing_words(folder, trained):
                voice.say(line)
        voice.say(score_line(trained.summary["score"]))
    return trained


def _default_folder(env: str) -> RunFolder:
    return RunFolder(Path("runs", short_name(env)))
