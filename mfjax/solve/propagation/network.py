"""What the schemes ask of a network, and what they share."""

from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jaxtyping import Array, Int

from mfjax.arrays import (
    Flag,
    Scalar,
    Vector,
    finite_part,
    select,
)

DAMPED = 0.5
STRIDE = 5  # damped steps between extrapolations
LONGEST_JUMP = 1.0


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


class InLogs(NamedTuple):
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


class Progress(NamedTuple):
    mark: Scalar  # the residual when it last halved
    idle: Int[Array, ""]  # steps since then

    def after(self, residual: Scalar, steps: int) -> "Progress":
        fresh = Progress(residual, jnp.zeros_like(self.idle))
        return select(residual < self.mark / 2, fresh, self._replace(idle=self.idle + steps))


def blend(old: Vector, new: Vector, rate: float | Scalar) -> Vector:
    change = new - old
    return jnp.where(jnp.isfinite(change), old + rate * finite_part(change), new)
