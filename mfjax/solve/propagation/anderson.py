"""Anderson extrapolation, and then beliefs that lag behind their messages.

The latter is a double loop run as one. Its inner problem is convex, so it reaches minima that plain
propagation is repelled from.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from mfjax.arrays import (
    Scalar,
    Vector,
    einsum,
    finite_part,
    inner,
    largest,
    matmul,
    select,
)
from mfjax.solve.fixed_point import StepInfo, came_back, search
from mfjax.solve.implicit import Root, Stopping
from mfjax.solve.loop import anywhere
from mfjax.solve.matrices import positive_inverse
from mfjax.solve.propagation.network import (
    DAMPED,
    LONGEST_JUMP,
    STRIDE,
    Network,
    Progress,
    blend,
)

PATIENCE = 600  # steps in which the residual must halve, before the next lag is tried
LAGS = (0.0, 2.0, 4.0)  # in units of a variable's weighted_degree
FURTHEST_LAG = 10.0


class _Extrapolated(NamedTuple):
    state: Vector
    field: Vector  # lagging
    points: Float[Array, "window state+field"]
    moves: Float[Array, "window state+field"]
    level: Int[Array, ""]
    progress: Progress
    residual: Scalar
    stuck: Bool[Array, ""]


def window(size: int) -> int:
    """Return how many past points an extrapolation uses, for this many messages."""
    return max(4, min(40, 2**24 // max(size, 1)))


def extrapolated(
    network_of: Callable[[PyTree], Network],
    problem: PyTree,
    start: Vector,
    stopping: Stopping,
    nudge: Scalar,
    root: Root,
) -> Root:
    """Go on from `root`, if it is stuck on its way from `start`."""
    network, high = network_of(problem), jnp.asarray(jnp.inf, start.dtype)
    progress, last_step = Progress(high, jnp.int32(0)), stopping.max_steps
    stuck = ~root.converged & (root.steps + STRIDE <= last_step) & (root.residual < high)

    def extrapolate() -> Root:
        field = network.field(root.state)
        past = jnp.zeros((window(start.size), start.size + field.size), start.dtype)
        first = _Extrapolated(root.state, field, past, past, jnp.int32(0), progress, high, ~stuck)
        strides = stopping._replace(max_steps=(last_step - root.steps) // STRIDE - 1)
        found = search(lambda p: partial(_stride, network_of(p)), problem, first, strides, nudge)
        found = found._replace(steps=root.steps + STRIDE * (found.steps + 1))
        # The test of a start that solved the equation may only have ended here.
        origin = network.field(start)
        residual = network.residual(origin, start, network.send(start, origin))
        is_kept = (residual <= stopping.tol) & came_back(network.field(found.state), origin)
        kept = found._replace(state=start, steps=0 * found.steps, residual=residual)
        return select(stuck, select(found.converged & is_kept, kept, found), root)

    return lax.cond(anywhere(stuck), extrapolate, lambda: root)


def _stride(network: Network, old: _Extrapolated, info: StepInfo) -> _Extrapolated:
    relaxation = 1 / jnp.maximum(
        1, jnp.asarray(LAGS, old.field.dtype)[old.level] * network.weighted_degree()
    )

    def step(_: Array, carry: tuple[Vector, ...]) -> tuple[Vector, ...]:
        messages = blend(carry[0], network.send(carry[0], carry[1]), DAMPED)
        goal = network.field(messages)
        lag = jnp.clip(finite_part(carry[1] - goal) * (1 - relaxation), -FURTHEST_LAG, FURTHEST_LAG)
        return messages, goal + lag, carry[0], goal

    weights, size = network.relevance(old.field), old.state.size
    start = old.state, old.field + info.nudge(old.field)
    messages, field, before, goal = lax.fori_loop(0, STRIDE, step, start * 2)
    residual = network.residual(network.field(before), before, blend(before, messages, 1 / DAMPED))
    residual = jnp.maximum(residual, largest(network.change(goal, field)))
    point = jnp.append(messages, field)
    move = finite_part(point - jnp.append(*start))

    # The first point fills the window: its copies then add nothing to the fit.
    progress = old.progress.after(residual, STRIDE)
    give_up = (progress.idle > PATIENCE) & (residual > 1e-2)
    rows = jnp.arange(len(old.points))[:, None]
    fresh = info.first | give_up | (rows == info.steps % len(rows))
    points, moves = (
        jnp.where(fresh, finite_part(point), old.points),
        jnp.where(fresh, move, old.moves),
    )
    jump = anderson_jump(points - finite_part(point), moves - move, move, weights)
    point += jnp.where(residual > 10 * jnp.finfo(point.dtype).eps, jump, 0)

    level = jnp.where(give_up, (old.level + 1) % len(LAGS), old.level)
    progress = progress._replace(mark=jnp.where(give_up, jnp.inf, progress.mark))
    messages, field = point[:size].reshape(messages.shape), point[size:].reshape(field.shape)
    return _Extrapolated(messages, field, points, moves, level, progress, residual, old.stuck)


def anderson_jump(
    points: Float[Array, "window size"],
    moves: Float[Array, "window size"],
    move: Vector,
    weights: Vector,
) -> Vector:
    """Return the mixture of `points`, relative to the last, whose move would be least."""
    moves, move = moves * weights, move * weights
    gram, eps = einsum("ai,bi->ab", moves, moves), jnp.finfo(move.dtype).eps
    ridge = 1e-6 * inner(move, move) + 50 * eps * jnp.diagonal(gram)
    inverse, _ = positive_inverse(gram + jnp.diag(ridge))
    jump = -matmul(matmul(inverse, matmul(moves, move)), points)
    jump /= jnp.maximum(1, largest(jump * weights) / LONGEST_JUMP)
    # A jump against the flow would climb to an unstable solution.
    forwards = inner(jump * weights + move, move) > 0
    return jnp.where(forwards, jnp.clip(finite_part(jump), -5 * LONGEST_JUMP, 5 * LONGEST_JUMP), 0)
