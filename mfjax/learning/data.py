"""Binary data as users hold it, brought to spins."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from mfjax.arrays import first_true


class Table(NamedTuple):
    """Rows of -1 and +1, with NaN for what is missing."""

    spins: Float[np.ndarray, "rows n"]
    names: tuple[str, ...] | None = None

    def label(self, column: int) -> str | int:
        return self.names[column] if self.names else column


def as_table(data: Any) -> Table:
    """Take 0/1, ±1 or booleans, in an array, a list of rows or a data frame."""
    if isinstance(data, Table):
        return data
    names = tuple(map(str, data.columns)) if hasattr(data, "columns") else None
    try:
        if hasattr(data, "fillna"):  # pandas has a missing value of its own
            data = data.astype(float)
        values: np.ndarray = np.ma.filled(np.ma.asarray(data, float), np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"data is not a table of numbers ({error}). Give all its rows one length, and code "
            "them as 0/1, ±1 or booleans, with NaN for what is missing."
        ) from None
    if values.ndim != 2 or not values.size:
        raise ValueError(
            f"data has shape {values.shape}, but must be (rows, columns), and not empty."
        )

    table = Table(np.where(values == 0, np.float32(-1), values.astype(np.float32)), names)
    if (place := third_value(values)) is not None:
        raise ValueError(
            f"data has {values[place]:g} in row {place[0]} of column {table.label(place[1])!r}, "
            "which makes that column neither 0/1 nor ±1. Recode it, with NaN for what is missing."
        )
    return table


def third_value(values: Float[np.ndarray, "rows n"]) -> tuple[int, ...] | None:
    """Locate a value that its column's coding lacks: with both 0 and -1, the rarer of the two."""
    zeros, negatives = values == 0, values == -1
    low = np.where(zeros.sum(axis=0) >= negatives.sum(axis=0), zeros, negatives)
    wrong = ~(low | (values == 1) | np.isnan(values))
    return first_true(wrong) if wrong.any() else None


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
