"""Where to start a method that has several optima: as usual, in order, or at random."""

import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mfjax.errors import TooLargeError
from mfjax.methods.base import Seed, Start, as_key, as_seed, require_mean_field
from mfjax.methods.mixtures.base import MetaMethod
from mfjax.methods.mixtures.centrality import central_variables
from mfjax.models.base import Outline
from mfjax.models.problem import Problem
from mfjax.solve.batch import map_in_pieces
from mfjax.solve.solvers import Implicit

MAX_PHASES, MAX_RESTARTS = 32, 2**16
FURTHEST_GROWTH = 128  # edges from the seed
COLD = 100.0  # the inverse temperature at which order grows
LEEWAY = 0.1  # the probability that an ordered start leaves to the other states
STAGES, HOTTEST = 8, 30.0  # of annealing, and the highest temperature that it may start at
STAGE = Implicit(tol=1e-3, max_steps=50)


class FromManyStarts(MetaMethod):
    count: int = 0
    anneal: bool = True
    seed: Seed = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.count, numbers.Integral) or self.count < 0:
            raise ValueError(f"restarts must be a whole number from 0 up, not {self.count!r}.")
        if self.count > MAX_RESTARTS:
            raise TooLargeError(f"The limit is {MAX_RESTARTS:,} restarts. Ask for fewer.")
        vars(self).update(count=int(self.count), anneal=bool(self.anneal), seed=as_seed(self.seed))

    def check(self, outline: Outline) -> None:
        require_mean_field(outline)
        super().check(outline)

    def __repr__(self) -> str:
        options = f", {self.count}" * (self.count != 0) + ", anneal=False" * (not self.anneal)
        options += f", seed={self.seed}" * (str(self.seed) != "0")
        return f"{type(self).__name__}({self.method}{options})"

    def starts(self, problem: Problem, init: Start | None) -> Float[Array, "runs n k"]:
        runs = self.runs(problem.model.outline)
        starts = _ordered_starts(problem, init)[:runs]
        if missing := runs - len(starts):
            random = self._random_starts(lax.stop_gradient(problem), missing)
            starts = jnp.concatenate([starts, random])
        return starts

    def _random_starts(self, problem: Problem, count: int) -> Float[Array, "count n k"]:
        system, dtype = problem.system(), problem.model.dtype
        fields = jax.random.normal(as_key(self.seed), (count, len(system.h)), dtype)
        starts = jax.vmap(system.variables.marginals)(2 * fields)
        if not self.anneal:
            return starts

        def cool(marginals: Array, beta: Array) -> tuple[Array, None]:
            warm = problem._replace(model=problem.model.tempered(beta))
            return self.method.solve(warm, Start(marginals), STAGE).marginals, None

        first = np.geomspace(1 / HOTTEST, 1, len(starts[::2]) + 1)[:-1]
        betas = np.geomspace(first, 1, STAGES, endpoint=False, axis=1).astype(dtype)
        workspace = self.method.workspace(problem.model)
        cooled = map_in_pieces(lambda run: lax.scan(cool, *run)[0], (starts[::2], betas), workspace)
        return starts.at[::2].set(cooled)


def phase_count(outline: Outline) -> int:
    return min(int(outline.variables.state_counts.max()), MAX_PHASES)


def _ordered_starts(problem: Problem, init: Start | None) -> Float[Array, "runs n k"]:
    """Return the given start, and the order that grows from each state of a central variable."""
    problem = lax.stop_gradient(problem).without_nan()
    model, system, (seed,) = problem.model, problem.system(), central_variables(problem, 1, steps=1)
    variables = system.variables
    slope, nothing = jax.grad(system.couplings.energy), jnp.zeros_like(system.h)
    background, even = slope(variables.mean(nothing)), variables.marginals(nothing)
    steps = min(
        FURTHEST_GROWTH, model.size, 8 * model.size**2 // max(1, system.couplings.message_count)
    )

    def grown(state: Array) -> Float[Array, "n k"]:
        def grow(_: Array, field: Array) -> Array:
            return field + COLD * (slope(variables.mean(field)) - background)

        sure = jax.nn.one_hot(state, even.shape[1], dtype=model.dtype)
        field = variables.field_of(even.at[seed].set(sure)) - variables.field_of(even)
        found = variables.marginals(lax.fori_loop(0, steps, grow, field))
        # Among pairs, what the order has not reached is taken to be ferromagnetic. Among parity
        # checks that would be the zero word, and favour it over the others.
        beyond = sure if system.couplings.arity <= 2 else even
        reached = (jnp.abs(found - even) > LEEWAY).any(axis=1, keepdims=True)
        return (1 - LEEWAY) * jnp.where(reached, found, beyond) + LEEWAY * even

    grown_orders = map_in_pieces(grown, jnp.arange(phase_count(model.outline)), 0)
    usual = jnp.full_like(even, jnp.nan) if init is None else init.marginals
    return jnp.concatenate([usual[None], grown_orders])
