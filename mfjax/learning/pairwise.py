"""The one form in which Ising and Potts models are learned: a vector and a matrix."""

from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mfjax.arrays import Vector, fusion_barrier
from mfjax.interactions.dense import Dense
from mfjax.interactions.dense_tables import DenseTables, as_matrix, as_pairs
from mfjax.interactions.system import System
from mfjax.models.base import Model
from mfjax.models.ising import Ising
from mfjax.models.potts import Potts
from mfjax.solve.loop import runs_on_cpu
from mfjax.tuning import LOOKUP_SIZE, LOOKUP_STATES
from mfjax.variables.base import Variables
from mfjax.variables.spins import Spins

Matrix = Float[Array, "s s"]


class Pairwise(Model):
    """The log-weight h·x + ½ xᵀwx, of spins x or of the indicators of states.

    `w` is symmetric, and 0 within a variable. -inf in `h` marks a state that cannot occur.
    """

    RANKS = {"h": 1, "w": 2, "offset": 0}
    MAY_FORBID = ("h",)

    h: Vector
    w: Matrix

    def __init__(self, variables: Variables, h: Vector, w: Matrix) -> None:
        self.store(0, variables, h=h, w=w)

    @classmethod
    def of(cls, model: Ising | Potts) -> Self:
        """Lay out one member anew, with all its numbers."""
        w = model.w if isinstance(model, Ising) else as_matrix(model.w)
        return cls(model.variables, model.h.ravel(), w)

    def public(self) -> Ising | Potts:
        if self.has_spins:
            return Ising(self.h, self.w)
        return Potts(self.h.reshape(self.size, -1), as_pairs(self.w, len(self.h) // self.size))

    @property
    def variables(self) -> Variables:
        return self.structure

    @property
    def has_spins(self) -> bool:
        return isinstance(self.variables, Spins)

    @property
    def has_many_states(self) -> bool:
        return len(self.h) >= max(LOOKUP_STATES * self.size, LOOKUP_SIZE)

    @property
    def is_sparsely_coded(self) -> bool:
        """Whether so few indicators are on that looking them up is quicker than a product."""
        return self.has_many_states and runs_on_cpu()

    def lower(self) -> System:
        couplings = (
            Dense(self.w) if self.has_spins else DenseTables.of(self.w, len(self.h) // self.size)
        )
        return System(self.variables, self.h, couplings)

    @property
    def own(self) -> Bool[Array, "s s"]:
        """Marks the entries within one variable."""
        variable = jnp.arange(len(self.h)) // (len(self.h) // self.size)
        return variable == variable[:, None]

    @property
    def support(self) -> Bool[Array, "s s"]:
        """Marks the entries of the pairs that are coupled."""
        blocks = self.w.reshape((self.size, len(self.h) // self.size) * 2) != 0
        return jnp.broadcast_to(blocks.any(axis=(1, 3), keepdims=True), blocks.shape).reshape(
            self.w.shape
        )

    def states_of(self, rows: Float[Array, "rows n"]) -> Float[Array, "rows s"]:
        return jax.vmap(self.variables.state_of)(rows)

    def between(self, matrix: Matrix) -> Matrix:
        """Keep the part that couples different variables, in the zero-sum gauge."""
        if not self.has_spins:
            matrix = self._centred(self._centred(matrix, 1), 0)
        return jnp.where(self.own, 0, matrix)

    def with_parameters(self, h: Vector, w: Matrix) -> Self:
        """Put `h` in the zero-sum gauge."""
        return self.unchecked(
            h=h if self.has_spins else jnp.where(h == -jnp.inf, h, self._centred(h, 0)), w=w
        )

    def _centred(self, values: Array, axis: int) -> Array:
        present = (self.h != -jnp.inf).reshape(self.size, -1, *[1] * (values.ndim - 1 - axis))
        shape = *values.shape[:axis], *present.shape[:2], *values.shape[axis + 1 :]
        blocks = jnp.where(present, values.reshape(shape), 0)
        counts = present.sum(axis=1, keepdims=True, dtype=values.dtype)
        blocks -= fusion_barrier(blocks.sum(axis=axis + 1, keepdims=True) / counts)
        return jnp.where(present, blocks, 0).reshape(values.shape)
