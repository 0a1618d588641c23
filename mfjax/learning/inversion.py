"""Learning by linear response: the machine whose Hessian is the data's inverse covariance."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mfjax.arrays import finite_part, is_traced, largest, select
from mfjax.jobs import as_mean, map_checked
from mfjax.methods.base import Method
from mfjax.methods.bethe.method import Bethe
from mfjax.methods.plefka.method import TAP, Plefka
from mfjax.methods.support import require_fit
from mfjax.models.ising import Ising
from mfjax.models.problem import Problem
from mfjax.solve import implicit
from mfjax.solve.batch import matrix_of
from mfjax.solve.implicit import Root, Stopping, default_tol
from mfjax.solve.linear import conjugate_residuals, inverse, jacobian_of
from mfjax.solve.loop import iterate

MAX_STEPS = 300
BETHE_MARGIN = 0.9  # how far towards its limit a pair's covariance is put, if it lies beyond

Means = Float[Array, " n"]
Matrix = Float[Array, "n n"]


class Inversion(NamedTuple):
    """What `invert` found.

    Attributes:
        model: The machine.
        unsolved: The number of pairs whose equation has no real solution. Each gets the finite
            coupling that comes closest.
        constant: Which spins never vary. They get no couplings, and a field that saturates them.
    """

    model: Ising
    unsolved: Int[Array, " *batch"]
    constant: Bool[Array, "*batch n"]


def invert(
    mean: Any, covariance: Any, method: Method, shrinkage: Any = 0, diagonal: bool = True
) -> Inversion:
    """Return the Ising model that `method` says has these moments of spins, without inference.

    Args:
        mean: (..., N), of spins in {-1, +1}.
        covariance: (..., N, N).
        method: `Naive()`, `TAP()`, a higher order or `Bethe()`.
        shrinkage: The share, from 0 to 1, by which to shrink the covariances between spins. Real
            data needs some; `fit` chooses it.
        diagonal: Whether to match the variances too, by couplings of each spin to itself that are
            then folded into the fields.
    """
    if not (isinstance(method, Plefka) and method.order > 0) and method != Bethe():
        raise ValueError(f"{method} cannot be inverted. Use Naive(), TAP(), an order or Bethe().")
    if not is_traced(shrinkage) and not 0 <= shrinkage <= 1:
        raise ValueError(f"shrinkage must be from 0 to 1, such as 0.1, not {shrinkage}.")
    try:
        moments = Ising(mean, covariance)
    except ValueError as error:
        raise ValueError(f"With the mean as h and the covariance as w: {error}") from None
    as_mean(moments, mean)
    require_fit(moments, method)
    if not is_traced((mean, covariance, shrinkage)):
        _require_invertible(np.asarray(covariance, float), shrinkage, moments.dtype)
    return _invert(method, diagonal, moments, jnp.asarray(shrinkage, moments.dtype))


def _require_invertible(covariance: np.ndarray, shrinkage: float, dtype: np.dtype) -> None:
    variance, eps = np.diagonal(covariance, axis1=-2, axis2=-1), np.finfo(dtype).eps
    scale = np.where(variance > eps, np.maximum(variance, eps) ** -0.5, 0)
    correlation = np.nan_to_num(covariance * scale[..., None] * scale[..., None, :]) * (
        1 - shrinkage
    )
    correlation = np.where(np.eye(scale.shape[-1], dtype=bool), 1, correlation)
    if (np.linalg.eigvalsh(correlation)[..., 0] < 10 * eps).any():
        raise ValueError(
            "The covariance is singular, as it is when a spin copies others or there are fewer "
            "samples than spins. Pass shrinkage=0.05 or so, or use fit on the data."
        )


@partial(jax.jit, static_argnums=(0, 1))
def _invert(method: Method, diagonal: bool, moments: Ising, shrinkage: Array) -> Inversion:
    def member(job: tuple[Ising, Array]) -> Inversion:
        mean, covariance, eye = (
            job[0].h,
            (job[0].w + job[0].w.T) / 2,
            jnp.eye(job[0].size, dtype=bool),
        )
        eps = jnp.finfo(mean.dtype).eps
        constant = (jnp.diagonal(covariance) <= eps) | (jnp.abs(mean) >= 1 - eps)
        covariance = jnp.where(eye, covariance, (1 - job[1]) * covariance)
        precision = inverse(jnp.where(constant | constant[:, None], eye, covariance))
        precision, m = (precision + precision.T) / 2, jnp.where(constant, 0, mean)

        solve = partial(_plefka, method) if isinstance(method, Plefka) else _bethe
        w, force, curvature, unsolved = solve(_Moments(m, jnp.where(eye, 0, precision)))
        if diagonal:
            force += (1 / (1 - m**2) - curvature - jnp.diagonal(precision)) * m
        h = jnp.arctanh(jnp.clip(mean, eps - 1, 1 - eps)) - force
        return Inversion(Ising(h, w), jnp.sum(jnp.triu(unsolved, 1)), constant)

    size = moments.size**2 * moments.dtype.itemsize
    return map_checked(member, (moments, shrinkage), (moments.ranks, 0), 16 * size, size)


class _Moments(NamedTuple):
    mean: Means
    precision: Matrix  # with an empty diagonal

    def without_nan(self) -> "_Moments":
        return jax.tree.map(finite_part, self)


# The couplings, the field that they exert, the diagonal of their Hessian, and the unsolved pairs.
Solution = tuple[Matrix, Means, Means, Bool[Array, "n n"]]


def _plefka(method: Plefka, moments: _Moments) -> Solution:
    w, unsolved = -moments.precision, jnp.zeros_like(moments.precision, bool)
    if method.order >= 2:
        w, unsolved = _tap_couplings(moments.mean, moments.precision)
    if method.order >= 3:
        stopping = Stopping(default_tol(w.dtype), MAX_STEPS)
        w = implicit.solve(_Coupled(method), stopping, moments, jax.lax.stop_gradient(w)).state
    force, hessian = _response(method, moments.mean, w)
    if method.order >= 3:
        unsolved = jnp.abs(hessian + moments.precision) > 100 * stopping.tol * (1 + jnp.abs(w))
    return w, force, jnp.diagonal(hessian), unsolved


def _response(method: Plefka, mean: Means, w: Matrix) -> tuple[Means, Matrix]:
    """Return the gradient and the Hessian of the interaction."""
    model = Ising(jnp.zeros_like(mean), w)
    force, curvature = jax.linearize(partial(method.force, Problem(model).system()), mean)
    return force, matrix_of(curvature, mean, method.workspace(model))


def _tap_couplings(mean: Means, precision: Matrix) -> tuple[Matrix, Bool[Array, "n n"]]:
    """Solve precision = -w - 2 w² m m for each pair, or else take the top of that parabola."""
    product = mean * mean[:, None]
    discriminant = 1 - 8 * product * precision
    real = discriminant > 0
    root = -2 * precision / (1 + jnp.sqrt(jnp.where(real, discriminant, 1)))
    return jnp.where(real, root, -1 / (4 * jnp.where(real, 1, product))), ~real


class _Iterate(NamedTuple):
    w: Matrix
    best: Matrix
    residual: Float[Array, ""]
    steps: Int[Array, ""]
    running: Bool[Array, ""]


@dataclass(frozen=True)
class _Coupled:
    """From order 3 the pairs are coupled: solve TAP again, with the higher terms held."""

    method: Plefka

    def update(self, problem: _Moments, state: Matrix) -> Matrix:
        higher = (
            _response(self.method, problem.mean, state)[1]
            - _response(TAP(), problem.mean, state)[1]
        )
        higher = jnp.where(jnp.eye(len(state), dtype=bool), 0, (higher + higher.T) / 2)
        return _tap_couplings(problem.mean, problem.precision + higher)[0]

    def find_root(self, problem: _Moments, start: Matrix, stopping: Stopping) -> Root:
        def stepper(problem: _Moments) -> Callable[[_Iterate], _Iterate]:
            def step(old: _Iterate) -> _Iterate:
                change = self.update(problem, old.w) - old.w
                residual = largest(change)
                best, least = select(
                    residual < old.residual, (old.w, residual), (old.best, old.residual)
                )
                running = (least > stopping.tol) & (residual < 10 * least) & (old.steps < MAX_STEPS)
                return _Iterate(old.w + change / 2, best, least, old.steps + 1, running)

            return step

        high = jnp.asarray(jnp.inf, start.dtype)
        end = iterate(stepper, problem, _Iterate(start, start, high, jnp.int32(0), jnp.bool_(True)))
        return Root(
            end.best, jnp.zeros_like(high), end.residual <= stopping.tol, end.steps, end.residual
        )

    def log_z(self, problem: _Moments, state: Matrix) -> Float[Array, ""]:
        return jnp.zeros_like(state, shape=())

    def solve_linear(
        self, problem: _Moments, state: Matrix, target: Matrix, tol: float, transposed: bool
    ) -> Matrix:
        return conjugate_residuals(
            jacobian_of(self.update, transposed), (problem, state), target, tol
        )


def _bethe(moments: _Moments) -> Solution:
    """Each pair is read as if it stood alone, from its covariance and the two means."""
    (m, precision), other = moments, moments.mean[:, None]
    variances = (1 - m**2) * (1 - other**2)
    pair = -2 * precision * variances / (1 + jnp.sqrt(1 + 4 * precision**2 * variances))
    lowest, highest = jnp.abs(m + other) - 1 - m * other, 1 - jnp.abs(m - other) - m * other
    unsolved = (pair <= lowest) | (pair >= highest)
    pair = jnp.where(unsolved, BETHE_MARGIN * jnp.where(pair < 0, lowest, highest), pair)

    logs = {
        (a, b): jnp.log((1 + a * other) * (1 + b * m) + a * b * pair)
        for a in (1, -1)
        for b in (1, -1)
    }
    w: Any = sum(a * b * value for (a, b), value in logs.items()) / 4
    cavities = sum(a * value for (a, _), value in logs.items()) / 4
    force = jnp.sum(
        jnp.where(jnp.eye(len(m), dtype=bool), 0, jnp.arctanh(other) - cavities), axis=1
    )
    curvature = jnp.sum(1 / (1 - other**2) - (1 - m**2) / (variances - pair**2), axis=1)
    return (
        jnp.where(precision == 0, w - jax.lax.stop_gradient(w), (w + w.T) / 2),
        force,
        curvature,
        unsolved,
    )
