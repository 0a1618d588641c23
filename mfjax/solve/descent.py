"""Descent on a free energy along its fixed-point direction, with no damping to choose.

The state is the effective field u. A step is u + rate * (update(u) - u), with the
Barzilai-Borwein rate, and is kept if the free energy is no higher than it recently was.

Symmetry can lead such steps to a saddle, like m = 0 in a ferromagnet. So each search is nudged
once, when it is about as far from its goal as the nudge is long and the detour is nearly free.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mfjax.arrays import inner, largest, select
from mfjax.solve.implicit import Root, Stopping, Vector
from mfjax.solve.loop import iterate

MEMORY = 5  # accepted values of the free energy that a step is compared with
SLOWEST, FASTEST, SHRINK = 1e-4, 20.0, 0.3
NUDGE = 1e-2
RECOVERY_STEPS = 20  # a nudge is put off when fewer than these are left to recover from it
TRIAL_STEPS = 200  # granted on top, to test a start that already solves the equation


class Point(NamedTuple):
    field: Vector
    mean: Vector
    direction: Vector  # update(field) - field
    energy: Float[Array, ""]


class _Search(NamedTuple):
    point: Point
    residual: Float[Array, ""]
    recent: Float[Array, " memory"]
    rate: Float[Array, ""]
    nudge_now: Bool[Array, ""]
    nudged: Bool[Array, ""]
    first_energy: Float[Array, ""]
    first_residual: Float[Array, ""]
    steps: Int[Array, ""]
    running: Bool[Array, ""]


def distance(change: Vector, field: Vector) -> Float[Array, ""]:
    """Measure a change of fields: absolute for weak ones, relative for strong ones.

    This bounds the change of the means, and also keeps tiny probabilities accurate.
    """
    return largest(change / jnp.maximum(1, jnp.abs(field)))


def descend(
    landscape: Callable[[Any], Callable[[Vector], Point]],
    problem: Any,
    start: Vector,
    stopping: Stopping,
) -> Root:
    """Find a minimum of the free energy. The root's `log_z` is minus its value there."""

    def stepper(inputs: tuple[Any, Float[Array, ""]]) -> Callable[[_Search], _Search]:
        return partial(_step, landscape(inputs[0]), inputs[1], stopping)

    zero, high = jnp.zeros_like(start), jnp.full_like(start, jnp.inf, shape=())
    no = jnp.zeros_like(high, bool)
    blank = _Search(
        point=Point(start, zero, zero, high),
        residual=high,
        recent=jnp.full_like(high, -jnp.inf, shape=MEMORY),
        rate=jnp.ones_like(high),
        nudge_now=no,
        nudged=no,
        first_energy=high,
        first_residual=high,
        steps=jnp.full_like(high, -1, jnp.int32),  # the first pass only evaluates the start
        running=~no,
    )
    search = iterate(stepper, (problem, jnp.sum(start)), blank)
    point, steps = search.point, search.steps

    converged = (search.residual <= stopping.tol) & search.nudged & (steps <= stopping.max_steps)
    found = Root(point.field, -point.energy, converged, steps, search.residual)
    stayed = (search.first_residual <= stopping.tol) & (
        distance(point.field - start, start) <= 2 * NUDGE
    )
    kept = Root(start, -search.first_energy, ~no, 0 * steps, search.first_residual)
    return select(stayed, kept, found)


def _step(
    evaluate: Callable[[Vector], Point], lean: Float[Array, ""], stopping: Stopping, search: _Search
) -> _Search:
    old, first = search.point, search.steps < 0
    nudge = jnp.where(search.nudge_now, _nudge(old.field, lean), 0)
    new = evaluate(old.field + search.rate * old.direction + nudge)

    # Near the minimum, changes of the free energy are smaller than its rounding.
    rounding = 8 * jnp.finfo(new.energy.dtype).eps * (jnp.abs(new.energy) + new.field.size)
    accept = first | search.nudge_now | (new.energy <= jnp.max(search.recent) + rounding)

    moved = new.mean - old.mean
    rate = inner(moved, new.field - old.field) / inner(moved, old.direction - new.direction)
    rate = jnp.where(~first & (rate > 0), jnp.clip(rate, SLOWEST, FASTEST), 1)

    residual = jnp.where(jnp.isfinite(new.energy), distance(new.direction, new.field), jnp.inf)
    recent = jnp.append(search.recent[1:], new.energy)
    point, residual, recent, rate = select(
        accept,
        (new, residual, recent, rate),
        (old, search.residual, search.recent, SHRINK * search.rate),
    )

    steps, solved = search.steps + 1, residual <= stopping.tol
    first_residual = jnp.where(first, residual, search.first_residual)
    limit = stopping.max_steps + jnp.where(first_residual <= stopping.tol, TRIAL_STEPS, 0)
    closing_in = ~first & (residual < jnp.minimum(NUDGE, search.residual))
    nudged = search.nudged | search.nudge_now
    return _Search(
        point=point,
        residual=residual,
        recent=recent,
        rate=rate,
        nudge_now=~nudged & (solved | closing_in & (steps + RECOVERY_STEPS <= limit)),
        nudged=nudged,
        first_energy=jnp.where(first, point.energy, search.first_energy),
        first_residual=first_residual,
        steps=steps,
        running=~(solved & nudged) & (steps < limit) & jnp.isfinite(residual),
    )


def _nudge(field: Vector, lean: Float[Array, ""]) -> Vector:
    """Push each field outwards by an irregular amount, which never overrules a weak field."""
    lengths = NUDGE * np.random.default_rng(0).uniform(0.1, 1.5, field.shape).astype(field.dtype)
    return jnp.where(jnp.where(field == 0, lean, field) < 0, -lengths, lengths)
