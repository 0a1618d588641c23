"""Look for the best of several optima from many starts at once."""

import dataclasses

from mfjax.methods.base import Method, Result, Start
from mfjax.methods.bethe.method import Bethe
from mfjax.methods.mean_field import MeanField
from mfjax.methods.mixtures.base import Around, best, solve_from_each
from mfjax.methods.mixtures.starts import FromManyStarts
from mfjax.models.base import Model
from mfjax.models.matchings import Matchings
from mfjax.models.problem import Problem
from mfjax.solve.implicit import Stopping


class Restarted(FromManyStarts):
    """Run `method` from its usual start and `count` more, and keep the lowest free energy.

    The first restarts are the ordered states and the rest are random. With `anneal`, every other
    random one is first cooled from a temperature of its own. Solutions that did not converge, or
    whose Plefka terms are not falling, are set aside.
    """

    @property
    def name(self) -> str:
        return f"{self.method.name}+restarts{self.count}"

    def runs(self, model: Model) -> int:
        return 1 + self.count

    def solve(self, problem: Problem, init: Start | None, stopping: Stopping) -> Result:
        found = best(*solve_from_each(self.method, problem, self.starts(problem, init), stopping))
        return dataclasses.replace(found, method=self)


def with_restarts(method: Method, model: Model, count: int, anneal: bool) -> Method:
    """Give more starts to the innermost method, if it can have several optima on `model`."""
    if count == 0:
        return method
    if isinstance(method, FromManyStarts):
        return dataclasses.replace(method, count=count, anneal=anneal)
    if isinstance(method, Around):
        inner = with_restarts(method.method, model, count, anneal)
        return dataclasses.replace(method, method=inner)
    restarted = Restarted(method, count, anneal)  # which checks the count
    propagates = method == Bethe() and not isinstance(model, Matchings)
    return restarted if propagates or isinstance(method, MeanField) else method
