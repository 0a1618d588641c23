"""The rows that a fit sees: merged where equal, dealt into folds, and completed where missing."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mfjax.learning.data import Table, distinct_rows
from mfjax.models.base import Model
from mfjax.sampling import sample

FOLDS = 5
FEW_ROWS = 1000  # below this, every fold is held out in turn
IMPUTED_ROWS, MOST_COPIES = 10_000, 20
IMPUTING_SWEEPS = 10
PADDED_TO = 64


class Cases:
    """A row with gaps stands as several copies, each completed by a chain of its own."""

    def __init__(self, table: Table, weights: np.ndarray, dtype: Any, seed: int) -> None:
        values, self.allowed = table.values, table.allowed
        self.rng, self.dtype, self.count = np.random.default_rng(seed), dtype, len(values)
        self.missing_share = float(np.isnan(values).mean())
        if table.labels is None:
            codes = np.packbits(np.concatenate([values > 0, np.isnan(values)], axis=1), axis=1)
        else:
            codes = np.nan_to_num(values, nan=-1).astype(np.int8)
        first, which = distinct_rows(codes)
        rows, masses = values[first].astype(dtype), np.zeros((FOLDS, len(first)))
        # Dealt in the order of their content, so that the order of the file does not matter.
        np.add.at(
            masses,
            (self.rng.permutation(len(values)) % FOLDS, np.sort(which)),
            weights[np.argsort(which, kind="stable")],
        )

        gaps = np.isnan(rows).any(axis=1)
        self._complete, self._partial = rows[~gaps], rows[gaps]
        partial = int(gaps[which].sum())
        copies = max(
            1, min(MOST_COPIES * partial, max(IMPUTED_ROWS, partial)) // max(len(self._partial), 1)
        )
        self._masses = np.hstack(
            [masses[:, ~gaps], np.repeat(masses[:, gaps] / copies, copies, axis=1)]
        )
        # Filled up with rows that count nothing: whole vectors are faster, and recompile less.
        self._masses = np.pad(self._masses, ((0, 0), (0, -self._masses.shape[1] % PADDED_TO)))
        self.shares = self._normalised(self._masses.sum(axis=0))

        imputed = np.repeat(self._partial[:, None], copies, axis=1)
        for column in np.flatnonzero(np.isnan(self._partial).any(axis=0)):
            missing = np.isnan(imputed[..., column])
            chances = masses.sum(axis=0) * ~np.isnan(rows[:, column])
            drawn = self.rng.choice(rows[:, column], missing.sum(), p=chances / chances.sum())
            imputed[missing, column] = drawn
        self._set(imputed)

    def impute(self, model: Model) -> None:
        copies = self._imputed.shape[1]
        self._set(sample(self.key(), model, copies, self._partial, self._imputed, IMPUTING_SWEEPS))

    def splits(self) -> Iterator[tuple[Array, Array]]:
        """Yield the shares of the rows to fit on, and of those to score on."""
        total, usable = self._masses.sum(axis=0), [fold for fold in self._masses if fold.any()]
        for held_out in usable if self.count < FEW_ROWS else usable[:1]:
            yield self._normalised(np.maximum(total - held_out, 0)), self._normalised(held_out)

    def draw(self, count: int) -> Float[Array, "count n"]:
        """Draw rows as evenly as their weights allow."""
        cumulative = np.cumsum(self._masses.sum(axis=0))
        marks = (np.arange(count) + self.rng.random()) / count * cumulative[-1]
        return jnp.asarray(np.asarray(self.rows)[np.searchsorted(cumulative, marks)])

    def key(self) -> Array:
        return jax.random.key(self.rng.integers(2**31))

    def _set(self, imputed: Any) -> None:
        self._imputed = np.asarray(imputed, self.dtype)
        rows = np.vstack([self._complete, self._imputed.reshape(-1, self._complete.shape[1])])
        self.rows = jnp.asarray(np.pad(rows, ((0, -len(rows) % PADDED_TO), (0, 0))))

    def _normalised(self, masses: np.ndarray) -> Array:
        return jnp.asarray((masses / masses.sum()).astype(self.dtype))
