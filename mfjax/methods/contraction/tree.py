"""A binary tree of joins over the tables of a network, and the variables at each of its nodes."""

from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int
lazy from scipy.sparse import csgraph, csr_array

from mfjax.methods.contraction.ordering import Ordering
from mfjax.structure.base import extended, ragged
from mfjax.structure.tensors import TensorNetwork


class Axes(NamedTuple):
    """The variables of the nodes' tables, in no order."""

    node: Int[np.ndarray, " axes"]
    variable: Int[np.ndarray, " axes"]


class Tree:
    """The leaves are the network's tables, and node `leaves` + j is join j.

    A join multiplies the tables of its children, and sums over what no other table holds.
    """

    def __init__(self, network: TensorNetwork, children: Int[np.ndarray, "joins 2"]) -> None:
        self.network, self.children, self.leaves = network, children, len(children) + 1
        self.parent = np.full(self.leaves + len(children), -1, np.int32)
        self.parent[children] = self.leaves + np.arange(len(children))[:, None]
        self.root = int(self.parent.argmin())

    @classmethod
    def of(cls, network: TensorNetwork, ordering: Ordering) -> Self:
        """Put each table in the bucket of its first variable, and join each bucket's tables."""
        n, leaves, bits = len(network.counts), len(network.starts), network.bits
        rank = np.empty(n, np.int32)
        rank[ordering.variables] = np.arange(n)
        # The items are the leaves, and then what comes of each bucket. The last takes the numbers.
        item = np.append(network.table, leaves + rank[ordering.owners])
        variable = np.append(network.variable, ordering.neighbours)
        bucket = np.full(leaves + n, n, np.int32)
        np.minimum.at(bucket, item, rank[variable])
        held = np.bincount(bucket, minlength=n + 1)
        items = np.append(np.arange(leaves), leaves + np.flatnonzero(held[:n]))
        sizes = np.bincount(network.table, bits[network.variable], leaves)
        sizes = np.append(sizes, ordering.bits)[items]
        items = items[np.argsort(bucket[items] + sizes / (sizes.max() + 1), kind="stable")]

        held = np.bincount(bucket[items], minlength=n + 1)
        joins = np.maximum(held - 1, 0)
        first_item, first_join = np.cumsum(held) - held, leaves + np.cumsum(joins) - joins
        alone = items[np.minimum(first_item, len(items) - 1)]
        nodes = np.append(np.arange(leaves), np.where(joins, first_join + joins - 1, alone))[items]
        # The smaller tables go through a queue, which each join adds to. The largest comes last.
        home, join = ragged(joins)
        place, queued = 2 * join[:, None] + [0, 1], joins[home, None]
        place[join == joins[home] - 1, 1] = -1
        from_items = nodes[first_item[home, None] + np.where(place < 0, queued, place % queued)]
        children = np.where(place < queued, from_items, first_join[home, None] + place - queued)
        return cls(network, children.astype(np.int32))

    @cached_property
    def _spans(self) -> tuple[Axes, Axes]:
        """Follow each variable from its leaves up to the join that sums over it."""
        count, (*_, leaf, variable, _) = len(self.parent), self.network
        starts = np.append(np.zeros(self.leaves, np.int32), np.arange(0, count, 2, dtype=np.int32))
        graph = csr_array((np.ones(count - 1), self.children.ravel(), starts), (count, count))
        visit = np.empty(count, np.int32)
        visits = csgraph.depth_first_order(graph, self.root, return_predecessors=False)
        visit[visits] = np.arange(count)
        order = np.argsort(variable.astype(np.int64) * count + visit[leaf])
        leaf, variable = leaf[order], variable[order]
        first = np.diff(variable, prepend=-1) > 0
        top = np.full(len(self.network.counts), count, np.int32)
        found = [Axes(leaf[:0], leaf[:0])]

        def climb(node: np.ndarray, variable: np.ndarray, stop: np.ndarray) -> None:
            while len(node):
                found.append(Axes(node, variable))
                node = self.parent[node]
                below = visit[node] > stop
                np.minimum.at(top, variable[~below], visit[node[~below]])
                node, variable, stop = node[below], variable[below], stop[below]

        # A path ends where it meets that of the leaf before; the first, where the last of them did.
        climb(leaf[~first], variable[~first], np.roll(visit[leaf], 1)[~first])
        climb(leaf[first], variable[first], top[variable[first]])
        summed = Axes(visits[top[variable[first]]], variable[first])
        return Axes(*map(np.concatenate, zip(*found))), summed

    @property
    def kept(self) -> Axes:
        return self._spans[0]

    @property
    def summed(self) -> Axes:
        return self._spans[1]

    @cached_property
    def entries(self) -> Float[np.ndarray, " nodes"]:
        return self._sizes(self.kept)

    @cached_property
    def terms(self) -> Float[np.ndarray, " nodes"]:
        """The products that each node adds up."""
        return (
            self.entries * self._sizes(self.summed) * (np.arange(len(self.parent)) >= self.leaves)
        )

    def with_ancestors(self, marks: Bool[np.ndarray, " nodes"]) -> Bool[np.ndarray, " nodes"]:
        marks, above = extended(marks, False), extended(self.parent, -1)
        while (above >= 0).any():  # each round reaches twice as far
            marks[above[marks]] = True
            above = above[above]
        return marks[:-1]

    def along_paths(self, values: Int[np.ndarray, " nodes"]) -> Int[np.ndarray, " nodes"]:
        """Add up the values of each node and its ancestors."""
        totals, above = extended(values, 0), extended(self.parent, -1)
        while (above >= 0).any():
            totals, above = totals + totals[above], above[above]
        return totals[:-1]

    def _sizes(self, axes: Axes) -> Float[np.ndarray, " nodes"]:
        bits = np.bincount(axes.node, self.network.bits[axes.variable], len(self.parent))
        return np.exp2(np.minimum(bits, 400)).round()
