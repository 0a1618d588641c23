"""A table for every pair of variables with Q states, as one matrix on their indicators."""

from functools import partial
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mfjax.arrays import Scalar, Vector, einsum, fusion_barrier, inner, matmul
from mfjax.interactions import sweeps
from mfjax.interactions.base import Linear
from mfjax.interactions.dense import AllPairs, Dense
from mfjax.interactions.system import System
from mfjax.structure.layout import row_layout
from mfjax.structure.tables import strength
from mfjax.variables.base import States
from mfjax.variables.categorical import Categorical

Matrix = Float[Array, "nq nq"]
PairTables = Float[Array, "*batch n n q q"]


class DenseTables(AllPairs):
    variables: Categorical
    matrix: Matrix  # symmetric, and 0 within a variable
    centred: Matrix  # without additive parts, which would cancel and cost digits

    @classmethod
    def of(cls, matrix: Matrix, states: int) -> Self:
        centred = matrix.reshape((len(matrix) // states, states) * 2)
        for axis in 1, 3:
            centred -= centred.mean(axis=axis, keepdims=True)
        variables = Categorical(row_layout(len(centred), states))
        return cls(variables, matrix, centred.reshape(matrix.shape))

    @property
    def pairs(self) -> PairTables:
        return as_pairs(self.matrix, len(self.matrix) // self.variables.size)

    def series_entries(self, order: int) -> int:
        return 4 * self.matrix.size if order > 1 else 0

    def energy(self, mean: Vector) -> Scalar:
        return Dense(self.matrix).energy(mean)

    def residual_variance(self, mean: Vector) -> Scalar:
        """Σ_{i<j} ⟨w²⟩ - ⟨⟨w⟩_i²⟩_j - ⟨⟨w⟩_j²⟩_i + ⟨w⟩², which takes one pass for each power."""
        q, w = self.variables.marginals_of(mean), self.centred
        fields = fusion_barrier(einsum("ia,ias->is", q, w.reshape(*q.shape, -1)))
        means = matmul(fusion_barrier(fields * mean).reshape(-1, q.shape[1]), jnp.ones_like(q[0]))
        singles = matmul(fusion_barrier(fields**2), mean).sum()
        return Dense(w**2).energy(mean) + inner(means, means) / 2 - singles

    def log_tables(self) -> list[Float[Array, "f q q"]]:
        return [self.pairs[np.triu_indices(self.variables.size, 1)]]

    def influence(self) -> Linear:
        n, _, *shape = self.pairs.shape
        return partial(matmul, strength(self.pairs.reshape(n * n, -1).T, shape).reshape(n, n))

    @property
    def sweep_work(self) -> float:
        return sweeps.product_work(self.variables, self.matrix.size)

    def sweep(self, system: System, states: States, step: sweeps.Step) -> States:
        def field(rows: Array, chosen: Float[Array, "n q chains"]) -> Float[Array, "q chains"]:
            return step.beta * einsum("as,sc->ac", rows, chosen.reshape(-1, len(states)))

        rows = self.matrix.reshape(self.variables.size, -1, len(self.matrix))
        return sweeps.one_at_a_time(system, rows, field, states, step)


def as_matrix[Tables: (Array, np.ndarray)](pairs: Tables) -> Tables:
    """Lay out (..., N, N, Q, Q) as (..., NQ, NQ)."""
    side = pairs.shape[-3] * pairs.shape[-1]
    return pairs.swapaxes(-3, -2).reshape(*pairs.shape[:-4], side, side)


def as_pairs[Tables: (Array, np.ndarray)](matrix: Tables, states: int) -> Tables:
    return matrix.reshape((len(matrix) // states, states) * 2).swapaxes(1, 2)
