"""Message passing that needs no tuning.

It starts plain, and is damped once it oscillates or stalls. What still stalls goes on with
Anderson extrapolation, and then with beliefs that lag behind their messages: a double loop run as
one, whose inner problem is convex, so that it reaches minima that propagation is repelled from.
Last, a small network that only creeps towards a tight tolerance is finished by Newton's method.
"""

from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from mfjax.arrays import (
    Flag,
    Scalar,
    Vector,
    einsum,
    finite_part,
    inner,
    largest,
    matmul,
    select,
    varying_alike,
)
from mfjax.solve.batch import matrix_of
from mfjax.solve.fixed_point import NUDGE, StepInfo, came_back, search
from mfjax.solve.implicit import Root, Stopping
from mfjax.solve.loop import anywhere, runs_on_cpu
from mfjax.solve.matrices import positive_inverse
from mfjax.solve.rules import one_by_one

# Steps in which the residual must halve, or else the next scheme takes over.
PLAIN_PATIENCE, DAMPED_PATIENCE, EXTRAPOLATED_PATIENCE = 50, 200, 600
DAMPED = 0.5
ALIGNED, LONGEST_LEAP = 0.995, 30.0  # the squared cosine between steps that allows a leap
STRIDE = 5  # steps between extrapolations
LAGS = (0.0, 2.0, 4.0)  # in units of a variable's weighted_degree
LONGEST_JUMP = 1.0
FURTHEST_LAG = 10.0
TIGHT, CLOSE = 1e-6, 1e-3  # the tolerance that needs Newton's method, and the residual to start at
MAX_NEWTON, NEWTON_STEPS = 2048, 300  # messages, and the steps that are kept for it


class Network(Protocol):
    """Messages are logarithms, in one array. An infinite one is a certainty, and final."""

    is_forest: bool  # if so, plain propagation ends, however long the residual stands still
    is_convex: bool  # if so, the one solution is stable

    def field(self, messages: Vector) -> Vector:
        """Return the log-beliefs."""

    def send(self, messages: Vector, field: Vector) -> Vector:
        """Return the next messages, taking the cavities from `field`."""

    def change(self, old: Vector, new: Vector) -> Vector:
        """Measure the change of each entry of the field, which is cheap."""

    def residual(self, field: Vector, old: Vector, new: Vector) -> Scalar:
        """Measure a change of the messages, which can cancel out in the field."""

    def shortcut(self) -> "Shortcut | None":
        """Return a coding of the messages whose steps take no exp or log."""

    def is_constrained(self) -> Flag | bool:
        """Say whether some joint states are forbidden."""

    def weighted_degree(self) -> Vector:
        """Return about how many neighbours each entry of the field answers to."""

    def relevance(self, field: Vector) -> Vector:
        """Weigh the messages and then the field, by how much each entry matters."""


class Passing(Protocol):
    """Plain steps, on messages in a coding of its own."""

    def encoded(self, logs: Vector) -> Vector: ...

    def decoded(self, messages: Vector) -> Vector: ...

    def step(self, messages: Vector, field: Vector, rate: Scalar) -> tuple[Vector, Vector]:
        """Return the messages `rate` of the way to the next ones, and their field."""

    def residual(self, field: Vector, old: Vector, new: Vector, rate: Scalar) -> Scalar:
        """Measure the whole step, of which `new` took the share `rate`."""


class Shortcut(Passing, Protocol):
    def would_overflow(self) -> Flag: ...


class _InLogs(NamedTuple):
    network: Network

    def encoded(self, logs: Vector) -> Vector:
        return logs

    def decoded(self, messages: Vector) -> Vector:
        return messages

    def step(self, messages: Vector, field: Vector, rate: Scalar) -> tuple[Vector, Vector]:
        messages = blend(messages, self.network.send(messages, field), rate)
        return messages, self.network.field(messages)

    def residual(self, field: Vector, old: Vector, new: Vector, rate: Scalar) -> Scalar:
        return self.network.residual(field, old, blend(old, new, 1 / rate))


class _Progress(NamedTuple):
    mark: Scalar  # the residual when it last halved
    idle: Int[Array, ""]  # steps since then

    def after(self, residual: Scalar, steps: int) -> "_Progress":
        fresh = _Progress(residual, jnp.zeros_like(self.idle))
        return select(residual < self.mark / 2, fresh, self._replace(idle=self.idle + steps))


