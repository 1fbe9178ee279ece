"""`recall eval`, `record` and `export`."""

import contextlib
import json
import sys
from dataclasses import dataclass
from pathlib import Path

import recall_rl
from recall_rl.cli.output import notice, number, say, score_line, write
from recall_rl.config.layers import Config, assignments
from recall_rl.config.trees import merged
from recall_rl.runs.env_names import EDITOR, check_named_by_file, is_same_env, kind_of
from recall_rl.runs.folder import RunFolder, find_model


@dataclass
class Play:
    model: Path
    env: str | None
    env_args: list[str] | None
    episodes: int
    seed: int
    sample: bool
    max_steps: int

    def find(self, is_watched: bool = False) -> tuple[Path, Config]:
        """The model's file, and the config of the env to play in."""
        path = find_model(self.model)
        run = RunFolder.around(path)
        stored = run.read_config() if run else {}
        name = self.env or stored.get("env")
        if name is None:
            raise ValueError(f"{path} is not in a run folder, so name its env with --env")
        if run and not self.env:
            check_named_by_file(name, run.config, "--env")
        kept = ["previous_reward", *["env_kwargs", "self_play"] * is_same_env(name, stored.get("env", ""))]
        config: Config = {"env": name} | {key: stored[key] for key in kept if key in stored}
        if kind_of(name) == "godot" and (is_watched or name == EDITOR):  # one game, at its own speed
            unwanted = {"n_parallel", "speedup"}
            config["env_kwargs"] = {k: v for k, v in config.get("env_kwargs", {}).items() if k not in unwanted}
        return path, merged(config, {"env_kwargs": assignments(self.env_args or (), "--env-arg")})


def run_evaluation(play: Play, forget_every: int | None, as_json: bool, window: bool, gif: Path | None) -> None:
    path, config = play.find(is_watched=window)
    from recall_rl.runs.scoring import score_agent
    from recall_rl.runs.viewing import Viewer

    viewer = Viewer(window, gif)
    # What an env prints must not get into the JSON.
    with contextlib.closing(viewer), contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        score = score_agent(
            recall_rl.Agent.load(path),
            viewer.prepare(config),
            play.episodes,
            play.seed,
            deterministic=not play.sample,
            forget_every=forget_every,
            max_steps=play.max_steps,
            watch=viewer.watch if window or gif else None,
        )
        frames = viewer.save()
    if as_json:
        write(json.dumps({"model": str(path), "env": config["env"], "seed": play.seed} | score) + "\n", sys.stdout)
        return
    if gif is not None:
        say(f"Animation: {gif} ({frames:,} frames)")
    say(score_line(score))


def run_recording(play: Play, out: Path, force: bool) -> None:
    path, config = play.find()
    _check_free(out, force)
    from stable_baselines3.common.utils import set_random_seed

    from recall_rl.runs.environments import open_envs
    from recall_rl.runs.scoring import check_fit

    agent = recall_rl.Agent.load(path)
    with contextlib.closing(open_envs(config | {"seed": play.seed}, 1, play.max_steps)) as venv:
        check_fit(agent, venv, config["env"])
        venv.seed(play.seed)
        set_random_seed(play.seed)
        buffer = recall_rl.record(venv, agent, play.episodes, deterministic=not play.sample)
    buffer.save(out)
    episodes = list(buffer.episodes.values())
    mean = sum(float(episode.rewards.sum()) for episode in episodes) / len(episodes)
    steps = sum(episode.length for episode in episodes)
    say(f"Recorded {len(episodes):,} episodes ({steps:,} steps, mean return {number(mean)}) in {out}")
    if kind_of(config["env"]) == "pettingzoo":
        notice("Every other agent moved at random.")


def run_export(model: Path, out: Path | None, target: str, force: bool) -> None:
    path = find_model(model)
    if path.suffix.lower() == ".onnx":
        raise ValueError(f"{path} is an export already. Name the checkpoint or its run folder.")
    ending = {"onnx": ".onnx", "tensorflow": "_tensorflow"}.get(target, f"_{target}.onnx")
    if out is None or (out.is_dir() and target != "tensorflow"):
        out = (out or path.parent) / (path.stem + ending)
    if target != "tensorflow" and out.suffix.lower() != ".onnx":
        raise ValueError(f"--out must end in .onnx or be a folder that exists, not {out}")
    _check_free(out, force)
    from recall_rl.agents.export.targets import export

    beside = set(out.parent.glob("*"))
    export(recall_rl.load(path, device="cpu"), out, target)
    for written in dict.fromkeys([out, *sorted(set(out.parent.glob("*.gd")) - beside)]):
        say(f"Wrote {written}")


def _check_free(out: Path, force: bool) -> None:
    if not force and out.exists() and (out.is_file() or any(out.iterdir())):
        raise FileExistsError(f"{out} exists already. Replace it with --force, or change --out.")
