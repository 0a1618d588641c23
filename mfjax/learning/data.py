"""Data as users hold it, brought to spins or to numbered states."""

from collections.abc import Callable
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from mfjax.cells import mapped, number_in, numbered
from mfjax.learning import strays
from mfjax.learning.repeats import row_counts

MAX_CATEGORIES = 64


class Table(NamedTuple):
    """Data for `fit`, as `load_table` reads it.

    Attributes:
        values: Spins, or with `labels` each column's numbered states, (rows, N). NaN is missing.
        names: Those of the columns.
        labels: For each column, the names of its states; empty for one that cannot occur.
        reading: What the source was taken to be, in words.

    Examples:
        >>> import numpy as np
        >>> import mfjax as mf
        >>> data = [[1, 1]] * 40 + [[-1, -1]] * 30 + [[1, -1]] * 20 + [[-1, 1]] * 10
        >>> mf.fit(mf.Table(np.float32(data), ("a", "b")), penalty=0).model.names
        ('a', 'b')
    """

    values: Float[np.ndarray, "rows n"]
    names: tuple[str, ...] | None = None
    labels: tuple[tuple[str, ...], ...] | None = None  # empty for a state that cannot occur
    reading: tuple[str, ...] = ()  # what the source was taken to be, in words

    @property
    def allowed(self) -> Bool[np.ndarray, "n q"] | None:
        return None if self.labels is None else np.array(self.labels) != ""

    def name(self, column: int) -> str | int:
        return self.names[column] if self.names else column


class Source(NamedTuple):
    """How to name a cell in an error, and what its user can do about it."""

    locate: Callable[[int, int], str]
    insist: str = "pass categorical=True"
    omit: Callable[[str], str] = "replace {} by NaN".format
    drop: Callable[[int], str] = "drop the column".format


def as_table(data: Any, categorical: bool | None = None, weights: ArrayLike | None = None) -> Table:
    """Take binary values or categories, in an array, a list of rows or a data frame."""
    if isinstance(data, Table):
        return data
    if isinstance(data, str | PathLike) or hasattr(data, "alphabet"):
        raise ValueError(
            "fit takes a table. For a file of one, pass mf.load_table(path); "
            "for an alignment, call mf.fit_family or mf.contacts instead."
        )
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
    dtype = np.result_type(cells.dtype, np.float32) if cells.dtype.kind in "biuf" else object
    cells, weights = np.ma.filled(cells.astype(dtype), np.nan), as_weights(weights, len(cells))
    cells[weights == 0] = np.nan

    def locate(row: int, column: int) -> str:
        return f"row {row} of column {names[column] if names else column!r}"

    return tabulate(cells, categorical, Source(locate), row_counts(weights))._replace(names=names)


def tabulate(
    cells: np.ndarray, categorical: bool | None, source: Source, counts: Float[np.ndarray, " rows"]
) -> Table:
    """Read numbers or text. Unless `categorical` is set, refuse what may not be a category."""
    numbers = cells if cells.dtype.kind == "f" else mapped(number_in, cells)

    def refusal(place: tuple[int, ...], cause: str, *remedies: str) -> ValueError:
        remedies += (f"if these are categories, {source.insist}",) * (categorical is None)
        shown = repr(_shown(cells[place])) if cells.dtype == object else _shown(cells[place])
        return ValueError(
            f"{source.locate(*place)} holds {shown}, {cause}. {'; or '.join(remedies)}."
        )

    def not_binary(place: tuple[int, ...]) -> ValueError:
        codings = "Write 0/1, -1/1, 1/2, true/false or y/n"
        missing = f"if it means missing, {source.omit(_shown(cells[place]))}"
        return refusal(
            place, "which a binary column cannot", codings, missing, source.drop(place[1])
        )

    if categorical:
        return _within_limit(_categories(cells, numbers), source)
    if (stray := strays.third_value(numbers, counts)) is None:
        return _spins(numbers, "binary")
    if (shifted := _from_one_and_two(numbers, counts)) is not None:
        return _spins(shifted, "binary, with 1 as -1 and 2 as +1 where those are the codes")
    if place := strays.missing_code(cells, numbers):
        missing = f"If it means missing, {source.omit(_shown(cells[place]))}"
        raise refusal(place, "which stands apart from the other values", missing, "correct it")
    if categorical is False or np.any(np.nan_to_num(numbers, posinf=0) % 1):
        raise not_binary(stray)
    table = _categories(cells, numbers)
    sizes = np.array([len(np.unique(states[~np.isnan(states)])) for states in table.values.T])
    if not strays.are_categories(numbers, counts, sizes):
        raise not_binary(stray)
    if place := strays.identifier(table.values, counts, sizes):
        cause = f"one of {sizes[place[1]]:,} different values, as in a column of identifiers"
        raise refusal(place, cause, f"If it is one, {source.drop(place[1])}")
    if place := strays.misplaced(table.values, numbers, counts):
        remedy = "Correct it, or remove a row of units or totals"
        raise refusal(place, "unlike the rest of its column", remedy)
    return _within_limit(table, source)


def _shown(cell: object) -> str:
    return f"{cell:g}" if isinstance(cell, float | np.floating) else str(cell).strip()[:40]


def _spins(numbers: np.ndarray, reading: str) -> Table:
    return Table(numbers.astype(np.float32, copy=False) - (numbers == 0), reading=(reading,))


def _from_one_and_two(numbers: np.ndarray, counts: np.ndarray) -> np.ndarray | None:
    """Return 0/1 if the columns that are not so coded are plainly coded 1 and 2."""
    coded = ((numbers == 1) | (numbers == 2) | np.isnan(numbers)).all(axis=0)
    if not coded.all():
        coded &= strays.plainly_not_binary(numbers, counts)
    shifted = numbers - coded
    return shifted if strays.third_value(shifted, counts) is None else None


def _categories(cells: np.ndarray, numbers: np.ndarray) -> Table:
    known = np.nan_to_num(numbers)
    if np.all((known >= 0) & (known < MAX_CATEGORIES) & (known % 1 == 0)):
        seen = set(np.unique(numbers[~np.isnan(numbers)]).astype(int).tolist())
        seen = seen if len(seen) > 1 else seen | {0, 1}
        labels = tuple(str(state) if state in seen else "" for state in range(max(seen) + 1))
        reading = f"categories, with {len(seen)} states from {min(seen)} to {max(seen)}"
        return Table(numbers.astype(np.float32), None, (labels,) * numbers.shape[1], (reading,))
    states, names = zip(*map(numbered, cells.T))
    most = max(2, *map(len, names))
    padded = tuple(labels + ("",) * (most - len(labels)) for labels in names)
    reading = f"categories, with up to {most} in a column"
    return Table(np.stack(states, axis=1, dtype=np.float32), None, padded, (reading,))


def _within_limit(table: Table, source: Source) -> Table:
    for column, labels in enumerate(table.labels or ()):
        if (count := sum(map(bool, labels))) > MAX_CATEGORIES:
            raise ValueError(
                f"{source.locate(int(np.nanargmax(table.values[:, column])), column)} is one of "
                f"{count:,} different values, and the limit is {MAX_CATEGORIES}. Group them, or "
                f"{source.drop(column)}."
            )
    return table


def as_weights(weights: ArrayLike | None, rows: int) -> Float[np.ndarray, " rows"]:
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
