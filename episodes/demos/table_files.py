"""A CSV, Parquet or NPZ file as columns."""

import csv
import io
import itertools
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from bs4.dammit import UnicodeDammit

from recall_rl.episodes.demos import limits
from recall_rl.episodes.demos.table_columns import Names, all_of, count_known, find_places

SEPARATORS = ",;\t|"
MOST_TITLE_LINES = 100
_EMPTY = ["", "nan", "NaN", "NA", "N/A", "#N/A", "null", "NULL", "None"]


class Table(NamedTuple):
    names: list[object]
    columns: list[np.ndarray]  # [rows, ...] each
    first_row: int = 0  # its number, for messages
    decimal: str = "."  # in cells that are still text

    @classmethod
    def of(cls, frame: pd.DataFrame) -> "Table":
        """An index that has names, such as the episode's, counts as columns."""
        is_named = any(name is not None and name not in frame.columns for name in frame.index.names)
        frame = frame.reset_index(allow_duplicates=True) if is_named else frame
        return cls(list(frame.columns), [column.to_numpy() for _, column in frame.items()])


def read_table(path: Path, given: Mapping[str, Names]) -> Table:
    suffix = path.suffix.lower()
    if suffix == ".npz":
        try:
            with zipfile.ZipFile(path) as archive:
                limits.check_claim(sum(entry.file_size for entry in archive.infolist()), path.stat().st_size)
            with np.load(path) as arrays:
                names = [arrays.files[place] for place in sorted(set(all_of(find_places(arrays.files, given))))]
                return Table(list(names), [arrays[name] for name in names])
        except (zipfile.BadZipFile, EOFError) as error:
            raise ValueError(f"it is damaged, or is no NPZ file: {error}") from None
    if suffix in (".parquet", ".pq"):
        try:
            return Table.of(pd.read_parquet(path))
        except ImportError:
            raise ImportError('Reading Parquet needs pyarrow: pip install ".[parquet]" in the checkout') from None
    data = limits.read_file(path, limits.TEXT_FILE_BYTES)
    return _read_csv(UnicodeDammit(data, user_encodings=["utf-8", "cp1252"]).unicode_markup or "", given)


def _read_csv(text: str, given: Mapping[str, Names]) -> Table:
    """The header is the line that has the most names that are known, and that also tells the separator."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    *lines, _ = (text + "\n").split("\n", MOST_TITLE_LINES)
    index, separator, names = max(_splits(lines), key=lambda one: (count_known(one[2], given), len(one[2])))
    used = all_of(places := find_places(names, given))
    body = text[sum(len(line) + 1 for line in lines[:index]) :]

    def parse(decimal: str) -> Table:
        # With a spare column, a separator at the end of each line does no harm.
        options = {"names": range(len(names) + 1), "skip_blank_lines": False, "skipinitialspace": True, "skiprows": 1}
        texts = all_of({"": places.get("episode", {})})  # an episode may be called NA, or 1.10
        empty = {place: [""] if place in texts else _EMPTY for place in range(len(names) + 1)}
        options |= {"dtype": dict.fromkeys(texts, object), "keep_default_na": False, "na_values": empty}
        try:
            frame = pd.read_csv(io.StringIO(body), sep=separator, decimal=decimal, low_memory=False, **options)
        except pd.errors.ParserError as error:
            problem = re.sub(r"(?<=line )\d+", lambda line: str(int(line[0]) + index), str(error).rpartition(":")[2])
            raise ValueError(f"its rows do not match its header:{problem.rstrip()}") from None
        if len(extra := np.flatnonzero(frame.pop(len(names)).notna())) or not isinstance(frame.index, pd.RangeIndex):
            row = index + 2 + (extra[0] if len(extra) else 0)
            raise ValueError(f"row {row} has more cells than the header. A number with a comma in it needs quotes.")
        return Table(list(names), Table.of(frame).columns, index + 2)

    # Where semicolons go with decimal commas, "1.200" may have its thousands marked. It is then reported.
    dotted = re.finditer(r'(?:^|;)[ "]*[-+]?(\d*\.\d+)[ "]*(?=;|$)', body, re.M) if separator == ";" else iter(())
    looks_grouped = (bool(re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", cell[1])) for cell in dotted)
    if next(looks_grouped, False) and all(looks_grouped):
        return parse(",")._replace(decimal=",")
    table = parse(".")
    texts = (cell for place in used if table.columns[place].dtype == object for cell in table.columns[place])
    commas = (cell for cell in texts if isinstance(cell, str) and re.fullmatch(r"[-+]?\d*,\d+([eE][-+]?\d+)?\s*", cell))
    # Beside another separator, "1,234" may have its thousands marked, and is reported as no number.
    if any(separator == ";" or not re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}\s*", cell) for cell in commas):
        return parse(",")._replace(decimal=",")
    return table


def _splits(lines: list[str]) -> Iterator[tuple[int, str, list[str]]]:
    for (index, line), separator in itertools.product(enumerate(lines), SEPARATORS):
        try:
            yield index, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        except csv.Error as error:
            raise ValueError(f"line {index + 1} is not CSV: {error}") from None
