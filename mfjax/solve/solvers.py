"""How an equation is solved, as a value."""

import numbers
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import field
from typing import TYPE_CHECKING, Any, ClassVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import PyTree

from mfjax.arrays import Flag, Scalar, Vector, is_traced, or_nan
from mfjax.pytree import Module
from mfjax.solve import implicit
from mfjax.solve.implicit import Equation, Root, Stopping
from mfjax.solve.loop import is_within_kernel
from mfjax.solve.memory import sparing
lazy from mfjax.solve.on_chip.kernel import on_chip  # Pallas is slow to import


class Iteration(Equation):
    """An equation that also has a plain step."""

    @abstractmethod
    def stepper(self, damping: float | Scalar) -> Callable[[Vector], Vector]: ...

    @abstractmethod
    def assessed(self, state: Vector) -> tuple[Scalar, Scalar]:
        """Return ln Z, and the residual without a derivative."""

    @abstractmethod
    def has_nan(self) -> Flag: ...


class Solver(Module):
    STATIC = ("tol",)

    if TYPE_CHECKING:  # a field of each solver, in its own place

        @property
        def tol(self) -> float: ...

    @abstractmethod
    def solve(self, equation: Any, start: Vector) -> Root: ...

    def run(self, function: Callable, *arguments: PyTree) -> PyTree:
        """Call a function of one member where this solver works."""
        return function(*arguments)


class Implicit(Solver):
    """Iterate until the equation holds, and differentiate the solution."""

    tol: float
    max_steps: int

    def solve(self, equation: Equation, start: Vector) -> Root:
        stopping = Stopping(self.tol, self.max_steps)
        return implicit.solve(self.run, stopping, equation, lax.stop_gradient(start))


class OnChip(Implicit):
    """A solver that runs each member's whole solve in one GPU kernel, reading its couplings once.

    It takes `Naive`, `TAP` and other `MeanField` methods on an `Ising` model of up to 128 spins, in
    float32. Without a GPU the kernel is interpreted, which is slow.

    Examples:
        >>> import mfjax as mf
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> round(float(mf.infer(model, mf.TAP(), solver=mf.OnChip()).log_z), 3)
        1.53
    """

    MAX_SPINS: ClassVar[int] = 128

    tol: float = field(default=0, init=False)
    max_steps: int = field(default=0, init=False)
    size: int = field(default=0, init=False)

    def run(self, function: Callable, *arguments: PyTree) -> PyTree:
        if is_within_kernel():
            return function(*arguments)
        return on_chip(self.size, function, *arguments)


class Unrolled(Solver):
    """A solver that takes a fixed number of plain steps, and is differentiated through them.

    Each step updates all the means, or all the log-messages, at once. It never warns.

    Args:
        steps (int): How many to take.
        damping (float): The share of the old values that a step keeps.
        tol (float): The residual up to which the result has `converged`. By default that of
            `infer`.

    Examples:
        >>> import mfjax as mf
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> result = mf.infer(model, mf.Naive(), solver=mf.Unrolled(2))
        >>> int(result.steps), bool(result.converged)
        (2, False)
    """

    steps: int
    damping: float | Scalar = 0
    tol: float = 0

    def __post_init__(self) -> None:
        if not isinstance(self.steps, numbers.Integral) or self.steps < 0:
            raise ValueError(f"steps must be a plain whole number from 0 up, not {self.steps}.")
        vars(self)["steps"] = int(self.steps)
        if not is_traced(self.damping):
            if not 0 <= self.damping < 1:
                raise ValueError(f"damping must be from 0 up and under 1, not {self.damping}.")
            vars(self)["damping"] = float(self.damping) or 0  # an int is compiled in

    def solve(self, equation: Iteration, start: Vector) -> Root:
        clean = equation.without_nan()
        step, assessed = (sparing(f, start) for f in (clean.stepper(self.damping), clean.assessed))
        state, _ = lax.scan(lambda state, _: (step(state), None), start, length=self.steps)
        log_z, residual = or_nan(~equation.has_nan(), assessed(state))
        return Root(state, log_z, residual <= self.tol, jnp.int32(self.steps), residual)

    def __repr__(self) -> str:
        return f"Unrolled({self.steps}, damping={self.damping})"
