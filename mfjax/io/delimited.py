"""From delimited text to a header and cells: past titles and comments, and refusing to guess."""

import csv
import io
import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from mfjax.cells import OTHER, number_in

SEPARATORS = {"\t": "tab", ";": "semicolon", "|": "bar", ",": "comma", " ": "space", "": "none"}
TELLING_ROWS = 1000  # that a header is compared with
TOP_LINES = TELLING_ROWS + 50  # with a title and a header
# A comma or a space as text has it, and not as a separator.
_IN_TEXT = re.compile(r"(?<=\d),(?=\d+$)|, |(?<=[^\W\d]) +| +(?=[^\W\d])")

Row = tuple[int, list[str]]  # with the number of its line


class Sheet(NamedTuple):
    names: list[str]  # empty without a header
    cells: np.ndarray
    lines: Sequence[int]
    reading: tuple[str, ...] = ()
    separator: str = ""


def option(name: str, value: str | bool) -> str:
    """Spell an option both ways, since the command and `load_table` share their messages."""
    flag = f"--{name}={value}" if isinstance(value, str) else f"--{'' if value else 'no-'}{name}"
    return f"{flag} (in Python, {name}={value!r})"


def read_sheet(text: str, separator: str | None, header: bool | None) -> Sheet:
    text = text.replace("\ufeff", "")  # each of several exports may start with one
    if hint := re.match(r'"?sep=(.)"?(?=\n)', text):  # for Excel
        text, separator = text[hint.end() :], separator or hint[1]
    if len(lines := text.split("\n")) > 2 * TOP_LINES:
        with suppress(ValueError):
            return _read_numbers(lines, separator, header)
    return _read_cells(text, separator, header)


def _read_numbers(lines: list[str], separator: str | None, header: bool | None) -> Sheet:
    """Tell the layout from the top, and leave rows of plain numbers to NumPy's faster parser."""
    top = _read_cells("\n".join(lines[:TOP_LINES]), separator, header)
    places = [place for place in range(top.lines[0], len(lines) + 1) if lines[place - 1]]
    is_small = all(re.fullmatch(r"-?\d\d?", cell) for cell in set(top.cells[::10].flat))
    cells = np.loadtxt(
        lines[top.lines[0] - 1 :],
        np.int8 if is_small else np.float64,
        comments=None,
        delimiter=top.separator.strip(" ") or None,
        ndmin=2,
    )
    if not top.separator or cells.shape != (len(places), top.cells.shape[1]):
        raise ValueError("its rows are not like those at its top.")
    return top._replace(cells=cells.astype(np.result_type(cells, np.float32)), lines=places)


def _read_cells(text: str, separator: str | None, header: bool | None) -> Sheet:
    separator, rows = (
        _best_reading(text) if separator is None else _reading(text, _named(separator))
    )
    if not rows:
        raise ValueError("the table is empty. Give it a row for each sample.")
    width = _usual_width(rows)[0]
    first = next((k for k, (_, row) in enumerate(rows) if not _is_title(row, width)), len(rows) - 1)
    # R leaves the row labels out of its header.
    if (
        first
        and width > 2 - bool(header)
        and header is not False
        and len(rows[first - 1][1]) == width - 1
    ):
        labelled = [row[0] for _, row in rows[first:]]
        if header or len(set(labelled)) == len(labelled) and not _is_header(rows[first:]):
            first, header = first - 1, True
            rows[first][1].insert(0, "")
    titles, rows = {tuple(row) for _, row in rows[:first]}, rows[first:]
    if titles or "#" in text:
        rows[1:] = [(line, row) for line, row in rows[1:] if not _is_aside(row, width, titles)]

    has_header = _is_header(rows) if header is None else header
    rows = [rows[0], *_below(rows)] if has_header else rows
    for line, row in rows:
        if len(row) != width:
            raise ValueError(
                f"line {line} has {len(row)} cells, but most have {width}. Give every row a cell "
                "for each column, with ? or nothing where a value is missing; or name another "
                f"separator, as in {option('separator', 'tab')}."
            )
    reading = (
        f"separator {SEPARATORS.get(separator, separator)}",
        f"header on line {rows[0][0]}" if has_header else "no header",
    )
    names = [cell.strip() for cell in rows.pop(0)[1]] if has_header else []
    if not rows:
        raise ValueError("the table has a header but is empty. Give it a row for each sample.")
    cells = np.array([row for _, row in rows], object)
    while cells.shape[1] > 1 and not "".join([*names[-1:], *cells[:, -1]]).strip():
        names, cells = names[:-1], cells[:, :-1]  # a separator at the end of each line
    return Sheet(names, cells, [line for line, _ in rows], reading, separator)


def _named(separator: str) -> str:
    known = {name: character for character, name in SEPARATORS.items()} | {"\\t": "\t"}
    character = known.get(separator.lower(), separator)
    if len(character) > 1 or character in ('"', "\n", "\r"):
        raise ValueError(
            f"there is no separator {separator!r}. Give one character, or one of "
            f"{', '.join(SEPARATORS.values())}."
        )
    return character


