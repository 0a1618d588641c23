"""The one implicit rule: derivatives of a solution, without going back through the loop."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import zero_from_primal
from jaxtyping import Array, Bool, Float, Int, PyTree

from mfjax.arrays import Scalar, Vector, select, varying_alike
from mfjax.pytree import Module
from mfjax.solve.linear import jacobian_of, orthomin
from mfjax.solve.rules import along, custom_jvp


class Stopping(NamedTuple):
    tol: float
    max_steps: int | Int[Array, ""]


Runner = Callable[..., PyTree]  # calls a function on its arguments, in some place


class Root(NamedTuple):
    state: Vector
    log_z: Float[Array, ""]
    converged: Bool[Array, ""]
    steps: Int[Array, ""]
    residual: Float[Array, ""]
    hint: PyTree[Array] = None  # what the last step noted, which has no derivative


class Equation(Module):
    """A fixed-point equation with its parameters. Its `log_z` is stationary at a solution."""

    @abstractmethod
    def find_root(self, start: Vector, stopping: Stopping) -> Root: ...

    @abstractmethod
    def update(self, state: Vector) -> Vector: ...

    @abstractmethod
    def without_nan(self) -> Self:
        """Return a copy with only harmless values."""

    def log_z(self, state: Vector) -> Scalar:
        return jnp.zeros_like(state, shape=())

    def solve_linear(self, state: Vector, target: Vector, tol: float, transposed: bool) -> Vector:
        """Solve (I - J) x = target, where J is the Jacobian of `update`; NaN on failure."""
        return orthomin(jacobian_of(type(self).update, transposed), (self, state), target, tol)


def default_tol(dtype: np.dtype) -> float:
    return 1e-5 if dtype == np.float32 else 1e-10


@partial(custom_jvp, static=2)
def solve(run: Runner, stopping: Stopping, equation: Equation, start: Vector) -> Root:
    """Solve `equation`, differentiably in its parameters to any order."""
    return run(partial(type(equation).find_root, stopping=stopping), equation, start)


@partial(solve.defjvp, symbolic_zeros=True)
def _solve_jvp(
    run: Runner, stopping: Stopping, primals: tuple, tangents: tuple
) -> tuple[Root, Root]:
    root, kind = solve(run, stopping, *primals), type(primals[0])
    # A failed member is differentiated at a harmless point, so that masking it leaves no NaN.
    finite = jnp.isfinite(root.log_z)
    equation, state = primals[0], select(finite, root.state, jnp.zeros_like(root.state))

    # ln Z is stationary in the state, so its derivative needs no solve. The state inside stays
    # differentiable, which is what makes higher derivatives right.
    d_log_z = _along(kind.log_z, (equation, state), tangents[0])
    push = jnp.where(root.converged, _along(kind.update, (equation, state), tangents[0]), 0)
    equation, state, push = varying_alike((equation, state, push))

    def system(change: Vector) -> Vector:
        return change - jax.jvp(equation.without_nan().update, (state,), (change,))[1]

    def inverse(transposed: bool, _: Callable, target: Vector) -> Vector:
        tol = min(stopping.tol, default_tol(target.dtype))
        solve_linear = partial(kind.solve_linear, tol=tol, transposed=transposed)
        # A failed member's target is 0, and its equation may hold NaN.
        return jnp.where(jnp.any(target != 0), run(solve_linear, equation, state, target), 0)

    d_state = lax.custom_linear_solve(system, push, partial(inverse, False), partial(inverse, True))
    still = jax.tree.map(partial(zero_from_primal, symbolic_zeros=True), root)
    return root, still._replace(
        state=jnp.where(root.converged, d_state, 0), log_z=jnp.where(finite, d_log_z, 0)
    )


@partial(custom_jvp, static=1)
def measure(function: Callable, equation: Equation, state: Vector, known: Scalar | None) -> Scalar:
    """Call `function`, unless its value is known. Only its derivative needs a copy without NaN."""
    return function(equation, state) if known is None else known


@partial(measure.defjvp, symbolic_zeros=True)
def _measure_jvp(function: Callable, primals: tuple, tangents: tuple) -> tuple[Scalar, Scalar]:
    return measure(function, *primals), _along(function, primals[:2], tangents[:2])


def _along(function: Callable, point: tuple[Equation, Vector], tangent: PyTree) -> Array:
    return along(lambda equation, state: function(equation.without_nan(), state), point, tangent)
