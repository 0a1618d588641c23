"""Binary data in CSV, TSV and .npy files, gzipped or not."""

import csv
import io
import math
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import numpy as np

from mfjax.io.files import array_errors, naming, opened, read_whole
from mfjax.learning.data import Table, third_value

WORDS = {
    **dict.fromkeys(["true", "t", "yes", "y"], 1.0),
    **dict.fromkeys(["false", "f", "no", "n"], 0.0),
    **dict.fromkeys(["", "?", "na", "n/a", "nan", "null", "#n/a"], math.nan),
}
OTHER = math.inf  # what any other text reads as


def load_table(
    path: str | PathLike, columns: Sequence[str] = (), drop: Sequence[str] = ()
) -> Table:
    """Read binary data for `fit`. Columns are chosen or dropped by name, or by number from 1."""
    path = Path(path)
    with naming(path):
        is_array = path.name.lower().endswith((".npy", ".npy.gz"))
        names, cells, lines = _read_array(path) if is_array else _read_text(path)
        kept = _choose(names, cells.shape[1], columns, drop)
        values = (cells if is_array else _numbers(cells))[:, kept]
        if (place := third_value(values)) is not None:
            row, column = place[0], kept[place[1]]
            name = f" ({names[column]!r})" if names else ""
            raise ValueError(
                f"{'row' if is_array else 'line'} {lines[row]}, column {column + 1}{name} holds "
                f"{str(cells[row, column])[:40]!r}, which a binary column cannot. Write "
                "0/1, -1/1, true/false or y/n, and ? or nothing for a missing value; or leave "
                f"the column out with --drop {column + 1}."
            )
        if not names and len(kept) < cells.shape[1]:
            names = [str(number + 1) for number in range(cells.shape[1])]
        spins = np.where(values == 0, -1, values).astype(np.float32)
        return Table(spins, tuple(names[column] for column in kept) if names else None)


def _read_array(path: Path) -> tuple[list[str], np.ndarray, Sequence[int]]:
    with opened(path, "rb") as file, array_errors():
        values = np.lib.format.read_array(file, allow_pickle=False)
    if values.ndim != 2 or not values.size or values.dtype.kind not in "biuf":
        raise ValueError(
            f"it holds {values.dtype} of shape {values.shape}. Save numbers as (rows, columns)."
        )
    return [], values.astype(float), range(1, len(values) + 1)


def _read_text(path: Path) -> tuple[list[str], np.ndarray, Sequence[int]]:
    text = read_whole(path)
    body = [line for line in text.splitlines() if line.strip(" \t,;|") and not line.startswith("#")]
    if not body:
        raise ValueError("the table is empty. Give it a row for each sample.")
    try:
        # On one row, since the sniffer gives up on a sample with a title or a ragged row.
        delimiter = (
            csv.Sniffer().sniff(max(body[-3:], key=len).replace('"', ""), "\t;,| ").delimiter
        )
    except csv.Error:
        delimiter = ","  # a single column has none
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, row) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise ValueError(
            f"line {reader.line_num} cannot be read ({error}). Check its quotes."
        ) from None
    if delimiter == " ":
        rows = [(line, list(filter(None, row))) for line, row in rows]

    lengths = [len(row) for _, row in rows]
    width = max(set(lengths), key=lambda length: (lengths.count(length), length))
    while len(rows) > 1 and _is_title(rows[0][1], width):
        del rows[0]
    for line, row in rows:
        if len(row) != width:
            raise ValueError(
                f"line {line} has {len(row)} cells, but most have {width}. Give every row a cell "
                "for each column, with ? or nothing where a value is missing."
            )
    names = [cell.strip() for cell in rows.pop(0)[1]] if _is_header(rows[0][1], rows[-1][1]) else []
    if not rows:
        raise ValueError("the table has a header but is empty. Give it a row for each sample.")
    cells = np.array([row for _, row in rows], object)
    while cells.shape[1] > 1 and not "".join([*names[-1:], *cells[:, -1]]).strip():
        names, cells = names[:-1], cells[:, :-1]  # a separator at the end of each line
    return names, cells, [line for line, _ in rows]


def _value(cell: str) -> float:
    word = cell.strip().lower()
    try:
        return WORDS[word] if word in WORDS else float(word.replace(",", ".").replace("−", "-"))
    except ValueError:
        return OTHER


def _numbers(cells: np.ndarray) -> np.ndarray:
    known = {cell: _value(cell) for cell in set(cells.flat)}
    return np.fromiter(map(known.__getitem__, cells.flat), float, cells.size).reshape(cells.shape)


def _is_title(row: list[str], width: int) -> bool:
    alone = len(row) != width or (width > 1 and not "".join(row[1:]).strip())
    return (
        alone
        and _value(row[0]) == OTHER
        and sum(_value(cell) in (0, 1, -1) for cell in row) < width / 2
    )


def _is_header(first: list[str], last: list[str]) -> bool:
    """A header is mostly unlike the values below it. One stray value is not taken for one."""
    values = [_value(cell) for cell in first if cell.strip()]
    if len(values) > 2 and values == list(
        range(int(values[0] == 1), int(values[0] == 1) + len(values))
    ):
        return True  # the columns' numbers
    over_data = [_value(top) for top, bottom in zip(first, last) if not abs(_value(bottom)) > 1]
    foreign = [value for value in over_data if abs(value) > 1]
    return (
        first is last
        and OTHER in values
        or 2 * len(foreign) >= max(1, len(over_data))
        and (len(foreign) > 1 or OTHER in foreign)
    )


def _choose(names: list[str], width: int, columns: Sequence[str], drop: Sequence[str]) -> list[int]:
    def find(wanted: str) -> int:
        for spelled in (str, str.casefold):
            matches = [
                place for place, name in enumerate(names) if spelled(name) == spelled(wanted)
            ]
            if len(matches) > 1:
                raise ValueError(f"several columns are named {wanted!r}. Give the number instead.")
            if matches:
                return matches[0]
        if wanted.isdecimal() and 1 <= int(wanted) <= width:
            return int(wanted) - 1
        raise ValueError(
            f"there is no column {wanted!r}. Give a name from the header, or 1 to {width}."
        )

    # pandas and R write the row labels as a first column with no name.
    labels = bool(names) and not names[0] and width > 1
    chosen = [find(str(column)) for column in columns] or range(labels, width)
    dropped = {find(str(column)) for column in drop}
    kept = [column for column in dict.fromkeys(chosen) if column not in dropped]
    if not kept:
        raise ValueError("no column is left. Choose some, or drop fewer.")
    return kept
