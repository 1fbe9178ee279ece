"""`recall train`."""

from pathlib import Path
from typing import Any

from recall_rl.cli.request import read_layers, require_env
from recall_rl.foreground import train_in_foreground
from recall_rl.runs.console.output import say
from recall_rl.runs.console.progress import reporter
from recall_rl.runs.console.signals import StopSignals
from recall_rl.runs.env_names import algo_named_by_file, check_named_by_file, is_unnamed, short_name
from recall_rl.runs.files.folder import RunFolder
from recall_rl.runs.request import RunRequest, requested_config
from recall_rl.workers import torchrun


def run_training(given: dict[str, Any], out: Path | None, resume: bool, force: bool) -> int:
    folder = None if out is None else RunFolder(out.expanduser())
    if folder is None and given["env"]:
        folder = _default_folder(given["env"])
    stored = folder.read_config() if folder and resume and folder.config.is_file() else {}
    algo = algo_named_by_file(stored, folder.config) if folder and not given["algo"] else None
    requested = requested_config(*read_layers(given, "train", algo))
    folder = folder or _default_folder(require_env(requested, "train"))
    if not torchrun.is_launched(requested):  # where it may be a restart, or another worker's folder
        folder.check_for(resume, force, requested.get("init_from"))  # before torch has loaded
    if not resume:
        require_env(requested, "train")
    elif "env" not in requested and not torchrun.is_follower(requested):
        name = require_env(stored, "train")
        check_named_by_file(stored, folder.config, "--env" if is_unnamed(name) else "recall train")

    signals = StopSignals()
    try:
        trained = train_in_foreground(folder, RunRequest(requested, resume, force), reporter(), signals, signals.exit)
    except KeyboardInterrupt:
        return signals.exit_status
    if trained.summary["status"] == "finished":
        return 0
    if torchrun.is_follower(requested):
        return signals.exit_status
    flag = "--resume in place of --force" if force else "--resume"
    say(f"Stopped at step {trained.summary['steps']:,}. To continue, run the same command with {flag}.")
    return signals.exit_status


def _default_folder(env: str) -> RunFolder:
    return RunFolder(Path("runs", short_name(env)))
