"""Tables of data in CSV, TSV and .npy files, gzipped or not."""

import csv
import io
import itertools
import math
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import numpy as np

from mfjax.errors import TooLargeError
from mfjax.io.files import array_errors, naming, opened, read_whole
from mfjax.learning.data import OTHER, Table, number_in, tabulate

MOST_ARRAY_BYTES = 2**29


def load_table(
    path: str | PathLike,
    columns: Sequence[str] = (),
    drop: Sequence[str] = (),
    categorical: bool | None = None,
) -> Table:
    """Read data for `fit`. Columns are chosen or dropped by name, or by number from 1."""
    path = Path(path)
    with naming(path):
        is_array = path.name.lower().endswith((".npy", ".npy.gz"))
        names, cells, lines = _read_array(path) if is_array else _read_text(path)
        kept = _choose(names, cells.shape[1], columns, drop)

        def locate(row: int, column: int) -> str:
            name = f" ({names[kept[column]]!r})" if names else ""
            return f"{'row' if is_array else 'line'} {lines[row]}, column {kept[column] + 1}{name}"

        shown = tuple(names[column] if names else str(column + 1) for column in kept)
        named = names or len(kept) < cells.shape[1]
        return tabulate(
            cells[:, kept], shown if named else None, categorical, locate, "add --categorical"
        )


def _read_array(path: Path) -> tuple[list[str], np.ndarray, Sequence[int]]:
    with opened(path, "rb") as file, array_errors():
        data = file.read(MOST_ARRAY_BYTES + 1)
    if len(data) > MOST_ARRAY_BYTES:
        raise TooLargeError(
            f"it holds over {MOST_ARRAY_BYTES:,} bytes, the limit for a table. Save it as int8, "
            "or load it yourself and pass the array to mf.fit."
        )
    with array_errors():
        values = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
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
    has_header = _is_header(rows[0][1], [row for _, row in rows[1:1000]])
    names = [cell.strip() for cell in rows.pop(0)[1]] if has_header else []
    if not rows:
        raise ValueError("the table has a header but is empty. Give it a row for each sample.")
    cells = np.array([row for _, row in rows], object)
    while cells.shape[1] > 1 and not "".join([*names[-1:], *cells[:, -1]]).strip():
        names, cells = names[:-1], cells[:, :-1]  # a separator at the end of each line
    return names, cells, [line for line, _ in rows]


def _is_title(row: list[str], width: int) -> bool:
    alone = len(row) != width or (width > 1 and not "".join(row[1:]).strip())
    return (
        alone
        and number_in(row[0]) == OTHER
        and sum(number_in(cell) in (0, 1, -1) for cell in row) < width / 2
    )


def _is_header(first: list[str], below: list[list[str]]) -> bool:
    """A header is mostly unlike the values below it. One stray value is not taken for one."""
    values = [number_in(cell) for cell in first]
    if not below:
        return OTHER in values
    seen = [{cell.strip().casefold() for cell in column} for column in zip(*below)]
    filled = [value for value in values if not math.isnan(value)]
    counts_up = (
        len(filled) > 2
        and filled[0] in (0, 1)
        and all(b == a + 1 for a, b in itertools.pairwise(filled))
    )
    if counts_up and all(first[-1].strip() not in column for column in seen):
        return True  # the columns' numbers
    # A column whose values never repeat, such as one of names, says nothing.
    telling = [
        value if cell.strip().casefold() not in column else 0
        for cell, value, column in zip(first, values, seen)
        if len(column) < len(below) or not any(abs(number_in(other)) > 1 for other in column)
    ]
    foreign = [value for value in telling if abs(value) > 1]
    return 2 * len(foreign) >= max(1, len(telling)) and (len(foreign) > 1 or OTHER in foreign)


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
