"""`recall config`, `inspect` and `plot`."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any

from recall_rl.config.layers import config_text, read_config, value_text
from recall_rl.runs.console.output import notice, say, write
from recall_rl.runs.files.folder import RunFolder
from recall_rl.runs.files.progress import MEAN_RETURN


def run_translation(file: Path, behavior: str | None) -> None:
    config, notices = read_config(file, behavior)
    for text in notices:
        notice(text)
    write(config_text(config), sys.stdout)


def run_inspection(path: Path, as_json: bool) -> None:
    from recall_rl.runs.files.describing import describe

    facts = describe(path)
    if as_json:
        write(json.dumps(facts) + "\n", sys.stdout)
    else:
        _say_tree(facts, "")


def run_plot(paths: list[Path], out: Path, metric: str, env: str | None, wrappers: list[str] | None) -> None:
    from recall_rl.runs.results.curves import draw_groups
    from recall_rl.runs.results.groups import find_runs, group_runs

    runs = find_runs(paths)
    title, groups = group_runs(runs)
    place = out.absolute()  # an env may change the working folder
    random_score = None if env is None else _random_score(runs[0].model, env, wrappers)
    for text in draw_groups(groups, title, place, metric, random_score):
        notice(text)
    say(f"Found {sum(map(len, groups.values()))} run(s) in {len(groups)} group(s). Plot: {out}")


def _random_score(model: Path, env: str, wrappers: list[str] | None) -> float | None:
    from recall_rl.agents.acting.players import RandomPlayer
    from recall_rl.runs.console.signals import stoppable
    from recall_rl.runs.envs.building import open_envs
    from recall_rl.runs.envs.stored import env_config_for
    from recall_rl.runs.playing import Budget, play
    from recall_rl.runs.scoring import cut_of

    cut, is_episodic = cut_of(model), any(MEAN_RETURN in row for row in RunFolder(model.parent).read_rows())
    with stoppable(), contextlib.closing(open_envs(env_config_for(model, env, {}, wrappers=wrappers), 1, cut)) as venv:
        played = play(RandomPlayer(venv.action_space, 0), venv, Budget(100, seconds=5, patience=15, warms_up=True), 0)
    if is_episodic and played.typical_return is None:
        notice("Too few of a random policy's episodes ended to give it a score.")
    return played.typical_return if is_episodic else played.reward_per_step


def _say_tree(tree: dict[str, Any], indent: str) -> None:
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            say(f"{indent}{name}:")
            _say_tree(value, indent + "  ")
        else:
            say(f"{indent}{name}: {f'{value:.6g}' if isinstance(value, float) else value_text(value)}")
