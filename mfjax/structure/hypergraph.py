"""Groups of scopes, and what follows from them alone: colours, loops and spanning forests."""

import itertools
from collections.abc import Callable
from functools import cached_property, lru_cache

import jax
import numpy as np
from jaxtyping import Array, Float, Int
lazy from scipy.sparse import coo_array, csgraph

from mfjax.arrays import scatter_sum
from mfjax.structure.base import Structure
from mfjax.tuning import LANES, MAX_GATHERED, SCATTER_COST

FORESTS = 12


class Hypergraph(Structure):
    """`indices` holds an array (factors, arity) for each group."""

    @property
    def arity(self) -> int:
        return max((scopes.shape[1] for scopes in self.indices if len(scopes)), default=0)

    @cached_property
    def colours(self) -> Int[np.ndarray, " n"]:
        """Colour the variables greedily, so that no scope holds two of one colour."""
        scopes_of: list[list[set[int]]] = [[] for _ in range(self.size)]
        for scope in (row for s in self.indices if s.shape[1] > 1 for row in s.tolist()):
            used: set[int] = set()
            for variable in scope:
                scopes_of[variable].append(used)
        colours = []
        for scopes in scopes_of:
            taken = set().union(*scopes)
            colours.append(next(c for c in itertools.count() if c not in taken))
            for used in scopes:
                used.add(colours[-1])
        return np.array(colours, np.int32)

    @cached_property
    def is_forest(self) -> bool:
        edges = self._paths()
        if len(edges) >= self.size:
            return False
        adjacency = coo_array((np.ones(len(edges)), tuple(edges.T)), shape=(self.size,) * 2)
        return csgraph.connected_components(adjacency, directed=False)[0] == self.size - len(edges)

    @cached_property
    def edge_probs(self) -> Float[np.ndarray, " factors"]:
        """The share of some spanning forests that hold each pair; parallel ones split it.

        Each forest prefers the edges used least so far, which keeps the shares even.
        """
        size, edges, rng = self.size, self._paths(), np.random.default_rng(0)
        keys = edges.min(axis=1).astype(np.int64) * size + edges.max(axis=1)
        keys, inverse, copies = np.unique(keys, return_inverse=True, return_counts=True)
        pairs = tuple(part.astype(np.int32) for part in np.divmod(keys, size))
        uses, forests = np.zeros(len(keys)), 0
        while forests < FORESTS or not uses.all():
            costs = coo_array((1 + uses + rng.random(len(keys)), pairs), shape=(size, size))
            a, b = np.sort(csgraph.minimum_spanning_tree(costs).nonzero(), axis=0)
            uses[np.searchsorted(keys, a.astype(np.int64) * size + b)] += 1
            forests += 1
        arities = np.repeat([s.shape[1] for s in self.indices], [len(s) for s in self.indices])
        probs = np.ones(len(arities))
        probs[arities == 2] = (uses / forests / copies)[inverse]
        return probs

    @cached_property
    def pair_counts(self) -> Int[np.ndarray, " pairs"]:
        """For each pair of variables that some scope holds, how many do."""
        pairs = [s[:, np.transpose(np.triu_indices(s.shape[1], 1))] for s in self.indices]
        ends = np.concatenate([np.zeros((0, 2), np.int64), *(p.reshape(-1, 2) for p in pairs)])
        return np.unique(ends.min(axis=1) * self.size + ends.max(axis=1), return_counts=True)[1]

    def _paths(self) -> Int[np.ndarray, "e 2"]:
        """Join the variables of each scope in a line."""
        paths = [s[:, a : a + 2] for s in self.indices for a in range(s.shape[1] - 1)]
        return np.concatenate([np.zeros((0, 2), np.int32), *paths])


@lru_cache(8)
def union(first: Hypergraph, *others: Hypergraph) -> Hypergraph:
    groups = (scopes for graph in (first, *others) for scopes in graph.indices)
    return Hypergraph.of(first.size, *groups) if others else first


def assign_slots(
    owner: Int[np.ndarray, " ends"], size: int
) -> tuple[Int[np.ndarray, " ends"], int, Int[np.ndarray, " spill"]]:
    """Put each vertex's first few ends in a table (width, size) to gather, and the rest after it.

    Return the slot of each end, the number of slots, and the owners of those past the table.
    """
    degree = np.bincount(owner, minlength=size).astype(np.int32)
    width = 0
    while width < MAX_GATHERED and np.count_nonzero(degree > width) * SCATTER_COST > size:
        width += 1

    rank = np.empty_like(owner)
    rank[np.argsort(owner, kind="stable")] = np.arange(len(owner), dtype=np.int32)
    rank -= (np.cumsum(degree, dtype=np.int32) - degree)[owner]
    spills = np.flatnonzero(rank >= width)
    slot = rank * size + owner
    slot[spills] = width * size + np.arange(len(spills))
    count = width * size + len(spills)
    return slot, count + -count % LANES, np.pad(owner[spills], (0, -count % LANES))


def sum_by_vertex(
    values: Callable[[slice], Array], count: int, spill_owner: Array | np.ndarray, size: int
) -> Array:
    """Sum over each vertex's slots a row at a time, so that no array of all of them is formed."""
    table = count - len(spill_owner)
    total = scatter_sum(values(slice(table, None)), spill_owner, size)
    for start in range(0, table, size):
        total += values(slice(start, start + size))
    return total


def constant_on_device[Tree](arrays: Tree) -> Tree:
    with jax.ensure_compile_time_eval():  # they are cached, so they must outlive any trace
        return jax.device_put(arrays)
