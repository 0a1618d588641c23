"""Newton's method, for a small network that only creeps towards a tight tolerance."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import PyTree

from mfjax.arrays import (
    Flag,
    Vector,
    finite_part,
    inner,
    largest,
    select,
    varying_alike,
)
from mfjax.solve.batch import matrix_of
from mfjax.solve.implicit import Root
from mfjax.solve.propagation.network import (
    DAMPED,
    LONGEST_JUMP,
    STRIDE,
    Network,
    blend,
)

CLOSE = 1e-3  # the residual to start at
NEWTON_STEPS = 300


def finished(
    network_of: Callable[[PyTree], Network], tol: float, problem: PyTree, root: Root
) -> Root:
    """Strong loops have hundreds of slow modes, far more than an extrapolation can hold."""
    network, last = network_of(problem), root.steps + NEWTON_STEPS - STRIDE

    def update(messages: Vector) -> Vector:
        return network.send(messages, network.field(messages))

    def step(old: Root) -> Root:
        def of_change(change: Vector) -> Vector:
            return finite_part(update(old.state + change.reshape(old.state.shape))).ravel()

        zero = jnp.zeros_like(old.state.ravel())
        new, slope = jax.linearize(of_change, zero)
        move, matrix = new - finite_part(old.state).ravel(), matrix_of(slope, zero, 512 * len(zero))
        jump = jnp.linalg.solve((1 + tol) * jnp.eye(len(zero)) - matrix.T, move)
        jump = finite_part(jump / jnp.maximum(1, largest(jump) / LONGEST_JUMP))
        # A jump against the flow would climb to an unstable solution.
        jump *= jnp.sign(inner(jump, move))
        start = old.state + jump.reshape(old.state.shape)
        before, state = lax.fori_loop(
            0,
            STRIDE,
            lambda _, both: (both[1], blend(both[1], update(both[1]), DAMPED)),
            (start,) * 2,
        )
        residual = network.residual(network.field(before), before, blend(before, state, 1 / DAMPED))
        return Root(state, old.log_z, residual <= tol, old.steps + STRIDE, residual)

    def is_running(root: Root) -> Flag:
        return ~root.converged & (root.residual < CLOSE) & (root.steps <= last)

    found = lax.while_loop(is_running, step, varying_alike((root, problem))[0])
    return select(found.residual < root.residual, found, root)
