"""One table between all pairs of variables, weighted by Gaussian kernels of their features."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mfjax.arrays import Scalar, Vector, added, einsum, fusion_barrier, inner
from mfjax.interactions import sweeps
from mfjax.interactions.base import Linear
from mfjax.interactions.dense import AllPairs
from mfjax.interactions.filters.base import Filter, Listed, Rows
from mfjax.interactions.pairs import quadratic
from mfjax.interactions.system import System
from mfjax.pytree import Module
from mfjax.solve.noise import uniform
from mfjax.structure.tables import pair_variances, strength
from mfjax.variables.base import States
from mfjax.variables.categorical import Categorical


class Kernel(Module):
    """A filter, with a factor on each side of it."""

    gaussian: Filter
    sides: Float[Array, "n 1"]

    @classmethod
    def of(cls, gaussian: Filter, normalize: bool) -> "Kernel":
        ones = jnp.ones_like(gaussian.features[:, :1])
        return cls(gaussian, lax.rsqrt(1 + gaussian(ones)) if normalize else ones)


class Kernels(AllPairs):
    variables: Categorical  # in rows
    kernels: list[Kernel]
    w: Float[Array, " m"]
    table: Float[Array, "k k"] | None  # symmetric; None for the identity

    @property
    def is_listed(self) -> bool:
        return isinstance(self.kernels[0].gaussian, Listed)

    def series_entries(self, order: int) -> int:
        return 8 * self.variables.size**2 if order > 1 else 8 * len(self.variables.owner)

    def energy(self, mean: Vector) -> Scalar:
        return quadratic(jax.tree_util.Partial(Kernels._field), self, mean) / 2

    def residual_variance(self, mean: Vector) -> Scalar:
        marginals = self.variables.marginals_of(mean).T
        variances = pair_variances(self._table, marginals, partial(einsum, "ki,kj->ij"))
        return inner(self._matrix**2, variances) / 2

    def log_tables(self) -> list[Float[Array, "f k k"]]:
        return [self._matrix[np.triu_indices(self.variables.size, 1)][:, None, None] * self._table]

    def influence(self) -> Linear:
        tie = strength(self._table.reshape(-1, 1), self._table.shape)
        return lambda vector: self.replace(w=tie * abs(self.w))._sums(vector[:, None])[:, 0]

    @property
    def sweep_work(self) -> float:
        return sweeps.product_work(self.variables, self.variables.size * len(self.variables.owner))

    def sweep(self, system: System, states: States, step: sweeps.Step) -> States:
        if not self.is_listed:
            return self._scrambled_sweep(system, states, step)
        table = step.beta * self._table

        def field(row: Array, chosen: Float[Array, "n k chains"]) -> Float[Array, "k chains"]:
            return einsum("ab,bc->ac", table, einsum("j,jbc->bc", row, chosen))

        return sweeps.one_at_a_time(system, self._matrix, field, states, step)

    def _scrambled_sweep(self, system: System, states: States, step: sweeps.Step) -> States:
        """Move a random half at once, which is good for a search though not for sampling."""

        def sweep(key: Array, states: States) -> States:
            best = system.variables.draw(0 * states, system.fields(states, step.beta))
            moves = uniform(key, (len(states), self.variables.size), states.dtype) < 0.5
            return jnp.where(moves[:, self.variables.owner], best, states)

        return step.repeat(sweep, states)

    def _field(self, mean: Vector) -> Vector:
        sums = self._sums(self.variables.marginals_of(mean))
        field = sums if self.table is None else einsum("ia,ab->ib", sums, self.table)
        return fusion_barrier(field).ravel()

    def _sums(self, rows: Rows) -> Rows:
        if self.is_listed:
            return einsum("ij,jk->ik", self._matrix, rows)
        terms = [w * k.sides * k.gaussian(k.sides * rows) for w, k in zip(self.w, self.kernels)]
        return added(terms)

    @property
    def _matrix(self) -> Float[Array, "n n"]:
        terms = [w * k.sides * k.gaussian.matrix * k.sides.T for w, k in zip(self.w, self.kernels)]  # type: ignore[attr-defined]
        return added(terms)

    @property
    def _table(self) -> Float[Array, "k k"]:
        states = self.variables.layout.blocks[0].states
        return jnp.eye(states, dtype=self.w.dtype) if self.table is None else self.table
