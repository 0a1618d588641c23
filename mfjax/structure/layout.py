"""Where each state of each variable lies in a flat vector."""

from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from mfjax.arrays import finite_part, fusion_barrier, max_rows, scatter_sum, sum_rows, take
from mfjax.structure.base import Structure


class Block(NamedTuple):
    """Variables or messages with one number of states, at `place` as (states, count)."""

    states: int
    place: slice


def per_block(blocks: list[Block], reduce: Callable[[Array], Array], values: Array) -> Array:
    """Reduce each block over its states, and give each state the result."""

    def reduced(states: int, place: slice) -> Array:
        result = reduce(values[place].reshape(states, -1))
        return jnp.tile(
            fusion_barrier(result) if states > 4 else result, states
        )  # or each redoes it

    return fusion_barrier(jnp.concatenate([reduced(*b) for b in blocks])) if blocks else values


class Layout(Structure):
    """In blocks, and by state within each, so that work on many variables vectorises."""

    @property
    def cardinalities(self) -> Int[np.ndarray, " n"]:
        return self.indices[0]

    @cached_property
    def blocks(self) -> list[Block]:
        states, counts = np.unique(self.cardinalities, return_counts=True)
        ends = np.cumsum([0, *(states * counts)]).tolist()
        return list(map(Block, states.tolist(), map(slice, ends, ends[1:])))

    @cached_property
    def owner(self) -> Int[np.ndarray, " states"]:
        """The variable of each flat state."""
        owners = [np.tile(np.flatnonzero(self.cardinalities == k), k) for k, _ in self.blocks]
        return np.concatenate(owners, dtype=np.int32)

    @cached_property
    def value(self) -> Int[np.ndarray, " states"]:
        """Which of its variable's states each flat state is."""
        values = [np.repeat(np.arange(k), (at.stop - at.start) // k) for k, at in self.blocks]
        return np.concatenate(values, dtype=np.int32)

    @cached_property
    def strides(self) -> tuple[Int[np.ndarray, " n"], Int[np.ndarray, " n"]]:
        """Where each variable's first state lies, and how far apart its states are."""
        first, second = np.zeros((2, self.size), np.int32)
        for places, value in (first, 0), (second, 1):
            places[self.owner[self.value == value]] = np.flatnonzero(self.value == value)
        return first, np.maximum(second - first, 0)

    def places(self, variables: Int[np.ndarray, " f"]) -> Int[np.ndarray, "k f"]:
        """Locate the states of variables that have equally many."""
        first, stride = (array[variables] for array in self.strides)
        return first + stride * np.arange(self.cardinalities[variables[0]], dtype=np.int32)[:, None]

    def gather(self, values: Array, variables: Int[np.ndarray, " f"]) -> Float[Array, "k f"]:
        """Read their `places`, with an index for each variable and not for each state."""
        (states, place), columns = self._columns(variables)
        return take(values[place].reshape(states, -1).T, columns).T

    def scatter(self, values: Float[Array, "k f"], variables: Int[np.ndarray, " f"]) -> Array:
        """Add up values at their `places`: the transpose of `gather`."""
        (states, place), columns = self._columns(variables)
        totals = scatter_sum(values.T, columns, (place.stop - place.start) // states)
        return jnp.pad(totals.T.ravel(), (place.start, self.blocks[-1].place.stop - place.stop))

    def _columns(self, variables: Int[np.ndarray, " f"]) -> tuple[Block, Int[Array, " f"]]:
        block = next(b for b in self.blocks if b.states == self.cardinalities[variables[0]])
        # Without the barrier, the compiler would take seconds to fold a scatter of constants.
        return block, lax.optimization_barrier(self.strides[0][variables] - block.place.start)

    def per_variable(self, reduce: Callable[[Array], Array], values: Array) -> Array:
        """Reduce over each variable's states, and give each state the result."""
        return per_block(self.blocks, reduce, values)

    def softmax(self, logs: Array) -> tuple[Array, Array]:
        """Return each variable's log-probabilities and probabilities, even if it has no state."""
        if len(self.blocks) > 1:
            return _softmax(logs, *(partial(self.per_variable, f) for f in (max_rows, sum_rows)))
        both = _softmax(self.by_block(logs)[0], max_rows, sum_rows)
        return both[0].ravel(), both[1].ravel()

    def by_block(self, values: Array) -> list[Array]:
        return [values[place].reshape(states, -1) for states, place in self.blocks]

    def joined(self, blocks: list[Array]) -> Array:
        return jnp.concatenate([block.ravel() for block in blocks])

    def padded(self, values: Array) -> Array:
        if len(self.blocks) == 1:
            return values.reshape(-1, self.size).T
        zeros = jnp.zeros((self.size, self.blocks[-1].states), values.dtype)
        return zeros.at[self.owner, self.value].set(values, unique_indices=True)

    def flat(self, padded: Array) -> Array:
        if len(self.blocks) == 1:
            return padded[:, : self.blocks[0].states].T.ravel()
        return padded[self.owner, self.value]


class RowLayout(Layout):
    """A flattened (N, Q) array, for couplings that are a matrix on it."""

    @cached_property
    def owner(self) -> Int[np.ndarray, " states"]:
        return np.repeat(np.arange(self.size, dtype=np.int32), self.cardinalities)

    @cached_property
    def value(self) -> Int[np.ndarray, " states"]:
        return np.tile(np.arange(self.cardinalities[0], dtype=np.int32), self.size)

    def per_variable(self, reduce: Callable[[Array], Array], values: Array) -> Array:
        return jnp.repeat(fusion_barrier(reduce(self.padded(values).T)), self.blocks[0].states)

    def softmax(self, logs: Array) -> tuple[Array, Array]:
        both = _softmax(
            self.padded(logs), partial(_along_rows, jnp.max), partial(_along_rows, jnp.sum)
        )
        return both[0].ravel(), both[1].ravel()

    def by_block(self, values: Array) -> list[Array]:
        return [self.padded(values).T]

    def joined(self, blocks: list[Array]) -> Array:
        return blocks[0].T.ravel()

    def padded(self, values: Array) -> Array:
        return values.reshape(self.size, -1)

    def flat(self, padded: Array) -> Array:
        return padded.ravel()


def _softmax(logs: Array, peak: Callable, total: Callable) -> tuple[Array, Array]:
    logs -= fusion_barrier(finite_part(peak(lax.stop_gradient(logs))))
    odds = jnp.exp(logs)
    sums = total(odds)
    sums = fusion_barrier(jnp.where(sums == 0, 1, sums))
    return logs - fusion_barrier(jnp.log(sums)), odds / sums


def _along_rows(reduce: Callable, rows: Array) -> Array:
    return reduce(rows, axis=1, keepdims=True)


@lru_cache(32)
def row_layout(size: int, states: int) -> RowLayout:
    return RowLayout.of(size, np.full(size, states, np.int32))


@lru_cache(32)
def column_layout(size: int, states: int) -> Layout:
    return Layout.of(size, np.full(size, states, np.int32))
