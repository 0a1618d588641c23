"""Lay out the small joins of a tree as rows for one program, which so compiles once.

All tables lie in one buffer, and rows that do not wait for each other are packed into tiles. Joins
of one kind are written out once, so the rest is a few passes over arrays, however many there are.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from mfjax.errors import TooLargeError
from mfjax.methods.contraction.steps import (
    FIRST_STEP,
    LEFT,
    PACKED,
    Join,
    Patterns,
    offsets,
    packed,
    split,
)
from mfjax.methods.contraction.tree import Tree
from mfjax.structure.base import extended, ragged
from mfjax.tuning import ROW_COST, TILE_COST

WIDEST, LARGEST_TILE, DEEPEST = 512, 2**14, 32


class Rows(NamedTuple):
    """For each operand of each row: where its terms start, and how they and its columns step."""

    start: Int[np.ndarray, "tiles 2 rows"]
    stride: Int[np.ndarray, "tiles 2 rows"]
    pattern: Int[np.ndarray, "tiles 2 rows"]
    terms: Int[np.ndarray, "tiles rows"]
    source: Int[np.ndarray, "tiles 2 rows"]
    target: Int[np.ndarray, "tiles rows"]


class Schedule:
    """Tables are numbered: the leaves, and then those that steps make. Idle rows make `nothing`."""

    def __init__(self, tree: Tree, small: Bool[np.ndarray, " joins"]) -> None:
        self.tree, self.nothing, nodes = tree, tree.leaves - 1, tree.leaves + np.flatnonzero(small)
        kind, axes = _kinds(tree, nodes)
        counts = np.bincount(tree.network.counts[tree.summed.variable])
        common = {k for k in np.argsort(counts)[-2:].tolist() if counts[k] and 2 < k <= DEEPEST}
        options = ([Join(own, depth) for own in axes] for depth in sorted({2, *common}))
        drafts = (_Draft(tree, nodes, kind, joins) for joins in options)
        draft = min(drafts, key=lambda draft: draft.entries * (draft.depth + 1))
        self.depth, self.width, self._level = draft.depth, draft.width, draft.level
        self.number = np.arange(len(tree.parent))  # of each node's table
        self.number[nodes] = self.nothing + np.cumsum(np.bincount(draft.join))
        self.tables = tree.leaves + len(draft.step)
        self._place_rows(draft, self._sources(draft, tree.children[small]))

    def _sources(self, draft: "_Draft", children: np.ndarray) -> Int[np.ndarray, "2 steps"]:
        """Return the tables that each step reads."""
        operands = np.array([step.operands for _, step in draft.steps]).T[:, draft.step]
        first = np.arange(self.tree.leaves, self.tables) - draft.local
        child = self.number[children[draft.join, np.clip(operands - LEFT, 0, 1)]]
        choices = first + operands - FIRST_STEP, child
        return np.select([operands >= FIRST_STEP, operands >= LEFT], choices, self.nothing)

    def _place_rows(self, draft: "_Draft", sources: Int[np.ndarray, "2 steps"]) -> None:
        network, step, tile = self.tree.network, draft.step, draft.tile
        patterns: Patterns = {(): 0}
        parts = [join.rows(step, self.width, patterns) for join, step in draft.steps]
        self.patterns = np.zeros((len(patterns), self.width), np.int32)
        for row, columns in zip(self.patterns, map(offsets, patterns)):
            row[: len(columns)] = columns
        lengths = np.array([part.shape[1] for part in parts])
        first, total = _tiled(draft.level, lengths[step], tile)
        self.first_row = -(-len(network.owner) // self.width)
        if (self.first_row + total) * self.width >= 2**31:
            raise TooLargeError("Exact would hold over 2^31 numbers at once. Use Bethe() or TAP().")
        self.starts = np.append(network.starts, (self.first_row + first) * self.width)

        # Index -1 is an idle row's.
        owner, row = ragged(lengths[step])
        place, row = first[owner] + row, (np.cumsum(lengths) - lengths)[step][owner] + row
        origin, target = np.full(total, -1), np.full(total, -1)
        origin[place], target[place] = row, owner
        tables = np.vstack([sources, np.arange(self.tree.leaves, self.tables)], dtype=np.int32)
        tables = extended(tables, self.nothing)[:, target]
        columns = extended(np.concatenate(parts, axis=1), 0)[:, origin]
        columns[:2] += self.starts[tables[:2]]
        fields = *np.split(columns[:6], 3), columns[6], tables[:2], tables[2]
        self.rows = Rows._make(
            np.moveaxis(f.reshape(*f.shape[:-1], -1, tile), -2, 0) for f in fields
        )

    def steps(self) -> Int[np.ndarray, "tiles steps"]:
        """Return the tables that steps make, in tiles that do not wait for each other."""
        counts = np.bincount(self._level)
        tile = _best_tile(counts, 1)[1]
        place, total = _tiled(self._level, np.ones_like(self._level), tile)
        tables = np.full(total, self.nothing, np.int32)
        tables[place] = self.tree.leaves + np.arange(len(place))
        return tables.reshape(-1, tile)

    def places(self, node: int, variables: list[int]) -> Int[np.ndarray, " entries"]:
        """Locate the entries of a node's table, with its variables in this order."""
        network = self.tree.network
        if node < self.tree.leaves:
            own = network.table == node
            strides = dict(zip(network.variable[own].tolist(), network.stride[own].tolist()))
        else:
            shape = tuple(network.counts[sorted(variables)].tolist())
            strides = dict(zip(sorted(variables), packed(shape, self.width)))
        axes = [(network.counts[v], strides[v]) for v in variables]
        return int(self.starts[self.number[node]]) + offsets(axes)


