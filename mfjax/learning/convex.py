"""The two convex fits of a pairwise model: by the exact likelihood, and by the pseudolikelihood."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array

from mfjax.arrays import Scalar, finite_part, inner, matmul, select, transposed
from mfjax.dispatch import solve_member
from mfjax.learning.conditionals import conditional_loss
from mfjax.learning.coordinates import FLOOR, Frame, Moments, Pair, with_diagonal
from mfjax.learning.pairwise import Pairwise
from mfjax.learning.sums import Rows
from mfjax.methods.exact.method import Exact
from mfjax.models.problem import Problem
from mfjax.solve.quasi_newton import MAX_STEPS, quasi_newton

FIELD_PENALTY = 1e-5  # or the field of a Potts state that no row has would run away


def loss_of(exact: bool, like: Pairwise, rows: Rows, shares: Array) -> Callable[[Pairwise], Scalar]:
    """Return minus the mean (pseudo-)log-likelihood, as a function of the model."""
    if exact:
        return partial(_by_likelihood, Moments.of(like, rows, shares))
    return partial(conditional_loss, rows=rows, shares=shares)


def _by_likelihood(moments: Moments, model: Pairwise) -> Scalar:
    products = moments.covariance + jnp.outer(moments.mean, moments.mean)
    energy = inner(finite_part(model.h), moments.mean) + inner(model.w, products) / 2
    return solve_member(Exact(), Problem(model)).log_z - energy


@partial(jax.jit, static_argnums=0)
def score(exact: bool, model: Pairwise, rows: Rows, shares: Array) -> Scalar:
    return -loss_of(exact, model, rows, shares)(model)


@partial(jax.jit, static_argnums=(0, 1, 2))
def minimise(
    exact: bool,
    l1: bool,
    sparse: bool,
    start: Pairwise,
    rows: Rows,
    shares: Array,
    penalty: float,
    tol: float,
    field_penalty: float | None = None,
) -> Pairwise:
    """Minimise the loss plus `penalty` Σ_{i<j} |w|, or ½ w², to within about `tol` nats a row.

    If `sparse`, the pairs that `start` does not couple stay so.
    """
    loss, moments = loss_of(exact, start, rows, shares), Moments.of(start, rows, shares)
    frame = Frame.of(moments, 0 if l1 else penalty)
    if l1:
        return _proximal(loss, frame, start, penalty, tol)
    variances = jnp.abs(jnp.diagonal(moments.covariance)) + FLOOR
    like, support = start.unchecked(w=None), start.support if sparse else True

    def total(point: Pair) -> Scalar:
        h, w = point
        value = loss(start.unchecked(h=h, w=w)) + penalty * inner(w, w) / 4
        if not start.has_spins:
            weight = jnp.minimum(penalty, FIELD_PENALTY) if field_penalty is None else field_penalty
            value += weight * jnp.sum(finite_part(h) ** 2)
        return value

    def evaluate(point: Pair) -> tuple[Scalar, Pair]:
        value, (h, w) = jax.value_and_grad(total)(point)
        return value, (h, (w + transposed(w)) / 2)

    def free(matrix: Array) -> Array:
        return jnp.where(support, like.between(matrix), 0)

    def precondition(gradient: Pair) -> Pair:
        h, w = gradient
        scales, mean = jnp.outer(frame.scale, frame.scale), frame.mean
        pairs = free(w - (h * mean[:, None] + mean * h[:, None]) / 2) / scales
        # The curvature along a pair of axes is about the mean of their strengths.
        w = free(frame.filtered(pairs, lambda a, b: 2 / (a + b + 0.02)) / scales)
        return finite_part(like.with_parameters(h / variances - matmul(w, mean), w).h), w

    h, w = quasi_newton(
        evaluate, precondition, (start.with_parameters(start.h, start.w).h, start.w), tol
    )
    return start.unchecked(h=h, w=(w + transposed(w)) / 2)


class _Proximal(NamedTuple):
    point: Pair
    ahead: Pair
    value: Scalar
    length: Scalar
    age: Array | int = 0  # of the momentum
    idle: Array | int = 0
    steps: Array | int = 0


def _proximal(
    loss: Callable[[Pairwise], Scalar], frame: Frame, start: Pairwise, penalty: float, tol: float
) -> Pairwise:
    """FISTA, whose length adapts and whose momentum restarts."""
    scales, origin = jnp.outer(frame.scale, frame.scale), jax.tree.map(jnp.zeros_like, start)

    def smooth(point: Pair) -> Scalar:
        return loss(frame.moved(origin, point))

    def step(old: _Proximal) -> _Proximal:
        point, ahead, value, length, age, idle, steps = old
        base, gradient = jax.value_and_grad(smooth)(ahead)
        fields, pairs = optax.tree.add_scale(ahead, -length, gradient)
        new = (
            fields,
            jnp.sign(pairs) * jnp.maximum(0, jnp.abs(pairs) - length * penalty / scales / 2),
        )
        move, reached = optax.tree.sub(new, ahead), smooth(new)
        promised = base + optax.tree.vdot(gradient, move) + optax.tree.vdot(move, move) / length / 2
        fits = reached <= promised + 4 * jnp.finfo(base.dtype).eps * jnp.abs(base)
        total = reached + penalty * jnp.abs(new[1] / scales).sum() / 2
        age = jnp.where(total < value, age + 1, 0)
        further = optax.tree.add_scale(
            new, age.astype(base.dtype) / (age + 3).astype(base.dtype), optax.tree.sub(new, point)
        )
        idle = jnp.where(value - total > tol / 10, 0, idle + 1)
        taken = _Proximal(new, further, total, 1.05 * length, age, idle)
        return select(fits, taken, old._replace(length=length / 2))._replace(steps=steps + 1)

    first = (
        (start.h + matmul(start.w, frame.mean)) * frame.scale,
        with_diagonal(start.w * scales, 0),
    )
    one = jnp.ones_like(start.h, shape=())
    end = lax.while_loop(
        lambda old: (old.idle < 10) & (old.steps < MAX_STEPS),
        step,
        _Proximal(first, first, jnp.inf * one, one),
    )
    return frame.moved(origin, end.point)
