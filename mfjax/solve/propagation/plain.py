"""Plain steps, which are damped once they oscillate and leap once they creep."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PyTree

from mfjax.arrays import (
    Flag,
    Scalar,
    Vector,
    inner,
    largest,
)
from mfjax.solve.fixed_point import NUDGE, StepInfo, search
from mfjax.solve.implicit import Root, Stopping
from mfjax.solve.loop import anywhere
from mfjax.solve.propagation.network import (
    DAMPED,
    Network,
    Passing,
    Progress,
)

PLAIN_PATIENCE, DAMPED_PATIENCE = 50, 200  # steps in which the residual must halve
ALIGNED, LONGEST_LEAP = 0.995, 30.0  # the squared cosine between steps that allows a leap


class _Plain(NamedTuple):
    state: Vector
    field: Vector
    drift: Vector  # the last change of the field
    length: Scalar  # of the drift, squared
    ratio: Scalar  # of the drift to the one before, along it
    rate: Scalar
    leap: Scalar  # steps to take at once
    progress: Progress
    residual: Scalar
    stuck: Bool[Array, ""]


def iterate_plainly(
    network_of: Callable[[PyTree], Network],
    stopping: Stopping,
    coding: Callable[[Network], Passing],
    problem: PyTree,
    start: Vector,
    nudge: Scalar,
    skipped: Flag | bool = False,
) -> Root:
    def scheme(problem: PyTree) -> Callable[[_Plain, StepInfo], _Plain]:
        network = network_of(problem)
        return partial(_plain, network, coding(network), stopping.tol)

    network, high = network_of(problem), jnp.asarray(jnp.inf, start.dtype)
    passing, field, one = coding(network), network.field(start), jnp.ones_like(high)
    first = _Plain(
        *(passing.encoded(start), field, jnp.zeros_like(field), one, one, one, one),
        *(Progress(high, jnp.int32(0)), high, jnp.asarray(skipped)),
    )
    root = search(scheme, problem, first, stopping, None if network.is_convex else nudge)
    return root._replace(state=passing.decoded(root.state))


def _plain(network: Network, passing: Passing, tol: float, old: _Plain, info: StepInfo) -> _Plain:
    rate = old.rate * old.leap
    messages, field = passing.step(old.state, old.field + info.nudge(old.field), rate)
    drift = network.change(old.field, field) / rate
    change = largest(drift)

    def in_full() -> Scalar:
        return passing.residual(old.field, old.state, messages, rate)

    # An accelerator would wait for the host to take the branch, which costs more than it saves.
    due = anywhere((change <= tol) & info.running)
    residual = lax.platform_dependent(
        cpu=lambda: lax.cond(due, in_full, lambda: change), default=in_full
    )
    residual = jnp.where(change <= tol, jnp.maximum(change, residual), change)
    if network.is_forest:
        return old._replace(state=messages, field=field, residual=residual)
    # After a leap, the residual of the point before says nothing of the new one.
    residual = jnp.where(old.leap > 1, jnp.maximum(residual, 2 * tol), residual)

    length, overlap = inner(drift, drift), inner(drift, old.drift)
    ratio = jnp.where(old.leap > 1, 0, overlap / old.length)
    closing_in = (ratio < 1) & (residual < NUDGE)
    # Once one slow mode is all that is left, its geometric series can be summed.
    steady = (ratio > 0.7) & (ratio**2 * old.length > ALIGNED * length)
    leap = jnp.where(steady & closing_in, jnp.minimum(1 / (1 - ratio), LONGEST_LEAP), 1)
    progress = old.progress.after(residual, 1)
    oscillates = (ratio < -0.7) & (old.ratio < -0.7)
    wanders = (progress.idle > PLAIN_PATIENCE) & ~steady
    return _Plain(
        state=messages,
        field=field,
        drift=drift,
        length=length,
        ratio=ratio,
        rate=jnp.where(oscillates | wanders, DAMPED, old.rate),
        leap=leap,
        progress=progress,
        residual=residual,
        stuck=progress.idle > DAMPED_PATIENCE,
    )
