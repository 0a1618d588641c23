"""Data as users hold it, brought to spins or to numbered states."""

import math
import unicodedata
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from mfjax.arrays import first_true

MOST_CATEGORIES = 64
FEW_CATEGORIES = 8  # more, in a lone column among binary ones, is likelier an age than a category
WORDS = {
    **dict.fromkeys(["true", "t", "yes", "y"], 1.0),
    **dict.fromkeys(["false", "f", "no", "n"], 0.0),
    **dict.fromkeys(["", "?", "na", "n/a", "nan", "null", "#n/a", "<na>"], math.nan),
}
OTHER = math.inf  # what any other text reads as


class Table(NamedTuple):
    """Rows of spins, or with `labels`, of each column's numbered states. NaN is missing."""

    values: Float[np.ndarray, "rows n"]
    names: tuple[str, ...] | None = None
    labels: tuple[tuple[str, ...], ...] | None = None  # empty past a column's last state

    @property
    def allowed(self) -> Bool[np.ndarray, "n q"] | None:
        return None if self.labels is None else np.array(self.labels) != ""

    def name(self, column: int) -> str | int:
        return self.names[column] if self.names else column

    def part(self, rows: Any, columns: Bool[np.ndarray, " n"]) -> "Table":
        def kept(items: Any) -> Any:
            return items and tuple(item for item, keep in zip(items, columns) if keep)

        return Table(self.values[rows][:, columns], kept(self.names), kept(self.labels))


def as_table(data: Any, categorical: bool | None = None) -> Table:
    """Take 0/1, ±1, booleans or categories, in an array, a list of rows or a data frame."""
    if isinstance(data, Table):
        return data
    names = tuple(map(str, data.columns)) if hasattr(data, "columns") else None
    try:
        cells: np.ndarray = np.ma.asarray(data)
    except ValueError:
        raise ValueError(
            "data is not a table: it is ragged. Give all its rows one length."
        ) from None
    if cells.ndim != 2 or not cells.size:
        raise ValueError(
            f"data has shape {cells.shape}, but must be (rows, columns), and not empty."
        )
    cells = np.ma.filled(cells.astype(float if cells.dtype.kind in "biuf" else object), np.nan)

    def locate(row: int, column: int) -> str:
        return f"row {row} of column {names[column] if names else column!r}"

    return tabulate(cells, names, categorical, locate, "pass categorical=True")


def tabulate(
    cells: np.ndarray,
    names: tuple[str, ...] | None,
    categorical: bool | None,
    locate: Callable[[int, int], str],
    insist: str,
) -> Table:
    """Read numbers or text. `locate` names a cell, and `insist` says how to ask for categories."""
    numbers = cells if cells.dtype == float else _mapped(number_in, cells)
    stray = third_value(numbers)
    if stray is None and not categorical:
        return Table(np.where(numbers == 0, np.float32(-1), numbers.astype(np.float32)), names)
    if stray is not None and not (categorical or categorical is None and _are_categories(cells)):
        shown = f"{cells[stray]:g}" if cells.dtype == float else repr(str(cells[stray])[:40])
        raise ValueError(
            f"{locate(*stray)} holds {shown}, which a binary column cannot. Write 0/1, -1/1, "
            "true/false or y/n, and leave missing values empty or NaN; or drop the column"
            + ("." if categorical is False else f"; or, if these are categories, {insist}.")
        )
    if not categorical and (place := _misplaced(cells, numbers)):
        raise ValueError(
            f"{locate(*place)} holds {str(cells[place])[:40]!r}, unlike the rest of its column. "
            f"Correct it, or remove a row of units or totals; if it is a category, {insist}."
        )
    if _are_states(numbers):
        labels = tuple(map(str, range(max(2, int(np.nan_to_num(numbers).max()) + 1))))
        return Table(numbers.astype(np.float32), names, (labels,) * numbers.shape[1])

    columns = [_numbered(column) for column in cells.T]
    for column, (states, labels) in enumerate(columns):
        if len(labels) > MOST_CATEGORIES:
            raise ValueError(
                f"{locate(int(np.nanargmax(states)), column)} is one of {len(labels):,} different "
                f"values, and the limit is {MOST_CATEGORIES}. Group them, or drop the column."
            )
    most = max(2, *(len(labels) for _, labels in columns))
    padded = tuple(labels + ("",) * (most - len(labels)) for _, labels in columns)
    return Table(
        np.stack([states for states, _ in columns], axis=1, dtype=np.float32), names, padded
    )


