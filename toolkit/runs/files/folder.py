"""The files of a run."""

import contextlib
import itertools
import json
import os
import re
import shutil
import warnings
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import filelock

from recall_rl.base.atomic import atomic_write, replace
from recall_rl.config.layers import Config, config_text, read_config
from recall_rl.runs.env_names import short_name
from recall_rl.runs.files.progress import Rows, read_progress, stand_in_for

FORMAT, VERSION = "recall-run", 1
STATUSES = "running", "stopped", "crashed", "finished"
CHECKPOINT_PREFIX = "model"
_CHECKPOINT = re.compile(rf"{CHECKPOINT_PREFIX}_(\d+)_steps(_\d+)?\.zip")
_EXPORT = re.compile(r".*\.onnx|diagnosis\.html|(best_)?model\w*(_tensorflow|_policy\.py|\.gd|\.h)")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.name = path  # as the user gave it, for messages
        self._point_at(path)

    def _point_at(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.summary = path / "run.json"
        self.model = path / "model.zip"
        self.best_model = path / "best_model.zip"
        self.checkpoints = path / "checkpoints"
        self.progress = path / "progress.csv"
        self.tensorboard = path / "tensorboard"
        self.curve = path / "curve.png"
        self.crash = path / "crash.log"
        self.game_log = path / "game.log"
        self.baseline = path / "baseline.json"
        self.launchers = path / ".launchers"
        self.replaced = path / ".replaced"

    @classmethod
    def named_after(cls, env: str) -> "RunFolder":
        return cls(Path("runs", short_name(env)))

    @classmethod
    def around(cls, file: Path) -> "RunFolder | None":
        """The run that a model or checkpoint lies in."""
        parent = file.absolute().parent
        folder = cls(parent.parent if parent.name == "checkpoints" else parent)
        return folder if folder.summary.is_file() else None

    def pin(self) -> None:
        """From now on it is this very folder, though an env may change the working folder."""
        self._point_at(self.path.absolute())
        self._identity = self.path.stat()

    def follow(self) -> bool:
        """Go along with a pinned folder that has been renamed. If it is gone, begin another and return False."""
        for path in itertools.chain([self.path], self.path.parent.glob("*")):
            with contextlib.suppress(OSError):
                if os.path.samestat(path.stat(), self._identity):
                    self.name = self.name if path == self.path else path
                    self._point_at(path)
                    return True
        names = (Path(f"{self.path}-{number}") if number > 1 else self.path for number in itertools.count(1))
        self.name = next(path for path in names if not path.exists())
        self.name.mkdir(parents=True)
        self._point_at(self.name)
        self.pin()
        return False

    def shown(self, file: Path) -> Path:
        return self.name / file.relative_to(self.path)

    def files(self) -> list[Path]:
        """Those that training writes, the summary last. Whatever else is in the folder belongs to the user."""
        events = sorted(self.tensorboard.glob("events.out.tfevents.*"))
        named = [self.model, self.best_model, self.progress, stand_in_for(self.progress), self.curve, self.crash]
        named += [self.game_log, self.baseline, self.launchers, self.config, self.summary]
        return [*self.saved_checkpoints(), *events, *(path for path in named if path.exists())]

    def saved_checkpoints(self) -> list[Path]:
        """Newest first."""
        matches = [(_CHECKPOINT.fullmatch(path.name), path) for path in self.checkpoints.glob("*.zip")]
        return [path for _, path in sorted(((int(match[1]), path) for match, path in matches if match), reverse=True)]

    def models(self) -> list[Path]:
        """Newest first. model.zip is as of the last orderly stop, which later checkpoints may have overtaken."""
        model = [self.model] if self.model.is_file() else []
        is_overtaken = self.summary.is_file() and self.read_summary()["status"] == "running"
        return self.saved_checkpoints() + model if is_overtaken else model + self.saved_checkpoints()

    def check_for(self, resume: bool, force: bool, init_from: str | None = None) -> None:
        if resume and force:
            raise ValueError("--resume continues a run and --force replaces it, so give only one of them")
        if resume and not self.config.is_file():
            raise FileNotFoundError(f"There is no run to resume in {self.name}")
        if not resume and self.config.exists() and not self.summary.exists():
            raise FileExistsError(f"{self.config} is not a run's, and training would overwrite it. Change --out.")
        if not resume and not force and (files := self.files()):
            raise FileExistsError(
                f"{self.name} holds a run already ({files[-1].name}). Continue it with --resume, replace it with "
                "--force, or change --out. In Python, those are resume=True, force=True and out=."
            )
        if force and init_from and Path(init_from) in map(Path.resolve, self.files()):
            raise ValueError("--force would delete the checkpoint that --init-from names. Choose another --out.")

    def put_exports_away(self) -> Path | None:
        """Into a new folder inside this one, which is returned: they must not pass for a later model's."""
        found = [path for place in (self.path, self.checkpoints) for path in place.glob("*")]
        if not (exports := [path for path in found if _EXPORT.fullmatch(path.name)]):
            return None
        names = (self.path / f"old_exports_{number}" for number in itertools.count(1))
        (target := next(path for path in names if not path.exists())).mkdir()
        for path in exports:
            path.rename(target / path.name)
        return self.shown(target)

    def clear(self) -> None:
        for path in self.files():
            try:
                path.unlink()
            except PermissionError:  # on Windows, while another program shows it
                if path.suffix not in (".csv", ".png"):
                    raise

    def set_aside(self) -> None:
        """As `clear`, but a run that has a model stays in `replaced` until `drop_replaced`."""
        if self.models():
            self.drop_replaced()
            for path in self.files():
                target = self.replaced / path.relative_to(self.path)
                target.parent.mkdir(parents=True, exist_ok=True)
                (shutil.copy if path.suffix in (".csv", ".png") else replace)(path, target)
        self.put_exports_away()
        self.clear()

    def drop_replaced(self) -> None:
        if self.replaced.is_dir():
            shutil.rmtree(self.replaced)

    def read_config(self) -> Config:
        return read_config(self.config)[0]

    def write_config(self, config: Config) -> None:
        write_text(self.config, config_text(config))

    def read_rows(self) -> Rows:
        """The log, from its stand-in if progress.csv was open in another program and so fell behind."""
        logs = [read_progress(path) for path in (self.progress, stand_in_for(self.progress)) if path.is_file()]
        if len(logs) == 2 and stand_in_for(self.progress).stat().st_mtime < self.progress.stat().st_mtime:
            return max(logs, key=len)
        return logs[-1] if logs else []

    def read_summary(self) -> dict[str, Any]:
        """The other files say all that matters, so one that is empty or cut off counts as that of a killed run."""
        try:
            summary = json.loads(self.summary.read_bytes())
        except (ValueError, RecursionError):
            warnings.warn(f"{self.summary} is empty or damaged, so the run counts as unfinished.", stacklevel=1)
            return {"status": "running", "steps": 0, "score": None, "requested": {}}
        if not isinstance(summary, dict) or summary.get("format") != FORMAT or type(summary.get("version")) is not int:
            raise ValueError(f"{self.summary} is not the summary of a Recall run")
        if summary["version"] > VERSION:
            raise ValueError(f"{self.path} is a version {summary['version']} run folder. Upgrade Recall to open it.")
        score = summary.setdefault("score", None)
        checks = {
            "status": summary.get("status") in STATUSES,
            "steps": isinstance(summary.get("steps"), int),
            "requested": isinstance(summary.get("requested"), dict),
            "score": score is None or (isinstance(score, dict) and isinstance(score.get("mean_return"), int | float)),
        }
        for name in (name for name, is_sound in checks.items() if not is_sound):
            raise ValueError(f"{self.summary} is damaged: its {name} is {summary.get(name)!r:.60}")
        return summary

    def write_summary(self, status: str, steps: int, requested: Config, score: dict[str, Any] | None = None) -> None:
        """`requested` is what the user set, before the preset filled in the rest."""
        header = {"format": FORMAT, "version": VERSION, "recall": version("recall-rl")}
        fields = {"status": status, "steps": steps, "score": score, "requested": requested}
        write_text(self.summary, json.dumps(header | fields, indent=2, default=lambda number: number.item()) + "\n")

    def publish(self, checkpoint: Path) -> None:
        with open(checkpoint, "rb") as source, atomic_write(self.model) as target:
            shutil.copyfileobj(source, target)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system releases the lock when its process dies, so none is ever stale."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, and a run needs a folder")
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise RuntimeError(f"{folder} is in use by another process. Wait for it, or choose another --out.") from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # a command that got nowhere leaves no folder
            if is_new and [path.name for path in folder.iterdir()] == [".lock"]:
                (folder / ".lock").unlink()
                folder.rmdir()
        lock.release()


def find_model(path: Path) -> Path:
    """A model's file, from itself or from its run's folder."""
    if path.is_dir():
        if models := RunFolder(path).models():
            return models[0]
        raise FileNotFoundError(f"The folder {path} holds no model.zip and no checkpoints")
    for candidate in path, Path(f"{path}.zip"):
        if candidate.is_file():
            return candidate
    raise FileNotFoundError(f"There is no model or run folder at {path}")


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())
