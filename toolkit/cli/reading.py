"""`recall config`, `inspect` and `plot`."""

import json
import sys
from pathlib import Path
from typing import Any

from recall_rl.cli.output import notice, say, write
from recall_rl.config.layers import config_text, read_config, value_text


def run_translation(file: Path, behavior: str | None) -> None:
    config, notices = read_config(file, behavior)
    for text in notices:
        notice(text)
    write(config_text(config), sys.stdout)


def run_inspection(path: Path, as_json: bool) -> None:
    from recall_rl.runs.describing import describe

    facts = describe(path)
    if as_json:
        write(json.dumps(facts) + "\n", sys.stdout)
    else:
        _say_tree(facts, "")


def run_plot(paths: list[Path], out: Path, metric: str) -> None:
    from recall_rl.runs.curves import draw_groups
    from recall_rl.runs.groups import find_runs, group_runs

    title, groups = group_runs(find_runs(paths))
    for text in draw_groups(groups, title, out, metric):
        notice(text)
    say(f"Found {sum(map(len, groups.values()))} run(s) in {len(groups)} group(s). Plot: {out}")


def _say_tree(tree: dict[str, Any], indent: str) -> None:
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            say(f"{indent}{name}:")
            _say_tree(value, indent + "  ")
        else:
            say(f"{indent}{name}: {f'{value:.6g}' if isinstance(value, float) else value_text(value)}")
