"""All that the checks go by."""

import math
from functools import cached_property
from pathlib import Path

import gymnasium as gym
import numpy as np

from recall_rl.agents.checkpoints.manifest import MODEL_FORMAT, read_manifest
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.config.layers import Config
from recall_rl.diagnosis.recording import Recording
from recall_rl.runs.console.output import way_name
from recall_rl.runs.files.describing import noted_score
from recall_rl.runs.files.folder import RunFolder
from recall_rl.runs.files.progress import (
    HIGH_RETURN,
    LESSON,
    MEAN_LENGTH,
    MEAN_RETURN,
    RECENT_EPISODES,
    STEP_REWARD,
    STEPS,
    Rows,
    columns,
)
from recall_rl.runs.playing import Played
from recall_rl.runs.samples import FEWEST_EPISODES, FEWEST_PAIRS, Sample, sample_of
from recall_rl.wrappers.curriculum.lessons import read_parameters

NEAR_THE_GOAL = 0.9  # of the way there from a random policy's score


class Evidence:
    """It starts from a model's file and its run's. What is not measured stays None or empty, and no check uses it."""

    actions: ActionSpec

    def __init__(self, path: Path, folder: RunFolder | None) -> None:
        manifest = None if path.suffix.lower() == ".onnx" else read_manifest(path)
        if manifest is None or manifest["format"] != MODEL_FORMAT:
            raise ValueError(f"{path} does not say how it was trained. Name a run folder, or a checkpoint of Recall's.")
        self.settings: Config = manifest["settings"]  # the constructor's arguments, as far as they are plain data
        self.steps, self.n_envs, self.is_normalized = (
            manifest[key] for key in ("num_timesteps", "n_envs", "vec_normalize")
        )
        config, self._folder = folder.read_config() if folder else {}, folder
        self.workers, self.env_workers = (config.get(name) or 1 for name in ("workers", "env_workers"))
        self.rows = [row for row in folder.read_rows() if row[STEPS] <= self.steps] if folder else []
        self.task_rows = rows_of_the_task(self.rows, config)
        summary = folder.read_summary() if folder and folder.summary.is_file() else {}
        self.stored_score: Config = (summary.get("steps") == self.steps and summary["score"]) or {}  # of this model
        self.is_other_env = False  # whether it plays with other arguments than it trained with
        self.has_logged_episodes = any(MEAN_RETURN in row for row in self.rows)
        self.longest_unended = 0  # steps, if no episode ends
        self.threshold: float | None = None  # the score at which the env calls itself solved
        self.way = "deterministic"  # how the model plays unless it is told, or "sampled"
        self.plays: dict[str, Played] = {}  # "random", "deterministic" and "sampled"
        self.in_training: Sample | None = None  # the last episodes, which stand in for sampled play
        self.recordings: dict[str, Recording] = {}
        self.notes: list[str] = []

    @property
    def is_endless(self) -> bool:
        """Then scores are rewards per step."""
        return self.longest_unended > 0

    @cached_property
    def samples(self) -> dict[str, Sample]:
        """The run's own episodes stand in where a slow env has given few fresh ones."""
        samples = {} if self.is_other_env or self.is_endless else dict(self.stored)
        for name, played in self.plays.items():
            if (fresh := sample_of(played, self.is_endless)) is not None:
                is_enough = name not in samples or len(fresh.values) >= min(FEWEST_PAIRS, len(samples[name].values))
                samples[name] = fresh if is_enough else samples[name]
        return samples

    @cached_property
    def stored(self) -> dict[str, Sample]:
        way = way_name(self.stored_score.get("deterministic", True))
        returns = {"random": self.stored_score.get("random_returns"), way: self.stored_score.get("returns")}
        return {name: Sample(np.array(one)) for name, one in returns.items() if len(one or ()) >= FEWEST_EPISODES}

    @property
    def random(self) -> Sample | None:
        return self.samples.get("random")

    @property
    def sampled(self) -> Sample | None:
        return self.samples.get("sampled", self.in_training)

    @property
    def own(self) -> list[Sample]:
        return [sample for sample in (self.samples.get("deterministic"), self.sampled) if sample is not None]

    @property
    def best(self) -> Sample | None:
        """The better of the agent's two ways to play."""
        return max(self.own, key=lambda sample: sample.mean, default=None)

    @property
    def is_compared(self) -> bool:
        """Whether both the agent and a random policy have played enough to be judged."""
        return self.random is not None and bool(self.own)

    @property
    def has_failed(self) -> bool:
        """Whether it is known to be no better than random."""
        return self.random is not None and bool(self.own) and not any(one.beats(self.random) for one in self.own)

    @property
    def has_learned(self) -> bool:
        return self.is_compared and not self.has_failed

    @property
    def is_self_play(self) -> bool:
        """Then the log's returns are against an opponent that learns too, and say little."""
        return any(name.startswith("self_play/") for row in self.rows[-1:] for name in row)

    @property
    def best_episode(self) -> float:
        logged = [] if self.is_self_play else columns(self.task_rows, HIGH_RETURN)[1].tolist()
        return max([*logged, *(float(one.values.max()) for one in self.samples.values())], default=math.nan)

    @cached_property
    def is_solved(self) -> bool:
        """Whether it is near the env's own threshold or, without one, near the best episode that was ever seen."""
        if not self.has_learned or self.best is None or self.random is None:
            return False
        goal = self.best_episode if self.threshold is None or self.is_endless else self.threshold
        return self.best.mean - self.random.mean >= NEAR_THE_GOAL * (goal - self.random.mean)

    @property
    def curve(self) -> np.ndarray:
        """[2, rows]: the steps, and the score in training."""
        return columns([] if self.is_self_play else self.task_rows, STEP_REWARD if self.is_endless else MEAN_RETURN)

    @property
    def best_checkpoint(self) -> Path | None:
        """Among those of the last lessons, unless an evaluation has chosen one."""
        if (folder := self._folder) is None or folder.best_model.is_file():
            return folder.shown(folder.best_model) if folder else None
        since = 0 if self.task_rows is self.rows else self.task_rows[0][STEPS]
        recent = [path for path in folder.saved_checkpoints() if int(path.name.split("_")[1]) >= since]
        best = max(recent, key=noted_score, default=None)
        return folder.shown(best) if best and noted_score(best) > -math.inf else None

    @property
    def unit(self) -> str:
        return "reward per step" if self.is_endless else "mean return"


