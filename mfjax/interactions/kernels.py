"""One table between all pairs of variables, weighted by Gaussian kernels of their features."""

from abc import abstractmethod
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mfjax.arrays import Scalar, Vector, added, einsum, fusion_barrier, inner, matmul
from mfjax.interactions import sweeps
from mfjax.interactions.base import Linear
from mfjax.interactions.dense import AllPairs
from mfjax.interactions.filters.base import Features, Rows, kernel
from mfjax.interactions.filters.kernel import Kernel
from mfjax.interactions.pairs import quadratic
from mfjax.interactions.system import System
from mfjax.solve.noise import uniform
from mfjax.structure.tables import pair_variances, strength
from mfjax.variables.base import States
from mfjax.variables.categorical import Categorical


class Kernels(AllPairs):
    variables: Categorical  # in rows
    compatibility: Float[Array, "k k"] | None  # symmetric; None for the identity

    @abstractmethod
    def sums(self, rows: Rows) -> Rows:
        """Multiply by the weights of the pairs."""

    @property
    def table(self) -> Float[Array, "k k"]:
        identity = jnp.eye(self.variables.layout.blocks[0].states, dtype=self.dtype)
        return identity if self.compatibility is None else self.compatibility

    @property
    def tie(self) -> Float[Array, " 1"]:
        return strength(self.table.reshape(-1, 1), self.table.shape)

    def series_entries(self, order: int) -> int:
        return 8 * self.variables.size**2 if order > 1 else 8 * len(self.variables.owner)

    def energy(self, mean: Vector) -> Scalar:
        return quadratic(jax.tree_util.Partial(Kernels._field), self, mean) / 2

    def _field(self, mean: Vector) -> Vector:
        sums = self.sums(self.variables.marginals_of(mean))
        field = sums if self.compatibility is None else einsum("ia,ab->ib", sums, self.table)
        return fusion_barrier(field).ravel()


class Listed(Kernels):
    """The kernels themselves, for a few variables."""

    matrix: Float[Array, "n n"]

    @classmethod
    def of(
        cls,
        variables: Categorical,
        table: Array | None,
        features: list[Features],
        w: Float[Array, " m"],
        normalize: bool,
    ) -> Self:
        def weighted(weight: Scalar, points: Features) -> Float[Array, "n n"]:
            full = kernel(points, points)
            sides = lax.rsqrt(full.sum(axis=1)) if normalize else jnp.ones_like(full[0])
            return weight * sides * full * sides[:, None]

        own = jnp.eye(variables.size, dtype=bool)
        return cls(variables, table, jnp.where(own, 0, added(map(weighted, w, features))))

    @property
    def lowered_entries(self) -> int:
        return 3 * self.matrix.size

    def sums(self, rows: Rows) -> Rows:
        return einsum("ij,jk->ik", self.matrix, rows)

    def residual_variance(self, mean: Vector) -> Scalar:
        marginals = self.variables.marginals_of(mean).T
        variances = pair_variances(self.table, marginals, partial(einsum, "ki,kj->ij"))
        return inner(self.matrix**2, variances) / 2

    def log_tables(self) -> list[Float[Array, "f k k"]]:
        return [self.matrix[np.triu_indices(self.variables.size, 1)][:, None, None] * self.table]

    def influence(self) -> Linear:
        return partial(matmul, self.tie * abs(self.matrix))

    @property
    def sweep_work(self) -> float:
        return sweeps.product_work(self.variables, self.variables.size * len(self.variables.owner))

    def sweep(self, system: System, states: States, step: sweeps.Step) -> States:
        table = step.beta * self.table

        def field(row: Array, chosen: Float[Array, "n k chains"]) -> Float[Array, "k chains"]:
            return einsum("ab,bc->ac", table, einsum("j,jbc->bc", row, chosen))

        return sweeps.one_at_a_time(system, self.matrix, field, states, step)


class Filtered(Kernels):
    kernels: list[Kernel]
    w: Float[Array, " m"]

    @property
    def is_listed(self) -> bool:
        return False

    def sums(self, rows: Rows) -> Rows:
        return added(weight * kernel(rows) for weight, kernel in zip(self.w, self.kernels))

    def influence(self) -> Linear:
        return lambda vector: self.replace(w=self.tie * abs(self.w)).sums(vector[:, None])[:, 0]

    def sweep(self, system: System, states: States, step: sweeps.Step) -> States:
        """Give a random half their best labels at once. It only serves the search for a mode."""

        def sweep(key: Array, states: States) -> States:
            best = system.variables.draw(0 * states, system.fields(states, step.beta))
            moves = uniform(key, (len(states), self.variables.size), states.dtype) < 0.5
            return jnp.where(moves[:, self.variables.owner], best, states)

        return step.repeat(sweep, states)
