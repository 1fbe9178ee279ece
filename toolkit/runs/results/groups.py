"""Find runs, and put those together that differ only in their seed."""

import warnings
from pathlib import Path

from recall_rl.config.layers import Config, value_text
from recall_rl.config.trees import flattened
from recall_rl.runs.env_names import BOOKKEEPING, algo_label, short_name
from recall_rl.runs.files.folder import RunFolder

LONGEST_LABEL = 70
_INCIDENTAL = {"seed", *BOOKKEEPING}


def find_runs(paths: list[Path]) -> list[RunFolder]:
    """Each path is a run, or a folder with runs at any depth."""
    found: dict[Path, RunFolder] = {}
    for path in paths:
        if path.is_file() and len(paths) > 1:  # as `runs/*` gives, beside the folders
            continue
        inner = (summary.parent for summary in path.rglob("run.json"))
        candidates = [path, *sorted(inner, key=lambda one: (len(one.parts), one))]
        candidates = [one for one in candidates if one == path or one != RunFolder(one.parent).replaced]
        runs = [run for run in map(RunFolder, candidates) if run.summary.is_file() and run.progress.is_file()]
        if not runs:
            raise FileNotFoundError(f"There is no run folder at or under {path}")
        found |= {run.path.resolve(): run for run in runs}
    if not found:
        raise FileNotFoundError("Name run folders, not files")
    readable = [run for run in found.values() if _is_readable(run, is_only=len(found) == 1)]
    if not readable:
        raise ValueError("None of these runs can be read")
    return readable


def _is_readable(run: RunFolder, is_only: bool) -> bool:
    try:
        run.read_summary(), run.read_config(), run.read_rows()
    except (ValueError, OSError) as error:
        if is_only:
            raise
        warnings.warn(f"{run.path} is left out. {error}", stacklevel=1)
        return False
    return True


def _one_for_each_seed(runs: list[RunFolder]) -> list[RunFolder]:
    """The longest. A copy, or a repeat with the same seed, is no further sample."""
    seeds = {run: run.read_config().get("seed", run) for run in runs}
    kept = {seeds[run]: run for run in sorted(runs, key=lambda run: -len(run.read_rows()))[::-1]}
    for run in (run for run in runs if kept[seeds[run]] is not run):
        warnings.warn(f"{run.path} is left out: it has the seed and settings of {kept[seeds[run]].path}.", stacklevel=1)
    return [run for run in runs if kept[seeds[run]] is run]


def group_runs(runs: list[RunFolder]) -> tuple[str, dict[str, list[RunFolder]]]:
    """A title, and the groups by what tells them apart.

    Runs belong together if they were asked for alike, or came out alike: an older run's settings can vary by seed.
    """
    groups: list[tuple[Config, Config, list[RunFolder]]] = []
    for run in runs:
        asked, resolved = _essentials(run.read_summary()["requested"]), _essentials(run.read_config())
        members = next((found for other, same, found in groups if (asked and other == asked) or same == resolved), None)
        if members is None:
            groups.append((asked, resolved, members := []))
        members.append(run)
    chosen = dict.fromkeys(key for asked, _, _ in groups for key in asked)
    differing = [key for key in chosen if any(group[1].get(key) != groups[0][1].get(key) for group in groups)]
    labelled: dict[str, list[RunFolder]] = {}
    for _, resolved, members in groups:
        label = ", ".join(f"{key}={value_text(resolved[key])}" for key in differing if key in resolved)
        if len(label) > LONGEST_LABEL:
            label = str(members[0].path) + (" and others" if len(members) > 1 else "")
        label = label or ("defaults" if differing else algo_label(resolved.get("algo", "")))
        labelled[f"{label} ({members[0].path})" if label in labelled else label] = _one_for_each_seed(members)
    return ", ".join(dict.fromkeys(short_name(resolved.get("env", "")) for _, resolved, _ in groups)), labelled


def _essentials(config: Config) -> Config:
    return {key: value for key, value in flattened(config).items() if key not in _INCIDENTAL}
