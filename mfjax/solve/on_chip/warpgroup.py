"""How the 128 threads of a warpgroup hold the vectors and matrices of a few members.

Every array has the members along its first axis, unless it is one number for them all.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

# For each width, the tiles of (members, rows, columns), and which of their axes lie across warps
# and across lanes. A thread holds whole rows. Up to 64, a member lies within one warp, whose sums
# wait for no other.
LAYOUTS: dict[int, tuple[list, tuple, tuple]] = {
    16: ([(8, 16, 1), (2, 16, 1)], (-6,), (-3, -2)),
    32: ([(4, 32, 1)], (-3,), (-2,)),
    64: ([(4, 32, 1)], (-3,), (-2,)),
    128: ([(1, 128, 1), (32, 1)], (-4,), (-2,)),
}


class Matrix(NamedTuple):
    """Threads cannot exchange entries cheaply, so a matrix is worked out both ways round.

    The compiler drops the way that nothing reads.
    """

    straight: Array
    transposed: Array

    @property
    def T(self) -> "Matrix":
        return Matrix(self.transposed, self.straight)


class Squares(NamedTuple):
    """The squares of a matrix's entries, for which there are no registers to spare."""

    root: Matrix

    @property
    def T(self) -> "Squares":
        return Squares(self.root.T)


Value = Array | Matrix | Squares  # a scalar also stands for a vector or a matrix that is full of it


def rank(value: Value) -> int:
    """Count the axes over the spins; -1 for a number that the members share."""
    return 2 if isinstance(value, Matrix | Squares) else value.ndim - 1


class Warpgroup:
    def __init__(self, size: int) -> None:
        self.size, self.width = size, min(width for width in LAYOUTS if width >= size)
        tiles, warp_dims, lane_dims = LAYOUTS[self.width]
        self.members = tiles[0][0]
        self._matrix = plgpu.Layout.TILED(
            plgpu.Tiling(tuple(tiles)), warp_dims=warp_dims, lane_dims=lane_dims, vector_dim=-1
        )
        self.scratch: Any = None  # shared memory for a vector, which the kernel provides

    def shape(self, rank: int) -> tuple[int, ...]:
        return self.members, *[self.width] * rank

    def load(self, ref: Any) -> Value:
        def read(view: Any) -> Array:
            return plgpu.load(view, layout=self._layout(len(view.shape) - 1), optimized=False)

        if ref.ndim == 3:
            return Matrix(read(ref), read(ref.transpose((0, 2, 1))))
        return read(ref) if ref.size > 1 else ref[0]

    def store(self, ref: Any, value: Array) -> None:
        if ref.size > 1:
            plgpu.store(ref, value, optimized=False)
        else:  # Mosaic takes one entry only as a scalar
            ref[0] = jnp.sum(value)

    def filled(self, value: Value, rank: int) -> Any:
        """Lay a value out in full."""
        if isinstance(value, Squares):
            value = jax.tree.map(jnp.square, value.root)
        if isinstance(value, Matrix):
            return jax.tree.map(self._laid_out, value)
        if value.ndim > rank:
            return self._laid_out(value) if value.ndim else value
        number = value.astype(jnp.int32) if value.dtype == bool else value
        full = self._laid_out(lax.broadcast_in_dim(number, self.shape(rank), range(value.ndim)))
        full = full != 0 if value.dtype == bool else full
        return full if rank < 2 else Matrix(full, full)

    def indices(self, rank: int) -> Value:
        """Number the rows."""
        return self._iota(1, 1) if rank == 1 else Matrix(self._iota(2, 1), self._iota(2, 2))

    def by_rows(self, vector: Array) -> Matrix:
        """Give each row its entry. The transpose needs all of them, through shared memory."""
        self.scratch[...] = self._laid_out(vector.astype(self.scratch.dtype))
        whole = plgpu.load(self.scratch, layout=self._matrix.reduce(1), optimized=False)
        whole = whole != 0 if vector.dtype == bool else whole.astype(vector.dtype)
        ways = (
            lax.broadcast_in_dim(x, self.shape(2), [0, i]) for i, x in [(1, vector), (2, whole)]
        )
        return Matrix(*map(self._laid_out, ways))

    def reduced(self, reduce: Callable, neutral: float, value: Array) -> Array:
        """Reduce the last axis, whatever its padding holds."""
        last = value.ndim - 1
        if self.size < self.width:
            value = jnp.where(self._iota(last, last) < self.size, value, neutral)
        return self._laid_out(reduce(value, axis=last))

    def any_member(self, flags: Array) -> Array:
        return jnp.max(flags.astype(jnp.float32)) != 0

    def _iota(self, rank: int, axis: int) -> Array:
        return plgpu.broadcasted_iota(jnp.int32, self.shape(rank), axis, layout=self._layout(rank))

    def _laid_out(self, array: Array) -> Array:
        return plgpu.layout_cast(array, self._layout(array.ndim - 1))

    def _layout(self, rank: int) -> Any:
        return self._matrix if rank == 2 else self._matrix.reduce((1, 2)[rank:])
