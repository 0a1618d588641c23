"""Couplings among spins on a list of edges."""

import itertools
import math
from collections.abc import Callable
from functools import reduce
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mfjax.arrays import Scalar, Vector, fusion_barrier, matmul, scatter_sum, take
from mfjax.interactions import sweeps
from mfjax.interactions.base import Scopes, Scores
from mfjax.interactions.marginals import Joints
from mfjax.interactions.pairs import Pairs
from mfjax.interactions.system import System
from mfjax.solve.noise import uniform
from mfjax.structure.graph import Graph, Slots
from mfjax.structure.hypergraph import sum_by_vertex
from mfjax.tuning import GATHER_WORK, MAX_FUSED_ENDS, MIN_DENSE_SIZE, UPDATE_WORK
from mfjax.variables.base import Marginals, States
from mfjax.variables.spins import Spins

POOL_ROWS = 509

Edges = Float[Array, " slots"]


class Sparse(Pairs):
    """`entries` has a coupling for each of the graph's slots."""

    MAX_SPARSE_ORDER = 4  # up to here the only cycles are triangles and squares

    w: Float[Array, " e"]
    structure: Graph

    @classmethod
    def of(cls, graph: Graph, w: Float[Array, " e"]) -> Self:
        return cls(take(jnp.append(w, 0), graph.slots.edge), w, graph)

    @property
    def variables(self) -> Spins:
        return Spins(self.graph.size)

    @property
    def graph(self) -> Graph:
        return self.structure

    @property
    def scopes(self) -> Scopes:
        return self.graph.indices

    @property
    def is_dense(self) -> bool:
        return 2 * self.message_count > self.graph.size**2 >= MIN_DENSE_SIZE**2

    @property
    def message_count(self) -> int:
        return 2 * len(self.w)

    def series_entries(self, order: int) -> int:
        return 8 * self.graph.wedge_count if order > 2 else 0

    @property
    def couplings(self) -> Float[Array, " e"]:
        return self.w

    @property
    def multiply(self) -> jax.tree_util.Partial:
        return jax.tree_util.Partial(_multiply, self.graph.slots)

    def dense(self) -> Float[Array, "n n"]:
        i, j = self.graph.edges.T
        upper = jnp.zeros((self.graph.size,) * 2, self.w.dtype).at[i, j].set(self.w)
        return upper + upper.T

    def to_edges(self, vector: Vector) -> Edges:
        spills = take(vector, self.graph.slots.spill_owner)
        width = (len(self.entries) - len(spills)) // len(vector)
        return jnp.concatenate([vector] * width + [spills])

    def to_vertices(self, edges: Edges) -> Vector:
        spill_owner = self.graph.slots.spill_owner
        return sum_by_vertex(edges.__getitem__, len(edges), spill_owner, self.graph.size)

    def vertex_products(self, edges: Edges) -> Vector:
        size, spill_owner = self.graph.size, self.graph.slots.spill_owner
        table = len(edges) - len(spill_owner)
        rows, spills = edges[:table].reshape(table // size, size), edges[table:]
        spilled = (
            jnp.ones(size, edges.dtype).at[spill_owner].multiply(spills, mode="promise_in_bounds")
        )
        return reduce(jnp.multiply, rows, spilled)

    def reverse(self, edges: Edges) -> Edges:
        return take(edges, self.graph.slots.reverse)

    def like_w(self, edges: Edges) -> Float[Array, " e"]:
        return fusion_barrier(take(edges, self.graph.slots.second))

    def by_scope(self, like_w: Array) -> Float[Array, "e ..."]:
        return like_w

    def from_scopes(self, values: Float[Array, " e"]) -> Edges:
        return take(jnp.append(values, 1), self.graph.slots.edge)

    def arranged(self, marginals: Marginals, joints: Joints) -> Float[Array, "e 2 2"]:
        return joints[0].reshape(-1, 2, 2)  # type: ignore[union-attr]

    def scores(self, states: States) -> Scores:
        first, second = (take(states.T, ends) for ends in self.graph.edges.T)
        return Scores(matmul(self.w, first * second), 0)

    @property
    def sweep_work(self) -> float:
        return UPDATE_WORK * self.graph.size + GATHER_WORK * self.message_count

    def sweep(self, system: System, states: States, step: sweeps.Step) -> States:
        blocking, chains = self.graph.blocking, len(states)
        shape, width = (len(blocking.variables), chains), blocking.ends.shape[2]
        own = system.variables.where_observed(jnp.inf, system.h)  # type: ignore[attr-defined]
        neighbours = np.append(blocking.places[self.graph.edges[:, ::-1]], np.int32(0))
        w = take(jnp.append(step.beta * self.w, 0), blocking.ends // 2)
        # A search makes Metropolis moves, and each sweep reads one pool of noise from another row.
        pool = jax.random.exponential(step.key, (shape[0] + POOL_ROWS, chains), own.dtype) / 2

        def coupled(tile: tuple[Array, Array], spins: Array) -> Array:
            # A few rows are added as they are read, and many are first read together.
            rows: Any = (take(spins, ends) for ends in tile[1])
            if len(tile[0]) > MAX_FUSED_ENDS:
                rows = fusion_barrier(take(spins, tile[1]))
            return reduce(jnp.add, (w[:, None] * row for w, row in zip(tile[0], rows)))

        def noise(key: Array) -> Callable[[Array], Array]:
            rows = pool if step.is_search else 2 * uniform(key, shape, own.dtype) - 1
            shift = (jax.random.key_data(key)[0] % POOL_ROWS).astype("int32") * step.is_search
            return lambda first: lax.dynamic_slice_in_dim(rows, first + shift, width)

        def draw(fields: Array, noise: Array, old: Array) -> Array:
            is_up = fields > old * noise if step.is_search else noise < jnp.tanh(fields)
            return jnp.where(is_up, 1, -jnp.ones_like(old))

        own, tiles = take(jnp.append(own, 0), blocking.variables), (w, neighbours[blocking.ends])
        return sweeps.by_blocks(
            blocking, sweeps.Kernel(own, tiles, coupled, noise, draw), states, step
        )

    def cycle_sum(self, vectors: dict[int, Vector], powers: dict[tuple[int, int], int]) -> Scalar:
        if len(vectors) == 4:
            return self._square_sum(next(iter(vectors.values())))
        corners, opposite = self.graph.triangles
        total = jnp.zeros_like(self.w, shape=())
        for places in itertools.permutations(range(3)):
            place = dict(zip(vectors, places))
            factors = [take(vectors[vertex], corners[place[vertex]]) for vertex in vectors]
            for (a, b), power in powers.items():
                factors.append(take(self.w, opposite[3 - place[a] - place[b]]) ** power)
            total += math.prod(factors)
        return jnp.sum(total)

    def _square_sum(self, vector: Vector) -> Scalar:
        wedges = self.graph.squares
        legs = take(self.w, wedges.first_edge) * take(self.w, wedges.second_edge)
        legs *= take(vector, wedges.middle)
        others = take(scatter_sum(legs, wedges.group, len(legs) // 2), wedges.group) - legs
        proper = jnp.sum(legs * others * take(vector, wedges.start) * take(vector, wedges.end))
        # The sum is unrestricted, so a square may also fold onto one edge or two.
        on_two = jnp.sum((vector * self.multiply(self.entries**2, vector)) ** 2)
        return 4 * proper + 2 * on_two - self.quadratic(self.entries**4, vector**2)


def _multiply(slots: Slots, entries: Edges, vector: Vector) -> Vector:
    def terms(part: slice) -> Array:
        return entries[part] * take(vector, slots.neighbour[part])

    return sum_by_vertex(terms, len(entries), slots.spill_owner, len(vector))
