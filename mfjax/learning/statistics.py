"""The statistics of Ising and Potts models as one flat vector, for learning to treat alike."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mfjax.arrays import matmul, safe_log
from mfjax.learning.closed_forms import tap_couplings
from mfjax.methods.mean_field import MeanField
from mfjax.models.ising import Ising
from mfjax.models.potts import Potts, as_matrix, as_pairs
from mfjax.models.problem import Problem

Vector = Float[Array, " s"]
Matrix = Float[Array, "s s"]


def statistics_of(mean: Array, covariance: Array) -> tuple["Spins | Indicators", Matrix]:
    if mean.ndim == 2:
        return Indicators(mean), as_matrix(covariance)
    eps = jnp.finfo(mean.dtype).eps
    constant = (jnp.diagonal(covariance) <= eps) | (jnp.abs(mean) >= 1 - eps)
    return Spins(mean, constant), (covariance + covariance.T) / 2


def layout_of(model: Ising | Potts) -> "Spins | Indicators":
    """Return statistics that say only which states `model` allows."""
    if isinstance(model, Potts):
        return Indicators((model.h > -jnp.inf).astype(model.dtype))
    return Spins(jnp.zeros_like(model.h), jnp.zeros_like(model.h, bool))


class Spins(NamedTuple):
    given: Float[Array, " n"]
    constant: Bool[Array, " n"]

    @property
    def closed_order(self) -> int:
        """The order that `closed_form` inverts."""
        return 2

    @property
    def mean(self) -> Vector:
        return jnp.where(self.constant, 0, self.given)

    @property
    def field(self) -> Vector:
        eps = jnp.finfo(self.given.dtype).eps
        return jnp.arctanh(jnp.clip(self.given, eps - 1, 1 - eps))

    @property
    def own(self) -> Bool[Array, "s s"]:
        """Marks the entries within one variable."""
        return jnp.eye(len(self.given), dtype=bool)

    def regular(self, covariance: Matrix) -> Matrix:
        """Fill in the directions in which nothing can vary."""
        return jnp.where(self.constant | self.constant[:, None], self.own, covariance)

    def between(self, matrix: Matrix) -> Matrix:
        """Keep the part that couples different variables."""
        return jnp.where(self.own, 0, matrix)

    def by_pair(self, marks: Bool[Array, "s s"]) -> Bool[Array, "n n"]:
        return marks

    def closed_form(self, precision: Matrix) -> tuple[Matrix, Bool[Array, "s s"]]:
        return tap_couplings(self.mean, precision)

    def self_force(self, curvature: Matrix) -> Vector:
        """Return the field of the self-couplings that leave the entropy with this `curvature`."""
        return (1 / (1 - self.mean**2) - jnp.diagonal(curvature)) * self.mean

    def of_rows(self, rows: Float[Array, "rows n"]) -> Float[Array, "rows s"]:
        return rows

    def flat(self, model: Any) -> tuple[Vector, Matrix]:
        return model.h, model.w

    def model(self, h: Vector, w: Matrix) -> Ising:
        return Ising(h, w)

    def force(self, method: MeanField, model: Any) -> Callable[[Vector], Vector]:
        return partial(method.force, Problem(model).system())


class Indicators(NamedTuple):
    """A variable's indicators add up to 1, so their covariance is singular along that sum.

    Filling in that direction changes the inverse only within the variable, and leaves the rest of
    it in the zero-sum gauge. A state that never occurs gets no couplings and a field of -inf.
    """

    given: Float[Array, "n q"]

    @property
    def closed_order(self) -> int:
        return 1

    @property
    def mean(self) -> Vector:
        return self.given.ravel()

    @property
    def constant(self) -> Bool[Array, " n"]:
        return (self.given > 0).sum(axis=1) == 1

    @property
    def field(self) -> Vector:
        return safe_log(self.mean)

    @property
    def own(self) -> Bool[Array, "s s"]:
        variable = jnp.arange(self.given.size) // self.given.shape[1]
        return variable == variable[:, None]

    def regular(self, covariance: Matrix) -> Matrix:
        absent = self.mean == 0
        filled = covariance + self.own.astype(covariance.dtype) / self.given.shape[1] ** 2
        return jnp.where(absent | absent[:, None], jnp.eye(len(absent), dtype=bool), filled)

    def between(self, matrix: Matrix) -> Matrix:
        for _ in range(2):
            matrix = self._centred(matrix).T
        return jnp.where(self.own, 0, matrix)

    def by_pair(self, marks: Bool[Array, "s s"]) -> Bool[Array, "n n"]:
        return marks.reshape(self.given.shape * 2).any(axis=(1, 3))

    def closed_form(self, precision: Matrix) -> tuple[Matrix, Bool[Array, "s s"]]:
        return -precision, jnp.zeros_like(precision, bool)

    def self_force(self, curvature: Matrix) -> Vector:
        # Unlike a spin's, an indicator's square is itself, and so acts as a field.
        own = 1 / jnp.where(self.mean == 0, 1, self.mean) - jnp.diagonal(curvature)
        return -matmul(curvature, self.mean) - own / 2

    def of_rows(self, rows: Float[Array, "rows n"]) -> Float[Array, "rows s"]:
        chosen = rows[..., None] == jnp.arange(self.given.shape[1], dtype=rows.dtype)
        return chosen.reshape(len(rows), -1).astype(rows.dtype)

    def flat(self, model: Any) -> tuple[Vector, Matrix]:
        return model.h.ravel(), as_matrix(model.w)

    def model(self, h: Vector, w: Matrix) -> Potts:
        h = jnp.where(h == -jnp.inf, h, self._centred(h))
        return Potts(h.reshape(self.given.shape), as_pairs(w, self.given.shape[1]))

    def force(self, method: MeanField, model: Any) -> Callable[[Vector], Vector]:
        system, shape = Problem(model).system(), self.given.shape
        return lambda mean: system.padded(
            method.force(system, system.from_user(mean.reshape(shape)))
        ).ravel()

    def _centred(self, values: Float[Array, "... s"]) -> Float[Array, "... s"]:
        present = self.given != 0
        blocks = jnp.where(present, values.reshape(*values.shape[:-1], *present.shape), 0)
        blocks -= blocks.mean(axis=-1, keepdims=True, where=present)
        return jnp.where(present, blocks, 0).reshape(values.shape)
