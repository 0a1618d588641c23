"""Message passing that needs no tuning.

It starts plain, and is damped once it oscillates or stalls. What still stalls goes on with
Anderson extrapolation, and then with beliefs that lag behind their messages: a double loop run as
one, whose inner problem is convex, so that it reaches minima that propagation is repelled from.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mfjax.arrays import einsum, finite_part, inner, largest, matmul, select
from mfjax.solve.implicit import Root, Stopping, Vector
from mfjax.solve.linear import inverse
from mfjax.solve.loop import anywhere
from mfjax.solve.search import Turn, search

# Steps in which the residual must halve, or else the next scheme takes over.
PLAIN_PATIENCE, DAMPED_PATIENCE, EXTRAPOLATED_PATIENCE = 50, 200, 600
STRIDE = 5  # steps between extrapolations
LAGS = (0.0, 2.0, 4.0)  # in units of a variable's stiffness
LONGEST_JUMP = 1.0
FURTHEST_LAG = 10.0

Scalar = Float[Array, ""]


class Network(Protocol):
    """Messages are logarithms, in one flat vector. An infinite one is a certainty, and final."""

    def field(self, messages: Vector) -> Vector:
        """Return the log-beliefs."""

    def send(self, messages: Vector, field: Vector) -> Vector:
        """Return the next messages, taking the cavities from `field`."""

    def residual(self, field: Vector, old: Vector, new: Vector) -> Scalar: ...

    def stiffness(self) -> Vector:
        """Return about how many neighbours each entry of the field answers to."""

    def importance(self, field: Vector) -> Vector:
        """Weigh the messages and then the field, by how much each entry matters."""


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
    rate: Scalar
    progress: _Progress
    residual: Scalar
    stuck: Bool[Array, ""]

    @property
    def log_z(self) -> Scalar:
        return jnp.zeros_like(self.residual)


class _Extrapolated(NamedTuple):
    state: Vector
    field: Vector  # lagging
    points: Float[Array, "window state+field"]
    moves: Float[Array, "window state+field"]
    level: Int[Array, ""]
    progress: _Progress
    residual: Scalar
    stuck: Bool[Array, ""]

    log_z = _Plain.log_z


def window(size: int) -> int:
    """Return how many past points an extrapolation uses, for this many messages."""
    return max(4, min(40, 2**24 // max(size, 1)))


def propagate(
    network_of: Callable[[Any], Network], problem: Any, start: Vector, stopping: Stopping
) -> Root:
    """Find a fixed point of the messages. The root's `log_z` is left to the caller."""
    high, no = jnp.asarray(jnp.inf, start.dtype), jnp.bool_(False)
    progress, field = _Progress(high, jnp.int32(0)), network_of(problem).field(start)
    plain = _Plain(start, field, jnp.zeros_like(field), jnp.ones_like(high), progress, high, no)
    root = search(lambda problem: partial(_plain, network_of(problem)), problem, plain, stopping)
    if stopping.max_steps <= DAMPED_PATIENCE:
        return root
    stuck = ~root.converged & (root.steps + STRIDE <= stopping.max_steps) & (root.residual < high)

    def extrapolate() -> Root:
        field = network_of(problem).field(root.state)
        past = jnp.zeros((window(len(start)), len(start) + len(field)), start.dtype)
        walk = _Extrapolated(root.state, field, past, past, jnp.int32(0), progress, high, ~stuck)
        strides = stopping._replace(max_steps=(stopping.max_steps - root.steps) // STRIDE - 1)
        found = search(lambda p: partial(_extrapolated, network_of(p)), problem, walk, strides)
        return select(stuck, found._replace(steps=root.steps + STRIDE * (found.steps + 1)), root)

    return lax.cond(anywhere(stuck), extrapolate, lambda: root)


def _blend(old: Vector, new: Vector, rate: Any) -> Vector:
    change = new - old
    return jnp.where(jnp.isfinite(change), old + rate * change, new)


def _plain(network: Network, old: _Plain, turn: Turn) -> _Plain:
    field = old.field + turn.nudge(old.field)
    sent = network.send(old.state, field)
    messages = _blend(old.state, sent, old.rate)
    residual, new_field = network.residual(field, old.state, sent), network.field(messages)

    drift = finite_part(new_field - old.field)
    progress = old.progress.after(residual, 1)
    swings = (inner(drift, old.drift) < -0.7 * inner(old.drift, old.drift)) & (turn.steps > 1)
    rate = jnp.where(swings | (progress.idle > PLAIN_PATIENCE), 0.5, old.rate)
    stuck = progress.idle > DAMPED_PATIENCE
    return _Plain(messages, new_field, drift, rate, progress, residual, stuck)


def _extrapolated(network: Network, old: _Extrapolated, turn: Turn) -> _Extrapolated:
    haste = 1 / jnp.maximum(1, jnp.asarray(LAGS, old.field.dtype)[old.level] * network.stiffness())

    def step(_: Array, carry: tuple[Vector, Vector, Scalar]) -> tuple[Vector, Vector, Scalar]:
        messages, field, _ = carry
        sent = network.send(messages, field)
        residual = network.residual(field, messages, sent)
        messages = _blend(messages, sent, 0.5)
        goal = network.field(messages)
        lag = jnp.clip(finite_part(field - goal) * (1 - haste), -FURTHEST_LAG, FURTHEST_LAG)
        return messages, goal + lag, jnp.maximum(residual, largest(lag * weights[len(sent) :] ** 2))

    weights, size = network.importance(old.field), len(old.state)
    start = old.state, old.field + turn.nudge(old.field)
    messages, field, residual = lax.fori_loop(0, STRIDE, step, (*start, old.residual))
    point = jnp.concatenate([messages, field])
    move = finite_part(point - jnp.concatenate(start))

    # The first point fills the window: its copies then add nothing to the fit.
    progress = old.progress.after(residual, STRIDE)
    give_up = (progress.idle > EXTRAPOLATED_PATIENCE) & (residual > 1e-2)
    rows = jnp.arange(len(old.points))[:, None]
    fresh = turn.first | give_up | (rows == turn.steps % len(rows))
    points, moves = (
        jnp.where(fresh, finite_part(point), old.points),
        jnp.where(fresh, move, old.moves),
    )
    jump = _anderson_jump(points - finite_part(point), moves - move, move, weights)
    point += jnp.where(residual > 10 * jnp.finfo(point.dtype).eps, jump, 0)

    level = jnp.where(give_up, (old.level + 1) % len(LAGS), old.level)
    progress = progress._replace(mark=jnp.where(give_up, jnp.inf, progress.mark))
    return _Extrapolated(
        point[:size], point[size:], points, moves, level, progress, residual, old.stuck
    )


def _anderson_jump(
    points: Float[Array, "window size"],
    moves: Float[Array, "window size"],
    move: Vector,
    weights: Vector,
) -> Vector:
    """Return the mixture of `points`, relative to the last, whose move would be least."""
    moves, move = moves * weights, move * weights
    gram, eps = einsum("ai,bi->ab", moves, moves), jnp.finfo(move.dtype).eps
    ridge = 1e-6 * inner(move, move) + 50 * eps * jnp.diagonal(gram)
    jump = -matmul(matmul(inverse(gram + jnp.diag(ridge)), matmul(moves, move)), points)
    jump /= jnp.maximum(1, largest(jump * weights) / LONGEST_JUMP)
    # A jump against the flow would climb to an unstable solution.
    forwards = inner(jump * weights + move, move) > 0
    return jnp.where(forwards, jnp.clip(finite_part(jump), -5 * LONGEST_JUMP, 5 * LONGEST_JUMP), 0)
