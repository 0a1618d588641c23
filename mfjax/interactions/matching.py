"""The constraint that each row and each column has at most one edge, and its messages.

Those are log-odds: -inf rules an edge out and +inf forces it. A step is one pass over the weights.
"""

import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mfjax.arrays import (
    Scalar,
    Vector,
    finite_part,
    fusion_barrier,
    inner,
    largest,
    matmul,
    safe_log,
    softplus,
)
from mfjax.errors import TooLargeError, UnsupportedError
from mfjax.interactions.base import EdgeProbs, ExactEngine, Interaction, Linear, Scopes
from mfjax.interactions.marginals import Joints
from mfjax.interactions.messages import SUM_PRODUCT, MessageRule, Semiring
from mfjax.interactions.permanent import choose_matchings, permanent
from mfjax.interactions.system import System
from mfjax.solve.rules import custom_jvp
from mfjax.variables.base import Marginals, Values
from mfjax.variables.spins import Spins

MAX_DEGREE = 20  # of a vertex that is written as a table

Edges = Float[Array, "rows columns"]
Messages = Float[Array, "2 rows columns"]


class Matched(Spins):
    """Edges that are 0 or 1. A field is their log-odds less ln `weights`, which may be 0."""

    weights: Vector | None = None
    log_weights: Vector | None = None

    def weighted(self, weights: Vector) -> Self:
        return self.replace(weights=weights, log_weights=fusion_barrier(safe_log(weights)))

    def log_odds(self, field: Vector) -> Vector:
        return _add(self.log_weights, field)  # type: ignore[arg-type]

    def given(self, h: Vector, evidence: Values | None) -> tuple[Self, Vector]:
        return self.replace(evidence=evidence), h

    def tilt(self, statistics: Values) -> Vector:
        return statistics

    def marginals(self, field: Vector) -> Marginals:
        odds, absent = self.log_odds(field), _absent_odds(self.weights, field)
        return jnp.stack([jax.nn.sigmoid(-odds) - absent, jax.nn.sigmoid(odds) + absent], axis=1)

    def log_table(self, h: Vector) -> Float[Array, "n 2"]:
        return jnp.stack([jnp.zeros_like(h), self.log_odds(h)], axis=1)

    def log_normaliser(self, field: Vector) -> Scalar:
        return jnp.zeros_like(field, shape=())  # the rule cancels it against its own terms

    def change(self, old: Vector, new: Vector) -> Vector:
        return jax.nn.sigmoid(self.log_odds(new)) - jax.nn.sigmoid(self.log_odds(old))

    def relevance(self, field: Vector) -> Vector:
        return jnp.sqrt(4 * self.marginals(field).prod(axis=1))


