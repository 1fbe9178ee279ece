"""Tables of numbers as CSV."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

STEPS = "time/total_timesteps"
MEAN_RETURN, LOW_RETURN, HIGH_RETURN = (f"rollout/ep_rew_{name}" for name in ("mean", "min", "max"))


def read_progress(path: Path) -> list[dict[str, float]]:
    """Rows without their empty cells. A last line that a killed run left unfinished is skipped."""
    text = path.read_bytes().decode("utf-8-sig", errors="replace").rstrip("\0")
    try:
        header, *lines = list(csv.reader(io.StringIO(text, newline=""))) or [[]]
    except csv.Error as error:
        raise ValueError(f"Cannot read {path}: {error}") from None
    header = [name.strip() for name in header]
    if STEPS not in header:
        raise ValueError(f"Cannot read {path}: its first line should name the column {STEPS}, between commas")
    rows = []
    for number, line in enumerate(lines if text.endswith(("\n", "\r")) else lines[:-1], 2):
        try:
            row = {name: float(cell) for name, cell in zip(header, line, strict=False) if cell.strip()}
        except ValueError as error:
            raise ValueError(f"Cannot read {path}: line {number}: {error}") from None
        rows += [row] if STEPS in row else []
    return rows


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([map(_cell, row) for row in rows])
    return text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    # A spreadsheet would run such text as a formula.
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
