"""Sum over matchings a row at a time, remembering only which columns are taken."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float
lazy from optax.assignment import hungarian_algorithm

from mfjax.arrays import finite_part, inner, max_rows, safe_log, sum_rows, take
from mfjax.solve.blocks import ExactAnswer
from mfjax.solve.choice import Choice, Chooser
from mfjax.structure.base import extended

Edges = Float[Array, "rows columns"]


def permanent(weights: Edges, tilt: Edges, row_slack: Array, column_slack: Array) -> ExactAnswer:
    """An edge weighs weights × exp(tilt), and a vertex that stays alone exp(slack)."""
    scale = lax.stop_gradient(jnp.where(weights == 0, 1, weights))
    logs = jnp.log(scale) + lax.stop_gradient(finite_part(tilt))
    factors = weights / scale * jnp.exp(tilt - lax.stop_gradient(finite_part(tilt)))

    def log_z(factors: Array) -> Float[Array, ""]:
        if len(logs) >= len(logs.T):
            return _summed(_Scaled(factors, logs), row_slack, column_slack)[0]
        return _summed(_Scaled(factors.T, logs.T), column_slack, row_slack)[0]

    value, slopes = jax.value_and_grad(log_z)(factors)
    mean = (factors * slopes).ravel()
    return ExactAnswer(value, inner(mean, logs.ravel()), jnp.stack([1 - mean, mean], axis=1))


def choose_matchings(
    weights: Edges, tilt: Edges, row_slack: Array, column_slack: Array, chooser: Chooser
) -> Choice:
    logs, is_tall = safe_log(weights) + tilt, len(weights) >= len(weights.T)
    arguments = (logs, row_slack, column_slack) if is_tall else (logs.T, column_slack, row_slack)
    total, edges = _heaviest(*arguments) if chooser.key is None else _drawn(*arguments, chooser)
    return Choice(total, (edges if is_tall else edges.mT).reshape(chooser.draws, -1))


def _heaviest(logs: Edges, row_slack: Array, column_slack: Array) -> Choice:
    """Assign each column a row, or a place of its own if it may stay alone."""
    options = jnp.vstack([logs, jnp.tile(column_slack, (len(column_slack), 1))])
    forbidden = 4 * len(column_slack) * (1 + jnp.abs(finite_part(options)).max())
    chosen = hungarian_algorithm(jnp.where(options == -jnp.inf, forbidden, -finite_part(options)))
    edges = jnp.zeros_like(options, bool).at[chosen].set(True)[: len(logs)]
    alone = jnp.where(edges.any(axis=1), 0, row_slack)
    return Choice(options[chosen].sum() + alone.sum(), edges[None])


def _drawn(logs: Edges, row_slack: Array, column_slack: Array, chooser: Chooser) -> Choice:
    """Draw the columns that are taken, and go back up the rows, each of which frees its own."""
    weights = _Scaled((logs > -jnp.inf).astype(logs.dtype), logs)
    log_z, before, last = _summed(weights, row_slack, column_slack)
    bits = extended(2 ** np.arange(len(column_slack)), 0).astype(np.int32)

    def draw(taken: Array, row: tuple) -> tuple[Array, Array]:
        number, sums, options = row
        scores = take(sums.logs, taken ^ bits[:, None]) + options[:, None]
        allowed = taken & bits[:, None] == bits[:, None]
        column = chooser.stream(number).pick(jnp.where(allowed, scores, -jnp.inf))
        return taken ^ jnp.asarray(bits)[column], column

    rows = np.arange(1, 1 + len(logs)), before, jnp.hstack([logs, row_slack[:, None]])
    _, columns = lax.scan(draw, chooser.stream(0).among(last.logs).states, rows, reverse=True)
    return Choice(log_z, columns.T[..., None] == np.arange(len(column_slack)))


class _Scaled(NamedTuple):
    """The number factor × exp(log), where only the factor has derivatives.

    A logarithm alone would lose those of a zero.
    """

    factor: Array
    log: Array

    @property
    def logs(self) -> Array:
        return safe_log(self.factor) + self.log

    def total(self) -> "_Scaled":
        """Add along the first axis, on the scale of the terms that are not 0, if there are any."""
        peak = max_rows(jnp.where(self.factor == 0, -jnp.inf, self.log))
        peak = jnp.where(peak == -jnp.inf, max_rows(self.log), peak)
        most = np.log(jnp.finfo(peak.dtype).max).item() / 2
        total = sum_rows(self.factor * jnp.exp(jnp.minimum(self.log - finite_part(peak), most)))
        size = lax.stop_gradient(jnp.where(total == 0, 1, total))
        return _Scaled(total / size, peak + jnp.log(size))


def _summed(
    weights: _Scaled, row_slack: Array, column_slack: Array
) -> tuple[Float[Array, ""], _Scaled, _Scaled]:
    """Return ln Z, and the weight of each set of columns: before each row, and in the end."""
    bits = 2 ** np.arange(len(column_slack), dtype=np.int32)[:, None]
    sets = jnp.arange(2 ** len(bits), dtype=jnp.int32)

    def times(sums: _Scaled, slack: Array) -> _Scaled:
        return _Scaled(jnp.where(slack == -jnp.inf, 0, sums.factor), sums.log + slack)

    @jax.checkpoint
    def add_row(sums: _Scaled, row: tuple[_Scaled, Array]) -> tuple[_Scaled, _Scaled]:
        (factor, log), slack = row
        matched = _Scaled(
            jnp.where(sets & bits, take(sums.factor, sets ^ bits) * factor[:, None], 0),
            jnp.where(sets & bits, take(sums.log, sets ^ bits) + log[:, None], -jnp.inf),
        )
        terms = jax.tree.map(lambda a, b: jnp.vstack([a, b]), matched, times(sums, slack))
        return terms.total(), sums

    nothing_taken = jnp.zeros_like(row_slack, shape=len(sets)).at[0].set(1)
    start = _Scaled(nothing_taken, safe_log(nothing_taken))
    sums, before = lax.scan(add_row, start, (weights, row_slack))
    last = times(sums, jnp.where(sets & bits, 0, column_slack[:, None]).sum(0))
    return last.total().logs, before, last
