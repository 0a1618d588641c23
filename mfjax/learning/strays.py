"""Cells that must not pass for categories: slips, codes for missing, totals and identifiers."""

import re

import numpy as np
from jaxtyping import Float

from mfjax.arrays import first_true
from mfjax.cells import OTHER

BINARY_CODINGS = {0, 1}, {-1, 1}, {1, 2}
MISSING_NUMBER = re.compile(r"-\d+|9+|9+[678]|([678])\1+")
MISSING_WORD = re.compile(r"\W+|missing|unknown|blank|refused|n\.a\.|dk|\.[a-z]", re.IGNORECASE)
LEAST_SHARE = 0.02  # of a column, below which its odd values are slips
FEW_CATEGORIES = 8  # more, in a lone column among binary ones, is likelier an age than a category
MANY_CATEGORIES = 24  # more, and thrice the other columns', is likelier an identifier

Place = tuple[int, ...] | None
Numbers = Float[np.ndarray, "rows n"]
Counts = Float[np.ndarray, " rows"]


def third_value(values: Numbers, counts: Counts) -> Place:
    """Locate a value that its column's coding lacks: with both 0 and -1, the rarer of the two."""
    zeros, negatives = values == 0, values == -1
    if zeros.any() and negatives.any():
        low = np.where(_total(counts, zeros) >= _total(counts, negatives), zeros, negatives)
    else:
        low = zeros | negatives
    wrong = ~(low | (values == 1) | np.isnan(values))
    return first_true(wrong) if wrong.any() else None


def plainly_not_binary(numbers: Numbers, counts: Counts) -> np.ndarray:
    """Mark the columns that have too many other values than 0 and ±1 for those to be slips."""
    return _total(counts, np.abs(numbers) > 1) >= max(2, LEAST_SHARE * counts.sum())


def missing_code(cells: np.ndarray, numbers: Numbers) -> Place:
    """Locate a value that stands apart from all the others, as a code for missing does."""
    values = set(np.unique(numbers[np.isfinite(numbers)]).tolist())
    words = numbers == OTHER
    among_numbers = np.isfinite(numbers).any(axis=0)
    spellings = {str(word).strip().casefold(): word for word in set(cells[words & among_numbers])}
    if len(spellings) == 1:
        ((word, spelling),) = spellings.items()
        digits = any(str(cell).strip() == "1" for cell in cells[numbers == 1][:1])
        if MISSING_WORD.fullmatch(word) or digits and values in BINARY_CODINGS:
            return first_true((cells == spelling) & among_numbers)
    if not values or any(value % 1 for value in values):
        return None
    ordered = np.array(sorted(values))
    runs = np.split(ordered, np.flatnonzero(np.diff(ordered) > 1) + 1)
    scale = set(max(runs, key=lambda run: (len(run), -abs(run).min())).tolist())
    scale = {-1, 1} if len(scale) == 1 and values >= {-1, 1} else scale
    apart = sorted(values - scale)
    looks = all(MISSING_NUMBER.fullmatch(f"{value:.0f}") for value in apart)
    if (
        0 < len(apart) <= 3
        and len(scale) > 1
        and (looks or scale in BINARY_CODINGS and len(apart) == 1)
    ):
        return first_true(np.isin(numbers, apart))
    return None


def are_categories(numbers: Numbers, counts: Counts, sizes: np.ndarray) -> bool:
    """Tell categories from binary data with a slip in it, or with a column of something else."""
    plain = plainly_not_binary(numbers, counts)
    return 2 * plain.sum() > len(plain) or 2 < sizes[plain].max(initial=0) <= FEW_CATEGORIES


def identifier(states: Numbers, counts: Counts, sizes: np.ndarray) -> Place:
    """Locate a column whose values never repeat, or that has far more than the others."""
    usual, filled = np.quantile(sizes, 0.5, method="lower"), _total(counts, ~np.isnan(states))
    odd = (sizes >= filled) & (sizes > max(FEW_CATEGORIES, usual))
    odd |= sizes > max(MANY_CATEGORIES, 3 * usual)
    return first_true(odd & ~np.isnan(states)) if odd.any() else None


def misplaced(states: Numbers, numbers: Numbers, counts: Counts) -> Place:
    """Locate a lone word among numbers, or a first or last row that is mostly unlike the others."""
    words, finite = numbers == OTHER, np.isfinite(numbers)
    if (lone := words & (_total(counts, words) <= 1) & (_total(counts, finite) > 1)).any():
        return first_true(lone)
    for row in (0, len(states) - 1) if counts.sum() > 5 else ():
        filled = ~np.isnan(states[row])
        unique = filled & (_total(counts, states == states[row]) <= 1)
        if unique.sum() > max(1, filled.sum() / 2):
            return row, int(unique.argmax())
    return None


def _total(counts: Counts, marks: np.ndarray) -> Float[np.ndarray, " n"]:
    return np.einsum("r,ri->i", counts, marks)
