"""Matrix-free linear solves for the implicit rule, run by the one loop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mfjax.arrays import inner, largest, or_nan
from mfjax.solve.implicit import Vector
from mfjax.solve.loop import iterate

MAX_STEPS = 10_000

Linear = Callable[[Vector], Vector]


class _Conjugate(NamedTuple):
    solution: Vector
    remainder: Vector
    direction: Vector
    norm: Float[Array, ""]
    goal: Float[Array, ""]
    steps: Int[Array, ""]
    running: Bool[Array, ""]


def conjugate_gradients(
    operators: Callable[[Any], tuple[Linear, Linear]], problem: Any, target: Vector, tol: float
) -> Vector:
    """Return (I - V A)⁻¹ V target, where `operators(problem)` gives V and A; NaN on failure.

    Both are symmetric and V may be singular, so I - A V is solved in the inner product of V.
    """

    def stepper(problem: Any) -> Callable[[_Conjugate], _Conjugate]:
        metric, curvature = operators(problem)

        def step(state: _Conjugate) -> _Conjugate:
            weighted = metric(state.direction)
            image = state.direction - curvature(weighted)
            length = state.norm / inner(weighted, image)
            remainder = state.remainder - length * image
            norm = inner(remainder, metric(remainder))
            return _Conjugate(
                solution=state.solution + length * weighted,
                remainder=remainder,
                direction=remainder + norm / state.norm * state.direction,
                norm=norm,
                goal=state.goal,
                steps=state.steps + 1,
                running=(norm > state.goal) & (state.steps < MAX_STEPS),
            )

        return step

    # Scaled, since the norms are squares and would underflow.
    metric, _ = operators(problem)
    scale = largest(metric(target))
    unit = jnp.where(scale == 0, 0, target / jnp.sqrt(scale) / jnp.sqrt(largest(target)))
    norm = inner(unit, metric(unit))
    start = _Conjugate(0 * unit, unit, unit, norm, tol**2 * norm, jnp.int32(0), norm > 0)
    final = iterate(stepper, problem, start)
    solution = final.solution * jnp.sqrt(scale) * jnp.sqrt(largest(target))
    return jnp.where(scale == 0, 0, or_nan(final.norm <= final.goal, solution))
