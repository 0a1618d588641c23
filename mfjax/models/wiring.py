"""The host's plan of a factor graph: where each state and each factor lives in flat arrays."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mfjax.models.graph import is_forest, tree_chances
from mfjax.models.ports import Ports
from mfjax.models.structure import Structure, colour, number_subsets


class Block(NamedTuple):
    """The variables with one number of states. Their states lie at `place`, as (states, count)."""

    states: int
    variables: Int[np.ndarray, " count"]
    place: slice


class Group(NamedTuple):
    """Factors of one shape, once one-state variables are dropped and the axes are sorted."""

    shape: tuple[int, ...]
    scopes: Int[np.ndarray, "f arity"]
    sources: list[tuple[int, tuple[int, ...]]]  # the model's stacks, and the order of their axes
    states: list[Int[np.ndarray, "k f"]]  # for each axis


class Overlap(NamedTuple):
    """Factors of a group whose variables on `axes` all lie in some other factor too."""

    group: int
    axes: tuple[int, ...]
    rows: Int[np.ndarray, " f"]
    cells: Int[np.ndarray, "... f"]  # equal for equal variables in equal states


class Wiring(Structure):
    """`indices` holds the cardinalities, the entries, and the scopes of each stack of tables."""

    @property
    def cardinalities(self) -> Int[np.ndarray, " n"]:
        return self.indices[0]

    @property
    def entries(self) -> Int[np.ndarray, "entries 3"]:
        """For each item of the user's list: its stack, first row, and rows (-1 if no group)."""
        return self.indices[1]

    @property
    def stacks(self) -> tuple[Int[np.ndarray, "f arity"], ...]:
        return self.indices[2:]

    @cached_property
    def blocks(self) -> list[Block]:
        blocks, start = [], 0
        for states in np.unique(self.cardinalities).tolist():
            variables = np.flatnonzero(self.cardinalities == states)
            blocks.append(Block(states, variables, slice(start, start + states * len(variables))))
            start = blocks[-1].place.stop
        return blocks

    @cached_property
    def owner(self) -> Int[np.ndarray, " states"]:
        """The variable of each flat state."""
        return np.concatenate([np.tile(b.variables, b.states) for b in self.blocks], dtype=np.int32)

    @cached_property
    def value(self) -> Int[np.ndarray, " states"]:
        """Which of its variable's states each flat state is."""
        values = [np.repeat(np.arange(b.states), len(b.variables)) for b in self.blocks]
        return np.concatenate(values, dtype=np.int32)

    @cached_property
    def state_places(self) -> tuple[Int[np.ndarray, " n"], Int[np.ndarray, " n"]]:
        """Where each variable's first state lies, and how far apart its states are."""
        first, stride = np.zeros((2, self.size), np.int32)
        for block in self.blocks:
            first[block.variables] = block.place.start + np.arange(len(block.variables))
            stride[block.variables] = len(block.variables)
        return first, stride

    @cached_property
    def groups(self) -> list[Group]:
        """All the groups, with the constants and the one-variable factors first."""
        first, stride = self.state_places
        sources: dict[tuple[int, ...], list] = {}
        for stack, scopes in enumerate(self.stacks):
            if len(scopes):
                sizes = self.cardinalities[scopes[0]]
                axes = tuple(a for a in np.argsort(sizes, kind="stable").tolist() if sizes[a] > 1)
                sources.setdefault(tuple(sizes[list(axes)].tolist()), []).append((stack, axes))

        groups = []
        for shape in sorted(sources, key=lambda shape: (len(shape), shape)):
            scopes = np.concatenate([self.stacks[s][:, list(axes)] for s, axes in sources[shape]])
            states = [
                first[column] + stride[column] * np.arange(count, dtype=np.int32)[:, None]
                for count, column in zip(shape, scopes.T)
            ]
            groups.append(Group(shape, scopes, sources[shape], states))
        return groups

    @cached_property
    def links(self) -> list[Group]:
        """The groups that join two variables or more."""
        return [group for group in self.groups if len(group.shape) > 1]

    @cached_property
    def ports(self) -> Ports:
        return Ports(self.links)

    @cached_property
    def table_entries(self) -> int:
        return sum(math.prod(group.shape) * len(group.scopes) for group in self.groups)

    @cached_property
    def colours(self) -> Int[np.ndarray, " n"]:
        return colour([group.scopes for group in self.links], self.size)

    @cached_property
    def is_forest(self) -> bool:
        paths = [g.scopes[:, a : a + 2] for g in self.links for a in range(len(g.shape) - 1)]
        return not paths or is_forest(np.concatenate(paths), self.size)

    @cached_property
    def tree_chances(self) -> list[Float[np.ndarray, " f"]]:
        """For each group of a pairwise graph, how often its factors lie in a spanning forest."""
        if not self.links:
            return []
        chances = tree_chances(np.concatenate([group.scopes for group in self.links]), self.size)
        return np.split(chances, np.cumsum([len(group.scopes) for group in self.links])[:-1])

    @cached_property
    def overlaps(self) -> tuple[list[Overlap], int]:
        """The sets of two variables or more that factors share, and the count of their cells."""
        if not self.links:
            return [], 0
        numbers, count = number_subsets([group.scopes for group in self.links], self.size)
        shared = np.bincount(numbers, minlength=count) > 1
        shared[0] = False
        first_cell, cell_count = np.full(count, -1), 0
        overlaps, start = [], 0
        for index, group in enumerate(self.links):
            factors, arity = group.scopes.shape
            rank = group.scopes.argsort(axis=1).argsort(axis=1)
            for mask in range(2**arity):
                axes = [axis for axis in range(arity) if mask >> axis & 1]
                number = numbers[
                    start + (2 ** rank[:, axes]).sum(axis=1) * factors + np.arange(factors)
                ]
                rows = np.flatnonzero(shared[number])
                if not len(rows):
                    continue
                shape, number = np.array(group.shape)[axes], number[rows]
                new = np.unique(number[first_cell[number] < 0])
                first_cell[new] = cell_count + shape.prod() * np.arange(len(new))
                cell_count += int(shape.prod()) * len(new)
                # Cells are laid out in the order of the variables, whatever that of the axes.
                later = rank[rows][:, axes, None] < rank[rows][:, None, axes]
                strides = np.where(later, shape, 1).prod(axis=2)
                cells = (
                    first_cell[number] + np.moveaxis(np.indices(shape.tolist()), 0, -1) @ strides.T
                )
                overlaps.append(Overlap(index, tuple(axes), rows, cells.astype(np.int32)))
            start += factors * 2**arity
        return overlaps, cell_count