class _Plain(NamedTuple):
    state: Vector
    field: Vector
    drift: Vector  # the last change of the field
    length: Scalar  # of the drift, squared
    ratio: Scalar  # of the drift to the one before, along it
    rate: Scalar
    leap: Scalar  # steps to take at once
    progress: _Progress
    residual: Scalar
    stuck: Bool[Array, ""]


class _Extrapolated(NamedTuple):
    state: Vector
    field: Vector  # lagging
    points: Float[Array, "window state+field"]
    moves: Float[Array, "window state+field"]
    level: Int[Array, ""]
    progress: _Progress
    residual: Scalar
    stuck: Bool[Array, ""]


def window(size: int) -> int:
    """Return how many past points an extrapolation uses, for this many messages."""
    return max(4, min(40, 2**24 // max(size, 1)))


def propagate(
    network_of: Callable[[PyTree], Network],
    problem: PyTree,
    start: Vector,
    stopping: Stopping,
    hopeful: bool = False,
) -> Root:
    """Find a fixed point of the messages. The root's `log_z` is left to the caller.

    If `hopeful`, only the first scheme is compiled, and what needs another has not converged.
    """
    network = network_of(problem)
    # Hard constraints make many optima and long plateaus, where an early nudge would choose.
    nudge = jnp.where(network.is_constrained(), min(NUDGE, 100 * stopping.tol), NUDGE)
    plainly = partial(_plainly, network_of, stopping)
    if (shortcut := network.shortcut() if runs_on_cpu() else None) is None:
        root = plainly(_InLogs, problem, start, nudge)
    else:
        overflows = shortcut.would_overflow()
        root = plainly(methodcaller("shortcut"), problem, start, nudge, overflows)

        def redone(overflows: Flag, root: Root, *inputs: PyTree) -> Root:
            return lax.cond(overflows, lambda: plainly(_InLogs, *inputs), lambda: root)

        if not hopeful:  # this is rare, and one at a time is much less to compile
            in_logs = partial(one_by_one(redone), overflows, root, problem, start, nudge)
            root = lax.cond(anywhere(overflows), in_logs, lambda: root)
    if hopeful or network.is_forest or stopping.max_steps <= DAMPED_PATIENCE:
        return root
    high = jnp.asarray(jnp.inf, start.dtype)
    progress = _Progress(high, jnp.int32(0))
    is_tight = start.dtype == jnp.float64 and stopping.tol < TIGHT
    has_newton = is_tight and start.size <= MAX_NEWTON and stopping.max_steps > 4 * NEWTON_STEPS
    last_step = stopping.max_steps - NEWTON_STEPS * has_newton
    stuck = ~root.converged & (root.steps + STRIDE <= last_step) & (root.residual < high)

    def extrapolate() -> Root:
        field = network.field(root.state)
        past = jnp.zeros((window(start.size), start.size + field.size), start.dtype)
        first = _Extrapolated(root.state, field, past, past, jnp.int32(0), progress, high, ~stuck)
        strides = stopping._replace(max_steps=(last_step - root.steps) // STRIDE - 1)
        found = search(
            lambda p: partial(_extrapolated, network_of(p)), problem, first, strides, nudge
        )
        found = found._replace(steps=root.steps + STRIDE * (found.steps + 1))
        # The test of a start that solved the equation may only have ended here.
        origin = network.field(start)
        residual = network.residual(origin, start, network.send(start, origin))
        is_kept = (residual <= stopping.tol) & came_back(network.field(found.state), origin)
        kept = found._replace(state=start, steps=0 * found.steps, residual=residual)
        return select(stuck, select(found.converged & is_kept, kept, found), root)

    root = lax.cond(anywhere(stuck), extrapolate, lambda: root)
    if has_newton:
        return one_by_one(partial(_finished, network_of, stopping.tol))(problem, root)
    return root


def blend(old: Vector, new: Vector, rate: float | Scalar) -> Vector:
    change = new - old
    return jnp.where(jnp.isfinite(change), old + rate * finite_part(change), new)


def _plainly(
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
        *(_Progress(high, jnp.int32(0)), high, jnp.asarray(skipped)),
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


def _extrapolated(network: Network, old: _Extrapolated, info: StepInfo) -> _Extrapolated:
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
    give_up = (progress.idle > EXTRAPOLATED_PATIENCE) & (residual > 1e-2)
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


def _finished(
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
