"""A graph on the host, and the plans that make sums over its neighbours and short cycles fast."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Int, PyTree

from mfjax.structure.base import check_scopes
from mfjax.structure.blocking import Blocking
from mfjax.structure.hypergraph import Hypergraph, assign_slots, constant_on_device
from mfjax.structure.lattices import Diagonals


class Slots(NamedTuple):
    """The directed edges, in the order of `assign_slots`.

    An empty slot is its own reverse, and points at its own vertex and at the edge past the last.
    """

    neighbour: Int[Array, " slots"]
    edge: Int[Array, " slots"]
    reverse: Int[Array, " slots"]
    second: Int[Array, " e"]  # the slot at the second vertex of each edge
    spill_owner: Int[Array, " spill"]


class Wedges(NamedTuple):
    """Paths of two edges."""

    start: np.ndarray
    middle: np.ndarray
    end: np.ndarray
    first_edge: np.ndarray
    second_edge: np.ndarray
    group: np.ndarray  # equal where the start and the end are


class Graph(Hypergraph):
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

    def device_arrays(self) -> dict[str, PyTree[Array]]:
        return {"slots": self.slots}

    @cached_property
    def slots(self) -> Slots:
        slot, count, spill_owner = assign_slots(self.edges.ravel(), self.size)
        slot, reverse = slot.reshape(-1, 2), np.arange(count, dtype=np.int32)
        neighbour = np.resize(np.arange(self.size, dtype=np.int32), count)
        neighbour[count - len(spill_owner) :] = spill_owner
        edge = np.full(count, len(self.edges), np.int32)
        neighbour[slot], edge[slot] = self.edges[:, ::-1], np.arange(len(slot))[:, None]
        reverse[slot] = slot[:, ::-1]
        return constant_on_device(Slots(neighbour, edge, reverse, slot[:, 1], spill_owner))  # type: ignore[arg-type]

    @cached_property
    def diagonals(self) -> Diagonals | None:
        return Diagonals.of(self.edges, self.size)

    @cached_property
    def grid_shape(self) -> tuple[int, ...]:
        """The rows and columns, if this is part of a grid whose edges point right and down."""
        steps = self.diagonals.offsets if self.diagonals else ()
        if len(steps) != 2 or steps[0] != 1 or self.size % (width := steps[1]):
            return ()
        first, second = self.edges.T
        return (
            ()
            if ((second == first + 1) & (second % width == 0)).any()
            else (self.size // width, width)
        )

    @cached_property
    def blocking(self) -> Blocking:
        """The ends are those of `edges`, flattened."""
        return Blocking.of(self.colours, self.edges.ravel())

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
        """List the wedges that start at their busiest vertex, whose degree is then not squared."""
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
