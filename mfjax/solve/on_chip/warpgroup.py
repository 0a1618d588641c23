"""How the 128 threads of a warpgroup hold one member's vectors and matrices."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

WARPS, LANES, LOAD = 4, 32, 4  # the last is the numbers that a thread reads at once


class Square(NamedTuple):
    """Threads cannot exchange entries cheaply, so a matrix is worked out both ways round.

    The compiler drops the way that nothing reads.
    """

    straight: Array
    transposed: Array

    @property
    def T(self) -> "Square":
        return Square(self.transposed, self.straight)


Value = Array | Square  # a scalar also stands for a vector or a matrix that is full of it


def padded(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


class Warpgroup:
    """Each row of a matrix lies in one warp, whose threads then hold that entry of a vector."""

    def __init__(self, size: int, scratch: Any) -> None:
        self.size, self.width, self.scratch = size, padded(size), scratch
        rows = self.width // WARPS
        sharing = LANES // rows  # threads of one row
        run = min(LOAD, self.width // sharing)
        # A transposed matrix is read one number at a time, so no vector may be longer.
        tiles = (self.width, sharing * run), (rows, sharing * run), (run,), (1,)
        self._matrix = plgpu.Layout.TILED(
            plgpu.Tiling(tiles), warp_dims=(-6,), lane_dims=(-4, -3), vector_dim=-1
        )

    def load(self, ref: Any, member: Array) -> Value:
        def read(view: Any) -> Array:
            return plgpu.load(view, layout=self._layout(len(view.shape)), optimized=False)

        if len(ref.shape) == 1:
            return ref[member]
        own = ref.at[member]
        return read(own) if len(own.shape) == 1 else Square(read(own), read(own.transpose((1, 0))))

    def filled(self, value: Value, rank: int) -> Value:
        """Lay a value out in full."""
        if isinstance(value, Square):
            return jax.tree.map(self._laid_out, value)
        if rank and not value.ndim:
            number = value.astype(jnp.int32) if value.dtype == bool else value
            full = self._laid_out(jnp.full((self.width,) * rank, number))
            full = full != 0 if value.dtype == bool else full
            return full if rank == 1 else Square(full, full)
        return self._laid_out(value) if rank else value

    def indices(self, rank: int) -> Value:
        """Number the rows."""
        return self._iota(1, 0) if rank == 1 else Square(self._iota(2, 0), self._iota(2, 1))

    def by_rows(self, vector: Array) -> Square:
        """Give each row its entry. The transpose needs all of them, through shared memory."""
        self.scratch[...] = self._laid_out(vector.astype(self.scratch.dtype))
        whole = plgpu.load(self.scratch, layout=self._matrix.reduce(0), optimized=False)
        whole = whole != 0 if vector.dtype == bool else whole.astype(vector.dtype)
        shape = self.width, self.width
        ways = (lax.broadcast_in_dim(x, shape, [axis]) for axis, x in enumerate((vector, whole)))
        return Square(*map(self._laid_out, ways))

    def reduced(self, reduce: Callable, neutral: float, value: Array) -> Array:
        """Reduce the last axis, whatever its padding holds."""
        last = value.ndim - 1
        if self.size < self.width:
            value = jnp.where(self._iota(value.ndim, last) < self.size, value, neutral)
        return self.filled(reduce(value, axis=last), last)  # type: ignore[return-value]

    def _iota(self, rank: int, axis: int) -> Array:
        shape = (self.width,) * rank
        return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=self._layout(rank))

    def _laid_out(self, array: Array) -> Array:
        return plgpu.layout_cast(array, self._layout(array.ndim))

    def _layout(self, rank: int) -> Any:
        return self._matrix if rank == 2 else self._matrix.reduce(1)