def _kinds(tree: Tree, nodes: Int[np.ndarray, " joins"]) -> tuple[np.ndarray, list[list]]:
    """Number the joins alike if they differ only in names, and describe the axes of each kind."""
    network, n = tree.network, len(tree.network.counts)
    is_used = np.zeros(len(tree.parent) + 1, bool)
    is_used[nodes] = True

    def keys(node: np.ndarray, variable: np.ndarray) -> Int[np.ndarray, " axes"]:
        return (node.astype(np.int64) * n + variable)[is_used[node]]

    axes = np.sort(np.append(2 * keys(*tree.kept), 2 * keys(*tree.summed) + 1))
    (axes, is_summed), columns = np.divmod(axes, 2), np.zeros((4, len(axes)), np.int32)
    columns[:2] = network.counts[axes % n], is_summed
    made = tree.kept.node >= tree.leaves
    for child, variable, stride in [
        (network.table, network.variable, network.stride),
        (tree.kept.node[made], tree.kept.variable[made], np.full(made.sum(), PACKED, np.int32)),
    ]:
        parent = tree.parent[child]
        side = tree.children[parent - tree.leaves, 1] == child
        order = np.argsort(wanted := keys(parent, variable))  # in order, they are found far sooner
        used = np.flatnonzero(is_used[parent])[order]
        columns[2 + side[used], np.searchsorted(axes, wanted[order])] = stride[used]

    ends = np.searchsorted(axes, extended(nodes, len(tree.parent)) * n)
    digest = np.zeros(len(axes), np.uint64)
    for column in ragged(np.diff(ends))[1], *columns, 0:  # splitmix64's mixer
        digest = (digest + np.uint64(column) + 0x9E3779B97F4A7C15) * 0xBF58476D1CE4E5B9
        digest ^= digest >> 29
    totals = np.append(np.uint64(0), np.cumsum(digest))[ends]
    _, firsts, kind = np.unique(np.diff(totals), return_index=True, return_inverse=True)
    return kind, [columns[:, ends[j] : ends[j + 1]].T.tolist() for j in firsts]


class _Draft:
    """Every step of every join, as late as the join's parent allows, in tiles of the best shape."""

    def __init__(self, tree: Tree, nodes: np.ndarray, kind: np.ndarray, joins: list[Join]) -> None:
        self.steps, self.depth = [(j, step) for j in joins for step in j.steps], joins[0].depth
        lengths, heights = np.array([(len(j.steps), j.steps[-1].level) for j in joins]).T
        self.join, self.local = ragged(lengths[kind])
        self.step = (np.cumsum(lengths) - lengths)[kind][self.join] + self.local
        height = np.zeros(len(tree.parent), np.int32)
        height[nodes] = heights[kind]
        own = np.array([step.level for _, step in self.steps])[self.step]
        self.level = own - tree.along_paths(height)[nodes][self.join]
        self.level -= self.level.min()
        _, self.tile, self.width, self.entries = min(self._tilings())

    def _tilings(self) -> Iterator[tuple[float, int, int, float]]:
        shapes = [join.shape(step) for join, step in self.steps]
        pairs = self.level.astype(np.int64) * len(shapes) + self.step
        pairs, copies = np.unique(pairs, return_counts=True)
        level, step = np.divmod(pairs, len(shapes))
        powers = {base**power for base in (2, self.depth) for power in range(10)}
        for width in (width for width in powers if width <= WIDEST):
            rows = np.bincount(level, np.array([split(s, width)[1] for s in shapes])[step] * copies)
            cost, tile = _best_tile(rows, width)
            yield cost, tile, width, np.ceil(rows / tile).sum() * tile * width


def _best_tile(rows: Int[np.ndarray, " levels"], width: int) -> tuple[float, int]:
    tiles = (1 << power for power in range((LARGEST_TILE // width).bit_length()))
    return min((np.ceil(rows / t).sum() * (t * (width + ROW_COST) + TILE_COST), t) for t in tiles)


def _tiled(level: np.ndarray, lengths: np.ndarray, tile: int) -> tuple[np.ndarray, int]:
    """Place runs of these lengths by level, each level in whole tiles; and count the places."""
    order, gaps = np.argsort(level, kind="stable"), -np.bincount(level, lengths).astype(int) % tile
    first = np.empty(len(level), np.int64)
    first[order] = np.cumsum(lengths[order]) - lengths[order]
    return first + (np.cumsum(gaps) - gaps)[level], int(lengths.sum() + gaps.sum())
