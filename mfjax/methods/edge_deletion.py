"""Edge deletion (Choi and Darwiche): belief propagation between the copies of variables.

The model with its copies is one large factor, which a contraction sums exactly. Each copy tells
its variable its own marginal, less what it was told; and ln Z has Bethe's form.
"""

import dataclasses
import numbers
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mfjax.arrays import (
    Scalar,
    Vector,
    finite_part,
    largest,
    log_sum_exp,
    or_nan,
    scatter_sum,
    take,
)
from mfjax.errors import TooLargeError
from mfjax.methods.base import Method, MethodEquation, Result, Start, require_mean_field
from mfjax.methods.contraction.cuts import Copies, cut_plan
from mfjax.methods.contraction.engine import Contraction, answer_from, summed, tabulated
from mfjax.methods.contraction.small_joins import Buffer
from mfjax.methods.exact.method import MAX_TABLES, MAX_WORK, Exact, wiring_of
from mfjax.models.base import Model, Outline
from mfjax.models.problem import Problem
from mfjax.solve.fixed_point import StepInfo, search
from mfjax.solve.implicit import Root, Stopping
from mfjax.solve.propagation.anderson import anderson_jump
from mfjax.solve.propagation.network import DAMPED
from mfjax.solve.solvers import Solver, Unrolled
from mfjax.variables.categorical import visible_change

STEP_WORK = 2**30
WINDOW, NEAR = 6, 0.05  # of the extrapolation, and the residual from which it starts

Messages = Float[Array, "copies k"]


class EdgeDeletion(Method):
    """Sum exactly as far as tables of a given size allow, and propagate beliefs across the rest.

    Once it has to cut the model, it cuts until a step takes about two seconds at most.

    Args:
        max_entries (int): The size of the largest table. It is `Exact` if that many suffice, and
            `Bethe` at 1.

    Examples:
        >>> import mfjax as mf
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> round(float(mf.infer(model, mf.EdgeDeletion(2**10)).log_z), 3)
        1.526
    """

    MAX_STEPS = 300
    FINDS_FACTOR_MARGINALS = True
    REMEDY = "change max_entries"

    max_entries: int = 2**22
    step_work: int = dataclasses.field(default=STEP_WORK, init=False)
    is_hopeful: bool = dataclasses.field(default=False, init=False)

    def __post_init__(self) -> None:
        if not isinstance(self.max_entries, numbers.Integral) or self.max_entries < 1:
            raise ValueError(
                f"max_entries must be a whole number from 1 up, not {self.max_entries!r}."
            )
        vars(self)["max_entries"] = int(self.max_entries)

    @property
    def name(self) -> str:
        return "edge-deletion"

    def parts(self, outline: Outline) -> tuple[Contraction, Copies]:
        return _parts(outline, self.max_entries, self.step_work, self.is_hopeful)

    def check(self, outline: Outline) -> None:
        require_mean_field(outline)
        outline.couplings.require_listed()
        if (
            outline.couplings.table_entries > MAX_TABLES
            or self.parts(outline)[0].plan.work > MAX_WORK
        ):
            raise TooLargeError(
                f"The tables of this {outline.name} are too large for {self}. Use Bethe()."
            )

    def hopeful(self, model: Model) -> "EdgeDeletion | None":
        self.check(model.outline)
        has_large = self.parts(model.outline)[0].plan.large.any()
        return self.replace(is_hopeful=True) if has_large else None

    def has_several_optima(self, outline: Outline) -> bool:
        return len(self.parts(outline)[1].owner) > 0

    def entries(self, outline: Outline) -> int:
        if not self.has_several_optima(outline):
            return Exact().entries(outline)
        return self.parts(outline)[0].plan.entries

    def solve(self, problem: Problem, init: Start | None, solver: Solver) -> Result:
        if not self.has_several_optima(outline := problem.model.outline):
            return Exact().replace(is_hopeful=self.is_hopeful).solve(problem, init, solver)
        equation, system = _Equation(self, problem), problem.without_nan().system()
        copies, inputs = self.parts(outline)[1], tabulated(system)[1]
        start = jnp.zeros_like(inputs, shape=copies.shape)
        if init is not None:
            given = take(init.marginals, copies.variables[copies.owner])[:, : copies.shape[1]]
            start = finite_part(jnp.log(jnp.maximum(given, 1e-4)))
        root = solver.solve(equation, jnp.append(start, jnp.zeros_like(inputs)))
        state = equation.update(root.state) if isinstance(solver, Unrolled) else root.state
        answer = answer_from(system, root.log_z, state[start.size :])
        return Result.at(
            root._replace(residual=jnp.where(root.log_z == -jnp.inf, 0, root.residual)),
            system.variables.expected_value(answer.marginals),
            answer.marginals,
            factor_marginals=answer.factor_marginals,
            entropy=root.log_z - answer.energy,
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.max_entries})"


