"""Couplings between two layers of spins."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mfjax.arrays import Scalar, Vector, einsum, matmul
from mfjax.interactions import layers, sweeps
from mfjax.interactions.base import ExactEngine, Reduction, Scopes
from mfjax.interactions.marginals import Joints
from mfjax.interactions.pairs import Pairs
from mfjax.interactions.system import System
from mfjax.solve.noise import uniform
from mfjax.variables.base import Marginals, States
from mfjax.variables.spins import Spins

Edges = Float[Array, "2 visible hidden"]


class Bipartite(Pairs):
    """`entries` is (visible, hidden). The directed edges are held by each layer in turn."""

    MAX_SPARSE_ORDER = 4

    @property
    def variables(self) -> Spins:
        return Spins(sum(self.entries.shape))

    @property
    def scopes(self) -> Scopes:
        return [np.indices(self.entries.shape).reshape(2, -1).T + [0, len(self.entries)]]

    @property
    def is_forest(self) -> bool:
        return False

    @property
    def is_dense(self) -> bool:
        return True

    @property
    def colours(self) -> Int[np.ndarray, " n"]:
        return np.repeat([0, 1], self.entries.shape)

    @property
    def message_count(self) -> int:
        return 2 * self.entries.size

    @property
    def table_entries(self) -> int:
        return 4 * self.entries.size

    @property
    def multiply(self) -> jax.tree_util.Partial:
        return jax.tree_util.Partial(_multiply)

    def quadratic(self, entries: Array, vector: Vector) -> Scalar:
        return 2 * matmul(matmul(vector[: len(entries)], entries), vector[len(entries) :])

    def summed_out(self, system: System) -> Reduction:
        return layers.reduction(system)

    def dense(self) -> Float[Array, "n n"]:
        upper = jnp.pad(self.entries, ((0, self.entries.shape[1]), (len(self.entries), 0)))
        return upper + upper.T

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

    @property
    def sweep_work(self) -> float:
        return sweeps.product_work(self.variables, 2 * self.entries.size)

    def sweep(self, system: System, states: States, step: sweeps.Step) -> States:
        w, spins = step.beta * self.entries, system.variables
        own = spins.where_observed(jnp.inf, system.h)  # type: ignore[attr-defined]
        own = own if step.held is None else jnp.where(step.held, states * jnp.inf, own)
        own = jnp.split(own, [len(w)], axis=-1)

        def drawn(key: Array, fields: States) -> States:
            noise = 2 * uniform(key, fields.shape, w.dtype) - 1
            return jnp.where(noise < jnp.tanh(fields), 1, -jnp.ones_like(fields))

        def sweep(key: Array, layers: list[States]) -> list[States]:
            first, second = jax.random.split(key)
            visible = drawn(first, own[0] + einsum("ch,vh->cv", layers[1], w))
            return [visible, drawn(second, own[1] + einsum("cv,vh->ch", visible, w))]

        return jnp.hstack(step.repeat(sweep, jnp.split(states, [len(w)], axis=1)))

    def exact_engine(self, maximise: bool) -> ExactEngine:
        return layers.engine(*sorted(self.entries.shape))


def _multiply(w: Float[Array, "visible hidden"], vector: Vector) -> Vector:
    return jnp.concatenate([matmul(w, vector[len(w) :]), matmul(vector[: len(w)], w)])
