"""Look for the best of several optima from many starts at once."""

from mfjax.methods.base import Method, Result, Start
from mfjax.methods.mixtures.base import MetaMethod, best, solve_from_each
from mfjax.methods.mixtures.starts import FromManyStarts
from mfjax.models.base import Outline
from mfjax.models.problem import Problem
from mfjax.solve.solvers import Solver


class Restarted(FromManyStarts):
    """Solve from several starts, and keep the solution of lowest free energy.

    Solutions that did not converge, or whose Plefka terms are not falling, are set aside.

    Args:
        method (Method): What solves from each start.
        count (int): How many starts to add to the usual one: the ordered states, then random ones.
        anneal (bool): Whether every other random start is first cooled from a high temperature.
        seed (int | Array): For the random starts.

    Examples:
        >>> import mfjax as mf
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> round(float(mf.infer(model, mf.Restarted(mf.Naive(), 2)).log_z), 3)
        1.413
    """

    @property
    def name(self) -> str:
        return f"{self.method.name}+restarts{self.count}"

    def runs(self, outline: Outline) -> int:
        return 1 + self.count

    def solve(self, problem: Problem, init: Start | None, solver: Solver) -> Result:
        return best(*solve_from_each(self.method, problem, self.starts(problem, init), solver))


def with_restarts(method: Method, outline: Outline, count: int, anneal: bool) -> Method:
    """Give more starts to the innermost method, if it can have several optima on such a model."""
    if isinstance(method, FromManyStarts):
        return method.replace(count=count, anneal=anneal)
    if isinstance(method, MetaMethod):
        return method.replace(method=with_restarts(method.method, outline, count, anneal))
    restarted = Restarted(method, count, anneal)  # which checks the count
    return restarted if method.has_several_optima(outline) else method
