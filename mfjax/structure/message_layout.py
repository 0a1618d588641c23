"""The edges of a factor graph, laid out so that all their messages take a few long operations.

An edge joins a factor to one of its variables. Its message has a value for each of the variable's K
states, each a sum over the R joint states of the factor's other variables. Edges with the same K,
and about the same R, are worked on together, whatever group their factors are in.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mfjax.arrays import fusion_barrier, take
from mfjax.structure.layout import Block
from mfjax.structure.tables import facing
from mfjax.tuning import LANES, SMALL_GROUP


class EdgeGroup(NamedTuple):
    members: list[tuple[int, int]]  # group and axis
    others: Int[np.ndarray, "arity-1 r edges"]  # the messages that meet in each joint state


class MessageLayout:
    """A flat vector of messages holds one (K, edges) block for each K."""

    def __init__(self, groups: list[list[Int[np.ndarray, "k f"]]]) -> None:
        """Take, for each axis of each group of factors, the flat states of its variables."""
        self.shapes = [tuple(map(len, group)) for group in groups]
        self.counts = [group[0].shape[1] for group in groups]
        members: dict[tuple[int, int], list[tuple[int, int]]] = {}
        total = sum(math.prod(shape) * count for shape, count in zip(self.shapes, self.counts))
        for index, shape in enumerate(self.shapes):
            for axis, states in enumerate(shape):
                rows = math.prod(shape) // states
                if rows * states * self.counts[index] < max(SMALL_GROUP, total / 16):
                    rows = 1 << (rows - 1).bit_length()
                members.setdefault((states, rows), []).append((index, axis))
        keys = {k: list(keys) for k, keys in itertools.groupby(sorted(members), lambda key: key[0])}

        self.blocks: list[Block] = []
        self.place: dict[tuple[int, int], Int[np.ndarray, "k f"]] = {}  # by group and axis
        self.size = 0
        for states in keys:
            # Each is filled up to whole vectors, with edges that send nothing.
            ends, counts = [], []
            for key in keys[states]:
                lengths = [self.counts[index] for index, _ in members[key]]
                ends += [*members[key], None]
                counts += [*lengths, -sum(lengths) % LANES]
            block = self.size + np.arange(states * sum(counts), dtype=np.int32).reshape(states, -1)
            parts = zip(ends, np.split(block, np.cumsum(counts)[:-1], axis=1))
            self.place.update((end, part) for end, part in parts if end)
            self.blocks.append(Block(states, slice(self.size, self.size + block.size)))
            self.size += block.size
        self.edges = [[self._edges(members[key], key[1]) for key in keys[k]] for k in keys]
        self.states = self.gathered(lambda index, axis: groups[index][axis])

    def gathered(
        self, values: Callable[[int, int], np.ndarray | int]
    ) -> Int[np.ndarray, " messages"]:
        """Lay out `values(group, axis)` like the messages."""
        flat = np.zeros(self.size, np.int32)
        for end, place in self.place.items():
            flat[place] = values(*end)
        return flat

    def first_entries(self, group: int, axis: int) -> Int[np.ndarray, "k 1"]:
        """Mark state 0 of each factor's first edge, for `gathered`."""
        return (np.arange(self.shapes[group][axis])[:, None] + axis == 0).astype(np.int32)

    def arrange(self, tables: list[Array]) -> list[list[Float[Array, "r k edges"]]]:
        """Lay out one log-table for each group as `send` takes them."""

        def of_member(index: int, axis: int, rows: int) -> Array:
            table = facing(tables[index], self.shapes[index], axis)
            padding = (0, rows - len(table)), (0, 0), (0, 0)
            return jnp.pad(table, padding, constant_values=-jnp.inf)

        def of_group(edges: EdgeGroup) -> Array:
            _, rows, count = edges.others.shape
            table = jnp.concatenate([of_member(*member, rows) for member in edges.members], axis=2)
            return jnp.pad(table, ((0, 0), (0, 0), (0, count - table.shape[2])))

        return [list(map(of_group, groups)) for groups in self.edges]

    def send(self, tables: list[list[Array]], incoming: Array, reduce: Callable) -> Array:
        """Add to each table what comes in on its other edges, and `reduce` over their states."""
        padded = fusion_barrier(jnp.append(incoming, 0))

        def through(edges: EdgeGroup, table: Array) -> Array:
            return reduce(table + sum(take(padded, places) for places in edges.others)[:, None])  # type: ignore[index]

        blocks = [
            fusion_barrier(jnp.concatenate(list(map(through, groups, arranged)), axis=1)).ravel()
            for groups, arranged in zip(self.edges, tables)
        ]
        if len(blocks) > 1:
            return fusion_barrier(jnp.concatenate(blocks))
        return next(iter(blocks), incoming)

    def _edges(self, members: list[tuple[int, int]], rows: int) -> EdgeGroup:
        depth = max(len(self.shapes[index]) for index, _ in members) - 1
        parts = []
        for index, axis in members:
            shape = self.shapes[index]
            others = [other for other in range(len(shape)) if other != axis]
            joint = np.indices([shape[other] for other in others]).reshape(len(others), -1)
            parts.append(np.full((depth, rows, self.counts[index]), self.size, np.int32))
            for row, (other, states) in enumerate(zip(others, joint)):
                parts[-1][row, : len(states)] = self.place[index, other][states]
        spare = -sum(part.shape[2] for part in parts) % LANES
        parts.append(np.full((depth, rows, spare), self.size, np.int32))
        return EdgeGroup(members, np.concatenate(parts, axis=2))