class Matching(Interaction):
    HAS_MEAN_FIELD = False

    weights: Edges
    perfect: bool

    @property
    def variables(self) -> Matched:
        return Matched(self.weights.size, (0, 1))

    @property
    def scopes(self) -> Scopes:
        edges = np.arange(self.weights.size).reshape(self.weights.shape)
        return [edges, edges.T]

    @property
    def arity(self) -> int:
        return max(self.weights.shape)

    @property
    def is_forest(self) -> bool:
        return False

    @property
    def message_count(self) -> int:
        return 2 * self.weights.size

    def series_entries(self, order: int) -> int:
        return 0

    def energy(self, mean: Vector) -> Scalar:
        return jnp.zeros_like(mean, shape=())

    def log_tables(self) -> list[Float[Array, "f ..."]]:
        if self.arity > MAX_DEGREE:
            raise TooLargeError(
                f"A vertex's table would have 2^{self.arity} entries, and the limit is "
                f"2^{MAX_DEGREE}. Keep the model as Matchings, and save it as .npz."
            )
        tables = []
        for (count, arity), slack in zip(map(np.shape, self.scopes), self._slacks):
            table = np.full(2**arity, -np.inf, self.dtype)
            table[0], table[2 ** np.arange(arity)] = slack, 0
            tables.append(jnp.tile(table, count).reshape(count, *[2] * arity))
        return tables

    def conditions(self, system: System) -> tuple[Edges, Vector, Vector]:
        """Return -inf for the edges that the evidence bars, and each vertex's log-weight alone."""
        barred, evidence = jnp.zeros_like(self.weights), system.variables.evidence  # type: ignore[attr-defined]
        rows, columns = (jnp.full(n, s, self.dtype) for n, s in zip(barred.shape, self._slacks))
        if evidence is None:
            return barred, rows, columns
        seen = evidence.reshape(barred.shape)
        matched = seen == 1
        rivals = matched.sum(1, keepdims=True) + matched.sum(0, keepdims=True) - 2 * matched
        masks = (seen == 0) | (rivals > 0), matched.any(1), matched.any(0)
        return jax.tree.map(lambda m, x: jnp.where(m, -jnp.inf, x), masks, (barred, rows, columns))

    def message_rule(self, system: System, edge_probs: EdgeProbs) -> MessageRule:
        return MatchingRule(self, system)

    def exact_engine(self, maximise: bool) -> ExactEngine:
        def arguments(system: System) -> tuple[Edges, Edges, Vector, Vector]:
            couplings: Matching = system.couplings  # type: ignore[assignment]
            barred, *slacks = couplings.conditions(system)
            return couplings.weights, barred + system.h.reshape(barred.shape), *slacks  # type: ignore[return-value]

        small, large = sorted(self.weights.shape)
        work, entries = small + math.log2(small * large) + 2, 12 * (small + large) * 2**small
        if maximise:
            work, entries = math.log2(small**2 * (small + large)), 8 * small * large
        return ExactEngine(
            work,
            entries,
            lambda system: permanent(*arguments(system)),
            lambda system, chooser: choose_matchings(*arguments(system), chooser),
        )

    def influence(self) -> Linear:
        shares = finite_part(self.weights / self.weights.max(axis=1, keepdims=True))

        def among_rivals(vector: Vector) -> Vector:
            weighted = shares * vector.reshape(shares.shape)
            rivals = weighted.sum(axis=0) + weighted.sum(axis=1, keepdims=True) - 2 * weighted
            return (shares * rivals).ravel()

        return among_rivals

    @property
    def _slacks(self) -> list[float]:
        shape = self.weights.shape
        return [-np.inf if self.perfect and side == min(shape) else 0 for side in shape]


