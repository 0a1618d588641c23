"""What one cell of a table says: a number, a truth value, a category or nothing."""

import math
import unicodedata
from collections.abc import Callable

import numpy as np
from jaxtyping import Float

WORDS = {
    **dict.fromkeys(["true", "t", "yes", "y"], 1.0),
    **dict.fromkeys(["false", "f", "no", "n"], 0.0),
    **dict.fromkeys(["", "?", ".", "na", "n/a", "nan", "null", "#n/a", "#null!", "<na>"], math.nan),
}
OTHER = math.inf  # what any other text reads as


def number_in(cell: object) -> float:
    word = "" if cell is None else str(cell).strip().lower()
    try:
        return WORDS[word] if word in WORDS else float(word.replace(",", ".").replace("−", "-"))
    except ValueError:
        return OTHER


def mapped(function: Callable[[str], object], cells: np.ndarray, dtype: type = float) -> np.ndarray:
    """Call `function` once for each different cell."""
    known = {cell: function(cell) for cell in set(cells.flat)}
    return np.fromiter(map(known.__getitem__, cells.flat), dtype, cells.size).reshape(cells.shape)


def meaning(cell: object) -> tuple[float, str]:
    """Return what is equal for two spellings of one value, and puts numbers in order."""
    number, word = number_in(cell), unicodedata.normalize("NFC", str(cell)).strip().casefold()
    return (OTHER, word) if number == OTHER or word in WORDS else (number, "")


def numbered(column: np.ndarray) -> tuple[Float[np.ndarray, " rows"], tuple[str, ...]]:
    """Number a column's labels in order."""
    column = column.astype(object)
    keys = {cell: meaning(cell) for cell in set(column) if not math.isnan(number_in(cell))}
    if len(set(keys.values())) == 1 and number_in(next(iter(keys))) == OTHER:
        # Case is all that tells these apart, as it does the genotypes aa, Aa and AA.
        keys = {cell: (OTHER, str(cell).strip()) for cell in keys}
    spellings = {keys[cell]: str(cell).strip() for cell in sorted(keys, key=str)}
    state = {key: number for number, key in enumerate(sorted(spellings))}
    labels = tuple(spellings[key] if key[1] else f"{key[0]:.15g}" for key in state)
    return mapped(lambda cell: state[keys[cell]] if cell in keys else math.nan, column), labels
