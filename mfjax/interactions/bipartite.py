"""Couplings between two layers of spins."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mfjax.arrays import Scalar, Vector, einsum, matmul
from mfjax.interactions import two_layers
from mfjax.interactions.base import ExactEngine
from mfjax.interactions.layered import Layered, Matrices, across
from mfjax.interactions.marginals import Joints
from mfjax.interactions.pairs import Pairs
from mfjax.variables.base import Marginals

Edges = Float[Array, "2 visible hidden"]


class Bipartite(Layered, Pairs):
    """`entries` is (visible, hidden). The directed edges are held by each layer in turn."""

    MAX_SPARSE_ORDER = 4

    @property
    def matrices(self) -> Matrices:
        return [self.entries]

    @property
    def multiply(self) -> jax.tree_util.Partial:
        return jax.tree_util.Partial(_multiply)

    def quadratic(self, entries: Array, vector: Vector) -> Scalar:
        return 2 * across([entries], self.layers(vector))

    def directed(self, entries: Array) -> Edges:
        return jnp.stack([entries] * 2)

    def to_edges(self, vector: Vector) -> Edges:
        visible, hidden = jnp.split(vector, [len(self.entries)])
        return jnp.stack(jnp.broadcast_arrays(visible[:, None], hidden))

    def to_vertices(self, edges: Edges) -> Vector:
        return jnp.concatenate([edges[0].sum(axis=1), edges[1].sum(axis=0)])

    def vertex_products(self, edges: Edges) -> Vector:
        return jnp.concatenate([edges[0].prod(axis=1), edges[1].prod(axis=0)])

    def reverse(self, edges: Edges) -> Edges:
        return edges[::-1]

    def like_w(self, edges: Edges) -> Array:
        return edges[1]

    def by_scope(self, like_w: Array) -> Float[Array, "f ..."]:
        return like_w.reshape(-1, *like_w.shape[2:])

    def from_scopes(self, values: Float[Array, " f"]) -> Array:
        return values.reshape(self.entries.shape)

    def edge_probs(self, given: Array | None) -> Array:
        if given is None:
            return jnp.asarray((self.variables.size - 1) / self.entries.size)
        return super().edge_probs(given.ravel() if given.shape == self.entries.shape else given)

    def arranged(self, marginals: Marginals, joints: Joints) -> Float[Array, "visible hidden 2 2"]:
        return joints[0].reshape(*self.entries.shape, 2, 2)  # type: ignore[union-attr]

    def cycle_sum(self, vectors: dict[int, Vector], powers: dict[tuple[int, int], int]) -> Scalar:
        """There are no triangles. A plain square goes through each layer twice."""
        w = self.entries
        if len(vectors) == 3:
            return jnp.zeros_like(w, shape=())
        wide, narrow = jnp.split(next(iter(vectors.values())), [len(w)])
        if len(wide) < len(narrow):
            w, wide, narrow = w.T, narrow, wide
        return 2 * einsum("a,ab,b->", narrow, einsum("ia,i,ib->ab", w, wide, w) ** 2, narrow)

    def exact_engine(self, maximise: bool) -> ExactEngine:
        return two_layers.engine(*sorted(self.entries.shape))


def _multiply(w: Float[Array, "visible hidden"], vector: Vector) -> Vector:
    return jnp.concatenate([matmul(w, vector[len(w) :]), matmul(vector[: len(w)], w)])
