"""L-BFGS for convex functions, from a preconditioner and with one gradient a step.

Unlike optax's it has no line search, which would hold several more copies of a large point. A step
that fails still shows the curvature along it, and that corrects the next one.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from mfjax.arrays import Scalar, added, finite_part, inner, select

MAX_STEPS = 2000
MOST_KEPT, KEPT_ENTRIES = 10, 2**25  # past steps, and the numbers that they may hold


class _Search(NamedTuple):
    point: PyTree
    value: Scalar
    gradient: PyTree
    move: PyTree
    moves: PyTree  # each leaf with a first axis over the past steps
    changes: PyTree  # of the gradient
    curvatures: Float[Array, " kept"]
    scale: Scalar  # of the preconditioner
    reach: Scalar  # the share of a step that is taken
    idle: Int[Array, ""]
    steps: Int[Array, ""]


def quasi_newton[Tree](
    evaluate: Callable[[Tree], tuple[Scalar, Tree]],
    precondition: Callable[[Tree], Tree],
    start: Tree,
    tol: float | Scalar,
) -> Tree:
    """Stop once two steps in a row promise under `tol`. `evaluate` also gives the gradient."""
    leaves = jax.tree.leaves(start)
    kept = max(2, min(MOST_KEPT, KEPT_ENTRIES // sum(leaf.size for leaf in leaves)))

    def step(old: _Search) -> _Search:
        value, gradient = evaluate(tried := _plus(old.point, 1, old.move))
        change = jax.tree.map(lambda new, own: finite_part(new - own), gradient, old.gradient)
        curvature, slope = _dot(old.move, change), _dot(old.move, old.gradient)
        is_sound = jnp.isfinite(value) & (curvature > 0)
        slot = old.steps % kept
        moves, changes = jax.tree.map(
            lambda past, last: past.at[slot].set(last), (old.moves, old.changes), (old.move, change)
        )
        curvatures = old.curvatures.at[slot].set(jnp.where(is_sound, curvature, jnp.inf))
        best = jnp.where(is_sound, -slope / curvature * old.reach, 1)
        scale = old.scale * jnp.sqrt(jnp.clip(best, 1 / 16, 4))

        # A gain that rounding hides is still one.
        gains = value <= old.value + 8 * jnp.finfo(value.dtype).eps * jnp.abs(old.value)
        point, value, gradient = select(gains, (tried, value, gradient), old[:3])
        reach = jnp.where(gains, jnp.minimum(1, 4 * old.reach), old.reach / 3)

        def past(age: Array) -> tuple[Tree, Tree, Scalar]:
            return jax.tree.map(lambda x: x[(slot - age) % kept], (moves, changes, curvatures))

        def back(rest: Tree, age: Array) -> tuple[Tree, Scalar]:
            move, change, curvature = past(age)
            return _plus(rest, -(share := _dot(move, rest) / curvature), change), share

        def forth(rise: Tree, item: tuple[Array, Scalar]) -> tuple[Tree, None]:
            move, change, curvature = past(item[0])
            return _plus(rise, item[1] - _dot(change, rise) / curvature, move), None

        rest, shares = lax.scan(back, gradient, ages := jnp.arange(kept, dtype=slot.dtype))
        rise = jax.tree.map(lambda x: scale * x, precondition(rest))
        rise = lax.scan(forth, rise, (ages, shares), reverse=True)[0]
        idle = jnp.where(reach * _dot(rise, gradient) / 2 > tol, 0, old.idle + 1)
        move = jax.tree.map(lambda x: -reach * x, rise)
        history = moves, changes, curvatures
        return _Search(point, value, gradient, move, *history, scale, reach, idle, old.steps + 1)

    zero, one = jax.tree.map(jnp.zeros_like, start), jnp.ones_like(leaves[0], shape=())
    none = jax.tree.map(lambda x: jnp.zeros_like(x, shape=(kept, *x.shape)), start)
    history = none, none, jnp.full(kept, jnp.inf, one.dtype)
    first = _Search(
        start, one * jnp.inf, zero, zero, *history, one, one, jnp.int32(0), jnp.int32(0)
    )
    return lax.while_loop(lambda old: (old.idle < 2) & (old.steps < MAX_STEPS), step, first).point


def _dot(left: PyTree, right: PyTree) -> Scalar:
    return added(map(inner, *map(jax.tree.leaves, (left, right))))


def _plus[Tree](tree: Tree, times: float | Scalar, other: Tree) -> Tree:
    return jax.tree.map(lambda a, b: a + times * b, tree, other)
