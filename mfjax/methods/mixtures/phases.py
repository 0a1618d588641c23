"""An ordered model has one solution for each of its phases, and the truth is their mixture."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from mfjax.methods.base import Result, Start
from mfjax.methods.mixtures.base import mixture, solve_from_each
from mfjax.methods.mixtures.starts import FromManyStarts, phase_count
from mfjax.models.base import Outline
from mfjax.models.problem import Problem
from mfjax.solve.solvers import Solver

DISTINCT = 0.02  # the change of some probability that tells two solutions apart


class Phases(FromManyStarts):
    """Solve from the usual start and from each ordered state, and mix the solutions by their Z's.

    On a ferromagnet with a weak field, this gives both directions their share.

    Args:
        method (Method): What solves from each start.
        count (int): How many random starts to add.
        anneal (bool): Whether every other random start is first cooled from a high temperature.
        seed (int | Array): For the random starts.

    Examples:
        >>> import mfjax as mf
        >>> magnet = mf.Ising([0.01, 0.0], [[0, 3], [3, 0]])
        >>> methods = mf.Naive(), mf.Phases(mf.Naive()), mf.Exact()
        >>> [round(float(mf.infer(magnet, method).mean[0]), 2) for method in methods]
        [1.0, 0.01, 0.01]
    """

    @property
    def name(self) -> str:
        return f"{self.method.name}+phases" + f"+restarts{self.count}" * (self.count != 0)

    def runs(self, outline: Outline) -> int:
        return 1 + phase_count(outline) + self.count

    def solve(self, problem: Problem, init: Start | None, solver: Solver) -> Result:
        return mixture(*self.solutions(problem, init, solver), solver.tol)

    def solutions(
        self, problem: Problem, init: Start | None, solver: Solver
    ) -> tuple[Result, Bool[Array, " runs"]]:
        """Return the result of each run, and mark one of each distinct solution."""
        starts = self.starts(problem, init)
        results, kept = solve_from_each(self.method, problem, starts, solver)
        found = lax.stop_gradient(results.marginals)
        apart = max(DISTINCT, 10 * solver.tol)
        same = lax.map(lambda one: ~(jnp.abs(found - one) > apart).any(axis=(1, 2)), found)
        repeated = jnp.tril(same & kept, -1).any(axis=1)
        return results, kept & ~repeated
