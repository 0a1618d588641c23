"""Learning by linear response: the model whose Hessian is the data's inverse covariance."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int
from numpy.typing import ArrayLike

from mfjax.arrays import Flag, Scalar, Vector, finite_part, is_sharded, is_traced, largest, select
from mfjax.dispatch import Query, Request, as_mean, prepare, run
from mfjax.learning.closed_forms import Solution, bethe_solution
from mfjax.learning.pairwise import Matrix, Pairwise
from mfjax.learning.statistics import SpinMeans, StateMeans
from mfjax.methods.base import Method
from mfjax.methods.bethe import Bethe
from mfjax.methods.plefka.method import Plefka
from mfjax.models.checks import as_real
from mfjax.models.ising import Ising
from mfjax.models.potts import Potts
from mfjax.solve.batch import matrix_of
from mfjax.solve.implicit import Equation, Root, Stopping, default_tol
from mfjax.solve.loop import iterate
from mfjax.solve.matrices import positive_inverse
from mfjax.solve.solvers import Implicit

MAX_STEPS = 300


class Inversion(NamedTuple):
    """What `invert` found.

    Attributes:
        model: An `Ising`, or a `Potts` in the zero-sum gauge.
        unsolved: The number of pairs whose equation has no real solution, (...). Each gets the
            finite coupling that comes closest.
        constant: Which variables never vary, (..., N). They get no couplings, and a field that
            fixes them.

    Examples:
        >>> import mfjax as mf
        >>> model, unsolved, constant = mf.invert([1, 0], [[0, 0], [0, 1]], mf.Bethe())
        >>> int(unsolved), constant.tolist()
        (0, [True, False])
    """

    model: Any
    unsolved: Int[Array, " *batch"]
    constant: Bool[Array, "*batch n"]


def invert(
    mean: ArrayLike,
    covariance: ArrayLike,
    method: Method,
    shrinkage: float | Scalar = 0,
    diagonal: bool = True,
) -> Inversion:
    """Solve the inverse Ising or Potts problem by linear response, without inference.

    It solves C⁻¹ = ∂²G/∂m² for the couplings, and then the mean field equation for the fields.
    Under `Naive`, w_ij = -(C⁻¹)_ij (Kappen and Rodríguez, 1998).

    Args:
        mean: (..., N) of spins in {-1, +1}; or for a Potts model, the marginals (..., N, Q).
        covariance: (..., N, N); or that of the states' indicators, (..., N, N, Q, Q).
        method: `Naive()` or `TAP()`; for spins, also a higher order or `Bethe()`.
        shrinkage: The share, from 0 to 1, by which to shrink the covariances between variables.
            Real data needs some; `fit` chooses it.
        diagonal: Whether to match the variances too, by couplings of each variable to itself that
            are then folded into the fields.

    Returns:
        An `Inversion`, whose model is differentiable in the moments.

    Examples:
        >>> import mfjax as mf
        >>> found = mf.invert([0.2, 0.0], [[0.96, 0.4], [0.4, 1.0]], mf.Bethe())
        >>> round(float(found.model.w[0, 1]), 3)
        0.448
    """
    mean, covariance = as_real("mean", mean), as_real("covariance", covariance)
    shape, pairs = mean.shape, covariance.shape
    is_potts = len(shape) > 1 and pairs[-4:] == (shape[-2], shape[-2], shape[-1], shape[-1])
    if not (isinstance(method, Plefka) and method.order > 0) and (is_potts or method != Bethe()):
        raise ValueError(
            f"{method} cannot be inverted. Use Naive() or TAP(); for spins, an order or Bethe()."
        )
    if not is_traced(shrinkage) and not 0 <= shrinkage <= 1:
        raise ValueError(f"shrinkage must be from 0 to 1, such as 0.1, not {shrinkage}.")
    try:
        moments = Potts(mean, covariance) if is_potts else Ising(mean, covariance)
    except ValueError as error:
        raise ValueError(f"With the mean as h and the covariance as w: {error}") from None
    as_mean(moments, moments.h[..., 1] if moments.h.shape[-1] == 2 and is_potts else mean)
    method, solver, request = prepare(moments, method)
    query = _Inverting(method, solver, shrinkage * np.ones((), moments.dtype), bool(diagonal))
    found, singular = run(query, request)
    if (
        not is_traced(singular)
        and np.asarray(singular.any() if is_sharded(singular) else singular).any()
    ):
        raise ValueError(
            "The covariance is singular, as it is when a variable copies others or there are too "
            "few samples. Pass shrinkage=0.05 or so, or use fit on the data."
        )
    return found


class _Inverting(Query):
    shrinkage: Scalar | np.ndarray
    diagonal: bool

    def answer(self, request: Request) -> tuple[Inversion, Flag]:
        moments = Pairwise.of(request.problem.model)  # type: ignore[arg-type]
        shrinkage = jnp.asarray(self.shrinkage, moments.dtype)
        found, singular = invert_member(self.method, self.diagonal, moments, shrinkage)
        return found._replace(model=found.model.public()), singular & ~request.problem.has_nan()

    def workspace(self, request: Request) -> int:
        return 16 * self.answer_size(request) * request.problem.model.dtype.itemsize

    def answer_size(self, request: Request) -> int:
        return len(request.problem.model.variables.owner) ** 2


def invert_member(
    method: Method, diagonal: bool, moments: Pairwise, shrinkage: float | Scalar
) -> tuple[Inversion, Flag]:
    """Invert the mean `h` and the covariance `w`, and say whether that was singular."""
    mean, covariance, own, n = moments.h, moments.w, moments.own, moments.size
    means = SpinMeans.of(mean, covariance) if moments.has_spins else StateMeans(mean.reshape(n, -1))
    covariance = means.regular(jnp.where(own, covariance, (1 - shrinkage) * covariance), own)
    precision, log_det = positive_inverse(covariance)
    precision = (precision + precision.T) / 2
    inflation = largest(jnp.diagonal(precision) * jnp.diagonal(covariance))
    singular = ~jnp.isfinite(log_det) | (10 * jnp.finfo(mean.dtype).eps * inflation > 1)

    like = moments.unchecked(
        h=jnp.where(means.field == -jnp.inf, -jnp.inf, 0 * mean), w=jnp.where(own, 0, precision)
    )
    if isinstance(method, Plefka):
        w, field, hessian, unsolved = _LinearResponse(method, means, like).solution(diagonal)
    else:
        w, field, hessian, unsolved = bethe_solution(means.mean, like.w)
    if diagonal:
        field += means.self_field(jnp.where(own, hessian + precision, 0))
    unsolved = unsolved.reshape((n, len(mean) // n) * 2).any(axis=(1, 3))
    model = like.with_parameters(means.field - field, w)
    return Inversion(model, jnp.triu(unsolved, 1).sum(), means.constant), singular


class _Iterate(NamedTuple):
    w: Matrix
    best: Matrix
    residual: Scalar
    steps: Int[Array, ""]
    running: Flag


class _LinearResponse(Equation):
    """Past the order with a closed form, solve that again, with the higher terms held."""

    method: Plefka
    means: SpinMeans | StateMeans
    like: Pairwise  # whose `w` is the precision between different variables

    def solution(self, diagonal: bool) -> Solution:
        precision, tol = self.like.w, default_tol(self.like.dtype)
        w, unsolved = -precision, jnp.zeros_like(precision, bool)
        if self.method.order > 1:
            w, unsolved = self.means.closed_form(precision)
        if coupled := self.method not in map(Plefka, range(1, self.means.closed_order + 1)):
            w = Implicit(tol, MAX_STEPS).solve(self, w).state
        # Couplings of each spin to itself cancel TAP's reaction field, which saves its Hessian.
        field, hessian = self._slopes(Plefka(1) if diagonal and not coupled else self.method, w)
        if coupled:
            unsolved = jnp.abs(self.like.between(hessian) + precision) > 100 * tol * (
                1 + jnp.abs(w)
            )
        return w, field, hessian, unsolved

    def update(self, state: Matrix) -> Matrix:
        closed = Plefka(self.means.closed_order)
        whole, lower = (self._slopes(method, state)[1] for method in (self.method, closed))
        higher = self.like.between(whole - lower)
        return self.means.closed_form(self.like.w + (higher + higher.T) / 2)[0]

    def find_root(self, start: Matrix, stopping: Stopping) -> Root:
        def stepper(equation: _LinearResponse) -> Callable[[_Iterate], _Iterate]:
            def step(old: _Iterate) -> _Iterate:
                change = equation.update(old.w) - old.w
                residual = largest(change)
                best, least = select(
                    residual < old.residual, (old.w, residual), (old.best, old.residual)
                )
                running = (least > stopping.tol) & (residual < 10 * least) & (old.steps < MAX_STEPS)
                return _Iterate(old.w + change / 2, best, least, old.steps + 1, running)

            return step

        high = jnp.asarray(jnp.inf, start.dtype)
        end = iterate(stepper, self, _Iterate(start, start, high, jnp.int32(0), jnp.bool_(True)))
        return Root(
            end.best, self.log_z(start), end.residual <= stopping.tol, end.steps, end.residual
        )

    def without_nan(self) -> Self:
        means = self.means._replace(given=finite_part(self.means.given))
        return self.replace(means=means, like=self.like.unchecked(w=finite_part(self.like.w)))

    def _slopes(self, method: Plefka, w: Matrix) -> tuple[Vector, Matrix]:
        """Return the gradient and the Hessian of the interaction."""
        model, mean = self.like.unchecked(w=w), self.means.mean
        if method != Plefka(1):  # a derivative's direction need not be symmetric
            model = model.unchecked(w=jnp.where(model.own, 0, (w + w.T) / 2))
        field, curvature = jax.linearize(partial(method.effective_field, model.lower()), mean)
        return field, w if method == Plefka(1) else matrix_of(
            curvature, mean, method.workspace(model)
        )
