"""Couplings of pairs of spins, as a symmetric matrix with an empty diagonal."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, PyTree

from mfjax.arrays import Scalar, Vector, einsum, inner
from mfjax.interactions.base import EdgeProbs, Interaction, Linear
from mfjax.interactions.messages import MessageRule
from mfjax.interactions.pair_messages import PairRule
from mfjax.interactions.system import System
from mfjax.solve.rules import along

Multiply = Callable[[PyTree[Array], Vector], Vector]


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
    def couplings(self) -> Array:
        """The entries, like w."""
        return self.entries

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
    def vertex_products(self, edges: Array) -> Vector:
        """Multiply the directed edges of each holder."""

    @abstractmethod
    def reverse(self, edges: Array) -> Array: ...

    @abstractmethod
    def like_w(self, edges: Array) -> Array:
        """Keep the directed edges that are held by the second spin of their pair."""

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
        return [pair_tables(self.by_scope(self.couplings))]

    def message_rule(self, system: System, edge_probs: EdgeProbs) -> MessageRule:
        return PairRule(self, system, edge_probs)

    def cross_energy(
        self, left: Float[Array, "a p"], right: Float[Array, "b q"]
    ) -> Float[Array, "a b"]:
        p, w = left.shape[1], self.dense()
        within_left = einsum("ai,ij,aj->a", left, w[:p, :p], left) / 2
        within_right = einsum("bi,ij,bj->b", right, w[p:, p:], right) / 2
        return within_left[:, None] + within_right + einsum("ai,ij,bj->ab", left, w[:p, p:], right)

    def influence(self) -> Linear:
        return partial(self.multiply, jnp.tanh(jnp.abs(self.entries)))


def pair_tables(w: Float[Array, " f"]) -> Float[Array, "f 2 2"]:
    return w[:, None, None] * np.array([[1, -1], [-1, 1]], w.dtype)


@jax.custom_jvp
def quadratic(multiply: Multiply, entries: PyTree[Array], vector: Vector) -> Scalar:
    return inner(vector, multiply(entries, vector))


@partial(quadratic.defjvp, symbolic_zeros=True)
def _quadratic_jvp(primals: tuple, tangents: tuple) -> tuple[Scalar, Scalar]:
    # Autodiff does not know that the matrix is symmetric, and would multiply by it twice.
    (multiply, entries, vector), (_, d_entries, d_vector) = primals, tangents
    product = multiply(entries, vector)
    change = jnp.zeros_like(vector, shape=())
    if not isinstance(d_vector, SymbolicZero):
        change += 2 * inner(product, d_vector)
    if not all(isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(d_entries)):
        change += inner(vector, along(lambda e: multiply(e, vector), (entries,), d_entries))
    return inner(vector, product), change