@lru_cache(8)
def _parts(outline: Outline, entries: int, work: int, hopeful: bool) -> tuple[Contraction, Copies]:
    wiring = wiring_of(outline)
    plan, copies = cut_plan(wiring, entries, MAX_WORK * work / STEP_WORK, work)
    return Contraction(wiring, frozenset(), plan, hopeful), copies


class _Step(NamedTuple):
    messages: Messages
    probs: Buffer
    log_z: Scalar
    residual: Scalar
    relevance: Messages


class _Point(NamedTuple):
    field: Vector  # the messages to try next
    state: Vector
    log_z: Scalar
    residual: Scalar
    rate: Scalar
    points: Float[Array, "window messages"]
    moves: Float[Array, "window messages"]


class _Equation(MethodEquation):
    """The state is the messages and then the probabilities, so that one contraction is compiled."""

    method: EdgeDeletion

    def step(self, state: Vector) -> _Step:
        contraction, copies = self.method.parts(self.problem.model.outline)
        inputs, layout = tabulated(self.problem.system())[1], contraction.wiring.layout
        old = state[: np.prod(copies.shape)].reshape(copies.shape)
        allowed = layout.padded((inputs[1 : 1 + len(layout.owner)] > -jnp.inf).astype(old.dtype))
        allowed = take(allowed, copies.variables)[:, : copies.shape[1]] > 0
        totals = jnp.where(allowed, scatter_sum(old, copies.owner, len(allowed)), -jnp.inf)
        scales = finite_part(log_sum_exp(totals.T))
        beliefs = take(totals - scales[:, None], copies.owner)
        told = take((beliefs - old).ravel(), copies.cells)
        log_z, probs = summed(contraction, inputs.at[copies.places].add(told))
        own = scatter_sum(take(probs, copies.places), copies.cells, old.size).reshape(old.shape)

        # Where a probability is too small to have digits, only a bound on the message is known.
        floor = jnp.finfo(old.dtype).tiny.item() ** 0.6
        change = jnp.log(jnp.maximum(own, floor)) - jnp.maximum(beliefs, np.log(floor).item())
        new = jnp.where(own > floor, old + change, lax.stop_gradient(old + change))
        new = jnp.where(beliefs > -jnp.inf, new, -jnp.inf)
        new = finite_part(new - finite_part(log_sum_exp(new.T))[:, None])
        residual = largest(visible_change(beliefs, change))
        return _Step(new, probs, log_z + scales.sum(), residual, jnp.exp(beliefs / 2))

    def find_root(self, start: Vector, stopping: Stopping) -> Root:
        messages = start[: np.prod(self.method.parts(self.problem.model.outline)[1].shape)]
        high, past = (
            jnp.full_like(start[0], jnp.inf),
            jnp.zeros((WINDOW, len(messages)), start.dtype),
        )
        first = _Point(messages, start, -high, high, jnp.ones_like(high), past, past)
        root = search(lambda equation: partial(_advance, equation), self, first, stopping)
        log_z = or_nan(~self.has_nan(), root.log_z)
        return root._replace(log_z=log_z, converged=root.converged & jnp.isfinite(log_z))

    def update(self, state: Vector) -> Vector:
        return jnp.append(*self.step(state)[:2])

    def stepper(self, damping: float | Scalar) -> Callable[[Vector], Vector]:
        return lambda old: (damping * old + (1 - damping) * self.update(old)).astype(old.dtype)

    def assessed(self, state: Vector) -> tuple[Scalar, Scalar]:
        step = self.step(state)
        return step.log_z, lax.stop_gradient(step.residual)

    def log_z(self, state: Vector) -> Scalar:
        return self.step(state).log_z


def _advance(equation: _Equation, old: _Point, info: StepInfo) -> _Point:
    tried = old.field + info.nudge(old.field)
    new = equation.step(tried)
    residual = jnp.maximum(new.residual, largest(new.probs - old.state[len(tried) :]) / 10)
    residual = jnp.where(jnp.isfinite(new.log_z), residual, jnp.inf)
    rate = jnp.where((residual > old.residual) & (residual > NEAR), DAMPED, old.rate)
    move = rate * (new.messages.ravel() - tried)
    fresh = info.first | (residual > NEAR) | (jnp.arange(WINDOW)[:, None] == info.steps % WINDOW)
    points, moves = jnp.where(fresh, tried + move, old.points), jnp.where(fresh, move, old.moves)
    jump = anderson_jump(points - tried - move, moves - move, move, new.relevance.ravel())
    state = jnp.append(tried, new.probs)
    return _Point(tried + move + jump, state, new.log_z, residual, rate, points, moves)
