"""What repeated rows mean. A weight and as many copies are the same thing from here on."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
lazy from scipy.sparse.csgraph import breadth_first_order, minimum_spanning_tree
lazy from scipy.special import rel_entr

FINEST_UNIT = 1000  # the most observations that the lightest row is tried as
BY_CHANCE = 3  # times the expected copies of a row, which chance can still give
MAX_COPIES = 20  # that pass for one draw: no resampling gives as many
MAX_DRAWS = 10**8
TREE_ROWS, TREE_STATES = 10_000, 512


class Counted(NamedTuple):
    """Distinct rows, in the order of their content, so that the order of a file does not matter."""

    rows: Float[np.ndarray, "rows n"]
    counts: Float[np.ndarray, " rows"]

    @classmethod
    def of(
        cls, values: Float[np.ndarray, "rows n"], weights: Float[np.ndarray, " rows"]
    ) -> "Counted":
        """Merge rows of spins or numbered states, with NaN for what is missing."""
        if not weights.all():
            values, weights = values[weights > 0], weights[weights > 0]
        if (values > 1).any():
            codes = np.nan_to_num(values, nan=-1).astype(np.int8)
        else:
            codes = np.hstack([np.packbits(x, axis=1) for x in (values > 0, np.isnan(values))])
        first, which = distinct_rows(codes)
        return cls(values[first], as_counts(np.bincount(which, weights), len(values)))

    def drawn(self, count: int, shift: float = 0.5) -> Float[np.ndarray, "count n"]:
        """Choose rows as evenly as their counts allow."""
        totals = np.cumsum(self.counts)
        return self.rows[np.searchsorted(totals, (np.arange(count) + shift) / count * totals[-1])]

    def independent_draws(self) -> Int[np.ndarray, " rows"]:
        """Estimate how often each row was observed anew, and not just copied.

        Among few columns, or in a common pattern, equal rows are separate observations, and belong
        in different folds. Copies that chance cannot explain come from resampling or weighting, and
        in different folds they would pass for held-out data.
        """
        counts = self.counts * min(1, MAX_DRAWS / self.counts.sum())
        if counts.max() < 1.5:
            return np.ones(len(counts), int)
        plausible = BY_CHANCE * counts.sum() * self._tree_probabilities()
        # Where most rows are unlikely, the light ones were drawn once, whatever their weight.
        unit = max(1, _light(counts)) if np.mean(counts > plausible) > 0.5 else 1
        draws = np.clip(plausible, counts / MAX_COPIES, counts) / unit
        return np.maximum(1, draws.round()).astype(int)

    def _tree_probabilities(self) -> Float[np.ndarray, " rows"]:
        """Return each row's probability under the Chow-Liu tree, with missing as one more state."""
        gaps, q = np.isnan(self.rows).any(), int(np.nanmax(self.rows, initial=1)) + 1
        spacing = -(-self.rows.shape[1] * (q + gaps) // TREE_STATES)

        def states(rows: np.ndarray) -> Int[np.ndarray, "n rows"]:
            return np.nan_to_num(rows[:, ::spacing].clip(0), nan=q).astype(np.int8).T

        sample = np.eye(q + gaps, dtype=np.float32)[states(self.drawn(TREE_ROWS)).T]
        n, flat = sample.shape[1], sample.reshape(TREE_ROWS, -1)
        singles = sample.mean(axis=0)
        pairs = (flat.T @ flat).reshape(singles.shape * 2) / TREE_ROWS
        information = rel_entr(pairs, np.multiply.outer(singles, singles)).sum(axis=(1, 3))
        tree = minimum_spanning_tree(np.triu(-1 - information, 1))
        _, parents = breadth_first_order(tree, 0, directed=False)
        given, columns = pairs / singles.clip(1e-9), states(self.rows)
        probabilities = singles[0, columns[0]].astype(float)
        for child, parent in zip(range(1, n), parents[1:]):
            probabilities *= given[child, :, parent][columns[child], columns[parent]]
        return probabilities


def as_counts(weights: Float[np.ndarray, " distinct"], rows: int) -> Float[np.ndarray, " distinct"]:
    """Scale the weights of distinct rows to numbers of observations, of which there were `rows`."""
    if (abs(weights - weights.round()) <= 1e-9 * weights).all():
        return weights.round()
    # Frequencies are whole numbers over their total.
    ratios = weights / weights.min()
    if ratios.max() < MAX_DRAWS:
        multiples = np.arange(1, FINEST_UNIT + 1)[:, None] * ratios[:: -(-len(ratios) // 100)]
        whole = (abs(multiples - multiples.round()) < 1e-4).all(axis=1)
        counts = ratios * (1 + whole.argmax())
        if whole.any() and (abs(counts - counts.round()) < 1e-3).all():
            weights = counts.round()
            return weights * max(1, rows / weights.sum())
    return weights / min(_light(weights), weights.sum() / rows)


def row_counts(weights: Float[np.ndarray, " rows"]) -> Float[np.ndarray, " rows"]:
    """Like `as_counts`, for rows that are not merged and may count nothing."""
    counts, used = np.zeros_like(weights), weights > 0
    counts[used] = as_counts(weights[used], int(used.sum()))
    return counts


def distinct_rows(codes: Int[np.ndarray, "rows n"]) -> tuple[np.ndarray, np.ndarray]:
    """Return where each distinct row of bytes first stands, and which of them each row is."""
    keys = np.ascontiguousarray(codes).view(f"V{codes.shape[1]}").ravel()
    return np.unique(keys, return_index=True, return_inverse=True)[1:]


def _light(weights: Float[np.ndarray, " rows"]) -> float:
    return float(np.quantile(weights, 0.1, method="lower"))
