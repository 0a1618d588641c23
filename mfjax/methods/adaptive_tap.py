"""Adaptive TAP: the Onsager term is fitted to the couplings at hand, which sums every cycle.

With V = diag(1 - m²), the cycles add min_a (Σ a - ln det(I + diag a - V w)) / 2 to ln Z. That is
convex in a, and grows without bound as the matrix loses definiteness, so the minimum exists for
any couplings and a damped Newton's method cannot leave the definite matrices on its way there.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from mfjax.arrays import Scalar, Vector, einsum, finite_part, inner, largest, matmul, select
from mfjax.errors import TooLargeError
from mfjax.interactions.base import Interaction
from mfjax.interactions.system import System
from mfjax.methods.mean_field import Hint, MeanField, MeanFieldEquation
from mfjax.methods.plefka.method import Naive
from mfjax.models.base import Outline
from mfjax.models.problem import Problem
from mfjax.solve.implicit import Equation, Root, Stopping, default_tol
from mfjax.solve.linear import Linear, conjugate_gradients
from mfjax.solve.loop import iterate
from mfjax.solve.matrices import Matrix, positive_inverse
from mfjax.solve.rules import custom_jvp
from mfjax.solve.solvers import Implicit

MAX_STEPS, RETREAT = 200, 0.4
MAX_SPINS = 10_000
NEWTON_STEP = Stopping(tol=1e-2, max_steps=20)  # the linear solve of one
NEAR = 0.02  # an error of the diagonal that a descent, which comes back again, can leave
APPROACH = Stopping(tol=1e-3, max_steps=200)


class AdaptiveTAP(MeanField):
    """Adaptive TAP (Opper and Winther, 2001), or expectation consistency, on pairwise spins.

    m_i = tanh(h_i + Σ_j w_ij m_j - m_i (Λ_i - 1 / v_i)), where v = 1 - m², and the diagonal Λ is
    such that (Λ - w)⁻¹ has the diagonal v. So Onsager's term is fitted to the couplings at hand. A
    step costs O(N³), or O(NP²) for couplings of rank P.

    Examples:
        >>> import mfjax as mf
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> round(float(mf.infer(model, mf.AdaptiveTAP()).log_z), 3)
        1.519
    """

    @property
    def name(self) -> str:
        return "adaptive-tap"

    def interaction(self, system: System, mean: Vector) -> Scalar:
        return self.hinted_interaction(system, mean, None)[0]

    def hinted_interaction(
        self, system: System, mean: Vector, hint: Hint | None
    ) -> tuple[Scalar, Hint]:
        couplings, variance = system.couplings, 1 - mean**2
        start: Vector = (hint or self.first_hint(mean)).start  # type: ignore[assignment]
        if couplings.has_log_det:
            solver = Implicit(default_tol(mean.dtype), MAX_STEPS)
            root = solver.solve(_Shifts(couplings, variance), finite_part(start * variance))
            value, shift, start = root.log_z, root.state, finite_part(root.state / variance)
        else:
            value, _, (shift, start) = _cycles(variance, couplings.operator().dense(), start)
        # At the minimum, the cycles' share of the mean log-weight is half the sum of the shifts.
        hint = Hint(value - shift.sum() / 2, start)
        return couplings.energy(mean) + value, jax.lax.stop_gradient(hint)

    def approached(self, problem: Problem, start: Vector) -> Vector:
        """Where the naive equation is unstable, the shifts take long to find without the matrix."""
        system, naive = problem.system(), MeanFieldEquation(Naive(), problem)
        if not system.couplings.has_log_det:
            return start
        variances = (1 - system.variables.mean(f) ** 2 for f in (start, naive.update(start)))
        stable = jnp.isfinite(sum(system.couplings.log_det(v, 0 * v) for v in variances))
        return jnp.where(stable, start, naive.find_root(start, APPROACH).state)

    def first_hint(self, mean: Vector) -> Hint:
        return Hint(jnp.zeros_like(mean, shape=()), jnp.full_like(mean, jnp.nan))

    def check(self, outline: Outline) -> None:
        super().check(outline)
        outline.couplings.require_pairs()
        if outline.size > MAX_SPINS and not outline.couplings.has_log_det:
            raise TooLargeError(
                f"{self} inverts a matrix at each step, and stops at {MAX_SPINS:,} spins; this "
                f"model has {outline.size:,}. Use TAP() or Bethe()."
            )

    def entries(self, outline: Outline) -> int:
        free = outline.couplings.has_log_det
        own = 2 * outline.couplings.series_entries(2) if free else 16 * outline.size**2
        return super().entries(outline) + own


class _Fit(NamedTuple):
    shift: Vector
    value: Scalar
    inverse: Matrix
    error: Scalar
    trial: Vector
    safe: Vector  # sure to be better; a trial that is not falls back towards it
    steps: Int[Array, ""]
    running: Bool[Array, ""]


@custom_jvp
def _cycles(variance: Vector, w: Matrix, hint: Vector) -> tuple[Scalar, Matrix, tuple]:
    """Return the minimum; the inverse there, whose diagonal is 1; and a, also over plain TAP's."""
    root = jnp.sqrt(jnp.maximum(variance, 0))
    scaled, high = root * w * root[:, None], jnp.full_like(root, jnp.inf, shape=())
    # The safe start makes the diagonal dominant.
    onsager, dominant = jnp.sum(scaled**2, axis=1), jnp.sum(jnp.abs(scaled), axis=1)
    trial = jnp.minimum(jnp.where(hint > 0, hint, 1) * onsager, dominant)
    start = _Fit(dominant, high, jnp.zeros_like(w), high, trial, dominant, jnp.int32(0), high > 0)
    tol = jnp.where(jnp.isnan(hint).all(), _tolerance(w.dtype), NEAR).astype(w.dtype)
    fit = iterate(
        lambda both: _stepper(partial(_dense, both[0]), both[1]), (scaled, tol), start, stride=1
    )
    # So near the minimum, the last step can be taken to first order.
    symmetric = fit.inverse - einsum("ij,jk->ik", fit.inverse * (fit.safe - fit.shift), fit.inverse)
    # From the symmetric form, without dividing by a variance that may be 0.
    reach = einsum("ij,jk->ik", root * symmetric * root[:, None], w)
    inverse = (jnp.eye(len(w), dtype=w.dtype) + reach) / (1 + fit.safe)
    value = fit.value - inner(jnp.diagonal(fit.inverse) - 1, fit.safe - fit.shift) / 4
    return value, inverse, (fit.safe, finite_part(fit.safe / onsager))


