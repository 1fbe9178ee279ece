"""Save during training, and keep the folder small."""

import contextlib
import math
import os
import re
import secrets
import warnings
from itertools import count
from pathlib import Path
from typing import Any

from stable_baselines3.common import callbacks

from recall_rl.agents.checkpoints.errors import CheckpointError
from recall_rl.agents.checkpoints.manifest import read_manifest
from recall_rl.agents.sb3.checkpoints.replay import REPLAY
from recall_rl.agents.sb3.checkpoints.saving import save_model
from recall_rl.base.arguments import check_flag, check_integer, check_steps

# On the model, and so in its checkpoints: a resumed run knows its earlier files by it.
RUN_ID = "_saved_run_id"


class CheckpointCallback(callbacks.CheckpointCallback):
    """SB3's, with its arguments. It saves between rollouts, so that a resumed run is exact.

    :param save_freq: Steps of each env between checkpoints, as in SB3; that is `save_freq * n_envs` timesteps.
    :param save_replay_buffer: Store the replay buffer in each checkpoint.
    :param save_vecnormalize: Has no effect, since a checkpoint always holds the statistics.
    :param keep_checkpoints: How many of the newest to keep, or None for all. The best is kept besides: the one saved
        when the latest training episodes had the highest mean return.
    """

    _needs_locals = False

    def __init__(
        self,
        save_freq: int,
        save_path: str | os.PathLike[str],
        name_prefix: str = "rl_model",
        save_replay_buffer: bool = False,
        save_vecnormalize: bool = False,
        verbose: int = 0,
        keep_checkpoints: int | None = 5,
    ) -> None:
        save_freq = check_steps("save_freq", save_freq, 1)
        if not isinstance(name_prefix, str) or os.path.basename(name_prefix) != name_prefix:
            raise ValueError(f"name_prefix must be the start of a file's name, with no folder, not {name_prefix!r}")
        save_replay_buffer = check_flag("save_replay_buffer", save_replay_buffer)
        super().__init__(save_freq, os.fspath(save_path), name_prefix, save_replay_buffer, save_vecnormalize, verbose)
        if keep_checkpoints is not None:
            check_integer("keep_checkpoints", keep_checkpoints, 1)
        self.keep_checkpoints = keep_checkpoints
        self._periods_saved = 0

    def _init_callback(self) -> None:
        super()._init_callback()
        steps = self.model.num_timesteps
        # A run that is resumed from before its last checkpoint is a new branch, and leaves the old one's files alone.
        if steps == 0 or RUN_ID not in vars(self.model) or any(later > steps for later, _, _ in self._own_files()):
            vars(self.model)[RUN_ID] = secrets.token_hex(8)
        self._periods_saved = self._periods()

    def _on_rollout_start(self) -> None:
        if self._periods() > self._periods_saved:
            self._save()

    def _on_training_end(self) -> None:
        self._on_rollout_start()

    def _on_step(self) -> bool:
        # Under an event, such as EvalCallback's new best, this is the only call that arrives.
        if self.parent is not None and self.n_calls % self.save_freq == 0:
            self._save()
        return True

    def _periods(self) -> int:
        return self.model.num_timesteps // (self.save_freq * self.model.n_envs)

    def _save(self, **trees: Any) -> None:
        model, path = self.model, self._free_path()
        self.num_timesteps, self._periods_saved = model.num_timesteps, self._periods()
        returns = [float(episode["r"]) for episode in model.ep_info_buffer or ()]
        score = sum(returns) / len(returns) if returns else math.nan
        note = {"run": vars(model)[RUN_ID], "file": path.name, "mean_return": score if math.isfinite(score) else None}
        include = [REPLAY] if self.save_replay_buffer and hasattr(model, REPLAY) else []
        save_model(model, path, include=include, note=note, **trees)
        if self.verbose >= 2:
            print(f"Saved a checkpoint to {path}")
        if self.keep_checkpoints is not None:
            self._prune(self.keep_checkpoints)

    def _free_path(self) -> Path:
        """SB3's name, unless a file that this run did not write has it."""
        stem = f"{self.name_prefix}_{self.model.num_timesteps}_steps"
        paths = (Path(self.save_path, f"{stem}_{number}.zip" if number > 1 else f"{stem}.zip") for number in count(1))
        path = next(path for path in paths if not os.path.lexists(path) or self._own_note(path))
        if path.stem != stem:
            warnings.warn(f"{stem}.zip is not this run's file, so this checkpoint is {path}", stacklevel=2)
        return path

    def _own_files(self) -> list[tuple[int, float | None, Path]]:
        """The step count, mean return and path of each checkpoint of this run, the newest first."""
        pattern, found = re.compile(rf"{re.escape(self.name_prefix)}_(\d+)_steps(_\d+)?\.zip"), []
        for path in Path(self.save_path).iterdir():
            if (match := pattern.fullmatch(path.name)) and (note := self._own_note(path)):
                found.append((int(match[1]), note["mean_return"], path))
        return sorted(found, key=lambda item: item[0], reverse=True)

    def _prune(self, keep: int) -> None:
        found = self._own_files()
        scored = [(score, steps, path) for steps, score, path in found if score is not None]
        for path in {path for _, _, path in found[keep:]} - {max(scored)[2] if scored else None}:
            with contextlib.suppress(OSError):  # open elsewhere, on Windows; the next save tries again
                path.unlink()

    def _own_note(self, path: Path) -> dict[str, Any] | None:
        """What this run noted in the file. None for any other file, and for a copy under a new name."""
        with contextlib.suppress(CheckpointError, OSError, LookupError, TypeError):
            note = (read_manifest(path) or {})["note"]
            if (note["file"], note["run"]) == (path.name, vars(self.model)[RUN_ID]) and not path.is_symlink():
                return note
        return None
