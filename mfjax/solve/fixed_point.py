"""What every scheme for a fixed point shares: when to stop, and the test of stability.

Symmetry can lead a scheme to a saddle, like m = 0 in a ferromagnet. So each search is nudged once,
when it is about as far from its goal as the nudge is long and the detour is nearly free.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from mfjax.arrays import Vector, finite_part, largest, select
from mfjax.solve.implicit import Root, Stopping
from mfjax.solve.loop import iterate

NUDGE = 1e-2
RECOVERY_STEPS = 20  # a nudge is put off when fewer than these are left to recover from it
TRIAL_STEPS = 500  # granted on top, to test a start that already solves the equation


class StepInfo(NamedTuple):
    """What a scheme is told at each step."""

    steps: Int[Array, ""]  # taken so far; at -1, the scheme only evaluates its start
    nudge_now: Bool[Array, ""]
    running: Bool[Array, ""]  # in a batch, a member that has stopped may be stepped in vain
    push: Float[Array, ""]  # the length of the nudge, with the sign for fields that have none

    @property
    def first(self) -> Bool[Array, ""]:
        return self.steps < 0

    def nudge(self, field: Vector) -> Vector:
        """Push each field outwards by an irregular amount, which never overrules a weak field."""
        shares = np.random.default_rng(0).uniform(0.1, 1.5, field.shape).astype(field.dtype)
        lengths = jnp.abs(self.push) * shares
        inwards = jnp.where(field == 0, self.push, field) < 0
        return jnp.where(self.nudge_now, jnp.where(inwards, -lengths, lengths), 0)


# A scheme's memory: a named tuple with `field`, `state` and `residual`, maybe `log_z` and `hint`.
# It gives up by a residual that is not finite, or by a flag `stuck`.
SolverState = Any
Scheme = Callable[[PyTree], Callable[[SolverState, StepInfo], SolverState]]


class _Search(NamedTuple):
    point: SolverState
    steps: Int[Array, ""]
    nudge_now: Bool[Array, ""]
    push: Float[Array, ""]
    nudged: Bool[Array, ""]
    first_log_z: Float[Array, ""]
    first_residual: Float[Array, ""]
    max_steps: Int[Array, ""]
    running: Bool[Array, ""]


def _log_z(point: SolverState) -> Float[Array, ""]:
    return getattr(point, "log_z", jnp.zeros_like(point.residual))


def distance(change: Vector, field: Vector) -> Float[Array, ""]:
    """Measure a change of fields: absolute for weak ones, relative for strong ones.

    This bounds the change of the means, and also keeps tiny probabilities accurate.
    """
    return largest(change / jnp.maximum(1, jnp.abs(field)))


def came_back(field: Vector, origin: Vector) -> Bool[Array, ""]:
    """Say whether a nudged search ended where it began. A start that solved it is then stable."""
    return distance(finite_part(field) - finite_part(origin), finite_part(origin)) <= 3 * NUDGE


def search(
    scheme: Scheme,
    problem: PyTree,
    start: SolverState,
    stopping: Stopping,
    nudge: float | Array | None = NUDGE,
) -> Root:
    """Run the step that `scheme(problem)` returns, to a small residual at a stable point.

    `nudge` is None where every solution is stable.
    """
    is_stable, nudge = nudge is None, 0.0 if nudge is None else nudge
    tol = stopping.tol  # not `stopping`, whose `max_steps` may be traced

    def stepper(problem: PyTree) -> Callable[[_Search], _Search]:
        advance = scheme(problem)

        def step(old: _Search) -> _Search:
            info = StepInfo(old.steps, old.nudge_now, old.running, old.push)
            point, first, steps = advance(old.point, info), info.first, old.steps + 1
            solved = point.residual <= tol
            first_residual = jnp.where(first, point.residual, old.first_residual)
            limit = old.max_steps + jnp.where(first_residual <= tol, TRIAL_STEPS, 0)
            closing_in = ~first & (point.residual < jnp.minimum(abs(old.push), old.point.residual))
            nudged = old.nudged | old.nudge_now
            nudge_now = ~nudged & (solved | closing_in & (steps + RECOVERY_STEPS <= limit))
            stuck = ~jnp.isfinite(point.residual) | getattr(point, "stuck", False)
            return old._replace(
                point=point,
                steps=steps,
                nudge_now=nudge_now,
                nudged=nudged,
                first_log_z=jnp.where(first, _log_z(point), old.first_log_z),
                first_residual=first_residual,
                running=~(solved & nudged | stuck) & (steps < limit),
            )

        return step

    no, origin = jnp.bool_(False), finite_part(start.field)
    first = _Search(
        point=start,
        steps=jnp.int32(-1),
        nudge_now=no,
        push=jnp.where(jnp.sum(origin) < 0, -nudge, nudge).astype(origin.dtype),
        nudged=jnp.bool_(is_stable),
        first_log_z=_log_z(start),
        first_residual=start.residual,
        max_steps=jnp.int32(stopping.max_steps),
        running=~getattr(start, "stuck", no),
    )
    final = iterate(stepper, problem, first)
    point, steps = final.point, final.steps

    recovered = (point.residual <= stopping.tol) & final.nudged
    converged = recovered & (steps <= stopping.max_steps)
    hint = getattr(point, "hint", None)
    found = Root(point.state, _log_z(point), converged, steps, point.residual, hint)
    kept = Root(start.state, final.first_log_z, ~no, 0 * steps, final.first_residual, hint)
    is_kept = (final.first_residual <= stopping.tol) & recovered & came_back(point.field, origin)
    return found if is_stable else select(is_kept, kept, found)
