"""Couplings of pairs of spins, as a symmetric matrix with an empty diagonal; and their messages."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from mfjax.arrays import Scalar, Vector, einsum, fusion_barrier, inner, log_2cosh
from mfjax.interactions.base import EdgeProbs, Interaction, Linear
from mfjax.interactions.marginals import Joints
from mfjax.interactions.messages import MessageRule, Semiring
from mfjax.interactions.system import System
from mfjax.variables.base import Marginals
from mfjax.variables.spins import Spins

Multiply = Callable[[Array, Vector], Vector]


class Pairs(Interaction):
    """`entries` holds the matrix in some pattern, which `multiply` knows.

    Belief propagation sees it as directed edges, each held by the spin that it points to. Values
    "like w" are laid out as the model's couplings are.
    """

    _entries: Array

    @property
    def entries(self) -> Array:
        return self._entries

    @property
    @abstractmethod
    def multiply(self) -> jax.tree_util.Partial:
        """The product of a vector and the matrix with this pattern and the given entries."""

    @abstractmethod
    def dense(self) -> Float[Array, "n n"]: ...

    def directed(self, entries: Array) -> Array:
        return entries

    @abstractmethod
    def to_edges(self, vector: Vector) -> Array:
        """Give each directed edge its holder's value."""

    @abstractmethod
    def to_vertices(self, edges: Array) -> Vector:
        """Add up the directed edges of each holder."""

    @abstractmethod
    def reverse(self, edges: Array) -> Array: ...

    @abstractmethod
    def like_w(self, edges: Array) -> Array:
        """Keep the directed edges that are held by the first spin of their pair."""

    @abstractmethod
    def by_scope(self, like_w: Array) -> Float[Array, "f ..."]: ...

    @abstractmethod
    def from_scopes(self, values: Float[Array, " f"]) -> Array:
        """Lay values out like `entries`, with 1 where there is no edge."""

    def cycle_sum(self, vectors: dict[int, Vector], powers: dict[tuple[int, int], int]) -> Scalar:
        """Sum Π vectors Π w^powers over all indices, for a cycle up to `MAX_SPARSE_ORDER`."""
        raise NotImplementedError

    @property
    def arity(self) -> int:
        return 2

    def series_entries(self, order: int) -> int:
        return 0

    def operator(self) -> Self:
        return self

    def quadratic(self, entries: Array, vector: Vector) -> Scalar:
        return quadratic(self.multiply, entries, vector)

    def energy(self, mean: Vector) -> Scalar:
        return self.quadratic(self.entries, mean) / 2

    def residual_variance(self, mean: Vector) -> Scalar:
        return self.quadratic(self.entries**2, 1 - mean**2) / 2

    def log_tables(self) -> list[Float[Array, "f 2 2"]]:
        w = self.by_scope(self.like_w(self.directed(self.entries)))
        return [w[:, None, None] * np.array([[1, -1], [-1, 1]], w.dtype)]

    def message_rule(self, system: System, edge_probs: EdgeProbs) -> MessageRule:
        return PairRule(self, system.variables, edge_probs)  # type: ignore[arg-type]

    def cross_energy(
        self, left: Float[Array, "a p"], right: Float[Array, "b q"]
    ) -> Float[Array, "a b"]:
        p, w = left.shape[1], self.dense()
        within_left = einsum("ai,ij,aj->a", left, w[:p, :p], left) / 2
        within_right = einsum("bi,ij,bj->b", right, w[p:, p:], right) / 2
        return within_left[:, None] + within_right + einsum("ai,ij,bj->ab", left, w[:p, p:], right)

    def influence(self) -> Linear:
        return partial(self.multiply, jnp.tanh(jnp.abs(self.entries)))


@jax.custom_jvp
def quadratic(multiply: Multiply, entries: Array, vector: Vector) -> Scalar:
    return inner(vector, multiply(entries, vector))


@partial(quadratic.defjvp, symbolic_zeros=True)
def _quadratic_jvp(primals: tuple, tangents: tuple) -> tuple[Scalar, Scalar]:
    # Autodiff does not know that the matrix is symmetric, and would multiply by it twice.
    (multiply, entries, vector), (_, d_entries, d_vector) = primals, tangents
    product = multiply(entries, vector)
    change = jnp.zeros_like(vector, shape=())
    if not isinstance(d_vector, SymbolicZero):
        change += 2 * inner(product, d_vector)
    if not isinstance(d_entries, SymbolicZero):
        change += inner(vector, multiply(d_entries, vector))
    return inner(vector, product), change


