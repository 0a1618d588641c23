"""Clamping: Z is exactly the sum over the states of a few variables of what is left."""

import math
import numbers
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from mfjax.errors import TooLargeError
from mfjax.methods.base import Result, Start
from mfjax.methods.mixtures.base import Around, best, mixture, solve_from_each
from mfjax.methods.mixtures.hubs import free_variables, hubs
from mfjax.methods.plefka.method import Naive
from mfjax.models.base import Model
from mfjax.models.problem import Problem
from mfjax.solve.batch import map_in_pieces
from mfjax.solve.implicit import Stopping

MOST_RUNS = 2**16


@dataclass(frozen=True, repr=False, eq=False)
class Clamped(Around):
    """Run `method` on each joint state of the `count` most central variables, and mix the answers.

    This cuts the strongest loops, and sums over ordered states where one run would pick one.
    """

    count: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.count, numbers.Integral) or self.count < 0:
            raise ValueError(
                f"The variables to clamp must be a whole number from 0 up, not {self.count!r}."
            )

    @property
    def name(self) -> str:
        return f"{self.method.name}+clamp{self.count}"

    def runs(self, model: Model) -> int:
        return math.prod(np.sort(model.state_counts)[::-1][: min(self.count, 64)].tolist())

    def check(self, model: Model) -> None:
        super().check(model)
        if self.runs(model) > MOST_RUNS:
            raise TooLargeError(
                f"{self} would solve up to {self.runs(model):,} models, and the limit is "
                f"{MOST_RUNS:,}. Clamp fewer variables."
            )

    def solve(self, problem: Problem, init: Start | None, stopping: Stopping) -> Result:
        return self.at(hubs(problem, min(self.count, problem.model.size)), problem, init, stopping)

    def at(
        self, chosen: Int[Array, " count"], problem: Problem, init: Start | None, stopping: Stopping
    ) -> Result:
        """Solve with the `chosen` variables clamped."""
        model, free = problem.model, free_variables(problem)[chosen]
        radices = jnp.where(free, jnp.asarray(model.state_counts)[chosen], 1)
        numbers = jnp.arange(self.runs(model))
        states = numbers[:, None] // (jnp.cumprod(radices) // radices) % radices
        low, high = model.CODING or (0, 1)
        given = jnp.full(model.size, jnp.nan, model.dtype)
        given = given if problem.evidence is None else problem.evidence
        values = jnp.where(free, (low + (high - low) * states).astype(model.dtype), given[chosen])

        starts = None
        if self.method == Naive():
            # Starting also from the unclamped answer makes sure that the bound only tightens.
            whole = self.method.solve(problem, init, stopping).marginals
            starts = jnp.stack([whole, jnp.full_like(whole, jnp.nan)])

        def run(values: Array) -> Result:
            part = problem._replace(evidence=given.at[chosen].set(values))
            if starts is None:
                return self.method.solve(part, init and Start(init.marginals), stopping)
            return best(*solve_from_each(self.method, part, starts, stopping))

        results = map_in_pieces(run, values, self.method.workspace(model))
        return mixture(results, numbers < radices.prod(), self, stopping.tol)
