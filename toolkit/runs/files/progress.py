"""Tables of numbers as CSV."""

import contextlib
import csv
import io
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from recall_rl.base.atomic import atomic_write

STEPS = "time/total_timesteps"
MEAN_RETURN, LOW_RETURN, HIGH_RETURN = (f"rollout/ep_rew_{name}" for name in ("mean", "min", "max"))
MEAN_LENGTH = "rollout/ep_len_mean"
STEP_REWARD, LOW_REWARD, HIGH_REWARD = (f"rollout/reward_{name}" for name in ("per_step", "min", "max"))
EVAL_RETURN, EVAL_LENGTH = "eval/mean_reward", "eval/mean_ep_length"  # the names that SB3 gives them
INFO, INFO_PER_STEP = "info/", "info_per_step/"
SPEED, UPDATES, CLONING_LOSS = "time/fps", "train/n_updates", "cloning/loss"
LESSON = "lesson/"
RECENT_EPISODES = 40  # that a row's returns are taken over
_OWN_GROUPS = "time", "rollout", "train", "eval", "info", "info_per_step"  # where text is damage, and not a note
_DECIMAL_COMMA = re.compile(r"\s*[-+]?[\d.]*,\d+([eE][-+]?\d+)?\s*")
Rows = list[dict[str, float]]


def read_progress(path: Path) -> Rows:
    """The numbers of each row, also after a spreadsheet has saved the file."""
    return [numbers for numbers, _ in _read(path)]


def read_notes(path: Path) -> dict[float, dict[str, str]]:
    """By step, the cells of the columns that a user has added, just as they were written."""
    return {numbers[STEPS]: notes for numbers, notes in _read(path)}


def column_name(name: object) -> str:
    """Fit for one cell of the header, and the same once it has been read back."""
    return " ".join("".join(one if one.isprintable() else " " for one in str(name)).split())


def _read(path: Path) -> Iterator[tuple[dict[str, float], dict[str, str]]]:
    """A last line that a killed run left short of cells is skipped."""
    text = path.read_bytes().decode("utf-8-sig", errors="replace").rstrip("\0")
    lines = io.StringIO(text, newline="").readlines()
    first = next((index for index, line in enumerate(lines) if STEPS in line.lower()), None)
    if first is None:
        raise ValueError(f"Cannot read {path}: no line names the column {STEPS}")
    beside = re.search(rf'([,;\t]?)[" ]*{STEPS}[" ]*([,;\t]?)', lines[first].lower())
    separator = (beside[2] or beside[1] or ",") if beside else ","
    try:
        header, *table = csv.reader(lines[first:], delimiter=separator)
    except csv.Error as error:
        raise ValueError(f"Cannot read {path}: {error}") from None
    header = [name.strip() if STEPS in lines[first] else name.strip().lower() for name in header]
    if STEPS not in header:
        raise ValueError(f"Cannot read {path}: line {first + 1} should have commas between its names")
    if table and not text.endswith(("\n", "\r")) and len(table[-1]) < len(header):
        table.pop()
    rows = [{name: cell for name, cell in zip(header, line, strict=False) if cell.strip()} for line in table]
    # Where the comma is the decimal mark, a point may group thousands, and is refused.
    has_commas = separator != "," and any(_DECIMAL_COMMA.fullmatch(cell) for row in rows for cell in row.values())
    marks = str.maketrans(",.", ".,") if has_commas else {}
    for number, row in enumerate(rows, first + 2):
        numbers, notes = {}, {name: cell for name, cell in row.items() if "/" not in name}
        for name, cell in row.items():
            try:
                numbers[name] = float(cell.translate(marks))
            except ValueError as error:
                if name.partition("/")[0] in _OWN_GROUPS and "/" in name:
                    raise ValueError(f"Cannot read {path}: line {number}: {error}") from None
                notes[name] = cell
        if numbers.get(STEPS, 0) % 1:
            raise ValueError(f"Cannot read {path}: line {number}: {numbers[STEPS]} is no whole number of steps")
        if STEPS in numbers:
            yield numbers, notes


def columns(rows: Rows, *names: str) -> np.ndarray:
    """[1 + len(names), rows]: the steps first, from the rows where all are finite."""
    table = np.array([[row.get(name, np.nan) for name in (STEPS, *names)] for row in rows]).reshape(-1, 1 + len(names))
    table = table[np.isfinite(table).all(axis=1)]
    return table[np.argsort(table[:, 0], kind="stable")].T


def stand_in_for(path: Path) -> Path:
    return path.with_suffix(f".latest{path.suffix}")


def write_table(path: Path, rows: Iterable[Iterable[Any]]) -> Path:
    """Returns where it went: Windows lets nothing change a file that is open in Excel, so that gets a stand-in."""
    text, stand_in = csv_text(rows).encode(), stand_in_for(path)
    try:
        if path.exists():
            open(path, "ab").close()  # fails at once, where a replacement would be tried for a while
        with atomic_write(path) as file:
            file.write(text)
    except PermissionError:
        is_news = not stand_in.exists()
        with atomic_write(stand_in) as file:
            file.write(text)
        if is_news:
            warnings.warn(f"{path} is open in another program. Until it is closed, see {stand_in.name}.", stacklevel=1)
        return stand_in
    with contextlib.suppress(PermissionError):
        stand_in.unlink(missing_ok=True)
    return path


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([map(_cell, row) for row in rows])
    return text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    # A spreadsheet would run such text as a formula.
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