class PairRule(MessageRule):
    """One cavity field for each directed edge."""

    def __init__(self, pairs: Pairs, spins: Spins, edge_probs: EdgeProbs) -> None:
        self.pairs, self.spins, w = pairs, spins, pairs.directed(pairs.entries)
        self.from_observed: Vector | int = 0
        if spins.evidence is not None:
            # An observed spin becomes a field on its neighbours, and loses its edges.
            seen = spins.where_observed(1, jnp.zeros_like(spins.evidence))
            self.from_observed = pairs.multiply(pairs.entries, seen) * (1 - jnp.abs(seen) / 2)
            free = pairs.to_edges(spins.free)  # type: ignore[arg-type]
            w = jnp.where(free & pairs.reverse(free), w, 0)
        self.probs: Array | int = 1 if edge_probs is None else edge_probs
        if jnp.ndim(self.probs):
            self.probs = pairs.directed(pairs.from_scopes(edge_probs))  # type: ignore[arg-type]
        self.w, self.zero = w / self.probs, jnp.zeros_like(w)

    def collect(self, messages: Vector) -> Vector:
        return self.from_observed + self.pairs.to_vertices(self.probs * messages)

    def send(self, messages: Vector, field: Vector, semiring: Semiring) -> Vector:
        """Return atanh(tanh w tanh cavity), in a form that keeps its digits when both saturate."""
        cavity = self.pairs.reverse(self.pairs.to_edges(field) - messages)
        along, against = cavity + self.w, cavity - self.w
        leading = jnp.where((along >= 0) == (against >= 0), self.w, cavity)
        above, below = (semiring.add(1, jnp.exp(-2 * jnp.abs(x))) for x in (along, against))  # type: ignore[arg-type]
        return jnp.where(along >= 0, leading, -leading) + jnp.log(above / below) / 2

    def log_z(self, messages: Vector, field: Vector) -> Scalar:
        pairs, cavity = self.pairs, self.pairs.to_edges(field) - messages
        other = pairs.reverse(cavity)
        # Z_ij = exp(w) 2cosh(cavity + other) + exp(-w) 2cosh(cavity - other)
        alike, unlike = jnp.abs(cavity + other), jnp.abs(cavity - other)
        peak = jax.lax.stop_gradient(jnp.maximum(alike + self.w, unlike - self.w))
        logs = peak + jnp.log(
            jnp.exp(alike + self.w - peak) * (1 + jnp.exp(-2 * alike))
            + jnp.exp(unlike - self.w - peak) * (1 + jnp.exp(-2 * unlike))
        )
        # An edge adds ln(Z_ij / Z_i Z_j), shared between its ends. That is 0 if there is no edge.
        shares = fusion_barrier(logs) / 2 - pairs.to_edges(log_2cosh(field))
        return jnp.sum(pairs.to_vertices(self.probs * shares))

    def peaks(self, messages: Vector, field: Vector) -> Scalar:
        cavity = self.pairs.to_edges(field) - messages
        other = self.pairs.reverse(cavity)
        peaks = jnp.maximum(jnp.abs(cavity + other) + self.w, jnp.abs(cavity - other) - self.w)
        return jnp.sum(peaks) / 2

    def joints(self, messages: Vector, field: Vector) -> Joints:
        return [self.pairs.by_scope(self._joints_like_w(messages, field))]

    def factor_marginals(
        self, couplings: Interaction, marginals: Marginals, messages: Vector, field: Vector
    ) -> Float[Array, "... 2 2"]:
        return self._joints_like_w(messages, field)

    def weighted_degree(self) -> Vector:
        return self.pairs.to_vertices(self.probs * jnp.abs(jnp.tanh(self.w)))

    def _joints_like_w(self, messages: Vector, field: Vector) -> Float[Array, "... 2 2"]:
        pairs = self.pairs
        field = pairs.to_edges(self.spins.where_observed(jnp.inf, field))
        # P(a, b) = P(a) P(b | a), in which no large number is added to a small one.
        first, second, w = (
            fusion_barrier(pairs.like_w(x))
            for x in (field, pairs.reverse(field - messages), self.w)
        )
        cells = [
            jax.nn.sigmoid(2 * a * first) * jax.nn.sigmoid(2 * b * (second + a * w))
            for a in (-1, 1)
            for b in (-1, 1)
        ]
        return jnp.stack(cells, axis=-1).reshape(*w.shape, 2, 2)
