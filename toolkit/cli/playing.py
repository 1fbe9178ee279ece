"""`recall eval`, `record` and `export`."""

import contextlib
import json
import sys
from dataclasses import dataclass
from pathlib import Path

import recall_rl
from recall_rl.config.layers import Config, assignments
from recall_rl.runs.console.output import notice, say, score_line, write
from recall_rl.runs.console.signals import stoppable
from recall_rl.runs.env_names import kind_of
from recall_rl.runs.envs.stored import env_config_for
from recall_rl.runs.files.folder import find_model
from recall_rl.runs.reports import number


@dataclass
class Play:
    model: Path
    env: str | None
    env_args: list[str] | None
    episodes: int
    seed: int
    sample: bool
    max_steps: int | None
    wrappers: list[str] | None

    def find(self, is_watched: bool = False) -> tuple[Path, Config]:
        """The model's file, and the config of the env to play in."""
        path, env_kwargs = find_model(self.model), assignments(self.env_args or (), "--env-arg")
        config = env_config_for(path, self.env, env_kwargs, is_watched, self.wrappers)
        if self.max_steps is not None and kind_of(config["env"]) != "gymnasium":
            notice("--max-steps has no effect: only a Gymnasium env's episodes can be cut off.")
        return path, config


def run_evaluation(play: Play, forget_every: int | None, as_json: bool, window: bool, gif: Path | None) -> None:
    path, config = play.find(is_watched=window)
    from stable_baselines3.common.vec_env import VecEnv

    from recall_rl.runs.console.progress import Lines
    from recall_rl.runs.scoring import cut_of, score_agent
    from recall_rl.runs.viewing import Viewer

    viewer, lines = Viewer(window, gif and gif.absolute()), Lines()  # an env may change the working folder

    def watch(venv: VecEnv, episodes: int) -> None:
        viewer.watch(venv)
        lines.show_play(episodes, play.episodes)

    # What an env prints must not get into the JSON.
    with stoppable(), contextlib.closing(viewer), contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        score = score_agent(
            recall_rl.Agent.load(path),
            viewer.prepare(config),
            play.episodes,
            play.seed,
            deterministic=not play.sample,
            forget_every=forget_every,
            cut=cut_of(path, play.max_steps),
            watch=watch,
            wrap=viewer.wrap if window or gif else None,
        )
        frames = viewer.save()
    _say_if_cut(play, score["cut_short"], max(score["lengths"]))
    if as_json:
        write(json.dumps({"model": str(path), "env": config["env"], "seed": play.seed} | score) + "\n", sys.stdout)
        return
    if gif is not None:
        say(f"Animation: {gif} ({frames:,} frames)")
    say(score_line(score))


def run_recording(play: Play, out: Path, force: bool) -> None:
    path, config = play.find()
    _check_free(out, force)
    from recall_rl.agents.sb3.playing import seeded
    from recall_rl.runs.envs.building import open_envs
    from recall_rl.runs.scoring import cut_of, fitted_to

    place = out.absolute()  # an env may change the working folder
    agent, cut = recall_rl.Agent.load(path), cut_of(path, play.max_steps)
    with stoppable(), contextlib.closing(open_envs(config | {"seed": play.seed}, 1, cut)) as venv:
        fitted_to(agent, venv, config["env"])
        with seeded(venv, play.seed):
            buffer = recall_rl.record(venv, agent, play.episodes, deterministic=not play.sample)
    buffer.save(place)
    episodes = list(buffer.episodes.values())
    mean = sum(float(episode.rewards.sum()) for episode in episodes) / len(episodes)
    steps = sum(episode.length for episode in episodes)
    say(f"Recorded {len(episodes):,} episodes ({steps:,} steps, mean return {number(mean)}) in {out}")
    _say_if_cut(play, sum(one.length == cut.steps and bool(one.truncated[-1]) for one in episodes), cut.steps)
    if kind_of(config["env"]) == "pettingzoo" and not config.get("team"):
        notice("Every other agent moved at random.")


def _say_if_cut(play: Play, count: int, steps: int) -> None:
    if count:
        notice(f"{count} of {play.episodes} episodes were cut off at {steps:,} steps. --max-steps moves that limit.")


def run_export(model: Path, out: Path | None, target: str, force: bool) -> None:
    path = find_model(model)
    if path.suffix.lower() == ".onnx":
        raise ValueError(f"{path} is an export already. Name the checkpoint or its run folder.")
    from recall_rl.agents.export.targets import export, name_for

    name = name_for(path.stem, target)
    if out is None or (out.is_dir() and target != "tensorflow"):
        out = (out or path.parent) / name
    if target != "tensorflow" and not out.suffix:
        raise ValueError(f"--out must be a folder that exists or a name such as {name}, not {out}")
    _check_free(out, force)
    for written in export(recall_rl.load(path, device="cpu"), out, target):
        say(f"Wrote {written}")


def _check_free(out: Path, force: bool) -> None:
    if not force and out.exists() and (out.is_file() or any(out.iterdir())):
        raise FileExistsError(f"{out} exists already. Replace it with --force, or change --out.")
