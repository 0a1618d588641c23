"""Write one join as steps of one instruction.

A step makes a table from two: each entry is the log-sum of up to `depth` terms, and each term adds
an entry of one table to an entry of the other. Its table is cut into rows of one width.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

MAX_TERMS = 1024  # that may be added to one entry in turn, before float32 loses the small ones
NOTHING, LEFT, RIGHT, FIRST_STEP = range(4)  # what a step can read
PACKED = -1  # in place of the strides of a table that a step made

Shape = tuple[int, ...]
Patterns = dict[tuple[tuple[int, int], ...], int]


class Step(NamedTuple):
    axes: list[int]
    operands: tuple[int, int] = NOTHING, NOTHING
    level: int = 0
    summed: int | None = None
    part: int | None = None  # an axis for what is left of `summed`, if that takes several steps


class Join:
    """Each of `axes` has its states, whether it is summed, and its stride in each operand, or 0."""

    def __init__(self, axes: Sequence[Sequence[int]], depth: int) -> None:
        self.counts, self.depth = [axis[0] for axis in axes], depth
        self.given = [
            {a: axis[side] for a, axis in enumerate(axes) if axis[side]} for side in (2, 3)
        ]
        self.tables = [Step([]), *(Step(list(strides)) for strides in self.given)]
        first, *others = [a for a, axis in enumerate(axes) if axis[1]] or [None]  # type: ignore[list-item]
        last = self._joined(LEFT, RIGHT, first)
        for summed in others:
            last = self._joined(last, NOTHING, summed)

    @property
    def steps(self) -> list[Step]:
        return self.tables[FIRST_STEP:]

    def shape(self, step: Step) -> Shape:
        """The states on each axis, negative for one that has to run down the rows."""
        return tuple(self.counts[a] * (-1 if a == step.part else 1) for a in step.axes)

    def rows(self, step: Step, width: int, patterns: Patterns) -> Int[np.ndarray, "7 rows"]:
        """Return for both operands each row's start, stride and pattern; and its terms."""
        marks, count = split(self.shape(step), width)
        across = [axis for axis, mark in zip(step.axes, marks) if mark]
        down = [axis for axis in step.axes if axis not in across]
        rows = np.empty((7, count), np.int32)
        for side, operand in enumerate(step.operands):
            strides: dict = self._strides(operand, width)
            stride = strides.get(step.summed, 0)
            strides = {step.part: stride * self.depth} | strides
            along, columns = (
                tuple((self.counts[a], strides.get(a, 0)) for a in axes) for axes in (down, across)
            )
            rows[side], rows[2 + side] = offsets(along), stride
            rows[4 + side] = patterns.setdefault(columns, len(patterns))
        rows[6] = 1 if step.summed is None else self.counts[step.summed]
        if step.part is not None:
            done = offsets([(self.counts[a], self.depth * (a == step.part)) for a in down])
            rows[6] = np.minimum(rows[6] - done, self.depth)
        return rows

    def _strides(self, table: int, width: int) -> dict[int, int]:
        if table in (LEFT, RIGHT) and PACKED not in (given := self.given[table - LEFT]).values():
            return given
        return dict(zip(self.tables[table].axes, packed(self.shape(self.tables[table]), width)))

    def _joined(self, first: int, second: int, summed: int | None) -> int:
        axes = sorted({*self.tables[first].axes, *self.tables[second].axes})
        operands = self._widened(first, axes), self._widened(second, axes)
        kept, part = [axis for axis in axes if axis != summed], None
        if summed is not None and self.counts[summed] > self.depth:
            kept.append(part := len(self.counts))
            self.counts.append(-(-self.counts[summed] // self.depth))
        table = self._made(Step(kept, operands, 0, summed, part))
        return table if part is None else self._joined(table, NOTHING, part)

    def _widened(self, table: int, axes: list[int]) -> int:
        """Copy a table that many terms read, so that what flows back to it is added in stages."""
        own, wider = self.tables[table].axes, list(axes)
        if table == NOTHING or self._size(axes) <= MAX_TERMS * self._size(own):
            return table
        for axis in (axis for axis in axes if axis not in own):
            if self._size(axes) * self.counts[axis] > MAX_TERMS * self._size(wider):
                break
            wider.remove(axis)
        if wider == axes:
            return table
        return self._made(Step(wider, (self._widened(table, wider), NOTHING)))

    def _made(self, step: Step) -> int:
        self.tables.append(
            step._replace(level=1 + max(self.tables[t].level for t in step.operands))
        )
        return len(self.tables) - 1

    def _size(self, axes: list[int]) -> int:
        return math.prod(self.counts[axis] for axis in axes)


@lru_cache(2**14)
def split(shape: Shape, width: int) -> tuple[list[bool], int]:
    """Mark the last axes that fit in a row, and count the rows."""
    marks, columns = [], 1
    for count in reversed(shape):
        marks.append(0 < columns * count <= width)
        columns *= count if marks[-1] else 1
    return marks[::-1], abs(math.prod(shape)) // columns


@lru_cache(2**14)
def packed(shape: Shape, width: int) -> list[int]:
    """Return the strides of a table that is cut into rows."""
    strides, running = [], {True: 1, False: width}
    for count, is_across in zip(shape[::-1], split(shape, width)[0][::-1]):
        strides.append(running[is_across])
        running[is_across] *= abs(count)
    return strides[::-1]


def offsets(axes: Sequence[tuple[int, int]]) -> Int[np.ndarray, " entries"]:
    """List the entries along axes with these states and strides, the last fastest."""
    places = np.zeros(1, np.int32)
    for count, stride in axes:
        places = (places[:, None] + stride * np.arange(count, dtype=np.int32)).ravel()
    return places