class MatchingRule(MessageRule):
    """The messages are what the columns send, and what the rows reply to that."""

    IS_CONVEX = True

    def __init__(self, couplings: Matching, system: System) -> None:
        self.barred, row_slack, column_slack = couplings.conditions(system)
        self.slacks, self.h = (column_slack, row_slack), system.h.reshape(self.barred.shape)
        self.zero = jnp.zeros_like(self.barred, shape=(2, *self.barred.shape))
        absent = jnp.where(couplings.weights == 0, couplings.weights * jnp.exp(self.h), 1)
        self.weights = jnp.where(self.barred == 0, absent, 1)  # of which only the zeros count
        self.log_weights = system.variables.log_odds(system.h).reshape(self.h.shape) + self.barred  # type: ignore[attr-defined]

    def collect(self, messages: Messages) -> Vector:
        return _add(self.barred, _add(*messages)).ravel()

    def send(self, messages: Messages, field: Vector, semiring: Semiring) -> Messages:
        if semiring != SUM_PRODUCT:
            raise UnsupportedError("tables, for any sum but the usual one")
        from_columns = self._reply(messages[1], 0)
        return jnp.stack([from_columns, self._reply(from_columns, 1)])

    def log_z(self, messages: Messages, field: Vector) -> Scalar:
        """Return Σ ln Z_vertex - Σ ln Z_edge, where a forced edge leaves just its weight."""
        incoming = self.collect(messages).reshape(self.h.shape)
        odds = _add(self.log_weights, incoming)
        forced, is_open = odds == jnp.inf, jnp.isfinite(odds)
        terms = jnp.where(forced, self.log_weights, _absent_odds(self.weights, incoming))
        total = jnp.sum(fusion_barrier(terms - jnp.where(is_open, softplus(finite_part(odds)), 0)))
        for axis, slack in enumerate(self.slacks):
            side = jnp.where(is_open, self.log_weights + finite_part(messages[1 - axis]), -jnp.inf)
            peak = finite_part(jnp.maximum(jax.lax.stop_gradient(side).max(axis), slack))
            shares = fusion_barrier(jnp.exp(side - jnp.expand_dims(peak, axis)))
            vertices = peak + safe_log(_sums(shares, axis).ravel() + jnp.exp(slack - peak))
            count = _sums(forced.astype(odds.dtype), axis).ravel()
            total += jnp.sum(jnp.where(count == 0, vertices, jnp.where(count == 1, 0, -jnp.inf)))
        return total

    def energy(self, marginals: Marginals, factor_marginals: None) -> Scalar:
        return inner(finite_part(self.log_weights).ravel(), marginals[:, 1])

    def factor_marginals(self, *_: object) -> None:
        """A vertex's marginal is its row or column of the mean."""

    def joints(self, messages: Edges, field: Vector) -> Joints:
        raise UnsupportedError("tables, for the marginals of a vertex")

    def weighted_degree(self) -> Vector:
        return self.zero[0].ravel()

    def residual(self, field: Vector, old: Messages, new: Messages) -> Scalar:
        """Measure how far each vertex's probabilities are from what the other side says."""
        odds = _add(self.log_weights, field.reshape(self.h.shape) - self.h)
        change = jnp.where(jnp.isfinite(odds), new - old, 0)
        settled = fusion_barrier(jnp.abs(jax.nn.sigmoid(odds + change) - jax.nn.sigmoid(odds)))
        sums = jnp.append(_sums(settled[0], 0), _sums(settled[1], 1))
        return jnp.maximum(largest(sums), largest(jnp.clip(-jnp.sign(odds) * change, 0, 1)) ** 3)

    def relevance(self, of_field: Vector) -> Vector:
        return jnp.tile(of_field, 2)

    def _reply(self, incoming: Edges, axis: int) -> Edges:
        """Return -ln(slack + the odds of the other edges along `axis`).

        Taking an edge from the total would lose the digits of the rest if it is the strongest, so
        the rest is summed on its own scale, that of the runner-up.
        """

        def highest(values: Edges) -> Array:
            return jax.lax.stop_gradient(values).max(axis, keepdims=True)

        odds, slack = _add(self.log_weights, incoming), jnp.expand_dims(self.slacks[axis], axis)
        forced = odds == jnp.inf
        odds = fusion_barrier(jnp.where(forced, -jnp.inf, odds))
        tied = odds == (top := highest(odds))
        is_alone = _sums(tied.astype(odds.dtype), axis) == 1
        strongest = tied & is_alone
        weaker = fusion_barrier(jnp.where(strongest, -jnp.inf, odds))
        second = jax.lax.stop_gradient(jnp.maximum(highest(weaker), slack))
        peak, base = finite_part(jnp.maximum(top, second)), finite_part(second)
        shares = fusion_barrier(
            jnp.exp(weaker - base) + _absent_odds(self.weights, incoming - base)
        )
        rest = _sums(shares, axis) + jnp.exp(slack - base)
        leader = _sums(jnp.where(strongest, odds, 0), axis)
        leader = jnp.where(jnp.isfinite(top) & is_alone, leader, -jnp.inf)
        leader, scale = map(fusion_barrier, (jnp.exp(leader - peak), jnp.exp(second - peak)))
        others = jnp.where(strongest, rest, leader + (rest - shares) * scale)
        reply = -safe_log(others) - jnp.where(strongest, base, peak)
        rivals = _sums(forced.astype(odds.dtype), axis) > forced
        return fusion_barrier(jnp.where(rivals, -jnp.inf, reply))


def _sums(values: Edges, axis: int) -> Array:
    ones = jnp.ones(values.shape[axis], values.dtype)
    return matmul(values, ones)[:, None] if axis else matmul(ones, values)[None]


def _add(a: Edges, b: Edges) -> Edges:
    """An edge that is ruled out stays so. If it is also forced, its vertex has ln Z = -inf."""
    return jnp.where((a == -jnp.inf) | (b == -jnp.inf), -jnp.inf, a + b)


@custom_jvp
def _absent_odds(weights: Array, logs: Array) -> Array:
    """Return weights × exp(logs) where the weight is 0: nothing, but with its derivatives."""
    return jnp.zeros_like(weights)


@_absent_odds.defjvp
def _absent_odds_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (weights, logs), nothing = primals, _absent_odds(*primals)
    most, counted = (
        np.log(jnp.finfo(logs.dtype).max).item() / 2,
        jnp.isfinite(logs) & (weights == 0),
    )
    slope = jnp.exp(jnp.where(counted, jnp.minimum(logs, most), -jnp.inf))
    return nothing, tangents[0] * slope + nothing * jnp.where(counted, tangents[1], 0)