def threshold_of(config: Config) -> float | None:
    """The registered one. Other arguments may make it another task, to which that does not apply."""
    spec = gym.registry.get(config["env"].rpartition(":")[2])
    if spec is None or any(spec.kwargs.get(key, ...) != value for key, value in config.get("env_kwargs", {}).items()):
        return None
    return spec.reward_threshold


def rows_of_the_task(rows: Rows, config: Config) -> Rows:
    """Those whose returns were all earned in the last lessons: an earlier lesson is another task."""
    lessons = read_parameters(config.get("env_parameters", {}))
    last = {name: number for row in rows for name, number in row.items() if name.startswith(LESSON)}
    last |= {LESSON + name: len(course) - 1 for name, course in lessons.items() if len(course) > 1}
    if not last:
        return rows
    rows = [row for row in rows if all(row.get(name) == number for name, number in last.items())]
    lag = RECENT_EPISODES + config.get("n_envs", 1)  # the episodes in a row's mean, and those that were running
    return [row for row in rows if row[STEPS] - rows[0][STEPS] >= lag * row.get(MEAN_LENGTH, 1)]


def smoothed(values: np.ndarray) -> np.ndarray:
    """The running median over a tenth of the values."""
    half = len(values) // 20
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(values, half, mode="reflect"), 2 * half + 1)
    return np.median(windows, axis=1)
