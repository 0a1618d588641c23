"""Tables of data in CSV, TSV and .npy files, gzipped or not."""

import io
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from mfjax.cells import mapped, meaning, number_in
from mfjax.errors import TooLargeError
from mfjax.io.delimited import Sheet, option, read_sheet
from mfjax.io.files import array_errors, naming, opened, read_whole
from mfjax.io.kinds import TABLE, require_kind
from mfjax.learning.data import Source, Table, tabulate

MAX_ARRAY_BYTES = 2**29


def load_table(
    path: str | PathLike,
    columns: Sequence[str] = (),
    drop: Sequence[str] = (),
    categorical: bool | None = None,
    *,
    header: bool | None = None,
    separator: str | None = None,
    missing: Any = (),
) -> Table:
    """Read data for `fit`. What is left unsaid is told from the file, or refused if it cannot be.

    Args:
        path: Delimited text or an .npy array, gzipped or not.
        columns: Use only these, by name or by number from 1.
        drop: Leave these out.
        categorical: Whether the values are categories, as in `fit`.
        header: Whether the first row, below any title, names the columns.
        separator: A character, or "tab", "space", or "none" for rows like 01101.
        missing: One value or several that mean missing, such as -99.

    Returns:
        A `Table`.

    Examples:
        >>> import mfjax as mf
        >>> mf.load_table("examples/symptoms.csv").reading
        ('separator comma', 'header on line 2', 'binary')
    """
    path = Path(path)
    with naming(path):
        is_array = path.name.lower().endswith((".npy", ".npy.gz"))
        require_kind(path, TABLE)
        names, cells, lines, reading, _ = (
            _read_array(path) if is_array else _read_text(path, separator, header)
        )
        kept = _choose(names, cells.shape[1], _several(columns), _several(drop))
        shown = tuple(names[column] if names else str(column + 1) for column in kept)

        def locate(row: int, column: int) -> str:
            name = f" ({shown[column]!r})" if names else ""
            return f"{'row' if is_array else 'line'} {lines[row]}, column {kept[column] + 1}{name}"

        source = Source(
            locate,
            insist=f"add {option('categorical', True)}",
            omit=lambda value: f"add {option('missing', value)}",
            drop=lambda column: f"drop the column with {option('drop', str(kept[column] + 1))}",
        )
        table = tabulate(
            _blanked(cells.take(kept, axis=1), _several(missing)),
            categorical,
            source,
            np.ones(len(cells)),
        )
        named = names or len(kept) < cells.shape[1]
        return table._replace(names=shown if named else None, reading=reading + table.reading)


def _several(values: Any) -> list:
    return [values] if np.ndim(values) == 0 and not isinstance(values, set) else list(values)


def _blanked(cells: np.ndarray, missing: list) -> np.ndarray:
    if not missing:
        return cells
    if cells.dtype != object:
        return np.where(np.isin(cells, list(map(number_in, missing))), np.nan, cells)
    codes = set(map(meaning, missing))
    return np.where(mapped(lambda cell: meaning(cell) in codes, cells, bool), "", cells)


def _read_array(path: Path) -> Sheet:
    with opened(path, "rb") as file, array_errors():
        data = file.read(MAX_ARRAY_BYTES + 1)
    if len(data) > MAX_ARRAY_BYTES:
        raise TooLargeError(
            f"it holds over {MAX_ARRAY_BYTES:,} bytes, the limit for a table. Save it as int8, "
            "or load it yourself and pass the array to mf.fit."
        )
    with array_errors():
        values = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    if values.ndim != 2 or not values.size or values.dtype.kind not in "biuf":
        raise ValueError(
            f"it holds {values.dtype} of shape {values.shape}. Save numbers as (rows, columns)."
        )
    cells = values.astype(np.result_type(values.dtype, np.float32))
    return Sheet([], cells, range(1, len(values) + 1))


def _read_text(path: Path, separator: str | None, header: bool | None) -> Sheet:
    text = read_whole(path)
    require_kind(path, TABLE, text)
    return read_sheet(text, separator, header)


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
