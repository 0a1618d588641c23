"""How a user's list of factors lies in stacks of one shape."""

from typing import Self

import numpy as np
from jaxtyping import Int

from mfjax.structure.base import Structure, ragged


class Listing(Structure):
    """`indices` holds the entries, and then the scopes of each stack."""

    @property
    def entries(self) -> Int[np.ndarray, "entries 3"]:
        """For each item of the list: its stack, first row, and rows (-1 if it is no group)."""
        return self.indices[0]

    @property
    def stacks(self) -> tuple[Int[np.ndarray, "f arity"], ...]:
        return self.indices[1:]

    def part[Tree](self, item: int, tables: Tree, axes: int | None = None) -> Tree:
        """Cut an item out of its stack's `tables`, which have `axes` axes after their rows."""
        stack, first, count = self.entries[item].tolist()
        axes = self.stacks[stack].shape[1] if axes is None else axes
        return tables[
            ..., first if count < 0 else slice(first, first + count), *[slice(None)] * axes
        ]  # type: ignore[index]

    def unstacked(self, tables: list) -> list[tuple]:
        """Recover the list, from an array for each stack."""
        return [
            (self.part(item, self.stacks[stack], 1), self.part(item, tables[stack]))
            for item, stack in enumerate(self.entries[:, 0].tolist())
        ]

    def singly(self, places: Int[np.ndarray, " factors"]) -> Self:
        """List each factor on its own, at its place."""
        item, row = ragged(abs(self.entries[:, 2]))
        entries = np.full((len(places), 3), -1, np.int32)
        entries[places, 0], entries[places, 1] = self.entries[item, 0], self.entries[item, 1] + row
        return self.of(self.size, entries, *self.stacks)

    @property
    def order(self) -> Int[np.ndarray, " factors"]:
        """The place in the list of each row of each stack."""
        stack, first, count = self.entries.T
        starts, count = np.cumsum([0, *map(len, self.stacks)])[stack] + first, abs(count)
        return np.argsort(
            np.repeat(starts - np.cumsum(count) + count, count) + np.arange(count.sum())
        )
