"""The rows that a fit sees: completed where values are missing, and dealt into folds."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mfjax.learning.pairwise import Pairwise
from mfjax.learning.repeats import Counted
from mfjax.learning.sums import Rows, Shares, map_rows
from mfjax.methods.gibbs.chains import COMPLETION_SWEEPS, Chains

FOLDS = 5
FEW_ROWS = 1000  # below this, every fold is held out in turn
IMPUTED_ROWS, MAX_COPIES = 10_000, 256
FEWEST_LISTED = 8  # completions that a row may always have
FEWEST_SEEN = 10  # rows that must show a pair, for the rounds of imputation to wait for it
MAX_ROUNDS, SETTLED = 400, 2e-5
PADDED_TO = 64


class Completions(NamedTuple):
    rows: Float[np.ndarray, "all n"]
    weights: Float[np.ndarray, " all"]  # that add up to 1 for each row of the data
    spreads: Float[np.ndarray, " all"]  # the weights for a mean covariance within the rows
    owners: Int[np.ndarray, " all"]
    firsts: Int[np.ndarray, " rows"]
    shares: Float[np.ndarray, " rows"]


class WeightedRows:
    """A row with gaps stands as several: each of its completions, or a few chains' draws."""

    def __init__(self, data: Counted, like: Pairwise, seed: int, fewest_copies: int = 1) -> None:
        self.data, self.dtype = data, like.dtype
        self.rng, missing = np.random.default_rng(seed), np.isnan(data.rows)
        states, self._coverage = int(like.state_counts.max()), 1.0
        ways = float(states) ** np.minimum(missing.sum(axis=1), 64)
        copies = min(MAX_COPIES, max(fewest_copies, IMPUTED_ROWS // max(1, int((ways > 1).sum()))))
        drawn = ways > max(copies, states, FEWEST_LISTED)
        repeats = np.where(drawn, copies, ways).astype(int)

        self._owner = np.repeat(np.arange(len(ways)), repeats)
        self._first, self._drawn = np.cumsum(repeats) - repeats, drawn[self._owner]
        self._weights, self._rows = (
            1 / repeats[self._owner],
            data.rows.astype(self.dtype, copy=False),
        )
        if missing.any():
            self._coverage = _coverage(missing, data.counts)
            self._rows, self._gaps = self._rows[self._owner], missing[self._owner]
            # A completion's number, written in base `states`, fills the gaps of its row.
            number = np.arange(len(self._owner)) - self._first[self._owner]
            row, column = np.nonzero(self._gaps & ~self._drawn[:, None])
            digits = number[row] // states ** (np.arange(len(row)) - np.searchsorted(row, row))
            self._rows[row, column] = like.variables.coded(digits % states)
        self._publish()

    def completed(self, start: Pairwise, solve: Callable[..., Pairwise], tol: float) -> Pairwise:
        """Expectation maximisation: alternate imputation and `solve(model, rows, shares, tol=)`.

        A plain round closes only as much of the gap as the rows show of a pair. With Nesterov's
        momentum it closes the square root of that.
        """
        if self._coverage == 1:
            return start
        pace = math.sqrt(self._coverage)
        rounds = min(MAX_ROUNDS, math.ceil(math.log(SETTLED) / math.log(1 - pace)))
        before = model = average = start
        for done in range(rounds):
            ahead = _between(model, before, -(1 - pace) / (1 + pace))
            self.impute(ahead)
            before, model = model, solve(ahead, self.rows, self.shares, tol=tol * self._coverage**2)
            # Draws make the rounds noisy, so the last third of them is averaged.
            average = _between(average, model, 1 / max(1, done + 1 - 2 * rounds // 3))
        self.impute(average)
        return average

    def impute(self, model: Pairwise) -> None:
        """Draw each row's missing values, or weigh its listed completions, given the rest."""
        if self._coverage == 1:
            return
        if (drawn := self._drawn).any():
            self._rows[drawn] = _redrawn(self.key(), model, self._rows[drawn], ~self._gaps[drawn])
        logs = np.where(drawn, 0, np.asarray(_log_weights(model, self._rows), float))
        weights = np.exp(logs - np.maximum.reduceat(logs, self._first)[self._owner])
        self._weights = weights / np.add.reduceat(weights, self._first)[self._owner]
        self._publish()

    def splits(self) -> Iterator[tuple[Shares, Shares]]:
        """Yield the shares of the rows to fit on, and of those to score on."""
        left = draws = self.data.independent_draws()
        for fold in range(FOLDS if draws.sum() < FEW_ROWS else 1):
            held = self.rng.multivariate_hypergeometric(left, left.sum() // (FOLDS - fold))
            left, held_out = left - held, self.data.counts * (held / draws)
            if held.any():
                yield self._shares(self.data.counts - held_out), self._shares(held_out)

    def draw(self, count: int) -> Float[Array, "count n"]:
        """Draw complete rows as evenly as their weights allow, in a random order."""
        complete = Counted(self._rows, self.data.counts[self._owner] * self._weights)
        return jnp.asarray(self.rng.permutation(complete.drawn(count, self.rng.random())))

    def completions(self, length: int) -> Iterator[Completions]:
        """Yield about so many at a time, with all of a row's together."""
        cuts = [*np.unique(self._owner[::length]), len(self._first)]
        for start, stop in pairwise(cuts):
            own = slice(*np.searchsorted(self._owner, [start, stop]))
            weights, owners = self._weights[own], self._owner[own] - start
            shares = self.data.counts[start:stop] / self.data.counts.sum()
            spreads = shares[owners] * weights / (1 - weights * self._drawn[own])  # Bessel's
            firsts = self._first[start:stop] - own.start
            yield Completions(self._rows[own], weights, spreads, owners, firsts, shares)

    def coverage_of_pairs(self) -> Float[np.ndarray, "2 n n"]:
        """Return the share of the rows that show each pair, and the variance that draws add."""
        seen, shares = ~np.isnan(self.data.rows), self.data.counts / self.data.counts.sum()
        if seen.all():
            return np.multiply.outer([1, 0], np.ones((seen.shape[1],) * 2))
        noise = shares * (self._weights * self._drawn)[self._first]
        return np.stack([seen.T * shares @ seen, noise.sum() - seen.T * noise @ seen])

    def key(self) -> Array:
        return jax.random.key(self.rng.integers(2**31))

    def _publish(self) -> None:
        # Filled up with rows that count nothing: whole vectors are faster, and recompile less.
        padding = (0, -len(self._rows) % PADDED_TO), (0, 0)
        self.rows = jnp.asarray(np.pad(self._rows, padding, mode="edge"))
        self.shares = self._shares(self.data.counts)

    def _shares(self, counts: Float[np.ndarray, " distinct"]) -> Shares:
        shares = (counts / counts.sum())[self._owner] * self._weights
        return jnp.asarray(np.pad(shares, (0, -len(shares) % PADDED_TO)).astype(self.dtype))


def _coverage(missing: Bool[np.ndarray, "rows n"], counts: Float[np.ndarray, " rows"]) -> float:
    """Return the least share of the rows that show a pair, or a pair and its closest neighbours."""
    seen = (~missing[:, missing.any(axis=0)]).astype(np.float32)
    together = (seen.T * counts.astype(np.float32)) @ seen
    pairs = together.min(where=together >= FEWEST_SEEN, initial=counts.sum()) / counts.sum()
    return min(pairs, (1 - np.average(missing.mean(axis=1), weights=counts)) ** 4, 0.999)


@jax.jit
def _between(first: Pairwise, second: Pairwise, share: float) -> Pairwise:
    return jax.tree.map(
        lambda a, b: jnp.where(jnp.isfinite(a), a + share * (b - a), a), first, second
    )


@jax.jit
def _log_weights(model: Pairwise, rows: Rows) -> Float[Array, " rows"]:
    return map_rows(model.log_weights, rows)


@jax.jit
def _redrawn(key: Array, model: Pairwise, rows: Rows, held: Bool[Array, "rows n"]) -> Rows:
    chains, (start_key, key) = Chains(model.lower().given()), jax.random.split(key)
    states = chains.run(key, chains.system.completed(start_key, rows), COMPLETION_SWEEPS, held)
    return chains.system.rows_of(states)
