"""Stages in a row: a member goes on to the next only while its answer fails the test."""

from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from mfjax.arrays import select, varying_alike
from mfjax.methods.base import Method, Result, Start
from mfjax.methods.compatibility import is_compatible
from mfjax.methods.default.stages import GOOD, Stage
from mfjax.models.base import Outline
from mfjax.models.problem import Evidence, Problem
from mfjax.solve.loop import anywhere
from mfjax.solve.rules import one_by_one
from mfjax.solve.solvers import Solver


class Default(Method):
    """This compiles every stage. A plain call takes them from the host: see `escalation`."""

    stages: tuple[Stage, ...]

    @property
    def name(self) -> str:
        return "default"

    @property
    def core(self) -> Method:
        return self.stages[0].core

    def specialised(self, outline: Outline, evidence: Evidence) -> Self:
        return self.replace(stages=tuple(s.specialised(outline, evidence) for s in self.stages))

    def entries(self, outline: Outline) -> int:
        return self.stages[0].entries(outline)  # the others take one member at a time

    def solve(self, problem: Problem, init: Start | None, solver: Solver) -> Result:
        first = self.stages[0].solve(problem, init, solver)
        escalate = one_by_one(jax.checkpoint(Default._escalated))
        return escalate(self, problem, solver, numbered(first))

    def _escalated(self, problem: Problem, solver: Solver, best: Result) -> Result:
        def tried(number: int, best: Result) -> Result:
            start = Start(lax.stop_gradient(best.marginals))
            return better(best, self.stages[number].solve(problem, start, solver), number)

        for number, stage in list(enumerate(self.stages))[1:]:
            if is_compatible(problem.model.outline, stage):
                due, best = anywhere(best.error > GOOD), varying_alike((best, problem))[0]
                best = lax.cond(due, partial(tried, number), lambda best: best, best)
        return best

    def __repr__(self) -> str:
        return f"Default({', '.join(map(repr, self.stages))})"


def numbered(first: Result) -> Result:
    """Give the first stage's result the fields that a later one fills."""
    unknown = jnp.full_like(first.log_z, jnp.nan)
    log_z_error = unknown if first.log_z_error is None else first.log_z_error
    return first.replace(log_z_error=log_z_error, stage=jnp.zeros_like(first.steps))


def better(old: Result, new: Result, number: int | Array) -> Result:
    """Choose for one member. What the new method does not give like the old one is NaN."""

    def conformed(ours: PyTree, theirs: PyTree) -> PyTree:
        if _shapes(ours) == _shapes(theirs):
            return theirs
        return jax.tree.map(lambda leaf: jnp.full_like(leaf, jnp.nan), ours)

    fields = vars(new) | {"stage": jnp.full_like(old.steps, number)}
    new = Result(**{name: conformed(ours, fields[name]) for name, ours in vars(old).items()})
    return select((old.error > GOOD) & ~(new.error > old.error), new, old)


def _shapes(tree: PyTree[Array]) -> tuple:
    return jax.tree.structure(tree), [leaf.shape for leaf in jax.tree.leaves(tree)]
