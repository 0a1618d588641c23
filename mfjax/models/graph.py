"""A graph on the host, and the plans that make sums over its neighbours fast."""

from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from mfjax.arrays import LANES, Tree
from mfjax.models.structure import Structure, check_scopes

_SCATTER_COST = 4  # of one scattered entry, in gathered ones
_WIDEST = 16
_FORESTS = 12


class Slots(NamedTuple):
    """Each vertex's ends of edges: the first few in a table to gather, the rest to scatter.

    The flat order is the table's rows, then the rest. An empty slot points at its own vertex and
    at the edge one past the last.
    """

    neighbour: Int[Array, " slots"]
    edge: Int[Array, " slots"]
    spill_owner: Int[Array, " spill"]


class Directions(NamedTuple):
    """The slots as directed edges."""

    owner: Int[Array, " slots"]
    reverse: Int[Array, " slots"]  # an empty slot is its own reverse
    forward: Int[Array, " e"]  # the slot at the first vertex of each edge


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
        slot, count, spill_owner = _assign_slots(self.edges.ravel(), self.size)
        neighbour = np.resize(np.arange(self.size, dtype=np.int32), count)
        edge = np.full(count, len(self.edges), np.int32)
        neighbour[slot], edge[slot] = self.edges[:, ::-1], np.arange(len(slot))[:, None]
        return _on_device(Slots(neighbour, edge, spill_owner))  # type: ignore[arg-type]

    @cached_property
    def directions(self) -> Directions:
        slot, count, spill_owner = _assign_slots(self.edges.ravel(), self.size)
        owner = np.resize(np.arange(self.size, dtype=np.int32), count)
        owner[count - len(spill_owner) :] = spill_owner
        reverse = np.arange(count, dtype=np.int32)
        owner[slot], reverse[slot] = self.edges, slot[:, ::-1]
        return _on_device(Directions(owner, reverse, slot[:, 0]))  # type: ignore[arg-type]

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


def _assign_slots(
    owner: Int[np.ndarray, " ends"], size: int
) -> tuple[Int[np.ndarray, "e 2"], int, Int[np.ndarray, " spill"]]:
    """Return the slot of each end, the number of slots, and the owners of those past the table."""
    degree = np.bincount(owner, minlength=size).astype(np.int32)
    width = 0
    while width < _WIDEST and np.count_nonzero(degree > width) * _SCATTER_COST > size:
        width += 1

    rank = np.empty_like(owner)
    rank[np.argsort(owner, kind="stable")] = np.arange(len(owner), dtype=np.int32)
    rank -= (np.cumsum(degree, dtype=np.int32) - degree)[owner]
    spills = np.flatnonzero(rank >= width)
    slot = rank * size + owner
    slot[spills] = width * size + np.arange(len(spills))
    count = width * size + len(spills)
    return slot.reshape(-1, 2), count + -count % LANES, np.pad(owner[spills], (0, -count % LANES))


def _on_device(arrays: Tree) -> Tree:
    with jax.ensure_compile_time_eval():  # they are cached, so they must outlive any trace
        return jax.device_put(arrays)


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