@_cycles.defjvp
def _cycles_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    value, inverse, hint = _cycles(*primals)
    change = jax.jvp(lambda variance, w: variance[:, None] * w, primals[:2], tangents[:2])[1]
    pushed = einsum("ij,jk,kl->il", inverse, change, inverse)
    shift = matmul(positive_inverse(inverse * inverse.T)[0], jnp.diagonal(pushed))
    d_inverse = pushed - einsum("ij,jk->ik", inverse * shift, inverse)
    d_value = jnp.sum(inverse.T * change) / 2
    return (value, inverse, hint), (d_value, d_inverse, jax.tree.map(jnp.zeros_like, hint))


class _Point(NamedTuple):
    log_det: Scalar
    diagonal: Vector  # of the inverse
    solve: Linear  # with the Hessian in the shifts
    inverse: Matrix  # or empty, if it is never formed


def _dense(scaled: Matrix, shift: Vector) -> _Point:
    inverse, log_det = positive_inverse(jnp.diag(1 + shift) - scaled)

    def operators(hessian: Matrix) -> tuple[Linear, Linear]:
        return lambda vector: vector, lambda vector: vector - matmul(vector, hessian)

    def solve(target: Vector) -> Vector:
        return conjugate_gradients(operators, inverse**2, target, *NEWTON_STEP)  # type: ignore[arg-type]

    return _Point(log_det, jnp.diagonal(inverse), solve, inverse)


def _tolerance(dtype: np.dtype) -> float:
    return jnp.finfo(dtype).eps.item() ** 0.5


class _Shifts(Equation):
    """The same minimum, for couplings that give the determinant without the matrix."""

    couplings: Interaction
    variance: Vector

    def log_z(self, state: Vector) -> Scalar:
        return (state.sum() - self.couplings.log_det(self.variance, state)) / 2

    def update(self, state: Vector) -> Vector:
        return state - 2 * jax.grad(self.log_z)(state)

    def without_nan(self) -> Self:
        return self

    def solve_linear(self, state: Vector, target: Vector, tol: float, transposed: bool) -> Vector:
        return conjugate_gradients(_Shifts.operators, (self, state), target, tol)

    @staticmethod
    def operators(point: tuple["_Shifts", Vector]) -> tuple[Linear, Linear]:
        return lambda vector: vector, jax.linearize(point[0].update, point[1])[1]

    def find_root(self, start: Vector, stopping: Stopping) -> Root:
        def point(equation: _Shifts, shift: Vector) -> _Point:
            log_det = partial(equation.couplings.log_det, equation.variance)

            def solve(target: Vector) -> Vector:
                return conjugate_gradients(self.operators, (equation, shift), target, *NEWTON_STEP)  # type: ignore[arg-type]

            return _Point(*jax.value_and_grad(log_det)(shift), solve, shift[:0])

        def raised(shift: Vector) -> Vector:
            return 2 * shift + self.variance

        def is_indefinite(search: tuple[Vector, Array]) -> Array:
            return jnp.isnan(self.log_z(search[0])) & (search[1] < MAX_STEPS)

        safe, _ = jax.lax.while_loop(
            is_indefinite, lambda s: (raised(s[0]), s[1] + 1), (start, jnp.int32(0))
        )
        high = jnp.full_like(start, jnp.inf, shape=())
        first = _Fit(safe, high, start[:0], high, safe, safe, jnp.int32(0), high > 0)
        tol = _tolerance(start.dtype)
        fit = iterate(
            lambda equation: _stepper(partial(point, equation), tol), self, first, stride=1
        )
        log_z = self.log_z(fit.safe)
        return Root(fit.safe, log_z, jnp.isfinite(log_z), fit.steps, fit.error)


def _stepper(point_at: Callable[[Vector], _Point], tol: float | Scalar) -> Callable[[_Fit], _Fit]:
    def step(old: _Fit) -> _Fit:
        log_det, diagonal, solve, inverse = point_at(old.trial)
        value, excess, eps = (
            (old.trial.sum() - log_det) / 2,
            diagonal - 1,
            jnp.finfo(log_det.dtype).eps,
        )
        error, newton = largest(excess), solve(excess)
        # The bold step is Newton's for 1 / diagonal, which is nearly linear in the shift.
        bold = old.trial + solve(diagonal * excess)
        safe = old.trial + newton / (1 + jnp.sqrt(jnp.abs(inner(excess, newton))))
        steps = old.steps + 1
        better = jnp.isfinite(value) & ((value < old.value) | (error < old.error / 2))
        running = (steps < MAX_STEPS) & ~(better & (error < tol))
        new = _Fit(old.trial, value, inverse, error, bold, safe, steps, running)
        running &= largest(old.trial - old.safe) > eps * largest(old.safe)
        back = old._replace(trial=old.trial + (old.safe - old.trial) * RETREAT, steps=steps)
        return select(better, new, back._replace(running=running))

    return step