def number_in(cell: Any) -> float:
    word = "" if cell is None else str(cell).strip().lower()
    try:
        return WORDS[word] if word in WORDS else float(word.replace(",", ".").replace("−", "-"))
    except ValueError:
        return OTHER


def _mapped(function: Callable[[Any], float], cells: np.ndarray) -> np.ndarray:
    known = {cell: function(cell) for cell in set(cells.flat)}
    return np.fromiter(map(known.__getitem__, cells.flat), float, cells.size).reshape(cells.shape)


def _are_states(numbers: np.ndarray) -> bool:
    known = np.nan_to_num(numbers)
    return bool(np.all((known >= 0) & (known < MOST_CATEGORIES) & (known % 1 == 0)))


def _are_categories(cells: np.ndarray) -> bool:
    """Tell categories from binary data with a slip in it, or with a column of something else."""
    numbers = cells if cells.dtype == float else _mapped(number_in, cells)
    if np.any(np.nan_to_num(numbers, posinf=0) % 1):
        return False
    plain = (np.abs(numbers) > 1).sum(axis=0) >= max(2, 0.02 * len(cells))
    counts = [len(_numbered(column)[1]) for column in cells.T[plain]]
    return 2 * len(counts) > len(plain) or 2 < max(counts, default=0) <= FEW_CATEGORIES


def _misplaced(cells: np.ndarray, numbers: np.ndarray) -> tuple[int, ...] | None:
    """Locate a lone word among numbers, or a first or last row that is mostly unlike the others."""
    words = numbers == OTHER
    if (lone := words & (words.sum(axis=0) == 1) & (np.isfinite(numbers).sum(axis=0) > 1)).any():
        return first_true(lone)
    for row in (0, len(cells) - 1) if len(cells) > 5 else ():
        filled = ~np.isnan(numbers[row])
        unique = filled & ((cells == cells[row]).sum(axis=0) == 1)
        if unique.sum() > max(1, filled.sum() / 2):
            return row, int(unique.argmax())
    return None


def _numbered(column: np.ndarray) -> tuple[Float[np.ndarray, " rows"], tuple[str, ...]]:
    """Number a column's labels in order. Case and surrounding spaces make no difference."""

    def key(cell: Any) -> tuple[float, str]:
        number, word = number_in(cell), unicodedata.normalize("NFKC", str(cell)).strip().casefold()
        return (OTHER, word) if number == OTHER or word in WORDS else (number, "")

    column = column.astype(object)
    keys = {cell: key(cell) for cell in set(column) if not math.isnan(number_in(cell))}
    spellings = {keys[cell]: str(cell).strip() for cell in sorted(keys, key=str)}
    state = {key: number for number, key in enumerate(sorted(spellings))}
    labels = tuple(spellings[key] if key[1] else f"{key[0]:.15g}" for key in state)
    return _mapped(lambda cell: state[keys[cell]] if cell in keys else math.nan, column), labels


def third_value(values: Float[np.ndarray, "rows n"]) -> tuple[int, ...] | None:
    """Locate a value that its column's coding lacks: with both 0 and -1, the rarer of the two."""
    zeros, negatives = values == 0, values == -1
    low = np.where(zeros.sum(axis=0) >= negatives.sum(axis=0), zeros, negatives)
    wrong = ~(low | (values == 1) | np.isnan(values))
    return first_true(wrong) if wrong.any() else None


def distinct_rows(codes: Int[np.ndarray, "rows n"]) -> tuple[np.ndarray, np.ndarray]:
    """Return where each distinct row of bytes first stands, and which of them each row is."""
    keys = np.ascontiguousarray(codes).view(f"V{codes.shape[1]}").ravel()
    return np.unique(keys, return_index=True, return_inverse=True)[1:]


def as_weights(weights: Any, rows: int) -> Float[np.ndarray, " rows"]:
    if weights is None:
        return np.ones(rows)
    weights = np.asarray(weights, float)
    if weights.shape != (rows,):
        raise ValueError(
            f"The weights have shape {weights.shape}. Give one for each of {rows} rows."
        )
    if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any()):
        raise ValueError("The weights must be finite, not negative, and not all zero. Check them.")
    return weights
