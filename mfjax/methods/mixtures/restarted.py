"""Look for the best of several optima from many starts at once."""

import dataclasses
import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mfjax.errors import TooLargeError
from mfjax.methods.base import Method, Result, Start
from mfjax.methods.bethe.method import Bethe
from mfjax.methods.mean_field import MeanField
from mfjax.methods.mixtures.base import Around, best, solve_from_each
from mfjax.methods.mixtures.phases import Phases, ordered_starts
from mfjax.models.base import Model
from mfjax.models.matchings import Matchings
from mfjax.models.problem import Problem
from mfjax.solve.batch import map_in_pieces
from mfjax.solve.implicit import Stopping

MOST_RESTARTS = 2**16
STAGES, HOTTEST = 8, 30.0  # of annealing, and the highest temperature that it may start at
STAGE = Stopping(tol=1e-3, max_steps=50)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Restarted(Around):
    """Run `method` from its usual start and `count` more, and keep the lowest free energy.

    The first restarts are the ordered states and the rest are random. With `anneal`, every other
    random one is first cooled from a temperature of its own. Solutions that did not converge, or
    whose Plefka terms are not falling, are set aside.
    """

    count: int
    anneal: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.count, numbers.Integral) or self.count < 0:
            raise ValueError(f"restarts must be a whole number from 0 up, not {self.count!r}.")
        if self.count > MOST_RESTARTS:
            raise TooLargeError(f"The limit is {MOST_RESTARTS:,} restarts. Ask for fewer.")

    @property
    def name(self) -> str:
        return f"{self.method.name}+restarts{self.count}"

    def __repr__(self) -> str:
        options = ", anneal=False" * (not self.anneal) + f", seed={self.seed}" * (self.seed != 0)
        return f"Restarted({self.method}, {self.count}{options})"

    def runs(self, model: Model) -> int:
        return 1 + self.count

    def solve(self, problem: Problem, init: Start | None, stopping: Stopping) -> Result:
        starts = ordered_starts(problem, init)[: 1 + self.count]
        if missing := 1 + self.count - len(starts):
            random = self._random_starts(lax.stop_gradient(problem), missing)
            starts = jnp.concatenate([starts, random])
        found = best(*solve_from_each(self.method, problem, starts, stopping))
        return dataclasses.replace(found, method=self)

    def _random_starts(self, problem: Problem, count: int) -> Float[Array, "count n k"]:
        system, dtype = problem.system(), problem.model.dtype
        fields = jax.random.normal(jax.random.key(self.seed), (count, len(system.h)), dtype)
        starts = jax.vmap(system.marginals)(2 * fields)
        if not self.anneal:
            return starts

        def cool(marginals: Array, beta: Array) -> tuple[Array, None]:
            warm = problem._replace(model=jax.tree.map(lambda leaf: beta * leaf, problem.model))
            return self.method.solve(warm, Start(marginals), STAGE).marginals, None

        first = np.geomspace(1 / HOTTEST, 1, len(starts[::2]) + 1)[:-1]
        betas = np.geomspace(first, 1, STAGES, endpoint=False, axis=1).astype(dtype)
        workspace = self.method.workspace(problem.model)
        cooled = map_in_pieces(lambda run: lax.scan(cool, *run)[0], (starts[::2], betas), workspace)
        return starts.at[::2].set(cooled)


def with_restarts(method: Method, model: Model, count: int, anneal: bool) -> Method:
    """Restart the innermost method, if it can have several optima on `model`."""
    restarted = Restarted(method, count, anneal)
    if isinstance(method, Phases):
        return with_restarts(method.method, model, count, anneal) if count else method
    if isinstance(method, Around):
        return dataclasses.replace(
            method, method=with_restarts(method.method, model, count, anneal)
        )
    several = (
        isinstance(method, MeanField) or method == Bethe() and not isinstance(model, Matchings)
    )
    return restarted if several and count else method
