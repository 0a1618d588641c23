"""Two ways to minimise a free energy over the effective fields, with no damping to choose."""

from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PyTree

from mfjax.arrays import Scalar, Vector, inner, select
from mfjax.solve.fixed_point import StepInfo, distance, search
from mfjax.solve.implicit import Root, Stopping

MEMORY = 5  # accepted values of ln Z that a step is compared with
SLOWEST, FASTEST, SHRINK = 1e-4, 20.0, 0.3


class Point(NamedTuple):
    field: Vector
    mean: Vector
    direction: Vector  # update(field) - field
    log_z: Scalar  # minus the free energy
    hint: PyTree = None  # what makes later work cheaper

    @property
    def residual(self) -> Scalar:
        return jnp.where(jnp.isfinite(self.log_z), distance(self.direction, self.field), jnp.inf)

    @property
    def rounding(self) -> Scalar:
        """Near the minimum, changes of the free energy are smaller than this."""
        return 8 * jnp.finfo(self.log_z.dtype).eps * (jnp.abs(self.log_z) + self.field.size)


Evaluate = Callable[[Vector, PyTree], Point]
Landscape = Callable[[PyTree], Evaluate]


class _Descent(NamedTuple):
    field: Vector
    mean: Vector
    direction: Vector
    log_z: Scalar
    hint: PyTree
    residual: Scalar
    recent: tuple[Scalar, ...]
    rate: Scalar

    @property
    def state(self) -> Vector:
        return self.field


def descend(
    landscape: Landscape,
    problem: PyTree,
    start: Vector,
    stopping: Stopping,
    hint: PyTree = None,
) -> Root:
    """Step along the fixed-point direction at the Barzilai-Borwein rate.

    A step is kept if the free energy is no higher than it recently was.
    """
    zero, high = jnp.zeros_like(start), jnp.asarray(jnp.inf, start.dtype)
    first = _Descent(start, zero, zero, -high, hint, high, (high,) * MEMORY, jnp.ones_like(high))
    return search(lambda problem: partial(_descend, landscape(problem)), problem, first, stopping)


def _descend(evaluate: Evaluate, old: _Descent, info: StepInfo) -> _Descent:
    new = evaluate(old.field + old.rate * old.direction + info.nudge(old.field), old.hint)
    lowest = reduce(jnp.minimum, old.recent)
    accept = info.first | info.nudge_now | (new.log_z >= lowest - new.rounding)
    moved = new.mean - old.mean
    rate = inner(moved, new.field - old.field) / inner(moved, old.direction - new.direction)
    rate = jnp.where(~info.first & (rate > 0), jnp.clip(rate, SLOWEST, FASTEST), 1)
    accepted = _Descent(*new, new.residual, (*old.recent[1:], new.log_z), rate)
    return select(accept, accepted, old._replace(rate=SHRINK * old.rate))


class _Sweeps(NamedTuple):
    field: Vector
    direction: Vector
    state: Vector  # the best point so far: only the nudge can lead away from it
    log_z: Scalar
    residual: Scalar


def sweep(
    landscape: Landscape,
    colours: Int[np.ndarray, " state"],
    problem: PyTree,
    start: Vector,
    stopping: Stopping,
) -> Root:
    """Coordinate ascent, for a ln Z that is linear in the means of each colour but for entropy."""

    def step(evaluate: Evaluate, old: _Sweeps, info: StepInfo) -> _Sweeps:
        def update(colour: Array, point: Point) -> Point:
            change = jnp.where(colours == colour, point.direction, 0)
            change += jnp.where(colour == 0, info.nudge(point.field), 0)
            return evaluate(point.field + change, None)

        point = Point(old.field, old.field, old.direction, old.log_z)
        count = jnp.where(info.first, 1, colours.max() + 1)
        new = lax.fori_loop(jnp.zeros_like(count), count, update, point)
        best = info.first | (new.log_z >= old.log_z) | (new.residual <= stopping.tol)
        state, log_z = select(best, (new.field, new.log_z), (old.state, old.log_z))
        return _Sweeps(new.field, new.direction, state, log_z, new.residual)

    high = jnp.asarray(jnp.inf, start.dtype)
    first = _Sweeps(start, jnp.zeros_like(start), start, -high, high)
    return search(lambda problem: partial(step, landscape(problem)), problem, first, stopping)
