"""`recall train`."""

from pathlib import Path
from typing import Any

from recall_rl.cli.output import say, score_line
from recall_rl.cli.progress import reporter
from recall_rl.cli.request import read_layers, requested_config, require_env
from recall_rl.cli.signals import StopSignals
from recall_rl.runs.env_names import check_named_by_file, short_name
from recall_rl.runs.folder import RunFolder


def run_training(given: dict[str, Any], out: Path | None, resume: bool, force: bool) -> int:
    folder = None if out is None else RunFolder(out.expanduser())
    if folder is None and given["env"]:
        folder = _default_folder(given["env"])
    stored = folder.read_config() if folder and resume and folder.config.is_file() else {}
    requested = requested_config(*read_layers(given, "train", stored.get("algo")))
    folder = folder or _default_folder(require_env(requested, "train"))
    folder.check_for(resume, force)
    if force and "init_from" in requested and Path(requested["init_from"]) in map(Path.resolve, folder.files()):
        raise ValueError("--force would delete the checkpoint that --init-from names. Choose another --out.")
    if not resume:
        require_env(requested, "train")
    elif "env" not in requested:
        check_named_by_file(require_env(stored, "train"), folder.config, "recall train")

    from recall_rl.runs.training import train  # only now, as torch takes seconds

    signals = StopSignals()
    summary = train(folder, requested, reporter(), signals.caught, resume=resume, force=force)
    say(f"Model: {folder.model}")
    say(f"Learning curve: {folder.curve}")
    if summary["status"] != "finished":
        flag = "--resume in place of --force" if force else "--resume"
        say(f"Stopped at step {summary['steps']:,}. To continue, run the same command with {flag}.")
        return signals.exit_status
    say(score_line(summary["score"]))
    return 0


def _default_folder(env: str) -> RunFolder:
    return RunFolder(Path("runs", short_name(env)))