def _reading(text: str, separator: str) -> tuple[str, list[Row]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator or "\0", skipinitialspace=True)
    try:
        rows = [(reader.line_num, row) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise ValueError(
            f"line {reader.line_num} cannot be read ({error}). Check its quotes."
        ) from None
    if separator == " ":
        rows = [(line, list(filter(None, row))) for line, row in rows]
    if not separator:
        rows = [(line, list(row[0].strip()) if _is_packed(row[0]) else row) for line, row in rows]
    return separator, rows


def _best_reading(text: str) -> tuple[str, list[Row]]:
    """Take the separator that gives the most rows one width, and then the least strange cells."""
    lines = [line for line in text.splitlines() if line.strip(" \t,;|") and line[0] != "#"]
    usual = [s for s in SEPARATORS if s and 2 * sum(s in line for line in lines) >= len(lines)]
    if not usual:
        packed = 2 * sum(_is_packed(line.strip('"')) for line in lines) > len(lines)
        return _reading(text, "" if packed else ",")
    readings = [_reading(text, separator) for separator in usual]
    if len(readings) == 1:
        return readings[0]

    def merit(reading: tuple[str, list[Row]]) -> tuple[int, int]:
        (width, count), rivals = _usual_width(reading[1]), set(usual) - {reading[0]}
        cells = {cell for _, row in reading[1] if len(row) == width for cell in row}
        strange = any(rivals & set(_IN_TEXT.sub("", cell.strip())) for cell in cells)
        return count * (width > 1), not strange

    merits = list(map(merit, readings))
    best = [reading for reading, own in zip(readings, merits) if own == max(merits)]
    if len(best) > 1 and not max(merits)[1]:
        names = [SEPARATORS[separator] for separator, _ in best]
        raise ValueError(
            f"its separator could be {' or '.join(names)}. "
            f"Name it, as in {option('separator', names[0])}."
        )
    return best[0]


def _usual_width(rows: list[Row]) -> tuple[int, int]:
    """Return the most common number of cells, and how many rows have it."""
    lengths = Counter(len(row) for _, row in rows)
    return max(lengths.items(), key=lambda item: item[::-1], default=(0, 0))


def _is_packed(text: str) -> bool:
    """Say whether this is a row of digits with nothing between them, like 01101."""
    return bool(re.fullmatch(r"[01?]{2,}|[\d?]{3,}", text.strip()))


def _is_title(row: list[str], width: int) -> bool:
    alone = len(row) != width or (width > 1 and not "".join(row[1:]).strip())
    numbers = sum(number_in(cell) in (0, 1, -1) for cell in row)
    return alone and number_in(row[0]) == OTHER and (numbers < width / 2 or row[0][:1] == "#")


def _is_aside(row: list[str], width: int, titles: set[tuple[str, ...]]) -> bool:
    return tuple(row) in titles or len(row) != width and row[0][:1] == "#"


def _below(rows: list[Row]) -> list[Row]:
    """Return the rows under a header, which comes again where exports were joined."""
    names = [cell.strip().casefold() for cell in rows[0][1]]
    worded, known = OTHER in map(number_in, names), set(names)
    kept, order = [], None
    for line, row in rows[1:]:
        if worded and row[0].strip().casefold() in known:
            folded = [""] * (not names[0] and len(row) < len(names))
            folded += [cell.strip().casefold() for cell in row]
            if folded == names or len(known) == len(names) and sorted(folded) == sorted(names):
                order = None if folded == names else list(map(folded.index, names))
                continue
        kept.append((line, [row[k] for k in order] if order and len(row) == len(order) else row))
    return kept


def _is_header(rows: list[Row]) -> bool:
    """A header is mostly unlike the values below it. One stray value is not taken for one."""
    (line, first), top = rows[0], rows[: 1 + TELLING_ROWS]
    values, below = [number_in(cell) for cell in first], [row for _, row in _below(top)]
    if 3 * len(below) < 2 * (len(top) - 2) or len({*first}) < len(first) - 1:
        below = [row for _, row in top[1:]]  # a row this common, or this plain, is no header again
    if not below:
        return OTHER in values
    seen = [{cell.strip().casefold() for cell in set(column)} for column in zip(*below)]
    filled = [value for value in values if not math.isnan(value)]
    counts_up = len(filled) > 1 and filled[0] in (0, 1)
    if (
        counts_up
        and all(b == a + 1 for a, b in itertools.pairwise(filled))
        and first[-1].strip().isdecimal()
    ):
        # The columns' numbers, as pandas writes them, or else a row that looks just like those.
        spellings = set().union(*seen[-len(filled) :])
        slip = len(filled) == 2 and {first[-2].strip(), "0"} <= spellings and filled[0] == 1
        if not first[0].strip() or not slip and not all(c.strip() in spellings for c in first):
            return True
        raise ValueError(
            f"line {line} could be a row of data, or a header that numbers the columns. Say which, "
            f"with {option('header', True)} or {option('header', False)}."
        )
    # A column whose values never repeat, such as one of names, says nothing.
    telling = [
        value if cell.strip().casefold() not in column else 0
        for cell, value, column in zip(first, values, seen)
        if len(column) < len(below) or not any(abs(number_in(other)) > 1 for other in column)
    ]
    foreign = [value for value in telling if abs(value) > 1]
    return 2 * len(foreign) >= max(1, len(telling)) and (len(foreign) > 1 or OTHER in foreign)
