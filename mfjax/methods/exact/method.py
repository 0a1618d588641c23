"""Exact inference as a method."""

import math
from types import ModuleType

import jax.numpy as jnp

from mfjax.arrays import or_nan
from mfjax.errors import TooLargeError
from mfjax.methods.base import Method, Result, Start
from mfjax.methods.exact import factors, layers, matchings, spins
from mfjax.models.base import Model
from mfjax.models.factor_graph import FactorGraph
from mfjax.models.matchings import Matchings
from mfjax.models.problem import Problem
from mfjax.models.rbm import RBM
from mfjax.solve.implicit import Stopping

MOST_WORK = 2**32  # terms, which take up to a minute on a CPU


class Exact(Method):
    """Sum over all states, a block at a time, in bounded memory."""

    def check(self, model: Model) -> None:
        if (work := _algorithm(model).log2_work(model)) > math.log2(MOST_WORK):
            raise TooLargeError(
                f"Exact would add up about 2^{work:.0f} terms on {model!r}, and stops at "
                f"2^{math.log2(MOST_WORK):.0f}. Use an approximation, such as Bethe() or TAP()."
            )

    def workspace(self, model: Model) -> int:
        return _algorithm(model).entries(model) * model.dtype.itemsize

    def solve(self, problem: Problem, init: Start | None, stopping: Stopping) -> Result:
        log_z, mean, marginals = _algorithm(problem.model).solve(problem.without_nan().system())
        log_z, residual = or_nan(~problem.has_nan(), (log_z, jnp.zeros_like(log_z)))
        return Result(mean, marginals, log_z, jnp.isfinite(log_z), jnp.int32(0), residual, self)


def _algorithm(model: Model) -> ModuleType:
    if isinstance(model, Matchings):
        return matchings
    if isinstance(model, RBM):
        return layers
    return factors if isinstance(model, FactorGraph) else spins
