"""A graph on the host, and the plans that make sums over its neighbours fast."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mfjax.models.structure import Structure, check_scopes

_SCATTER_COST = 4  # of one scattered entry, in gathered ones
_WIDEST = 16
_FORESTS = 12


class Slots(NamedTuple):
    """Each vertex's ends of edges: the first few in a table to gather, the rest to scatter.

    The flat order is the table's rows, then the rest. An empty slot points at its own vertex and
    at the edge one past the last.
    """

    width: int
    neighbour: Int[np.ndarray, " slots"]
    edge: Int[np.ndarray, " slots"]
    spill_owner: Int[np.ndarray, " spill"]
    of_end: Int[np.ndarray, " ends"]  # the slot of each entry of the flattened edges


class Wedges(NamedTuple):
    """Paths of two edges."""

    start: np.ndarray
    middle: np.ndarray
    end: np.ndarray
    first_edge: np.ndarray
    second_edge: np.ndarray
    group: np.ndarray  # equal where the start and the end are


class Graph(Structure):
    @property
    def edges(self) -> Int[np.ndarray, "e 2"]:
        return self.indices[0]

    def check(self) -> None:
        check_scopes("edges[{}]".format, self.edges, self.size)
        keys = self._keys(*self.edges.T)
        ordered = np.sort(keys)
        repeated = ordered[1:][ordered[1:] == ordered[:-1]]
        if repeated.size:
            first, second = np.flatnonzero(keys == repeated[0])[:2]
            raise ValueError(
                f"edges[{second}] is {self.edges[second].tolist()}, which repeats edges[{first}]. "
                "List each pair once, in either order, with the sum of its couplings."
            )

    @cached_property
    def slots(self) -> Slots:
        return plan_slots(self.edges.ravel(), self.edges[:, ::-1].ravel(), self.size)

    @cached_property
    def slot_owner(self) -> Int[np.ndarray, " slots"]:
        return self.slots.neighbour[self.reverse_slots]

    @cached_property
    def reverse_slots(self) -> Int[np.ndarray, " slots"]:
        """The slot of each edge's other end. An empty slot is its own reverse."""
        ends = self.slots.of_end.reshape(-1, 2)
        reverse = np.arange(len(self.slots.edge), dtype=np.int32)
        reverse[ends] = ends[:, ::-1]
        return reverse

    @cached_property
    def is_forest(self) -> bool:
        return is_forest(self.edges, self.size)

    @cached_property
    def tree_chances(self) -> Float[np.ndarray, " e"]:
        return tree_chances(self.edges, self.size)

    @cached_property
    def wedge_count(self) -> int:
        """A bound on the wedges that listing the short cycles looks at."""
        degree = np.bincount(self.edges.ravel(), minlength=self.size)
        return int(degree[self.edges].min(axis=1, initial=self.size).sum())

    @cached_property
    def triangles(self) -> tuple[Int[np.ndarray, "3 t"], Int[np.ndarray, "3 t"]]:
        """The corners of each triangle, and the edges opposite them."""
        wedges = self._wedges()
        keys = self._keys(*self.edges.T)
        order = np.argsort(keys)
        found = order[np.searchsorted(keys[order], wedges.group).clip(max=len(keys) - 1)]
        closed = (keys[found] == wedges.group) & (wedges.middle < wedges.end)
        corners = np.stack([wedges.start, wedges.middle, wedges.end])
        opposite = np.stack([wedges.second_edge, found, wedges.first_edge])
        return corners[:, closed].astype(np.int32), opposite[:, closed].astype(np.int32)

    @cached_property
    def squares(self) -> Wedges:
        """Wedges in groups with common ends. Each square is two wedges of one group."""
        wedges = self._wedges()
        _, group, counts = np.unique(wedges.group, return_inverse=True, return_counts=True)
        shared = counts[group] > 1
        wedges = wedges._replace(group=(np.cumsum(counts > 1) - 1)[group])
        return Wedges(*(column[shared].astype(np.int32) for column in wedges))

    def _wedges(self) -> Wedges:
        """List the wedges that start at their busiest vertex, so a hub does not square the work."""
        rank = np.argsort(np.argsort(np.bincount(self.edges.ravel(), minlength=self.size)))
        owner, neighbour = self.edges.ravel(), self.edges[:, ::-1].ravel()
        ends = np.lexsort((rank[neighbour], owner))
        owner, neighbour, edge = owner[ends], neighbour[ends], ends // 2
        first_end = np.searchsorted(owner, owner)
        counts = np.where(rank[neighbour] > rank[owner], np.arange(len(ends)) - first_end, 0)
        up = np.repeat(np.arange(len(ends)), counts)
        down = first_end[up] + np.arange(len(up)) - (np.cumsum(counts) - counts)[up]
        start, end = neighbour[up], neighbour[down]
        return Wedges(start, owner[up], end, edge[up], edge[down], self._keys(start, end))

    def _keys(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.minimum(a, b).astype(np.int64) * self.size + np.maximum(a, b)


def plan_slots(owner: np.ndarray, neighbour: np.ndarray, size: int) -> Slots:
    degree = np.bincount(owner, minlength=size)
    width = 0
    while width < _WIDEST and np.count_nonzero(degree > width) * _SCATTER_COST > size:
        width += 1

    ends = np.argsort(owner, kind="stable").astype(np.int32)
    owner = owner[ends]
    rank = (
        np.arange(len(ends), dtype=np.int32) - (np.cumsum(degree) - degree).astype(np.int32)[owner]
    )
    spills = rank >= width
    slot = np.where(
        spills, width * size - 1 + np.cumsum(spills, dtype=np.int32), rank * size + owner
    )

    count = width * size + np.count_nonzero(spills)
    neighbours = np.arange(count, dtype=np.int32) % size
    edges = np.full(count, len(ends) // 2, np.int32)
    neighbours[slot], edges[slot] = neighbour[ends], ends // 2
    of_end = np.empty_like(ends)
    of_end[ends] = slot
    return Slots(width, neighbours, edges, owner[spills], of_end)


def is_forest(edges: Int[np.ndarray, "e 2"], size: int) -> bool:
    if len(edges) >= size:
        return False
    from scipy.sparse import coo_array, csgraph

    adjacency = coo_array((np.ones(len(edges)), tuple(edges.T)), shape=(size, size))
    return csgraph.connected_components(adjacency, directed=False)[0] == size - len(edges)


def tree_chances(edges: Int[np.ndarray, "e 2"], size: int) -> Float[np.ndarray, " e"]:
    """Return the share of some spanning forests that hold each edge; parallel edges split it.

    Each forest prefers the edges used least so far, which keeps the shares even.
    """
    from scipy.sparse import coo_array, csgraph

    keys = edges.min(axis=1).astype(np.int64) * size + edges.max(axis=1)
    keys, inverse, copies = np.unique(keys, return_inverse=True, return_counts=True)
    pairs = tuple(part.astype(np.int32) for part in np.divmod(keys, size))
    uses, forests, rng = np.zeros(len(keys)), 0, np.random.default_rng(0)
    while forests < _FORESTS or not uses.all():
        costs = coo_array((1 + uses + rng.random(len(keys)), pairs), shape=(size, size))
        a, b = csgraph.minimum_spanning_tree(costs).nonzero()
        uses[
            np.searchsorted(keys, np.minimum(a, b).astype(np.int64) * size + np.maximum(a, b))
        ] += 1
        forests += 1
    return (uses / forests / copies)[inverse]
