"""Clamping: Z is exactly the sum over the states of a few variables of what is left."""

import math
import numbers

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from mfjax.errors import TooLargeError
from mfjax.methods.base import Result, Start
from mfjax.methods.mixtures.base import MetaMethod, best, mixture, solve_from_each
from mfjax.methods.mixtures.centrality import central_variables, free_variables
from mfjax.methods.plefka.method import Naive
from mfjax.models.base import Outline
from mfjax.models.problem import Problem
from mfjax.solve.batch import map_in_pieces
from mfjax.solve.solvers import Solver

MAX_RUNS = 2**16


class Clamped(MetaMethod):
    """Condition on a few variables: Z = Σ Z(x_S), over the joint states of a set S.

    This cuts the strongest loops, and sums over ordered states where one run would pick one.

    Args:
        method (Method): What solves each conditioned model. The answers are mixed by their Z's.
        count (int): How many variables to clamp. The most strongly coupled are chosen.

    Examples:
        >>> import mfjax as mf
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> round(float(mf.infer(model, mf.Clamped(mf.TAP(), 1)).log_z), 3)
        1.526
    """

    count: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.count, numbers.Integral) or self.count < 0:
            raise ValueError(
                f"The variables to clamp must be a whole number from 0 up, not {self.count!r}."
            )
        vars(self)["count"] = int(self.count)

    @property
    def name(self) -> str:
        return f"{self.method.name}+clamp{self.count}"

    def runs(self, outline: Outline) -> int:
        return math.prod(
            np.sort(outline.variables.state_counts)[::-1][: min(self.count, 64)].tolist()
        )

    def check(self, outline: Outline) -> None:
        super().check(outline)
        if self.runs(outline) > MAX_RUNS:
            raise TooLargeError(
                f"{self} would solve up to {self.runs(outline):,} models, and the limit is "
                f"{MAX_RUNS:,}. Clamp fewer variables."
            )

    def solve(self, problem: Problem, init: Start | None, solver: Solver) -> Result:
        return self.at(
            central_variables(problem, min(self.count, problem.model.size)), problem, init, solver
        )

    def at(
        self, chosen: Int[Array, " count"], problem: Problem, init: Start | None, solver: Solver
    ) -> Result:
        """Solve with the `chosen` variables clamped."""
        model, free = problem.model, free_variables(problem)[chosen]
        radices = jnp.where(free, jnp.asarray(model.state_counts)[chosen], 1)
        numbers = jnp.arange(self.runs(model.outline))
        states = numbers[:, None] // (jnp.cumprod(radices) // radices) % radices
        given = jnp.full(model.size, jnp.nan, model.dtype)
        given = given if problem.evidence is None else problem.evidence
        values = jnp.where(free, model.variables.coded(states).astype(model.dtype), given[chosen])

        starts = None
        if self.method == Naive():
            # Starting also from the unclamped answer makes sure that the bound only tightens.
            whole = self.method.solve(problem, init, solver).marginals
            starts = jnp.stack([whole, jnp.full_like(whole, jnp.nan)])

        def run(values: Array) -> Result:
            part = problem._replace(evidence=given.at[chosen].set(values))
            if starts is None:
                return self.method.solve(part, init and Start(init.marginals), solver)
            return best(*solve_from_each(self.method, part, starts, solver))

        results = map_in_pieces(run, values, self.method.workspace(model))
        return mixture(results, numbers < radices.prod(), solver.tol)
